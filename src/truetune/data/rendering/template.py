"""Run a chat template, unmodified. What it needs and how it ends a turn are learned by trying it."""

import json
import os
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import count, product
from typing import Any

from jinja2.meta import find_undeclared_variables

from truetune.compat import compile_chat_template
from truetune.data.schemas.images import MARK, with_parts
from truetune.data.schemas.messages import NO_CONTENT, REASONING_KEYS, said
from truetune.data.schemas.rows import BadRow, Dropped, Message
from truetune.data.tokenizers.encoder import TextEncoder
from truetune.errors import InputError, first_line
from truetune.notices import Notice

Tools = list[dict[str, Any]] | None
OTHER_TEMPLATE = "take that out of the data, or use another template, such as `chat_template=chatml`"

# Words by which the parts of a probing chat are found in what the template prints.
_ASK = "ProbeAsk7"
_ANSWER = "ProbeAnswer7"
_AGAIN = "ProbeAgain7"
_THOUGHT = "ProbeThought7"
_VALUE = "ProbeValue7"
_GIVEN_BY_THE_CHAT = frozenset({"messages", "tools", "add_generation_prompt"})
_REASONING_SWITCHES = frozenset({"enable_thinking", "thinking"})
_NO_TEXT: dict[str, Message] = {"absent": {}, "empty": {"content": ""}, "null": {"content": None}}


def probe_tool(name: str) -> dict[str, Any]:
    """Return a small tool's schema, to try a template with."""
    parameters = {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "Key"}},
        "required": ["key"],
    }
    return {"type": "function", "function": {"name": name, "description": "Tool", "parameters": parameters}}


def probe_call(name: str, value: str) -> dict[str, Any]:
    """Return a call of `probe_tool`, to try a template with."""
    return {"type": "function", "function": {"name": name, "arguments": {"key": value}}}


_EXCHANGE = [said("user", _ASK), said("assistant", _ANSWER), said("user", _AGAIN)]
_TOOL_EXCHANGE = [_EXCHANGE[0], said("assistant", "") | {"tool_calls": [probe_call("f", _VALUE)]}, said("tool", _AGAIN)]


@dataclass(frozen=True)
class CallStyle:
    """How a template wants its tool calls."""

    text_arguments: bool = False
    ids: bool = False
    no_content: str = "absent"  # what a call with no text has: a key of `_NO_TEXT`
    takes_empty: bool = True


@dataclass(frozen=True)
class Ending:
    """How the text of a finished answer becomes the text that the model must write."""

    surplus: str = ""  # what the template prints after the token that ends the turn
    missing: str = ""  # what it leaves out until another message follows
    notice: Notice | None = None  # where the template has no token that ends a turn


