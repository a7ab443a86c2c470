"""Keep a special token that a message spells out from acting as that token.

A message's words may name the template's other marks, as a system message that asks for `<think>` does. Inside a
tool's arguments, its result or a block of reasoning, those would end what they are in, so there they are text too.
"""

import re
from dataclasses import replace
from typing import Any

from truetune.data.rendering.template import Template
from truetune.data.rendering.turns import END_THINK, THINK, split_reasoning
from truetune.data.schemas.rows import Chat, Message
from truetune.data.tokenizers.encoder import BREAK, any_of

_THINKING = {THINK, END_THINK}
_THINKING_MARK = re.compile(f"({THINK}|{END_THINK})")


class Guard:
    """Breaks typed marks, so that neither the template nor the tokenizer finds them. `TextEncoder` mends them."""

    def __init__(self, template: Template) -> None:
        self._template = template
        control = template.encoder.special | (template.role_markers - _THINKING)
        self.control = any_of(control)
        self._in_reasoning = any_of(control | {END_THINK})
        self._in_tools = any_of(control | _THINKING | template.tool_markers)

    def as_text(self, chat: Chat, typed: set[str]) -> Chat:
        """Return the chat with its marks broken, which are added to `typed`. An answer's `<think>` block acts."""
        messages = [self._message(message, typed) for message in chat.messages]
        return replace(chat, messages=messages, tools=_broken(chat.tools, self.control, typed))

    def answer(self, text: str, typed: set[str], has_reasoned: bool = False) -> str:
        """Return an answer's words, in which only the marks around a block of reasoning act.

        A first `</think>` needs no `<think>`, since some templates open the block, unless the answer `has_reasoned`.
        """
        if END_THINK not in text:
            opening = THINK if text.startswith(THINK) and not has_reasoned else ""
            return opening + _broken(text.removeprefix(opening), self.control, typed)
        is_open = not has_reasoned
        pieces = []
        for piece in _THINKING_MARK.split(text):
            if piece == THINK or (piece == END_THINK and is_open):
                is_open = piece == THINK
                pieces.append(piece)
            else:
                pieces.append(_broken(piece, self._in_reasoning, typed))
        return "".join(pieces)

    def _message(self, message: Message, typed: set[str]) -> Message:
        if message["role"] == "tool":
            return _broken(message, self._in_tools, typed)
        if message["role"] != "assistant":
            return _broken(message, self.control, typed)
        has_reasoned = "reasoning_content" in message
        if END_THINK in message["content"] and self._template.shows_reasoning:
            whole = message["content"]
            message = split_reasoning(message)
            has_reasoned = has_reasoned or message["content"] != whole
        marks = {"tool_calls": self._in_tools, "reasoning_content": self._in_reasoning}
        guarded = {}
        for key, value in message.items():
            if key == "content":
                guarded[key] = self.answer(value, typed, has_reasoned)
            else:
                guarded[key] = _broken(value, marks.get(key, self.control), typed)
        return guarded


def _broken(value: object, marks: re.Pattern[str], typed: set[str]) -> Any:
    """Return `value` with each of `marks` broken, in all its strings."""

    def broken(found: re.Match[str]) -> str:
        mark = found.group()
        typed.add(mark)
        return f"{mark[0]}{BREAK}{mark[1:]}"

    if isinstance(value, str):
        return marks.sub(broken, value)
    if isinstance(value, dict):
        return {_broken(key, marks, typed): _broken(item, marks, typed) for key, item in value.items()}
    if isinstance(value, list):
        return [_broken(item, marks, typed) for item in value]
    return value
