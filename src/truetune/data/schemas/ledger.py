"""Account for the input: all that is read is used, or named as unused, and every guess is stated.

A reader takes the keys that it understands from `Fields`, and the rest is named without its doing anything. What is
said about a row, a line or a file gathers in a `Ledger`, which the token cache keeps beside the tokens.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

ROWS, FILE = "rows", "file"
_MOST_ENTRIES = 500
_LISTED = 20


class Remark(NamedTuple):
    about: str  # ROWS, FILE, or the place of something unused, such as "column"
    text: str  # a sentence with no full stop, or the name of what is unused


_OTHERS = Remark(ROWS, "there is more that is not used or is guessed, too varied to list")
_current: ContextVar[set[Remark] | None] = ContextVar("remarks", default=None)


@contextmanager
def remarks() -> Iterator[set[Remark]]:
    """Collect what is said while one row is read."""
    found: set[Remark] = set()
    token = _current.set(found)
    try:
        yield found
    finally:
        _current.reset(token)


def note(text: str) -> None:
    """State a guess about the row that is being read. `text` reads on from "In 3 rows,"."""
    if (found := _current.get()) is not None:
        found.add(Remark(ROWS, text))


def unused(about: str, names: Iterable[object]) -> None:
    if (found := _current.get()) is not None:
        found.update(Remark(about, f"{name!s:.60}") for name in names)


class Fields:
    """An object's keys, whatever their case and underscores. Those not taken by the end of the block are unused."""

    def __init__(self, entry: Mapping[str, Any], what: str) -> None:
        self._what, self._left = what, {key: value for key, value in entry.items() if value is not None}
        self._keys = {_plain(key): key for key in self._left}

    def __contains__(self, name: str) -> bool:
        return self._keys.get(_plain(name)) in self._left

    def take(self, *names: str, default: Any = None) -> Any:
        """The first of `names` that has something in it, or else the first that is there. Copies of it go too."""
        given = {key: self._left[key] for name in names if (key := self._keys.get(_plain(name), "")) in self._left}
        value = next((value for value in given.values() if value), next(iter(given.values()), default))
        for key, other in given.items():
            if not other or other == value:
                del self._left[key]
        return value

    def __enter__(self) -> "Fields":
        return self

    def __exit__(self, *_: object) -> None:
        unused(f"{self._what} key", self._left)


def _plain(key: str) -> str:
    return str(key).lower().replace("_", "")


class Ledger:
    """How often each remark was made, and where first: a file's index, and a line."""

    def __init__(self, stored: Iterable[list[Any]] = ()) -> None:
        self.entries = {Remark(about, text): figures for about, text, *figures in stored}

    def stored(self) -> list[list[Any]]:
        return [[*remark, *figures] for remark, figures in self.entries.items()]

    def add(self, found: Iterable[Remark], file: int, line: int, count: int = 1) -> None:
        for remark in sorted(found):
            if remark not in self.entries and len(self.entries) >= _MOST_ENTRIES and remark.about != ROWS:
                remark = _OTHERS
            self.entries.setdefault(remark, [0, file, line])[0] += count

    def add_notes(self, notes: Iterable[str], file: int, line: int) -> None:
        self.add((Remark(ROWS, text) for text in notes), file, line)

    def update(self, later: "Ledger") -> None:
        for remark, (count, file, line) in later.entries.items():
            self.add([remark], file, line, count)

    def lines(self, source: str, place: Callable[[int, int], str]) -> list[str]:
        said: list[str] = []
        names: dict[str, list[str]] = {}
        for (about, text), (count, file, line) in self.entries.items():
            if about == ROWS:
                said.append(f"In {rows(count)} of {source}, {text}. The first is {place(file, line)}.")
            elif about == FILE:
                said.append(f"{place(file, line)}: {text}." + f" So it is in {count - 1:,} more places." * (count > 1))
            else:
                since = f", first in {place(file, line)}" * (about != "column")
                names.setdefault(about, []).append(f"`{text}` ({rows(count)}{since})")
        return said + [
            f"Not used in {source}: the {about}{'s' * (len(found) > 1)} {listed(found)}."
            for about, found in names.items()
        ]


def rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def listed(names: list[str]) -> str:
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else "")
