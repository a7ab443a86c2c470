"""A layout as a template in Go's language, which is what Ollama runs. It is built as a list of actions, one a line."""

import json
import re
from collections import defaultdict
from datetime import datetime

from truetune.exporting.gguf_file.layout import JsonCall, JsonStyle, Kind, Layout, Step, ToolForm

Actions = list[str]

_OPENS_A_BLOCK = ("if ", "range ", "define ", "else")
_BLANKS = r'" " "\n" "\t" "\r"'
_HTML_ESCAPES = {"u003c": "<", "u003e": ">", "u0026": "&"}
_MONTHS = "January February March April May June July August September October November December".split()
_DATE_PART = re.compile(r"\ue000(\w)")  # stands for one of strftime's directives
_DATE_DIGITS = {"Y": "0 4", "m": "5 7", "d": "8 10"}  # in Ollama's currentDate
# Go's templates have no arithmetic, so the place of a text's last byte is the length of all but its first.
_TRIM = [
    'define "trimmed"',
    "$text := .",
    "range len .",
    f"if eq (slice $text 0 1) {_BLANKS}",
    "$text = slice $text 1",
    f"else if eq (slice $text (len (slice $text 1))) {_BLANKS}",
    "$text = slice $text 0 (len (slice $text 1))",
    "else",
    "break",
    "end",
    "end",
    "$text",
    "end",
]


def go_template(
    layout: Layout,
    without_reasoning: Layout | None,
    added_bos: str,
    reasoning_tags: tuple[str, str] | None,
    call_tag: str,
) -> str:
    """Return the template's text.

    Args:
        layout: How chats were laid out in training.
        without_reasoning: How they are where a caller turns reasoning off, if that is another way.
        added_bos: What Ollama puts before each prompt by itself.
        reasoning_tags: The tags by which Ollama is to find reasoning in an answer, if the model reasons.
        call_tag: The tag by which it is to find a tool call. Without one, it looks for JSON.
    """
    actions = _chat(layout, "gap", added_bos)
    definitions = _gaps(layout, "gap")
    if without_reasoning:
        other = _chat(without_reasoning, "gap without reasoning", added_bos)
        actions = ["if and .IsThinkSet (not .Think)", *other, "else", *actions, "end"]
        definitions += _gaps(without_reasoning, "gap without reasoning")
    if "trimmed" in layout.treatments.values():
        definitions += _TRIM
    if layout.tools:
        if isinstance(layout.tools.call, JsonCall):
            arguments = layout.tools.call.style
        else:
            arguments = JsonStyle(", ", ": ")
        definitions += [*_tool(), *_spaced_json("spaced tool", layout.tools.style)]
        definitions += _spaced_json("spaced arguments", arguments)
    return _declarations(reasoning_tags, call_tag if layout.tools else None) + _text(definitions + actions)


def date_to_fill_in(form: str) -> str:
    """Stand in for a template's `strftime_now`, so that Ollama prints each day's date, and not the export's."""
    parts = re.split(r"%([YmdbB])", form)
    return "".join(f"\ue000{part}" if at % 2 else datetime.now().strftime(part) for at, part in enumerate(parts))


def _printed(text: str) -> Actions:
    """Print a fixed text, with today's date where it has a place for one."""
    actions = []
    for at, part in enumerate(_DATE_PART.split(text)):
        if at % 2 == 0:
            actions.append(_literal(part))
        elif part in _DATE_DIGITS:
            actions.append(f"slice (currentDate) {_DATE_DIGITS[part]}")
        else:
            for number, month in enumerate(_MONTHS, 1):
                name = month[:3] if part == "b" else month
                actions += [f'if eq (slice (currentDate) {_DATE_DIGITS["m"]}) "{number:02}"', _literal(name), "end"]
    return actions


def _declarations(reasoning_tags: tuple[str, str] | None, call_tag: str | None) -> str:
    """Ollama takes these tags from the plain text around .Thinking and after .ToolCalls. It is never printed."""
    declared = ""
    if reasoning_tags:
        declared += "{{ range .Messages }}" + "{{ .Thinking }}".join(reasoning_tags) + "{{ end }}"
    if call_tag is not None:
        declared += "{{ range .Messages }}{{ if .ToolCalls }}" + call_tag + "{{ end }}{{ end }}"
    if declared:
        return "{{- if false }}" + declared + "{{ end }}\n"
    return ""


