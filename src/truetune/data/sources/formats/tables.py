"""A table's header and rows, whether its cells came from CSV or from a workbook."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from truetune.data.schemas.columns import is_usual_name
from truetune.data.schemas.messages import spells_messages
from truetune.data.schemas.rows import BadRow, Unreadable, tidy
from truetune.data.schemas.strict_json import embedded
from truetune.data.sources.formats.text_files import check_decoded

HEADER_WITHIN_LINES = 30
Knows = Callable[[str], bool]  # whether a name is that of a column which can be read
Say = Callable[[int, str], None]  # states what a line was taken for
Record = tuple[int, list[str] | BadRow]  # a row's first line, and its cells

_PLAIN_NAME = re.compile(r"\s*([a-z_]\w*)?\s*")
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Header:
    """A table's column names, and how its cells are written."""

    line: int  # 0 where there is none, and the columns have numbers
    names: list[str]
    delimiter: str = ","
    spaced: bool = False  # written as `a, b, c`
    quoted: bool = True

    @property
    def filled(self) -> int:
        return sum(bool(name.strip()) for name in self.names)

    @property
    def has_figure(self) -> bool:
        return any(name.strip()[:1].isdigit() for name in self.names)


def choose_header(lines: list[Header], knows: Knows, say: Say) -> Header:
    """Return the first of `lines`, unless it is a title. A row of the table is no title, whatever lies below it."""
    if not lines:
        return Header(0, [])
    by_number = [str(at) for at in range(1, len(lines[0].names) + 1)]
    if any(map(knows, by_number)) and not knows("0"):
        return _numbered_header(lines[0], by_number, knows, say)
    header = _FirstLines(lines, knows).header()
    for title in lines[: lines.index(header)]:
        words = title.delimiter.join(filter(None, title.names))
        say(title.line, f"{words!r:.80} is taken for a title, and is not read. The header is line {header.line}")
    return header


def _numbered_header(first: Header, numbers: list[str], knows: Knows, say: Say) -> Header:
    """The user has named the columns by number."""
    if first.names == numbers or (all(map(knows, first.names)) and not first.names[0].isdecimal()):
        say(first.line, "it is taken for a header, and is not trained")
        return Header(first.line, numbers, first.delimiter, first.spaced)
    say(first.line, "it is read as a row, since the columns are named by number")
    return Header(0, numbers, first.delimiter)


class _FirstLines:
    """A table's first lines that are not empty, each of which may be its header."""

    def __init__(self, lines: list[Header], knows: Knows) -> None:
        self._lines = lines
        self._numbers = {line.line for line in lines}
        self._knows = knows

    def header(self) -> Header:
        named = [
            line
            for at, line in enumerate(self._lines)
            if self._known(line) and not any(self._is_row_above(above, line) for above in self._lines[:at])
        ]
        if named:
            return max(named[:2], key=self._known)
        return next((line for line in self._lines if line.filled > 1), self._lines[0])

    def _known(self, line: Header) -> int:
        return sum(map(self._knows, line.names))

    def _is_row_above(self, line: Header, header: Header) -> bool:
        """Return whether `line` belongs to the same table as the later `header`, which is then a row."""
        if (len(line.names), line.spaced) != (len(header.names), header.spaced):
            return False
        if self._known(line) < self._known(header) and self._reads_as_title(line, header):
            return False
        if len(header.names) == 1:
            return " " not in line.names[0].strip() and line.line + 1 in self._numbers
        set_apart = header.line - 1 not in self._numbers and self._known(header) > 1
        return line.filled >= max(header.filled - 1, 2) and not set_apart

    def _reads_as_title(self, line: Header, header: Header) -> bool:
        """As `Sales data,2024` does, and `english,french` does not. A title's later lines give dates or figures."""
        dated = line.has_figure and not header.has_figure
        if line is not self._lines[0]:
            return dated and self._known(header) > 1
        is_wordy = not all(map(_PLAIN_NAME.fullmatch, line.names))
        return dated or (self._known(header) >= min(2, header.filled) and is_wordy)


def table_rows(header: Header, records: Iterable[Record], knows: Knows, say: Say) -> Iterator[tuple[int, Any]]:
    """Yield each row's line, with its cells by column or its error. Tables that were joined keep their own headers."""
    keys = _keys(header, knows)
    for line, cells in records:
        if isinstance(cells, BadRow):
            yield line, cells
        elif not any(cell.strip() for cell in cells):
            continue
        elif header.line and cells == header.names:
            say(line, "it repeats the header, and is not read as a row")
        elif header.line and _has_same_columns(cells, header, knows):
            say(line, "it is another header, and the rows below it are read by it")
            header = replace(header, line=line, names=cells)
            keys = _keys(header, knows)
        elif header.line and _is_other_header(cells, header):
            yield line, BadRow("it looks like the header of another table. Save each table as a file of its own")
        else:
            try:
                yield line, _row(keys, cells, header.delimiter, knows)
            except BadRow as error:
                yield line, error


def _keys(header: Header, knows: Knows) -> list[str]:
    """Return a name for each column, through the last that has one."""
    names = header.names
    for name, count in Counter(names).items():
        if count > 1 and knows(name):
            raise Unreadable(header.line, f"the header has two columns named {name!r}. Rename one")
    width = max((at + 1 for at, name in enumerate(names) if name.strip()), default=0)
    keys = [name if name.strip() and name not in names[:at] else f"column {at + 1}" for at, name in enumerate(names)]
    return keys[:width]


def _as_names(cells: list[str]) -> set[str]:
    return {tidy(cell[:_LONGEST_NAME]) for cell in cells} - {""}


def _has_same_columns(cells: list[str], header: Header, knows: Knows) -> bool:
    """Return whether a line names the columns that are read, in any order or case, with or without others."""
    if sum(len(cell) < _LONGEST_NAME for cell in cells) < 2:
        return False
    names = _as_names(cells)
    own = _as_names(header.names)
    read = set(filter(knows, own))
    return (len(read) > 1 and read <= names) or (len(own) > 1 and own == names)


def _is_other_header(cells: list[str], header: Header) -> bool:
    """Return whether a line has other usual names than the header's. Under `english,french`, such words are a row."""
    if any(len(cell) >= _LONGEST_NAME for cell in cells):
        return False
    names = _as_names(cells)
    own = _as_names(header.names)
    both_are_usual = sum(map(is_usual_name, names)) > 1 and sum(map(is_usual_name, own)) > 1
    return both_are_usual and all(map(is_usual_name, names - own))


def _row(names: list[str], cells: list[str], delimiter: str, knows: Knows) -> dict[str, Any]:
    check_decoded("".join(cells))
    width = len(names)
    if len(cells) < width:
        raise BadRow(f"it has only {len(cells)} of the header's {width} cells, and begins {cells[0][:30]!r}")
    if any(cell.strip() for cell in cells[width:]):
        raise BadRow(f"it has more cells than the header's {width}. Put quotes around a cell that holds {delimiter!r}")
    row: dict[str, Any] = dict(zip(names, cells, strict=False))
    for name, cell in row.items():
        # A table has no other way to hold a chat. In Python's spelling it is refused, and not trained on.
        if cell.startswith("[") and spells_messages(cell) and knows(name):
            row[name] = embedded(cell, f"`{name}`")
    return row
