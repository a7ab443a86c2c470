"""A completion's text as an assistant's message. How calls are written is learned from the chat template."""

import ast
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from truetune.data.rendering.template import Template, Tools, probe_tool
from truetune.data.rendering.turns import Turns
from truetune.data.schemas.messages import said
from truetune.data.schemas.rows import Dropped, Message
from truetune.inference.argument_types import Schema, retyped_argument, typed_argument
from truetune.inference.reasoning import ReasoningMarks

_NAME = "probe_name"
_KEY = "probe_a"
_VALUE = "ProbeValue"
_OTHER_KEY = "probe_b"
_NUMBER = 7171
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_MARK = re.compile(rf"{_TAG.pattern}|\w+|\S")
_SPARE_CHARACTERS = 8  # that a model may put before a call, beyond those of its template
_MALFORMED = (ValueError, SyntaxError, TypeError, RecursionError)


class Call(NamedTuple):
    """A call of a tool that the model wrote."""

    name: str
    arguments: dict[str, Any]


class Reader(Protocol):
    """Reads one form of call."""

    @property
    def start(self) -> re.Pattern[str]:
        """Where a call's own text begins, after any marks."""

    def read(self, start: re.Match[str], schemas: dict[str, Schema]) -> tuple[list[Call], int]:
        """Return the calls that begin there, and where they end. Raise one of `_MALFORMED` if there is none."""


class ResponseParser:
    """Reads calls as JSON, as tagged keys and values, or as Python. `reads_calls` is False for any other template."""

    def __init__(self, template: Template) -> None:
        self.reasoning = ReasoningMarks(template)
        self._form = _learn_form(template)

    @property
    def reads_calls(self) -> bool:
        return self._form is not None

    @property
    def opening(self) -> str:
        """What the first call starts with."""
        return self._form.opening if self._form else ""

    def parse(self, text: str, tools: Tools = None, prompt_end: str = "") -> Message:
        """Return the message in a completion, which is given without its stop token."""
        split = self.reasoning.split(text, prompt_end)
        if split.reasoning is None:
            answer = split.answer
        else:
            answer = split.answer.lstrip()
        content, calls = self.split_calls(answer, tools)
        message = said("assistant", content)
        if split.reasoning and split.reasoning.strip():
            message["reasoning_content"] = split.reasoning.strip()
        if calls:
            message["tool_calls"] = [{"type": "function", "function": call._asdict()} for call in calls]
        return message

    def split_calls(self, answer: str, tools: Tools) -> tuple[str, list[Call]]:
        """Return the text around an answer's calls, and the calls. One that is cut or malformed stays text."""
        if self._form is None:
            return answer, []
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools or ()}
        pieces = []
        calls = []
        text_start = 0
        at = answer.find(self.opening)
        while at >= 0:
            found, end = self._form.calls_at(answer, at, schemas)
            if found:
                pieces.append(answer[text_start:at])
                calls += found
                text_start = end
            elif self.opening == "{":  # any later one may lie within this JSON
                break
            at = answer.find(self.opening, max(end, at + 1))
        if not calls:
            return answer, []
        first, *others = [*pieces, answer[text_start:]]
        return "\n".join(filter(None, [first.rstrip(), *map(str.strip, others)])), calls


@dataclass(frozen=True)
class _Form:
    """How one template writes calls."""

    opening: str
    reader: Reader
    longest_lead: int  # from the opening to the reader's start
    between: re.Pattern[str]  # two calls
    closing: re.Pattern[str]  # after the last

    def calls_at(self, text: str, at: int, schemas: dict[str, Schema]) -> tuple[list[Call], int]:
        """Return the unbroken run of calls that opens at `at`, and where its closing marks end."""
        start = self.reader.start.search(text, at)
        if start is None or start.start() - at > self.longest_lead or self.opening in text[at + 1 : start.start()]:
            return [], at
        calls: list[Call] = []
        end = at
        while start:
            try:
                found, found_end = _checked_read(self.reader, start, schemas)
            except _MALFORMED:
                break
            calls += found
            end = found_end
            start = self.reader.start.search(text, end)
            if start and not self.between.fullmatch(text, end, start.start()):
                break
        closing = self.closing.match(text, end)
        return calls, closing.end() if closing else end