def _text(actions: Actions) -> str:
    lines = []
    depth = 0
    for action in filter(None, actions):
        depth -= action == "end" or action.startswith("else")
        lines.append(f"{'  ' * depth}{{{{- {action} }}}}")
        depth += action.startswith(_OPENS_A_BLOCK)
    return "\n".join(lines)


def _literal(text: str) -> str:
    """As a Go string, so that braces and quotes in it mean nothing to Go or to the Modelfile. Nothing for no text."""
    if not text:
        return ""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)


def _chat(layout: Layout, gap: str, added_bos: str) -> Actions:
    def part(kind: Kind, content: Actions) -> Actions:
        return [f'template "{gap}" print $last ">{kind}" $now', *content, f'$last = "{kind}"']

    def shown(kind: Kind) -> str:
        return f"(or (and $now {_boolean(layout, kind, True)}) (and (not $now) {_boolean(layout, kind, False)}))"

    actions = [
        *_heads(layout, added_bos),
        "$question := -1",
        *("range $at, $message := .Messages", 'if eq .Role "user"', "$question = $at", "end", "end"),
        '$last := ""',
        "range $at, $message := .Messages",
        '$now := ""',
        *("if gt $at $question", '$now = " now"', "end"),
        'if eq .Role "user"',
        *part("user", [_content(layout, "user", ".Content")]),
        'else if eq .Role "assistant"',
        f"if and $message.Thinking {shown('reasoning')}",
        *part("reasoning", [_content(layout, "reasoning", "$message.Thinking")]),
        "end",
    ]
    answer = part("answer", [_content(layout, "answer", ".Content")])
    if layout.tools:
        actions += [f"if or (not $message.ToolCalls) (and .Content {shown('answer')})", *answer, "end"]
        actions += ["range $call := .ToolCalls", *part("call", _call(layout.tools)), "end"]
        actions += ['else if eq .Role "tool"', *part("tool", [_content(layout, "tool", ".Content")])]
    else:
        actions += answer
    return [*actions, "end", "end", f'template "{gap}" print $last ">end now"']


def _boolean(layout: Layout, kind: Kind, is_current: bool) -> str:
    return str(layout.optional.get((kind, is_current), False)).lower()


def _heads(layout: Layout, added_bos: str) -> Actions:
    """All before the first question. Where the template takes no system message, one is left out."""
    conditions = {(True, True): "and .System .Tools", (False, True): ".Tools", (True, False): ".System"}
    actions: Actions = []
    for key, condition in [*conditions.items(), ((False, False), "true")]:
        if key not in layout.heads:
            continue
        actions.append(f"else if {condition}" if actions else f"if {condition}")
        for index, (before, kind) in enumerate(layout.heads[key]):
            actions += _printed(before if index else before.removeprefix(added_bos))
            if kind == "system":
                actions.append(_content(layout, kind, ".System"))
            elif kind == "tools" and layout.tools:
                actions += ["range $at, $tool := .Tools", "if $at", _literal(layout.tools.between), "end"]
                actions += ['template "tool" $tool.Function', "end"]
    return [*actions, "end"]


def _content(layout: Layout, kind: Kind, value: str) -> str:
    if layout.treatments[kind] == "trimmed":
        return f'template "trimmed" {value}'
    if layout.treatments[kind] == "as JSON" and layout.tools:
        return f'template "spaced arguments" json {value}'
    return value


def _gaps(layout: Layout, name: str) -> Actions:
    """Define the text of each step. One that was seen only before the last question, or only after, serves for both."""
    other_side = {Step(before, after, not now): gap for (before, after, now), gap in layout.gaps.items()}
    steps = defaultdict(list)
    for (before, after, now), gap in (other_side | layout.gaps).items():
        if now or after != "end":
            steps[gap].append(f'"{before}>{after}{" now" if now else ""}"')
    actions = [f'define "{name}"']
    for gap, names in steps.items():
        actions += [f"if eq . {' '.join(sorted(names))}", *_printed(gap), "end"]
    return [*actions, "end"]


