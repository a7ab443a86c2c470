"""Grammars for answers, which llguidance enforces: JSON schemas, patterns, and tool calls as a template writes them.

They are written in llguidance's dialect of Lark. A model may reason freely before the part that is constrained.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from truetune.data.rendering.template import Template
from truetune.data.rendering.turns import END_THINK, THINK
from truetune.errors import InputError, first_line, require
from truetune.inference.argument_types import Schema
from truetune.inference.call_layout import CallLayout, KeyedArguments, learn_layout
from truetune.inference.tool_calls import ResponseParser

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_ANY_TEXT = "/(?s:.*)/"
_GAP = r"/[ \n]{1,4}/?"
# Bounded, since a model that is pushed off its own words tends to write blanks for ever.
_JSON_BLANKS = r"(\x20|\r?\n[\x20\t]{0,32})"
_SINGLE_QUOTED = r"/'([^'\\\x00-\x1f]|\\['\\nrt])*'/"
_SPELLINGS = (json.dumps, repr)
_DESCRIPTIVE_KEYS = {"type", "title", "description", "default", "examples"}
_OBJECT_KEYS = {*_DESCRIPTIVE_KEYS, "properties", "required", "additionalProperties", "$defs", "definitions", "$schema"}
_LONGEST_ERROR = 500


@dataclass(frozen=True)
class AnswerForm:
    """What an answer must be. At most one of the first four is given.

    Attributes:
        tools: The functions that may be called: each has a `name`, and may have `parameters` and `strict`.
        must_call: Whether the answer is calls alone.
        is_strict: Whether a keyword of `schema` that cannot be enforced is an error, and not left to the model.
    """

    schema: Schema | None = None
    regex: str | None = None
    choices: Sequence[str] = ()
    grammar: str | None = None  # in Lark or GBNF
    tools: Sequence[Mapping[str, Any]] = ()
    must_call: bool = False
    one_call: bool = False
    is_strict: bool = True

    @property
    def shapes_content(self) -> bool:
        return bool(self.choices) or any(part is not None for part in (self.schema, self.regex, self.grammar))


class Matcher:
    """Follows one completion through a grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def failure(self) -> str | None:
        return self._matcher.get_error().partition("\n")[0] or None

    def allowed(self, vocabulary: int) -> Tensor:
        """Return for each id whether it can come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return torch.from_numpy(np.unpackbits(bits, count=vocabulary, bitorder="little").view(np.bool_))

    def follow(self, token: int) -> None:
        self._matcher.consume_token(token)


@dataclass(frozen=True)
class Grammar:
    """A grammar that has been compiled."""

    lark: str
    start: "LLMatcher"
    vocabulary: int

    def forced_places(self, ids: Sequence[int], stop_token_ids: frozenset[int]) -> list[int]:
        """Return the places of the tokens that had no alternative, in a completion that another engine wrote."""
        matcher = self.matcher()
        places = []
        for place, token in enumerate(ids):
            allowed = matcher.allowed(self.vocabulary)
            allowed[list(stop_token_ids)] = False
            if int(allowed.sum()) + matcher.may_end == 1:
                places.append(place)
            matcher.follow(token)
        return places

    def matcher(self) -> Matcher:
        return Matcher(self.start.deep_copy())


class Grammars:
    """Compiles the grammars of one model. `parser` reads what they let it write."""

    def __init__(self, template: Template, parser: ResponseParser, stop_token_ids: frozenset[int]) -> None:
        self._template = template
        self._parser = parser
        self._stops = stop_token_ids

    def compile(self, form: AnswerForm, chat_end: str | None) -> Grammar:
        """Return the grammar of a form. `chat_end` is the end of a chat's prompt, and None for plain text."""
        llguidance = require("llguidance", "serve", "Constrained output")
        rules = _Rules(self._template, self._tokenizer)
        try:
            answer = self._answer(rules, form)
        except (AttributeError, TypeError, RecursionError, UnicodeError) as error:
            raise InputError(f"The schema or grammar is malformed: {first_line(error)}.") from None
        if chat_end is not None:
            answer = f"{self._reasoning(rules, chat_end)} ({answer})"
        lark = "\n".join([f"start: {answer}", *rules.lines])
        lark = lark.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
        start = llguidance.LLMatcher(self._tokenizer, lark, log_level=0)
        if start.is_error():
            cause = start.get_error().partition("\n")[0][:_LONGEST_ERROR].rstrip(".")
            raise InputError(f"The schema or grammar cannot be enforced: {cause}.")
        return Grammar(lark, start, self._tokenizer.vocab_size)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        try:
            return from_tokenizer(self._template.encoder.tokenizer, eos_token=sorted(self._stops) or None)
        except ValueError as error:
            raise InputError(f"This model's tokenizer cannot follow a grammar: {first_line(error)}.") from None

    @cached_property
    def _layout(self) -> CallLayout:
        return learn_layout(self._template, self._stops)

    def _reasoning(self, rules: "_Rules", chat_end: str) -> str:
        marks = self._parser.reasoning
        if chat_end.rstrip().endswith(THINK):
            return f"{rules.text_through(END_THINK)} {_GAP}"
        if marks.opening:
            return f"({rules.literal(marks.opening)} {rules.text_through(marks.closing)})?"
        if self._template.shows_reasoning and not chat_end.rstrip().endswith(END_THINK):
            return f"({_GAP} {rules.literal(THINK)} {rules.text_through(END_THINK)} {_GAP})?"
        return ""

    def _answer(self, rules: "_Rules", form: AnswerForm) -> str:
        if not form.tools:
            return self._content(rules, form)
        lead = self._layout.lead
        rest = self._calls_after_lead(rules, form)
        calls = f"{rules.literal(lead)} {rest}"
        if form.must_call:
            return f"{_GAP} {calls}"
        if form.shapes_content:
            return f"{self._content(rules, form)} | {_GAP} {calls}"
        opening = self._parser.opening
        if opening == "{":  # no mark tells a call from a brace in prose
            return f"/[^{{](?s:.*)/ | {calls}"
        text = f"{rules.literal(self._parser.reasoning.answer_opening)} {_ANY_TEXT}"
        return f"{text} | {rules.text_through(opening)} {rules.literal(lead.removeprefix(opening))} {rest}"

    def _content(self, rules: "_Rules", form: AnswerForm) -> str:
        from llguidance import regex_to_lark
        from llguidance.gbnf_to_lark import any_to_lark

        if form.schema is not None:
            content = rules.json(form.schema, form.is_strict)
        elif form.regex is not None:
            content = f"/{regex_to_lark(form.regex, '')}/"
        elif form.choices:
            content = " | ".join(map(rules.literal, form.choices))
        else:
            try:
                content = rules.named(f"%lark {{\n{any_to_lark(form.grammar or '')}\n}}")
            except Exception as error:  # the GBNF reader has no class of its own for all its errors
                raise InputError(f"The grammar is neither Lark nor GBNF: {first_line(error)}.") from None
        return f"{rules.literal(self._parser.reasoning.answer_opening)} ({content})"

    def _calls_after_lead(self, rules: "_Rules", form: AnswerForm) -> str:
        layout = self._layout
        call = rules.named(" | ".join(self._call(rules, tool) for tool in form.tools))
        if form.one_call or layout.between is None:
            return f"{call} {rules.literal(layout.tail)}"
        return f"{call} ({rules.literal(layout.between)} {call})* {rules.literal(layout.tail)}"

    def _call(self, rules: "_Rules", tool: Mapping[str, Any]) -> str:
        layout = self._layout
        is_strict = bool(tool.get("strict"))
        parameters = tool.get("parameters") or {"properties": {}}
        if not isinstance(parameters, dict) or not isinstance(parameters.get("properties", {}), dict):
            raise InputError(f"The parameters of the tool {tool['name']!r:.80} are no JSON schema.")
        name = rules.literal(tool["name"])
        if isinstance(layout.arguments, KeyedArguments):
            if is_strict and parameters.keys() - _OBJECT_KEYS:
                raise _not_enforced(parameters.keys() - _OBJECT_KEYS)
            return f"{name} {_keyed(rules, layout.arguments, layout.closing, parameters, is_strict)}"
        # A tool takes no arguments but those that it names, unless its schema says so.
        closed = {"type": "object", "additionalProperties": "properties" not in parameters} | parameters
        return (
            f"{name} {rules.literal(layout.arguments)} {rules.json(closed, is_strict)} {rules.literal(layout.closing)}"
        )