def _checked_read(reader: Reader, start: re.Match[str], schemas: dict[str, Schema]) -> tuple[list[Call], int]:
    calls, end = reader.read(start, schemas)
    json.dumps(calls, allow_nan=False)
    if not calls or not all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in calls):
        raise ValueError("it is no call")
    return [_retyped(call, schemas.get(call.name) or {}) for call in calls], end


def _retyped(call: Call, parameters: Schema) -> Call:
    arguments = {name: retyped_argument(value, name, parameters) for name, value in call.arguments.items()}
    return Call(call.name, arguments)


def printed_calls(template: Template, calls: Sequence[Call]) -> str:
    """Return a turn of calls as the model is to write it, after any reasoning. It is empty if the template cannot."""
    calling = said("assistant", "") | {"tool_calls": [{"type": "function", "function": c._asdict()} for c in calls]}
    usual_start = _printed(template, said("assistant", _VALUE)).partition(_VALUE)[0]
    return _printed(template, calling).removeprefix(usual_start).lstrip()


def _learn_form(template: Template) -> _Form | None:
    """Have the template print a known call, and take the first reader that gets it back."""
    probe = Call(_NAME, {_KEY: _VALUE, _OTHER_KEY: _NUMBER})
    shown = printed_calls(template, [probe])
    if _NAME not in shown:
        return None
    opening = shown.partition(_NAME)[0]
    tag = _TAG.match(opening)
    if tag:
        opening = tag.group()
    elif opening.startswith("{"):
        opening = "{"
    for reader in _readers(shown, opening):
        start = reader.start.search(shown)
        if start is None:
            continue
        with suppress(*_MALFORMED):
            calls, end = _checked_read(reader, start, {})
            if calls == [probe]:
                return _form(opening, reader, shown[: start.start()], shown[end:])
    return None


def _form(opening: str, reader: Reader, lead: str, tail: str) -> _Form:
    marks = sorted({*_MARK.findall(lead + " " + tail), ",", ";"}, key=len, reverse=True)
    between = re.compile(rf"(?>\s|{'|'.join(map(re.escape, marks))})*")
    closing = re.compile("".join(rf"(?:\s*{re.escape(mark)})?" for mark in _MARK.findall(tail)))
    return _Form(opening, reader, len(lead) + _SPARE_CHARACTERS, between, closing)


def _printed(template: Template, answer: Message) -> str:
    for tools in ([probe_tool(_NAME)], None):  # some templates print calls, and leave the tools to a system message
        with suppress(Dropped):
            return Turns(template).texts([said("user", "Hello"), answer], tools)[1]
    return ""


def _readers(shown: str, opening: str) -> Iterator[Reader]:
    yield _JsonObjects(is_marked=opening != "{")
    if _TAG.fullmatch(opening):
        yield _PythonCalls()
    before, _, after = shown.rpartition(_NAME)
    lead = before[max(before.rfind("<"), before.rfind("["), 0) :]
    name = re.compile(re.escape(lead) + r"([\w.-]+)")
    yield _NamedJson(name)
    marks = re.fullmatch(f"(.*){_KEY}(.*){_VALUE}(.*){_OTHER_KEY}(.*){_NUMBER}(.*)", after, re.DOTALL)
    if marks is None:
        return
    to_key, to_value, between, _, tail = marks.groups()
    after_value = os.path.commonprefix([between, tail])  # noqa: RUF071
    tag = _TAG.search(after_value)
    if tag is None or "<" not in to_key:
        return
    key_start = to_key[to_key.rfind("<") :]
    value_end = after_value[: tag.end()]
    last_tag = _TAG.search(tail.removeprefix(value_end))
    pair = rf"{re.escape(key_start)}([^<>\n]+?){re.escape(to_value)}(.*?){re.escape(value_end)}(?=\s*(?:[<\[]|$))"
    yield _TaggedValues(name, key_start, re.compile(pair, re.DOTALL), last_tag.group() if last_tag else "")