def _required_first(mapping: str, required: str, each: Actions) -> Actions:
    """Do something with each $key and $value. Ollama forgets their order, and required ones mostly come first."""
    return [
        *(f"range $name := {required}", f"range $key, $value := {mapping}", "if eq $key $name"),
        *each,
        *("end", "end", "end"),
        *(f"range $key, $value := {mapping}", "$done := false"),
        *(f"range $name := {required}", "if eq $key $name", "$done = true", "end", "end"),
        "if not $done",
        *each,
        *("end", "end"),
    ]


def _json_members(mapping: str, required: str) -> Actions:
    """Put the members of a JSON object in $members."""
    each = ['$members = print $members $comma (json $key) ":" (json $value)', '$comma = ","']
    return ['$members := ""', '$comma := ""', *_required_first(mapping, required, each)]


def _call(form: ToolForm) -> Actions:
    actions = [
        "$call.Function.Name",
        "$required := slice $.Messages 0 0",
        *("range $.Tools", "if eq .Function.Name $call.Function.Name"),
        *("$required = .Function.Parameters.Required", "end", "end"),
    ]
    if isinstance(form.call, JsonCall):
        actions += [_literal(form.call.after_name), *_json_members("$call.Function.Arguments", "$required")]
        return [*actions, 'template "spaced arguments" print "{" $members "}"']
    each = [
        *(_literal(form.call.before_key), "$key", _literal(form.call.after_key)),
        *('if eq (printf "%T" $value) "string"', "$value", "else", 'template "spaced arguments" json $value', "end"),
        _literal(form.call.after_value),
    ]
    return actions + _required_first("$call.Function.Arguments", "$required", each)


def _tool() -> Actions:
    """Define a tool's JSON, with its keys in the order that people and transformers write them in."""

    def member(key: str, value: str) -> str:
        return f"{_literal(f',{json.dumps(key)}:')} (json {value})"

    return [
        'define "tool"',
        *_json_members("$.Parameters.Properties", "$.Parameters.Required"),
        '$schema := ""',
        "if .Parameters.Type",
        r'$schema = print "\"type\":" (json .Parameters.Type) ",\"properties\":{" $members "}"',
        *(
            'if ne (json .Parameters.Required) "null"',
            f"$schema = print $schema {member('required', '.Parameters.Required')}",
        ),
        "end",
        *("if .Parameters.Defs", f"$schema = print $schema {member('$defs', '.Parameters.Defs')}", "end"),
        "end",
        r'$text := print "{\"type\":\"function\",\"function\":{\"name\":" (json .Name)',
        *("if .Description", f"$text = print $text {member('description', '.Description')}", "end"),
        r'template "spaced tool" print $text ",\"parameters\":{" $schema "}}}"',
        "end",
    ]


def _spaced_json(name: str, style: JsonStyle) -> Actions:
    """Define a reprint of Go's JSON, a byte at a time. Go leaves out all spaces, and escapes < > and &."""
    unescaped: Actions = []
    for code, character in _HTML_ESCAPES.items():
        branch = "else if" if unescaped else "if"
        unescaped += [f'{branch} eq (printf "%.5s" $rest) "{code}"', f'$byte = "{character}"', "$rest = slice $rest 5"]
    actions = [
        f'define "{name}"',
        *("$rest := .", "$quoted := false", r'$line := "\n"'),
        *("range len .", "if not $rest", "break", "end"),
        *("$byte := slice $rest 0 1", "$rest = slice $rest 1"),
        r'if eq $byte "\\"',
        *unescaped,
        *("else", "$byte = print $byte (slice $rest 0 1)", "$rest = slice $rest 1", "end"),
        *(r'else if eq $byte "\x22"', "$quoted = not $quoted"),
        "else if $quoted",
        *('else if eq $byte ":"', f"$byte = {_literal(style.colon)}"),
        *('else if eq $byte ","', f"$byte = print {_literal(style.comma)}{' $line' if style.indent else ''}"),
    ]
    if style.indent:
        actions += [
            'else if eq (printf "%s%.1s" $byte $rest) "{}" "[]"',
            *("$byte = print $byte (slice $rest 0 1)", "$rest = slice $rest 1"),
            'else if eq $byte "{" "["',
            *(f"$line = print $line {_literal(style.indent)}", "$byte = print $byte $line"),
            'else if eq $byte "}" "]"',
            *(f"$line = slice $line 0 (len (slice $line {len(style.indent)}))", "$byte = print $line $byte"),
        ]
    return [*actions, "end", "$byte", "end", "end"]
