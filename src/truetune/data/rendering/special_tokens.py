"""Keep a special token that a message spells out from acting as that token."""

import re
from dataclasses import replace
from typing import Any

from truetune.data.rendering.template import Template
from truetune.data.rendering.turns import END_THINK, THINK, split_reasoning
from truetune.data.schemas.rows import Chat, Message
from truetune.data.tokenizers.encoder import BREAK, any_of


class Guard:
    def __init__(self, template: Template) -> None:
        self._template = template
        self.control = any_of(template.encoder.special | (template.role_markers - {THINK, END_THINK}))

    def as_text(self, chat: Chat, typed: set[str]) -> Chat:
        """The chat with its special tokens broken, which are added to `typed`. An answer's `<think>` block acts."""
        messages = [self._message(message, typed) for message in chat.messages]
        return replace(chat, messages=messages, tools=self._value(chat.tools, typed))

    def answer(self, text: str, typed: set[str]) -> str:
        if END_THINK not in text:
            return self._value(text, typed)
        return END_THINK.join(THINK.join(self._value(block.split(THINK), typed)) for block in text.split(END_THINK))

    def _message(self, message: Message, typed: set[str]) -> Message:
        if message["role"] == "assistant" and END_THINK in message["content"]:
            message = split_reasoning(message) if self._template.shows_reasoning else message
            return self._value(message | {"content": ""}, typed) | {"content": self.answer(message["content"], typed)}
        return self._value(message, typed) if len(message) > 2 or self.control.search(message["content"]) else message

    def _value(self, value: Any, typed: set[str]) -> Any:
        def broken(found: re.Match[str]) -> str:
            typed.add(token := found.group())
            return f"{token[0]}{BREAK}{token[1:]}"

        if isinstance(value, str):
            return self.control.sub(broken, value)
        if isinstance(value, dict):
            return {self._value(key, typed): self._value(item, typed) for key, item in value.items()}
        return [self._value(item, typed) for item in value] if isinstance(value, list) else value
