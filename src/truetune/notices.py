"""Notices: records of what a run drops, cuts, guesses or slows, sent through the logger "truetune".

A notice's remedy names settings in backticks, as `max_length` or `precision=fp16`. Each front end words those in its
own terms: the command line as flags, Python as keywords, the report as lines of run.yaml, the page as its controls.
"""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NotRequired, TypedDict

from truetune.urls import with_urls

LOGGER = logging.getLogger("truetune")

# Takes a setting's name, and the value that is advised, if one is.
Wording = Callable[[str, str | None], str]

_MENTION = re.compile(r"`(?P<name>[a-z][a-z0-9_]*)(?:=(?P<value>[^`]*))?`")
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e-?\d+)?")
_PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
_FLAGS_VARIABLE = "TRUETUNE_COMMAND_LINE"  # in the environment, so that workers inherit it


def as_flag(name: str, value: str | None) -> str:
    """Word a setting for the command line: `--precision fp16`."""
    if value is None or value == "true":
        return f"--{name}"
    return f"--{name} {value}"


def as_keyword(name: str, value: str | None) -> str:
    """Word a setting for Python: `precision="fp16"`."""
    if value is None:
        return name
    if value in _PYTHON_CONSTANTS:
        return f"{name}={_PYTHON_CONSTANTS[value]}"
    if _NUMBER.fullmatch(value):
        return f"{name}={value}"
    return f'{name}="{value}"'


def as_yaml(name: str, value: str | None) -> str:
    """Word a setting as a line of run.yaml: `precision: fp16`."""
    if value is None:
        return name
    return f"“{name}: {value}”"


def current_wording() -> Wording:
    """Return flags under the command line, and keywords elsewhere."""
    if os.environ.get(_FLAGS_VARIABLE):
        return as_flag
    return as_keyword


@contextmanager
def worded_as_flags(flags: bool = True) -> Iterator[None]:
    """Word remedies as flags inside the block, or else as keywords, here and in the processes that it starts."""
    before = os.environ.get(_FLAGS_VARIABLE, "")
    os.environ[_FLAGS_VARIABLE] = "1" if flags else ""
    try:
        yield
    finally:
        os.environ[_FLAGS_VARIABLE] = before


class StoredNotice(TypedDict):
    """A notice as JSON holds it."""

    code: str
    text: str
    settings: NotRequired[list[str]]
    remedy: NotRequired[str]


@dataclass(frozen=True)
class Notice:
    """One thing that the user should know.

    Attributes:
        code: A stable name for this kind of notice. Programs match on it, and never on the text.
        text: What happened, and why. It may quote the user's data, and is shown as it is.
        settings: The settings that it concerns. Those that the remedy names are added.
        remedy: What to do, with settings in backticks. It never quotes the user's data.

    Examples:
        >>> slow = Notice("no_bf16", "This GPU has no bf16.", remedy="Set `precision=fp16`.")
        >>> slow.worded(as_flag)
        'This GPU has no bf16. Set --precision fp16.'
    """

    code: str
    text: str
    settings: tuple[str, ...] = ()
    remedy: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", with_urls(self.text))
        object.__setattr__(self, "remedy", with_urls(self.remedy))
        object.__setattr__(self, "settings", tuple(dict.fromkeys([*self.settings, *self.remedy_settings])))

    @property
    def remedy_settings(self) -> list[str]:
        return [mention["name"] for mention in _MENTION.finditer(self.remedy)]

    def __str__(self) -> str:
        return self.worded(current_wording())

    def worded(self, wording: Wording) -> str:
        """Return the text and then the remedy, whose settings are put in the terms of `wording`."""
        if not self.remedy:
            return self.text
        remedy = _MENTION.sub(lambda mention: wording(mention["name"], mention["value"]), self.remedy)
        return f"{self.text} {remedy}"

    def to_json(self) -> StoredNotice:
        return {"code": self.code, "text": self.text, "settings": list(self.settings), "remedy": self.remedy}

    @classmethod
    def from_json(cls, stored: StoredNotice) -> "Notice":
        return cls(stored["code"], stored["text"], tuple(stored.get("settings", ())), stored.get("remedy", ""))


@dataclass
class Tally:
    """Counts something that can go wrong again and again. Its notice is due each time that the count has doubled.

    Examples:
        >>> cut = Tally()
        >>> if cut.add(1, among=8):
        ...     notice("chats_cut", f"{cut.count:,} of {cut.total:,} chats so far are cut.")
    """

    count: int = 0
    total: int = 0

    def add(self, count: int, among: int) -> bool:
        """Add `among` cases, of which `count` went wrong. Return whether the notice is due."""
        said_at = self.count.bit_length()
        self.count += count
        self.total += among
        return self.count.bit_length() > said_at


@dataclass(eq=False)
class _Recording:
    thread: int
    notices: list[Notice]


_recordings: list[_Recording] = []
_recordings_lock = threading.Lock()


def notice(code: str, text: str, *, settings: Iterable[str] = (), remedy: str = "") -> None:
    """Say that something is dropped, cut, guessed or slowed. The arguments are those of `Notice`.

    Examples:
        >>> notice("rows_cut", "12 rows are cut at 1,024 tokens.", remedy="Raise `max_length`.")
    """
    send(Notice(code, text, tuple(settings), remedy))


def send(record: Notice) -> None:
    """Add a notice to the open recordings, and log it. The log record has it as its attribute `notice`."""
    with _recordings_lock:
        # A thread that records keeps its notices to itself, as the page's checks and exports run side by side.
        own = [recording for recording in _recordings if recording.thread == threading.get_ident()]
        recordings = own or _recordings
        if recordings and record in recordings[-1].notices:
            return
        for recording in recordings:
            recording.notices.append(record)
    LOGGER.warning("%s", record, extra={"notice": record})


@contextmanager
def recorded_notices(into: list[Notice] | None = None) -> Iterator[list[Notice]]:
    """Collect the notices given inside the block, in a new list or in `into`. Each is said once."""
    recording = _Recording(threading.get_ident(), [] if into is None else into)
    with _recordings_lock:
        _recordings.append(recording)
    try:
        yield recording.notices
    finally:
        with _recordings_lock:
            _recordings.remove(recording)