def _keyed(rules: "_Rules", marks: KeyedArguments, closing: str, parameters: Schema, is_strict: bool) -> str:
    """Return the rule for arguments that are written key by key, in their schema's order."""
    definitions: Schema = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
    from_first = rules.literal(marks.without_any)  # where no argument has been written yet
    from_later = rules.literal(closing)
    for key, schema in reversed(parameters.get("properties", {}).items()):
        own = schema if isinstance(schema, dict) else {}
        value = _keyed_value(rules, marks, own, definitions, is_strict)
        pair = rules.named(f"{rules.literal(key + marks.before_value)} {value}")
        first = [f"{rules.literal(marks.before_first)} {pair} {from_later}"]
        later = [f"{rules.literal(marks.before_later)} {pair} {from_later}"]
        if key not in (parameters.get("required") or ()):
            first.append(from_first)
            later.append(from_later)
        from_first = rules.named(" | ".join(first))
        from_later = rules.named(" | ".join(later))
    return from_first


def _keyed_value(rules: "_Rules", marks: KeyedArguments, schema: Schema, definitions: Schema, is_strict: bool) -> str:
    """Return a value with its closing tag. Between tags a string stands bare, and in Python it has either quote."""
    reference = str(schema.get("$ref", "")).split("/")
    if len(reference) == 3:
        schema = definitions.get(reference[1], {}).get(reference[2], schema)
    if isinstance(schema.get("anyOf"), list):
        options = [each if isinstance(each, dict) else {} for each in schema["anyOf"]]
        return f"({' | '.join(_keyed_value(rules, marks, each, definitions, is_strict) for each in options)})"
    after = rules.literal(marks.after_value)
    values = [True, False] if schema.get("type") == "boolean" else schema.get("enum")
    if "const" in schema:
        values = [schema["const"]]
    if isinstance(values, list) and values:
        spellings = (str,) if marks.after_value and all(isinstance(value, str) for value in values) else _SPELLINGS
        texts = dict.fromkeys(spell(value) for value in values for spell in spellings)
        return f"({' | '.join(map(rules.literal, texts))}) {after}"
    is_string = "string" in str(schema.get("type", "string"))
    keywords = schema.keys() - _DESCRIPTIVE_KEYS
    if is_string and marks.after_value:
        if is_strict and keywords:
            raise _not_enforced(keywords)
        return rules.text_through(marks.after_value)
    as_json = rules.json(schema | definitions, is_strict)
    if is_string and not keywords:
        return f"({as_json} | {_SINGLE_QUOTED})"
    return f"{as_json} {after}"


