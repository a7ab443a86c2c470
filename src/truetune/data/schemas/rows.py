"""What a row means, whatever its file and its columns were."""

from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]  # as chat templates take it: role, content, and maybe tool calls or reasoning
Kind = Literal["chats", "preference pairs", "labelled answers", "text", "tokens"]


class BadRow(Exception):
    """The row is malformed. It stops the run, unless `bad_rows` is `skip`."""


class Unreadable(Exception):
    """A fault after which the next row cannot be found."""

    def __init__(self, line: int, cause: object) -> None:
        super().__init__(str(cause))
        self.line = line


class Dropped(Exception):
    """The row is valid, but cannot be trained on. The reason reads on from a count: "3 with no answer"."""


def without_advice(reason: str) -> str:
    """A reason for dropping rows may end with a colon, and how to keep them."""
    return reason.rsplit(": ", 1)[0]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    start: int = 0  # answers before this message are context only
    tools: list[dict[str, Any]] | None = None
    desirable: bool | None = None
    bare_prompt: bool = False  # the prompt came as one string, which may have been rendered already
    variables: str | None = None  # the row's own `chat_template_kwargs`, as JSON
    whole: bool = False  # the row is one list of messages, not a prompt and an answer
    column_reasoning: bool = False  # the last answer's reasoning is from a column that the user did not name
    images: tuple[str | bytes, ...] = ()  # a path or the contents, for each `images.MARK` in the messages


@dataclass(frozen=True)
class Pair:
    chosen: Chat
    rejected: Chat
    margin: float = 0.0  # by which a reward model should prefer `chosen`


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    trained: list[bool] | None
    columns: dict[str, list[float]] = field(default_factory=dict)  # a value for each token, for a loss to read


Row = Chat | Pair | Document | Tokens


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that the answer 3.30 is not trained as 3.3."""

    text: str

    @classmethod
    def parse(cls, text: str) -> "WrittenFloat":
        number = cls(text)
        number.text = text
        return number


class Formatted(str):
    """A prompt that `prompt_format` made. It is one message, whatever it looks like."""


def tidy(name: object) -> str:
    """A column's name, as it is compared."""
    return "_".join(str(name).strip("\ufeff").lower().split())


def kind_of(row: Row) -> Kind:
    if isinstance(row, Chat):
        return "chats" if row.desirable is None else "labelled answers"
    if isinstance(row, Pair):
        return "preference pairs"
    return "text" if isinstance(row, Document) else "tokens"


def describe(value: Any) -> str:
    """A value's type, in JSON's words."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    names = {str: "a string", int: "a number", float: "a number", list: "a list", dict: "an object"}
    return next((name for kind, name in names.items() if isinstance(value, kind)), f"of type {type(value).__name__}")
