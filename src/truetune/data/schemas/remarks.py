"""Account for the input: all that is read is used, or named as unused, and every guess is stated.

A reader takes the keys that it understands from `Fields`, and the rest is named without its doing anything. Remarks on
a row, a line or a file add up in `RemarkCounts`, which the token cache keeps beside the tokens.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple, Self

from truetune.data.wording import count_rows, listed
from truetune.notices import Notice

ROWS = "rows"
FILE = "file"
COLUMN = "column"
_MOST_REMARKS = 500


class Remark(NamedTuple):
    """A guess that was made, or something that was left unused."""

    about: str  # ROWS, FILE, or the place of something unused, such as COLUMN
    text: str  # a sentence with no full stop, or the name of what is unused
    remedy: str = ""  # as a notice's


_TOO_VARIED = Remark(ROWS, "there is more that is not used or is guessed, too varied to list")
_current: ContextVar[set[Remark] | None] = ContextVar("remarks", default=None)


@contextmanager
def collected_remarks() -> Iterator[set[Remark]]:
    """Collect the remarks that are made while one row is read and encoded."""
    found: set[Remark] = set()
    token = _current.set(found)
    try:
        yield found
    finally:
        _current.reset(token)


def note(text: str, remedy: str = "") -> None:
    """State a guess about the row that is being read. `text` reads on from "In 3 rows,"."""
    found = _current.get()
    if found is not None:
        found.add(Remark(ROWS, text, remedy))


def unused(about: str, names: Iterable[object]) -> None:
    """Name what the row that is being read holds and nothing reads. `about` is its place, such as "message key"."""
    found = _current.get()
    if found is not None:
        found.update(Remark(about, f"{name!s:.60}") for name in names)


class Fields:
    """An object's keys, whatever their case and underscores. Those not taken by the end of the block are unused."""

    def __init__(self, entry: Mapping[str, object], what: str) -> None:
        self._what = what
        self._left = {key: value for key, value in entry.items() if value is not None}
        self._keys = {_comparable(key): key for key in self._left}

    def __contains__(self, name: str) -> bool:
        return self._keys.get(_comparable(name)) in self._left

    def take(self, *names: str, default: object = None) -> Any:
        """Return the first of `names` that has something in it, or else the first that is there. Copies go too."""
        keys = [self._keys[_comparable(name)] for name in names if name in self]
        given = {key: self._left[key] for key in keys}
        if not given:
            return default
        value = next((value for value in given.values() if value), given[keys[0]])
        for key, other in given.items():
            if not other or other == value:
                del self._left[key]
        return value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        unused(f"{self._what} key", self._left)


def _comparable(key: str) -> str:
    return str(key).lower().replace("_", "")


@dataclass
class _Tally:
    count: int
    file: int  # where it was first made: a file's index, and a line
    line: int


class RemarkCounts:
    """How often each remark was made, and where first."""

    def __init__(self, stored: Iterable[list[Any]] = ()) -> None:
        self.tallies = {Remark(*remark): _Tally(*tally) for remark, tally in stored}

    def stored(self) -> list[list[Any]]:
        """Return what JSON can hold, and the constructor takes."""
        return [[remark, astuple(tally)] for remark, tally in self.tallies.items()]

    def add(self, found: Iterable[Remark], file: int, line: int, count: int = 1) -> None:
        for remark in sorted(found):
            if remark not in self.tallies and len(self.tallies) >= _MOST_REMARKS and remark.about != ROWS:
                remark = _TOO_VARIED
            self.tallies.setdefault(remark, _Tally(0, file, line)).count += count

    def update(self, later: "RemarkCounts") -> None:
        for remark, tally in later.tallies.items():
            self.add([remark], tally.file, tally.line, tally.count)

    def notices(self, source: str, place: Callable[[int, int], str]) -> dict[Hashable, Notice]:
        """Word the remarks on `source`, each under a key that has no count in it. `place` names a line of a file."""
        found: dict[Hashable, Notice] = {}
        unused_remarks: dict[str, dict[Remark, str]] = {}
        for remark, tally in self.tallies.items():
            first = place(tally.file, tally.line)
            rows = count_rows(tally.count)
            if remark.about == ROWS:
                text = f"In {rows} of {source}, {remark.text}. The first is {first}."
                found[remark] = Notice("row_remark", text, remedy=remark.remedy)
            elif remark.about == FILE:
                if tally.count > 1:
                    more = f" So it is in {tally.count - 1:,} more places."
                else:
                    more = ""
                found[remark] = Notice("file_remark", f"{first}: {remark.text}.{more}", remedy=remark.remedy)
            else:
                where = rows if remark.about == COLUMN else f"{rows}, first in {first}"
                unused_remarks.setdefault(remark.about, {})[remark] = f"`{remark.text}` ({where})"
        for about, names in unused_remarks.items():
            plural = "s" if len(names) > 1 else ""
            text = f"Not used in {source}: the {about}{plural} {listed(list(names.values()))}."
            found[frozenset(names)] = Notice("data_unused", text)
        return found