class Template:
    """A tokenizer's chat template with its variables. `now` is the time that it takes for the present."""

    def __init__(self, encoder: TextEncoder, variables: Mapping[str, object], now: datetime) -> None:
        tokenizer = encoder.tokenizer
        self.encoder = encoder
        self._now = now
        self._variables = {**tokenizer.special_tokens_map, "documents": None, "strftime_now": now.strftime, **variables}
        try:
            self._plain = compile_chat_template(tokenizer.get_chat_template())
            self._with_tools = compile_chat_template(tokenizer.get_chat_template(tools=[probe_tool("f")]))
        except Exception as error:
            text = f"The chat template is not valid Jinja: {first_line(error)}."
            raise InputError(text, settings=["chat_template"]) from None
        self._takes_parts = False  # whether content must be a list of parts, and not a string
        exchange = self._try(_EXCHANGE[:2])
        self._takes_parts = _ASK not in exchange or _ANSWER not in exchange
        if _ANSWER not in self._try(_EXCHANGE[:2]):
            text = f"The chat template cannot be used: {self._why_unusable()}."
            raise InputError(text, remedy="Try `chat_template=chatml`.")

    def with_variables(self, variables: Mapping[str, object]) -> "Template":
        try:
            return Template(self.encoder, {**self._variables, **variables}, self._now)
        except InputError:
            raise BadRow("the chat template fails with its `chat_template_kwargs`") from None

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """Return what `apply_chat_template` gives for messages that went through `adapt`."""
        try:
            template = self._with_tools if tools else self._plain
            return template.render(self._variables, messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can fail in any way
            raise Dropped(f"refused by the chat template ({first_line(error):.150})", OTHER_TEMPLATE) from None

    def adapt(self, messages: list[Message], style: CallStyle | None = None) -> list[Message]:
        """Return the messages in the form that this template takes."""
        if any("tool_calls" in message for message in messages):
            messages = _with_calls(messages, style or self._call_style)
        return [self._with_content(_with_reasoning_keys(message)) for message in messages]

    def _with_content(self, message: Message) -> Message:
        text = message.get("content") or ""
        if MARK in text:
            return with_parts(message)
        if self._takes_parts:
            return message | {"content": [{"type": "text", "text": text}]}
        return message

    @cached_property
    def variable_names(self) -> set[str]:
        """The variables that the template reads, and that `chat_template_kwargs` can set."""
        tokenizer = self.encoder.tokenizer
        sources = {tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[probe_tool("f")])}
        names = [find_undeclared_variables(self._plain.environment.parse(source)) for source in sources]
        return set().union(*names) - _GIVEN_BY_THE_CHAT

    def unheeded(self, variables: Mapping[str, object]) -> list[str]:
        """Name the variables that the template never reads, unless the model does as they ask all the same."""
        names = []
        for name, value in variables.items():
            if name in self.variable_names or value is None:
                continue
            if name not in _REASONING_SWITCHES or not self._reasons_as_asked(bool(value), variables):
                names.append(name)
        return names

    def _reasons_as_asked(self, asked: bool, variables: Mapping[str, object]) -> bool:
        """Clients send these switches to any model, and often under each family's name at once."""
        own_switches = self.variable_names & _REASONING_SWITCHES
        if own_switches:
            return all(variables.get(name) == asked for name in own_switches)
        answer_start = self.frame[1]
        opens_reasoning = "<think>" in answer_start and "</think>" not in answer_start
        if opens_reasoning or "reasoning_effort" in self.variable_names:
            return asked
        return not asked or self.shows_reasoning

    @cached_property
    def shows_reasoning(self) -> bool:
        return _THOUGHT in self._try([_EXCHANGE[0], _EXCHANGE[1] | {"reasoning_content": _THOUGHT}])

    @cached_property
    def shows_names(self) -> bool:
        return _VALUE in self._try([_EXCHANGE[0] | {"name": _VALUE}, _EXCHANGE[1]])

    @cached_property
    def role_markers(self) -> set[str]:
        """The added tokens that frame an ordinary chat. Not every tokenizer calls them special."""
        return set(self.encoder.markers.findall(self._try(_EXCHANGE, prompt=True)))

    @cached_property
    def tool_markers(self) -> set[str]:
        """The added tokens that frame a tool call and its result."""
        found = self.encoder.markers.findall(self._try(_TOOL_EXCHANGE, prompt=True, tools=True))
        return {marker for marker in found if marker[0] in "<[" and marker[-1] in ">]"}

    @cached_property
    def frame(self) -> tuple[str, str]:
        """What a lone question is wrapped in."""
        before, _, after = self._try(_EXCHANGE[:1], prompt=True).partition(_ASK)
        return before, after

    @cached_property
    def closing(self) -> str:
        """What follows the words of an answer, through the token that ends its turn."""
        return self._try(_EXCHANGE[:2]).partition(_ANSWER)[2].removesuffix(self.ending.surplus) + self.ending.missing

    @cached_property
    def ending(self) -> Ending:
        markers = self.encoder.markers
        tail = self._try(_EXCHANGE[:2]).partition(_ANSWER)[2]
        found = list(markers.finditer(tail))
        if found:
            # What follows a question too (an EOS after the whole chat, say) is not the answer's to write.
            after_question = self._try(_EXCHANGE[:1]).partition(_ASK)[2]
            shared = len(os.path.commonprefix([tail[::-1], after_question[::-1]]))  # noqa: RUF071
            end = next((marker for marker in found if marker.start() >= len(tail) - shared), found[-1])
            return Ending(surplus=tail[end.end() :])
        blank = tail[len(tail.rstrip()) :]
        if tail.strip():
            text = (
                f"The chat template ends a turn with {tail.strip()!r}, which is not one token of this tokenizer, "
                "so generation will not stop there by itself."
            )
            return Ending(blank, notice=Notice("no_end_token", text, remedy="Add it with `new_tokens`."))
        between = self._try(_EXCHANGE).partition(_ANSWER)[2].partition(_AGAIN)[0]
        marker = markers.search(between)
        if marker:
            return Ending(blank, between[: marker.end()])
        text = "The chat template has no token that ends a turn, so EOS is trained after each answer."
        return Ending(blank, self.encoder.tokenizer.eos_token or "", Notice("no_end_token", text, ("chat_template",)))

    @cached_property
    def call_ending(self) -> Ending:
        """Where the next role's marker ends a turn, a tool call ends in another marker than an answer does."""
        if not self.ending.missing or self.ending.notice:
            return self.ending
        tail = self._try(_TOOL_EXCHANGE[:2], tools=True).partition(_VALUE)[2]
        whole = self._try(_TOOL_EXCHANGE, tools=True).partition(_VALUE)[2]
        between = whole.removeprefix(tail.rstrip()).partition(_AGAIN)[0]
        marker = self.encoder.markers.search(between)
        if marker:
            return Ending(tail[len(tail.rstrip()) :], between[: marker.end()])
        return self.ending

    @cached_property
    def call_closing(self) -> str:
        """What follows the last value of a turn's calls, through the token that ends the turn."""
        calls = said("assistant", "") | {"tool_calls": [probe_call("f", _VALUE)] * 2}  # a lone one may be left open
        tail = self._try([_EXCHANGE[0], calls], tools=True).rpartition(_VALUE)[2]
        return tail.removesuffix(self.call_ending.surplus) + self.call_ending.missing

    @cached_property
    def _call_style(self) -> CallStyle:
        silent = [_TOOL_EXCHANGE[0], _TOOL_EXCHANGE[1] | {NO_CONTENT: True}, _TOOL_EXCHANGE[2]]
        for choices in product((False, True), (False, True), _NO_TEXT):
            style = CallStyle(*choices)
            if self._shows_call(silent, style):
                return replace(style, takes_empty=self._shows_call(_TOOL_EXCHANGE, style))
        return CallStyle(no_content="empty")

    def _shows_call(self, messages: list[Message], style: CallStyle) -> bool:
        text = self._try(messages, tools=True, style=style)
        return _VALUE in text and f"{{'key': '{_VALUE}'}}" not in text  # Python's spelling is not JSON

    def _try(
        self, messages: list[Message], prompt: bool = False, tools: bool = False, style: CallStyle | None = None
    ) -> str:
        try:
            return self.render(self.adapt(messages, style), [probe_tool("f")] if tools else None, prompt)
        except Dropped:
            return ""

    def _why_unusable(self) -> str:
        try:
            self._plain.render(self._variables, messages=_EXCHANGE[:2], tools=None, add_generation_prompt=False)
        except Exception as error:
            return f"it fails on one question and one answer ({first_line(error)})"
        return "it does not print the assistant's answer"


