"""The Modelfile. Ollama's templates are Go, not Jinja, so one is worked out from what the trained template prints."""

import json
import re
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from truetune.errors import first_line
from truetune.notices import notice

_ROLES = {"S": "system", "U": "user", "A": "assistant"}
_MARK = re.compile(r"truetune(\w)\dmark")


@dataclass(frozen=True)
class _Layout:
    """The fixed text around the messages of a conversation."""

    start: str
    around_system: tuple[str, str] | None
    before_answer: str
    before_question: str
    end: str

    def render(self, roles: str) -> str:
        """Lay out messages of these roles, as the Modelfile's template will."""
        marks = [_mark(role, index) for index, role in enumerate(roles)]
        text = self.start
        if roles[0] == "S" and self.around_system:
            text = marks.pop(0).join(self.around_system)
        for index, mark in enumerate(marks):
            if index % 2:
                text += self.before_answer
            elif index:
                text += self.before_question
            text += mark
        return text + self.end


def modelfile(
    gguf_name: str,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: list[int],
    chat: bool,
    bos_is_added: bool,
    system_prompt: str | None = None,
) -> str:
    """Return a Modelfile's text. The tokenizer's template has `system_prompt` as its default, and so has TEMPLATE."""
    lines = [f"FROM ./{gguf_name}"]
    template = _template(tokenizer, bos_is_added) if chat else "{{ .Prompt }}"
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    if chat and system_prompt:
        if _can_be_quoted(system_prompt):
            lines.append(f'SYSTEM """{system_prompt}"""')
        elif not template:
            notice("modelfile_differs", "A Modelfile cannot quote this system prompt. Send it with each chat.")
    for stop in filter(None, (tokenizer.decode([index]) for index in stop_ids)):
        quote = '"""' if '"' in stop else '"'
        lines.append(f"PARAMETER stop {quote}{stop}{quote}")
    return "\n".join(lines) + "\n"


def _can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes, so a text with these would end early, and the rest would be read as commands."""
    has_control_characters = not text.replace("\n", "").isprintable()
    return not ('"""' in text or text.startswith('"') or text.endswith('"') or has_control_characters)


def _template(tokenizer: PreTrainedTokenizerBase, bos_is_added: bool) -> str | None:
    try:
        return _go_template(_layout(tokenizer), tokenizer.bos_token if bos_is_added else "")
    except Exception as error:  # a template may raise anything
        notice("modelfile_differs", f"The Modelfile has no TEMPLATE, so Ollama will guess one: {first_line(error)}")
        return None


def _layout(tokenizer: PreTrainedTokenizerBase) -> _Layout:
    plain = _gaps(tokenizer, "UAU")
    if plain is None:
        raise ValueError("the chat template does not print each message once and in order.")
    start, before_answer, before_question, end = plain
    with_system = _gaps(tokenizer, "SU")
    around_system = (with_system[0], with_system[1]) if with_system else None
    layout = _Layout(start, around_system, before_answer, before_question, end)
    if around_system is None:
        notice(
            "modelfile_differs",
            "The chat template takes no system message, so the Modelfile's template leaves one out.",
        )
    conversations = ["U", "UAUAU", *(["SU", "SUAUAU"] if around_system else [])]
    if any(layout.render(roles) != _render(tokenizer, roles) for roles in conversations):
        notice(
            "modelfile_differs",
            "The chat template lays out a message by its place in the conversation, which the Modelfile's template "
            "follows only in part. llama.cpp uses the trained template itself.",
        )
    return layout


def _gaps(tokenizer: PreTrainedTokenizerBase, roles: str) -> list[str] | None:
    """The text before, between and after these messages."""
    try:
        parts = _MARK.split(_render(tokenizer, roles))
    except Exception:
        return None
    if "".join(parts[1::2]) == roles:
        return parts[::2]
    return None


def _render(tokenizer: PreTrainedTokenizerBase, roles: str) -> str:
    messages = [{"role": _ROLES[role], "content": _mark(role, index)} for index, role in enumerate(roles)]
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))


def _mark(role: str, index: int) -> str:
    return f"truetune{role}{index}mark"


def _go_template(layout: _Layout, added_bos: str) -> str:
    start = _literal(layout.start.removeprefix(added_bos))
    if layout.around_system:
        before = _literal(layout.around_system[0].removeprefix(added_bos))
        after = _literal(layout.around_system[1])
        start = f"{{{{- if .System }}}}{before}{{{{ .System }}}}{after}\n{{{{- else }}}}{start}{{{{ end }}}}"
    lines = [
        start,
        "{{- $later := false }}{{ range .Messages }}",
        '{{- if eq .Role "user" }}{{ if $later }}' + _literal(layout.before_question) + "{{ end }}",
        "{{- $later = true }}{{ .Content }}",
        '{{- else if eq .Role "assistant" }}' + _literal(layout.before_answer) + "{{ .Content }}",
        "{{- end }}{{ end }}" + _literal(layout.end),
    ]
    return "\n".join(lines)


def _literal(text: str) -> str:
    """As a Go string, so that braces and quotes in it mean nothing to Go or to the Modelfile."""
    if not text:
        return ""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"
