"""What a chat template prints, as a table that another template language can follow. It is learned by trying chats.

A chat is a row of parts: questions, reasoning, answers, tool calls and their results. The text between two parts
depends on their kinds, and on whether they come after the last question, as reasoning is often kept only there.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, product
from typing import Literal, NamedTuple

from truetune.data.rendering.template import Template, probe_tool
from truetune.data.schemas.messages import said
from truetune.data.schemas.rows import Dropped, Message

Kind = Literal["system", "tools", "user", "reasoning", "answer", "call", "tool", "end"]
Treatment = Literal["as it is", "trimmed", "as JSON"]

_MARK = "truetunemark"
_NAME = f"{_MARK}name"
_ARGUMENTS = {f"{_MARK}key1": f"{_MARK}value1", f"{_MARK}key2": f"{_MARK}value2"}
_TOOLS = [probe_tool(_NAME), probe_tool(f"{_MARK}other")]
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_ROLES = {"S": "system", "U": "user", "T": "tool"}
# Chats to try, a word for each message. An answer has reasoning, text and calls: r, a and c.
_PLAIN_CHATS = ("U", "U a U", "U a U a U", "U ra U")
_CALLS = ("c T", "ac T", "rc T", "rac T", "cc T T")
_TOOL_CHATS = (
    *(f"U {call}{after}" for call, after in product(_CALLS, ("", " a U", " ra U"))),
    *(f"U c T {call}{after}" for call, after in product(_CALLS, ("", " a U"))),
    *("U a U c T", "U c T U", "U c U"),
)
_UNFINISHED_CHATS = ("U a", "U ra", "U c T a", "U c T ra")


class JsonStyle(NamedTuple):
    """How JSON is spaced."""

    comma: str
    colon: str
    indent: str = ""

    def dumps(self, value: object) -> str:
        return json.dumps(value, separators=(self.comma, self.colon), indent=self.indent or None)


_JSON_STYLES = (JsonStyle(", ", ": "), JsonStyle(",", ":"), JsonStyle(",", ": ", "    "), JsonStyle(",", ": ", "  "))


class JsonCall(NamedTuple):
    """A call that is its name, a fixed text, and its arguments as JSON."""

    after_name: str
    style: JsonStyle

    def example(self) -> str:
        return _NAME + self.after_name + self.style.dumps(_ARGUMENTS)


class TaggedCall(NamedTuple):
    """A call that is its name, and then each key and its value among fixed texts."""

    before_key: str
    after_key: str
    after_value: str

    def example(self) -> str:
        pairs = (self.before_key + key + self.after_key + value + self.after_value for key, value in _ARGUMENTS.items())
        return _NAME + "".join(pairs)


class ToolForm(NamedTuple):
    """How tools are listed and called."""

    style: JsonStyle
    between: str
    call: JsonCall | TaggedCall


class Step(NamedTuple):
    """From one part to the next. It `is_current` if the second comes after the last question."""

    before: Kind
    after: Kind
    is_current: bool


class _Part(NamedTuple):
    kind: Kind
    text: str
    is_current: bool
    is_optional: bool = False


@dataclass
class Layout:
    """The fixed text of a chat template.

    Attributes:
        treatments: What is done to the text of each kind of part.
        tools: None if the template has no tools, or has them in a form that this cannot describe.
        heads: All up to the first question, as each part with the text before it. The key says whether the chat has a
            system message, and whether it has tools.
        gaps: The text of each step.
        optional: Whether reasoning, and an answer's text beside a call, are printed: by kind, and by whether current.
        is_exact: False if some chat that was tried does not follow these tables.
    """

    treatments: dict[Kind, Treatment]
    tools: ToolForm | None
    heads: dict[tuple[bool, bool], list[tuple[str, Kind]]] = field(default_factory=dict)
    gaps: dict[Step, str] = field(default_factory=dict)
    optional: dict[tuple[Kind, bool], bool] = field(default_factory=dict)
    is_exact: bool = True

    @property
    def ending(self) -> str:
        """What follows the last question."""
        return self.gaps[Step("user", "end", True)]

    @property
    def before_call(self) -> str:
        """What is between an answer's start and the name of the tool that it calls."""
        return self.gaps.get(Step("user", "call", True), "")

    def reasoning_tags(self) -> tuple[str, str]:
        """Return the tags around reasoning: the template's own, or else the usual ones."""
        before = _TAG.findall(self.gaps.get(Step("user", "reasoning", True), ""))
        after = _TAG.findall(self.gaps.get(Step("reasoning", "answer", True), ""))
        if before and after:
            return before[-1], after[0]
        return "<think>", "</think>"