def _not_enforced(keywords: set[str]) -> InputError:
    return InputError(f"strict: {', '.join(sorted(keywords))} cannot be enforced in this model's form of tool call.")


class _Rules:
    """The rules of one grammar, while it is written. Each method returns an expression."""

    def __init__(self, template: Template, tokenizer: "LLTokenizer") -> None:
        self.lines: list[str] = []
        self._encoder = template.encoder
        self._tokenizer = tokenizer

    def named(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self.lines)}"
        self.lines.append(f"{name}{options}: {expression}")
        return name

    def json(self, schema: Schema, is_strict: bool) -> str:
        options = {"whitespace_pattern": _JSON_BLANKS, "lenient": not is_strict, "coerce_one_of": not is_strict}
        return self.named(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def literal(self, text: str) -> str:
        """Match `text`. To llguidance a special token is no text, so those are named by id."""
        parts = []
        at = 0
        for marker in self._special_markers(text):
            if marker.start() > at:
                parts.append(_quoted(text[at : marker.start()]))
            parts.append(f"<[{self._encoder.marker_ids[marker.group()]}]>")
            at = marker.end()
        if text[at:] or not parts:
            parts.append(_quoted(text[at:]))
        return " ".join(parts)

    def text_through(self, end: str) -> str:
        """Match any text, and then the first `end`."""
        markers = self._special_markers(end)
        if markers:
            return f"{_ANY_TEXT} {self.literal(end[markers[0].start() :])}"
        return self.named(f"{_ANY_TEXT} {_quoted(end)}", "[lazy]")

    def _special_markers(self, text: str) -> list[re.Match[str]]:
        found = self._encoder.markers.finditer(text)
        return [each for each in found if self._tokenizer.is_special_token(self._encoder.marker_ids[each.group()])]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
