"""What a row means, whatever its file and its columns were."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Cells = dict[str, Any]  # a row as its file has it: the value of each column
Message = dict[str, Any]  # as chat templates take it: role, content, and maybe tool calls or reasoning
Kind = Literal["chats", "preference pairs", "labelled answers", "texts with labels", "text", "tokens"]
WITH_LABELS: Kind = "texts with labels"

_JSON_TYPES = {str: "a string", int: "a number", float: "a number", list: "a list", dict: "an object"}


class RowError(Exception):
    """One row cannot be used. Whoever knows the row's place words it for the user, with `remedy` as a notice's."""

    def __init__(self, text: str, remedy: str = "") -> None:
        super().__init__(text)
        self.remedy = remedy


class BadRow(RowError):
    """The row is malformed. It stops the run, unless `bad_rows` is `skip`."""

    def within(self, prefix: str) -> "BadRow":
        """Return the same error, with the part of the row that it is in before its text."""
        return BadRow(f"{prefix}{self}", self.remedy)


class Dropped(RowError):
    """The row is valid, but cannot be trained on. The text reads on from a count: "3 rows with no answer"."""

    @property
    def reason(self) -> "Reason":
        return Reason(str(self), self.remedy)


class TooLong(RowError):
    """The row is over `max_length` and `too_long` is `error`. It stops the run, whatever `bad_rows` is."""


class Reason(NamedTuple):
    """Why rows are left out, and how to keep them."""

    text: str
    remedy: str = ""


class Unreadable(Exception):
    """An error in a file, after which the next row cannot be found."""

    def __init__(self, line: int, cause: object) -> None:
        super().__init__(str(cause))
        self.line = line


@dataclass(frozen=True)
class Chat:
    """A conversation. With `desirable`, it is a labelled answer."""

    messages: list[Message]
    start: int = 0  # answers before this message are context only
    tools: list[dict[str, Any]] | None = None
    desirable: bool | None = None
    bare_prompt: bool = False  # the prompt came as one string, which may have been rendered already
    variables: str | None = None  # the row's own `chat_template_kwargs`, as JSON
    whole: bool = False  # the row is one list of messages, not a prompt and an answer
    column_reasoning: bool = False  # the last answer's reasoning is from a column that the user did not name
    images: tuple[str | bytes, ...] = ()  # a path or the contents, for each `images.MARK` in the messages
    finished: bool = True  # False: the last answer was cut short, so its turn does not end
    label: str | None = None  # the last answer, where that is one of a set


@dataclass(frozen=True)
class Pair:
    """A preferred chat, and a rejected one."""

    chosen: Chat
    rejected: Chat
    margin: float = 0.0  # by which a reward model should prefer `chosen`


@dataclass(frozen=True)
class Document:
    """Plain text, with no template."""

    text: str
    has_label: bool = field(default=False, compare=False)  # its row could be read as a text with a label


@dataclass(frozen=True)
class Tokens:
    """A row that is tokenized already."""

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


class ClassIndex(int):
    """The number of a dataset's class. Where text is wanted, as for an answer, its name stands for it."""

    text: str

    @classmethod
    def named(cls, index: int, name: str) -> "ClassIndex":
        number = cls(index)
        number.text = name
        return number


def as_written(value: object) -> str:
    """Return a cell's text: a number in its own spelling, and a class by its name."""
    if isinstance(value, WrittenFloat | ClassIndex):
        return value.text
    return str(value)


class Formatted(str):
    """A prompt that `prompt_format` made. It is one message, whatever it looks like."""


def tidy(name: object) -> str:
    """Return a column's name as it is compared: in lower case, with underscores for spaces."""
    return "_".join(str(name).strip("\ufeff").lower().split())


def kind_of(row: Row) -> Kind:
    """Return the row's kind, by which an objective is chosen."""
    if isinstance(row, Chat):
        if row.label is not None:
            return WITH_LABELS
        if row.desirable is None:
            return "chats"
        return "labelled answers"
    if isinstance(row, Pair):
        return "preference pairs"
    if isinstance(row, Document):
        return "text"
    return "tokens"


def describe(value: object) -> str:
    """Name a value's type in JSON's words."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    for kind, name in _JSON_TYPES.items():
        if isinstance(value, kind):
            return name
    return f"of type {type(value).__name__}"