def learn_layout(template: Template, with_tools: bool = True) -> Layout:
    """Describe a template. Raises `ValueError` if it does not print each message once and in order."""
    layout = Layout(_treatments(template), _tool_form(template) if with_tools else None)
    learner = _Learner(template, layout)
    if not all(learner.learn(chat) for chat in _PLAIN_CHATS[:2]):
        raise ValueError("the chat template does not print each message once and in order.")
    if layout.tools and not learner.learn("U c T", with_tools=True):
        return learn_layout(template, with_tools=False)
    for system in ("", "S "):
        for chat in _PLAIN_CHATS:
            learner.learn(system + chat)
        for chat in (*_PLAIN_CHATS, *_TOOL_CHATS) if layout.tools else ():
            learner.learn(system + chat, with_tools=True)
    for chat in _UNFINISHED_CHATS:
        if layout.tools or "c" not in chat:
            learner.learn(chat, with_tools="c" in chat)
    return layout


class _Learner:
    """Fills a layout's tables from what the template prints."""

    def __init__(self, template: Template, layout: Layout) -> None:
        self._template = template
        self._layout = layout
        self._is_strict = True

    def learn(self, chat: str, with_tools: bool = False) -> bool:
        """Try a chat, and return whether all of it was found. One that ends in an answer only fills what is missing."""
        messages, parts = self._spelled_out(chat.split())
        self._is_strict = parts[-1].kind != "answer"
        text = _rendered(self._template, messages, with_tools, prompt=self._is_strict)
        system = [part for part in parts if part.kind == "system"]
        first, *others = parts[len(system) :]
        if not text or any(part.text not in text for part in system):  # the template takes no such chat
            return False
        head, found, rest = text.partition(first.text)
        is_found = bool(found) and self._learn_head(head, system, with_tools) and self._learn_steps(rest, others)
        if self._is_strict and not is_found:
            self._layout.is_exact = False
        return is_found

    def _learn_head(self, text: str, system: list[_Part], with_tools: bool) -> bool:
        parts = list(system)
        form = self._layout.tools
        if form and with_tools:
            parts.append(_Part("tools", form.between.join(map(form.style.dumps, _TOOLS)), False))
        if any(part.text not in text for part in parts):
            return False
        head: list[tuple[str, Kind]] = []
        for part in sorted(parts, key=lambda part: text.index(part.text)):
            before, _, text = text.partition(part.text)
            head.append((before, part.kind))
        head.append((text, "user"))
        if any(_MARK in before for before, _ in head):
            return False
        self._note(self._layout.heads.setdefault((bool(system), with_tools), head) == head)
        return True

    def _learn_steps(self, text: str, parts: list[_Part]) -> bool:
        last: Kind = "user"
        gaps = []
        for part in parts:
            gap, found, rest = text.partition(part.text)
            if part.is_optional:
                self._note(self._layout.optional.setdefault((part.kind, part.is_current), bool(found)) == bool(found))
            elif not found:
                return False
            if found:
                gaps.append((Step(last, part.kind, part.is_current), gap))
                last = part.kind
                text = rest
        if self._is_strict:
            gaps.append((Step(last, "end", True), text))
        if any(_MARK in gap for _, gap in gaps):
            return False
        for step, gap in gaps:
            self._note(self._layout.gaps.setdefault(step, gap) == gap)
        return True

    def _note(self, agrees: bool) -> None:
        if self._is_strict and not agrees:
            self._layout.is_exact = False

    def _spelled_out(self, words: list[str]) -> tuple[list[Message], list[_Part]]:
        marks = (f"{_MARK}{number}x" for number in count())
        last_question = max(index for index, word in enumerate(words) if word == "U")
        messages = [_message(word, marks) for word in words]
        parts = [part for at, each in enumerate(messages) for part in self._parts(each, at > last_question)]
        return messages, parts

    def _parts(self, message: Message, is_current: bool) -> Iterator[_Part]:
        calls = message.get("tool_calls", ())
        kind: Kind = "answer" if message["role"] == "assistant" else message["role"]
        if "reasoning_content" in message:
            yield _Part("reasoning", message["reasoning_content"], is_current, is_optional=True)
        if self._layout.treatments[kind] == "as JSON":
            yield _Part(kind, json.dumps(message["content"]), is_current)
        elif message["content"]:
            yield _Part(kind, message["content"], is_current, is_optional=bool(calls))
        for _ in calls:
            assert self._layout.tools is not None
            yield _Part("call", self._layout.tools.call.example(), is_current)


