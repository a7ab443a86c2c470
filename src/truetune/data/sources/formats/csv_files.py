"""Read CSV and TSV as spreadsheets save them. A cell stays the string that was written, unless it holds a chat."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

from truetune import console
from truetune.data.schemas.rows import BadRow, Unreadable
from truetune.data.schemas.strict_json import embedded
from truetune.data.sources.formats.text_files import MAX_ROW_CHARACTERS, TOO_LARGE, check_decoded, open_text

_DELIMITERS = ",\t;|"
# A table has no other way to hold a chat. Python's spelling is matched too, so that it is refused and not trained on.
_MESSAGES = re.compile(
    r"""\[\s*\{(?=.*?["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["'])""", re.DOTALL
)
_HEADER_WITHIN_LINES = 30
_LONGEST_HEADER = 100_000


@dataclass(frozen=True)
class _Layout:
    header_line: int
    delimiter: str
    names: list[str]
    spaced: bool = False  # written as `a, b, c`
    quoted: bool = True


def read_csv(path: Path, knows: Callable[[str], bool], tabs: bool) -> Iterator[tuple[int, Any]]:
    """Each row's first line, with its cells by column or its fault. `knows` tells the header from a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path) as stream:
        layout = _find_header(islice(_lines(stream), _HEADER_WITHIN_LINES), knows, tabs)
    names = layout.names
    if twice := [name for name, count in Counter(names).items() if count > 1 and knows(name)]:
        raise Unreadable(layout.header_line, f"the header has two columns named {twice[0]!r}. Rename one")
    if layout.delimiter == "\t" and (line := _first_bad_quote(path, layout)):
        console.notice(f"The quotes in line {line} of {path.name} enclose no cell, so all its quotes are read as text.")
        layout = replace(layout, quoted=False)
    for line, cells in _records(path, layout):
        if isinstance(cells, BadRow):
            yield line, cells
        elif any(cell.strip() for cell in cells) and cells != names:
            yield line, _row(names, cells, layout.delimiter, knows)


def _lines(stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise Unreadable(number, TOO_LARGE)
        yield line.removeprefix("\ufeff")


def _find_header(lines: Iterable[str], knows: Callable[[str], bool], tabs: bool) -> _Layout:
    """A title, or Excel's `sep=` line, may come before the header."""

    def merit(layout: _Layout) -> tuple[int, int]:
        return sum(map(knows, layout.names)), sum(bool(name.strip()) for name in layout.names)

    delimiters = sorted(_DELIMITERS, key=lambda delimiter: delimiter != ("\t" if tabs else ","))
    candidates = [
        max((_as_header(number, line[:_LONGEST_HEADER], delimiter) for delimiter in delimiters), key=merit)
        for number, line in enumerate(lines, 1)
        if line.strip(f"{_DELIMITERS} \n") and not line.lower().startswith("sep=")
    ]
    if known := [layout for layout in candidates if merit(layout)[0]]:
        return max(known[:2], key=lambda layout: merit(layout)[0])  # a title can be a column's name too
    wide = [layout for layout in candidates if merit(layout)[1] > 1]
    return (wide or candidates or [_Layout(0, ",", [])])[0]


def _as_header(number: int, line: str, delimiter: str) -> _Layout:
    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return _Layout(number, delimiter, names, spaced=0 < line.count(f"{delimiter} ") == len(names) - 1)


def _records(path: Path, layout: _Layout) -> Iterator[tuple[int, list[str] | BadRow]]:
    with open_text(path) as stream:
        reader = csv.reader(
            islice(_lines(stream), layout.header_line, None),
            delimiter=layout.delimiter,
            skipinitialspace=layout.spaced,
            quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
            strict=True,
        )
        while True:
            line = layout.header_line + reader.line_num + 1
            try:
                yield line, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    raise Unreadable(line, TOO_LARGE) from None
                fault = BadRow(f'a quoted cell is not closed properly ({error}). Write a quote inside one as ""')
                if layout.header_line + reader.line_num > line:  # it swallowed other rows, which cannot be listed
                    raise Unreadable(line, fault) from None
                yield line, fault


def _first_bad_quote(path: Path, layout: _Layout) -> int | None:
    """Tab-separated files are often written with no quoting, and then a quote is only a character."""
    try:
        return next((line for line, cells in _records(path, layout) if isinstance(cells, BadRow)), None)
    except Unreadable as fault:
        return fault.line


def _row(names: list[str], cells: list[str], delimiter: str, knows: Callable[[str], bool]) -> dict[str, Any] | BadRow:
    try:
        check_decoded("".join(cells))
    except BadRow as fault:
        return fault
    named = max((at + 1 for at, name in enumerate(names) if name.strip()), default=0)
    if len(cells) < named:
        return BadRow(f"it has only {len(cells)} of the header's {named} cells, and begins {cells[0][:30]!r}")
    if any(cell.strip() for cell in cells[named:]):
        return BadRow(f"it has more cells than the header's {named}. Put quotes around a cell that holds {delimiter!r}")
    row: dict[str, Any] = {name: cell for name, cell in zip(names, cells, strict=False) if name.strip()}
    try:
        return row | {
            name: embedded(cell, f"`{name}`") for name, cell in row.items() if _MESSAGES.match(cell) and knows(name)
        }
    except BadRow as fault:
        return fault
