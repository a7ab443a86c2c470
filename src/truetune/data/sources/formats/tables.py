"""A table's header and rows, whether its cells came from CSV or from a workbook."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from truetune.data.schemas.messages import spells_messages
from truetune.data.schemas.rows import BadRow, Unreadable
from truetune.data.schemas.strict_json import embedded
from truetune.data.sources.formats.text_files import check_decoded

HEADER_WITHIN_LINES = 30
_PLAIN_NAME = re.compile(r"\s*([a-z_]\w*)?\s*")
Knows = Callable[[str], bool]  # whether a name is that of a column which can be read
Say = Callable[[int, str], None]  # states what a line was taken for


@dataclass(frozen=True)
class Header:
    line: int  # 0 where there is none, and the columns have numbers
    names: list[str]
    delimiter: str = ","
    spaced: bool = False  # written as `a, b, c`
    quoted: bool = True

    @property
    def filled(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def choose_header(lines: list[Header], knows: Knows, say: Say) -> Header:
    """The first of `lines`, unless it is a title. A row of the table is no title, whatever words lie below it."""

    def known(line: Header) -> int:
        return sum(map(knows, line.names))

    def is_row_above(line: Header, header: Header) -> bool:
        if (len(line.names), line.spaced) != (len(header.names), header.spaced):
            return False
        if known(line) < known(header) and reads_as_title(line, header):
            return False
        if len(header.names) == 1:
            return " " not in line.names[0].strip() and line.line + 1 in numbers
        set_apart = header.line - 1 not in numbers and known(header) > 1
        return line.filled >= max(header.filled - 1, 2) and not set_apart

    def reads_as_title(line: Header, header: Header) -> bool:
        """As `Sales data,2024` does, and `english,french` does not. A title's later lines give dates or figures."""
        dated = _has_figure(line) and not _has_figure(header)
        if line is not lines[0]:
            return dated and known(header) > 1
        return dated or (known(header) >= min(2, header.filled) and not all(map(_PLAIN_NAME.fullmatch, line.names)))

    if not lines:
        return Header(0, [])
    numbers, first = {line.line for line in lines}, lines[0]
    named = [
        line for at, line in enumerate(lines) if known(line) and not any(is_row_above(x, line) for x in lines[:at])
    ]
    by_number = [str(at) for at in range(1, len(first.names) + 1)]
    if any(map(knows, by_number)) and not knows("0"):
        if first.names == by_number or (known(first) == len(first.names) and not first.names[0].isdecimal()):
            say(first.line, "it is taken for a header, and is not trained")
            return Header(first.line, by_number, first.delimiter, first.spaced)
        say(first.line, "it is read as a row, since the columns are named by number")
        return Header(0, by_number, first.delimiter)
    header = max(named[:2], key=known) if named else next((line for line in lines if line.filled > 1), first)
    for title in lines[: lines.index(header)]:
        words = title.delimiter.join(filter(None, title.names))
        say(title.line, f"{words!r:.80} is taken for a title, and is not read. The header is line {header.line}")
    return header


def _has_figure(line: Header) -> bool:
    return any(name.strip()[:1].isdigit() for name in line.names)


def table_rows(
    header: Header, records: Iterable[tuple[int, list[str] | BadRow]], knows: Knows, say: Say
) -> Iterator[tuple[int, Any]]:
    names = header.names
    if twice := [name for name, count in Counter(names).items() if count > 1 and knows(name)]:
        raise Unreadable(header.line, f"the header has two columns named {twice[0]!r}. Rename one")
    width = max((at + 1 for at, name in enumerate(names) if name.strip()), default=0)
    keys = [name if name.strip() and name not in names[:at] else f"column {at + 1}" for at, name in enumerate(names)]
    for line, cells in records:
        if isinstance(cells, BadRow):
            yield line, cells
        elif header.line and cells == names:
            say(line, "it repeats the header, and is not read as a row")
        elif any(cell.strip() for cell in cells):
            try:
                yield line, _row(keys[:width], cells, header.delimiter, knows)
            except BadRow as fault:
                yield line, fault


def _row(names: list[str], cells: list[str], delimiter: str, knows: Knows) -> dict[str, Any]:
    check_decoded("".join(cells))
    if len(cells) < (width := len(names)):
        raise BadRow(f"it has only {len(cells)} of the header's {width} cells, and begins {cells[0][:30]!r}")
    if any(cell.strip() for cell in cells[width:]):
        raise BadRow(f"it has more cells than the header's {width}. Put quotes around a cell that holds {delimiter!r}")
    # A table has no other way to hold a chat. In Python's spelling it is refused, and not trained on.
    return {
        name: embedded(cell, f"`{name}`") if cell[:1] == "[" and spells_messages(cell) and knows(name) else cell
        for name, cell in zip(names, cells, strict=False)
    }
