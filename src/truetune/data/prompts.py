"""A row as a prompt to sample from."""

from dataclasses import dataclass, replace
from typing import Any

from truetune.core.prompting import PromptTokens
from truetune.core.tree import ImageSpan
from truetune.data.rendering.template import Tools
from truetune.data.schemas.images import MARK, with_parts
from truetune.data.schemas.messages import NO_CONTENT
from truetune.data.schemas.prompt_shapes import Question, Reference
from truetune.data.schemas.rows import Chat, Document, Message, Tokens


@dataclass(frozen=True)
class PromptRow:
    """A row's prompt as tokens, with all that a reward function may read of the row."""

    number: int  # from 1, through all the sources; a skipped row keeps its number
    origin: str
    ids: list[int]
    question: Question
    answer: Reference | None  # the row's own
    columns: dict[str, Any]  # the whole row, as it was read
    images: tuple[ImageSpan, ...] = ()  # among `ids`

    @property
    def reference(self) -> str | None:
        return self.answer.text if self.answer else None

    @property
    def accepted_answers(self) -> tuple[str, ...]:
        return self.answer.accepted if self.answer else ()

    @property
    def tokens(self) -> PromptTokens:
        return PromptTokens(self.ids, self.images)

    def asking(self, question: Question, tokens: PromptTokens) -> "PromptRow":
        """Return the same row with another question, which `tokens` encode."""
        return replace(self, question=question, ids=tokens.ids, images=tokens.images)

    @property
    def prompt(self) -> str | list[Message] | list[int]:
        """A string where the row gave one alone, and otherwise its messages or its tokens."""
        question = self.question
        if isinstance(question, Document):
            return question.text
        if isinstance(question, Tokens):
            return question.ids
        if question.bare_prompt and len(question.messages) == 1:
            return question.messages[0]["content"]
        return self.messages

    @property
    def as_given(self) -> str | list[Message] | None:
        """The prompt as a reward function gets it: a system message from elsewhere changes nothing. None for tokens."""
        if isinstance(self.question, Tokens):
            return None
        if isinstance(self.question, Document):
            return self.question.text
        given = self.columns.get("prompt")
        if self.question.bare_prompt or (isinstance(given, str) and given and given in self.last_message):
            return self.last_message
        return self.messages

    @property
    def messages(self) -> list[Message]:
        """The messages as a user would write them. Empty where the prompt is no chat."""
        if not isinstance(self.question, Chat):
            return []
        return [_as_written(message) for message in self.question.messages]

    @property
    def last_message(self) -> str:
        """Its text, for a log. Empty where the prompt is no chat."""
        if not isinstance(self.question, Chat):
            return ""
        return self.question.messages[-1]["content"].replace(MARK, "<image>")

    @property
    def tools(self) -> Tools:
        if not isinstance(self.question, Chat):
            return None
        return self.question.tools


def _as_written(message: Message) -> Message:
    if MARK in message["content"]:
        message = with_parts(message)
    return {key: value for key, value in message.items() if key != NO_CONTENT}