def _with_reasoning_keys(message: Message) -> Message:
    """Each family of templates has its own key for an answer's reasoning."""
    if "reasoning_content" not in message:
        return message
    return message | dict.fromkeys(REASONING_KEYS, message["reasoning_content"])


def _with_calls(messages: list[Message], style: CallStyle) -> list[Message]:
    """Give the calls the template's style, and each result the id of its call where the template needs one."""
    adapted = []
    unanswered: deque[dict[str, Any]] = deque()
    numbers = count(1)
    for message in messages:
        if "tool_calls" in message:
            calls = [_styled_call(call, style, next(numbers)) for call in message["tool_calls"]]
            unanswered = deque(calls)
            message = message | {"tool_calls": calls}
            came_without_content = message.pop(NO_CONTENT, False)
            if not message["content"] and (came_without_content or not style.takes_empty):
                del message["content"]
                message |= _NO_TEXT[style.no_content]
        elif message["role"] == "tool" and unanswered and style.ids:
            message = {"tool_call_id": unanswered.popleft()["id"]} | message
        adapted.append(message)
    return adapted


def _styled_call(call: dict[str, Any], style: CallStyle, number: int) -> dict[str, Any]:
    if style.text_arguments:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        call = call | {"function": call["function"] | {"arguments": arguments}}
    if style.ids:
        call = {"id": f"call{number:05}"} | call
    return call