def _message(word: str, marks: Iterator[str]) -> Message:
    if word in _ROLES:
        return said(_ROLES[word], next(marks))
    message = said("assistant", next(marks) if "a" in word else "")
    if "r" in word:
        message["reasoning_content"] = next(marks)
    if "c" in word:
        call = {"type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
        message["tool_calls"] = [call] * word.count("c")
    return message


def _rendered(template: Template, messages: list[Message], with_tools: bool, prompt: bool = True) -> str:
    with suppress(Dropped):
        return template.render(template.adapt(messages), _TOOLS if with_tools else None, prompt)
    return ""


def _treatments(template: Template) -> dict[Kind, Treatment]:
    """Give one part at a time white space around it, and a quote within."""
    padded = f'\n\n\n{_MARK}"\n\n\n'
    question = said("user", "a")
    call = _message("c", iter(()))
    chats: dict[Kind, list[Message]] = {
        "system": [said("system", padded), question],
        "user": [said("user", padded)],
        "answer": [question, said("assistant", padded), question],
        "reasoning": [question, call | {"reasoning_content": padded}, said("tool", "a")],
        "tool": [question, call, said("tool", padded)],
    }
    treatments: dict[Kind, Treatment] = {}
    for kind, messages in chats.items():
        text = _rendered(template, messages, with_tools=kind in ("reasoning", "tool"))
        treatments[kind] = "as it is"
        if json.dumps(padded) in text:
            treatments[kind] = "as JSON"
        elif padded.strip() in text and padded.strip() + "\n\n\n" not in text:
            treatments[kind] = "trimmed"
    return treatments


def _tool_form(template: Template) -> ToolForm | None:
    text = _rendered(template, [said("user", "a"), _message("c", iter(())), said("tool", "a")], with_tools=True)
    for style in _JSON_STYLES:
        first, second = (re.escape(style.dumps(tool)) for tool in _TOOLS)
        listed = re.search(f"{first}(.*?){second}.*?{_NAME}(.*)", text, re.DOTALL)
        call = _call_form(listed[2]) if listed else None
        if listed and call:
            return ToolForm(style, listed[1], call)
    return None


def _call_form(after_name: str) -> JsonCall | TaggedCall | None:
    for style in _JSON_STYLES:
        between, found, _ = after_name.partition(style.dumps(_ARGUMENTS))
        if found:
            return JsonCall(between, style)
    words = [word for pair in _ARGUMENTS.items() for word in pair]
    gaps = re.match("".join(f"(.*?){word}" for word in words), after_name, re.DOTALL)
    if gaps is None:
        return None
    to_first_key, after_key, to_second_key, _ = gaps.groups()
    before_key = os.path.commonprefix([to_first_key[::-1], to_second_key[::-1]])[::-1]  # noqa: RUF071
    call = TaggedCall(before_key, after_key, to_second_key.removesuffix(before_key))
    if (_NAME + after_name).startswith(call.example()):
        return call
    return None