@dataclass(frozen=True)
class _JsonObjects:
    """`{"name": ..., "arguments": {...}}`. With no mark before it, a name alone is just JSON."""

    is_marked: bool
    start = re.compile(r"\{")

    def read(self, start: re.Match[str], schemas: dict[str, Schema]) -> tuple[list[Call], int]:
        found, end = json.JSONDecoder().raw_decode(start.string, start.start())
        if self.is_marked and found.keys() == {"name"}:
            return [Call(found["name"], {})], end
        arguments = [found[key] for key in ("arguments", "parameters", "args") if key in found]
        return [Call(found.get("name"), given) for given in arguments[:1]], end


class _PythonCalls:
    """`name(key=value)`, in a list or a line each, between two tags."""

    start = re.compile(r"(?<![\w.])[A-Za-z_][\w.]*\(")
    _END = re.compile(r"\)(?=\s*\]?\s*(?:<|\[[A-Z_]+\]|$))")

    def read(self, start: re.Match[str], schemas: dict[str, Schema]) -> tuple[list[Call], int]:
        for end in self._END.finditer(start.string, start.start()):
            with suppress(SyntaxError):  # that bracket lies within a string
                lines = ast.parse(start.string[start.start() : end.end()]).body
                return [self._call(node) for line in lines for node in self._listed(line)], end.end()
        raise ValueError("the call is cut")

    @staticmethod
    def _listed(line: ast.stmt) -> list[ast.expr]:
        if not isinstance(line, ast.Expr):
            raise ValueError("it is a statement")
        if isinstance(line.value, ast.Tuple):
            return line.value.elts
        return [line.value]

    @staticmethod
    def _call(node: ast.expr) -> Call:
        if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
            raise ValueError("its arguments have no names")
        arguments = {}
        for keyword in node.keywords:
            try:
                arguments[str(keyword.arg)] = ast.literal_eval(keyword.value)
            except ValueError:  # some templates print values as JSON
                arguments[str(keyword.arg)] = json.loads(ast.unparse(keyword.value))
        return Call(ast.unparse(node.func), arguments)


@dataclass(frozen=True)
class _NamedJson:
    """A mark with the name, and then the arguments as JSON."""

    start: re.Pattern[str]

    def read(self, start: re.Match[str], schemas: dict[str, Schema]) -> tuple[list[Call], int]:
        brace = start.string.index("{", start.end())
        if self.start.search(start.string, start.end(), brace):
            raise ValueError("those are the next call's arguments")
        arguments, end = json.JSONDecoder().raw_decode(start.string, brace)
        return [Call(start[1], arguments)], end


@dataclass(frozen=True)
class _TaggedValues:
    """A mark with the name, and then each key and its value between tags."""

    start: re.Pattern[str]
    key_start: str
    pair: re.Pattern[str]
    closing: str

    def read(self, start: re.Match[str], schemas: dict[str, Schema]) -> tuple[list[Call], int]:
        text = start.string
        name = start[1]
        arguments = {}
        at = start.end()
        while (key := text.find(self.key_start, at)) >= 0 and not self._ends_before(text, at, key):
            pair = self.pair.match(text, key)
            if pair is None:
                raise ValueError("the call is cut")
            arguments[pair[1]] = typed_argument(pair[2], pair[1], schemas.get(name) or {})
            at = pair.end()
        closing = text.index(self.closing, at)
        if self.start.search(text, at, closing):
            raise ValueError("that is the next call's end")
        return [Call(name, arguments)], closing + len(self.closing)

    def _ends_before(self, text: str, at: int, key: int) -> bool:
        is_closed = bool(self.closing) and self.closing in text[at:key]
        return is_closed or bool(self.start.search(text, at, key))
