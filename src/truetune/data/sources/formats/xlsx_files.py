"""Read the table in an Excel workbook, as the workbook shows it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from decimal import Decimal
from itertools import chain, islice
from typing import IO, TYPE_CHECKING, Any
from xml.etree.ElementTree import iterparse

from truetune.data.schemas.rows import BadRow, Cells
from truetune.data.sources.formats.tables import HEADER_WITHIN_LINES, Header, Knows, Say, choose_header, table_rows
from truetune.errors import require

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell

Line = tuple[int, list[str]]  # a row's number, and its cells through the last that holds something
_PLAIN_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")


class _NoValue(str):
    """A cell with an error in place of a value. That spoils its row only if its column is read."""

    cause: str

    @classmethod
    def of(cls, shown: str, cause: str) -> "_NoValue":
        cell = cls(shown)
        cell.cause = cause
        return cell


@dataclass
class _Layout:
    """What openpyxl leaves out when it reads a sheet a row at a time. Rows and columns count from 1."""

    hidden_rows: set[int] = field(default_factory=set)
    merged_down: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # by first row: column and last row


def read_xlsx(file: IO[bytes], knows: Knows, say: Say) -> Iterator[tuple[int, Cells | BadRow]]:
    """Yield each row's number, with its cells by column or its error."""
    openpyxl = require("openpyxl", "xlsx", "An Excel workbook")
    results = openpyxl.load_workbook(file, read_only=True, data_only=True)
    formulas = openpyxl.load_workbook(file, read_only=True)
    for sheet in results.worksheets + formulas.worksheets:
        sheet.reset_dimensions()  # some programs state a wrong size, and rows past it would be lost
    name = min(results.worksheets, key=lambda sheet: _rank(sheet, knows)).title
    others = [sheet.title for sheet in results.worksheets if sheet.title != name]
    if others:
        say(1, f"only the sheet {name!r} is read, and not {', '.join(map(repr, others)):.300}")

    lines = _laid_out(_lines(results[name], formulas[name], say), _layout(file, name), say)
    head = list(islice(lines, HEADER_WITHIN_LINES))
    width = max((len(cells) for _, cells in head), default=0)
    header = choose_header([Header(number, _padded(cells, width)) for number, cells in head if cells], knows, say)
    for number, row in table_rows(header, _below(header, chain(head, lines), say), knows, say):
        yield number, row if isinstance(row, BadRow) else _checked(number, row, knows, say)


def _rank(sheet: Any, knows: Knows) -> tuple[bool, bool, bool]:
    """The lowest is read: a visible sheet that names a column, or else has something in it."""
    values = [value for row in islice(sheet.values, HEADER_WITHIN_LINES) for value in row if value is not None]
    names_a_column = any(isinstance(value, str) and knows(value) for value in values)
    return sheet.sheet_state != "visible", not names_a_column, not values


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _below(header: Header, lines: Iterator[Line], say: Say) -> Iterator[Line]:
    width = max((at + 1 for at, name in enumerate(header.names) if name.strip()), default=0)
    for number, cells in lines:
        if number <= header.line:
            continue
        if any(cell.strip() for cell in cells[width:]):
            say(number, "a cell past the last column that has a name is not read")
        yield number, _padded(cells[:width], len(header.names))


def _checked(number: int, row: Cells, knows: Knows, say: Say) -> Cells | BadRow:
    for column, cell in row.items():
        if not isinstance(cell, _NoValue):
            continue
        if knows(column):
            return BadRow(cell.cause)
        say(number, f"the column `{column:.60}` has an error in place of a value, which is read as text")
    return row


def _layout(file: IO[bytes], name: str) -> _Layout:
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.utils import range_boundaries

    reader = ExcelReader(file, read_only=True)
    reader.read_manifest()
    reader.read_workbook()
    part = next(link.target for sheet, link in reader.parser.find_sheets() if sheet.name == name)
    layout = _Layout()
    number = 0
    with reader.archive.open(part) as xml:
        for _, element in iterparse(xml):
            if element.tag.endswith("}row"):
                number = int(element.get("r", number + 1))
                if element.get("hidden") in ("1", "true"):
                    layout.hidden_rows.add(number)
            elif element.tag.endswith("}mergeCell"):
                column, first, _, last = range_boundaries(element.get("ref"))
                layout.merged_down.setdefault(first, []).append((column, last))
            element.clear()
    return layout


def _laid_out(lines: Iterator[Line], layout: _Layout, say: Say) -> Iterator[Line]:
    """A merged cell is stored in its first row alone, and stands for all of them."""
    merged: dict[int, tuple[str, int]] = {}  # by column: the text, and its last row
    for number, cells in lines:
        if cells and number in layout.hidden_rows:
            say(number, "it is hidden in the workbook, and is read like any other row")
        for column, (text, last) in merged.items():
            if cells and number <= last:
                cells = _padded(cells, column)
                cells[column - 1] = text
        for column, last in layout.merged_down.get(number, ()):
            if column <= len(cells):
                merged[column] = (cells[column - 1], last)
        yield number, cells


def _lines(results: Any, formulas: Any, say: Say) -> Iterator[Line]:
    for number, (row, written) in enumerate(zip(results.iter_rows(), formulas.iter_rows(), strict=True), 1):
        if any(type(cell.value) in (int, float) and _as_shown(cell) is None for cell in row):
            say(number, "a number is read as it is stored, and not as its cell's format shows it")
        cells = list(map(_text, row, written))
        yield number, cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=0)]


def _text(cell: "ReadOnlyCell", written: "ReadOnlyCell") -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return _NoValue.of(str(value), f"cell {cell.coordinate} holds the error {value}")
    if value is None and written.data_type == "f" and cell.data_type == "n":
        cause = f"cell {written.coordinate} has a formula and no result. Open the workbook, and save it again"
        return _NoValue.of("#N/A", cause)
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, time | timedelta):
        return _time(value, cell.number_format)
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _as_shown(cell) or f"{_stored(value):f}"
    return "" if value is None else str(value)


def _stored(number: float) -> Decimal:
    """Excel keeps 15 digits of a number. The rest of what it writes for a formula's result is rounding."""
    return Decimal(number if isinstance(number, int) else f"{number:.15g}")


def _as_shown(cell: "ReadOnlyCell") -> str | None:
    """Return a number as a format such as `000`, `0.00` or `0%` shows it. None for others, or if it rounds."""
    number = _stored(cell.value)
    if cell.number_format in ("General", "@"):
        return f"{number:f}"
    plain = _PLAIN_FORMAT.fullmatch(cell.number_format)
    if plain is None:
        return None
    _, decimals, percent = plain.groups("")
    if percent:
        number *= 100
    width = len(cell.number_format) - len(percent) + (number < 0)
    shown = f"{number:0{width}.{len(decimals)}f}"
    if Decimal(shown) == number:
        return shown + percent
    return None


def _time(value: time | timedelta, number_format: str) -> str:
    if isinstance(value, time):
        value = timedelta(hours=value.hour, minutes=value.minute, seconds=value.second, microseconds=value.microsecond)
    minutes, seconds = divmod(value.total_seconds(), 60)
    hours, minutes = divmod(int(minutes), 60)
    if "hh" in number_format:
        text = f"{hours:02}:{minutes:02}"
    else:
        text = f"{hours}:{minutes:02}"
    if seconds or "s" in number_format:
        text += f":{seconds:06.3f}".removesuffix(".000")
    return text
