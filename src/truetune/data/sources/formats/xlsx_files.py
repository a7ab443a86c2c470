"""Read the first sheet of an Excel workbook."""

from collections.abc import Iterator
from datetime import datetime
from itertools import chain, islice
from typing import IO, Any

from truetune.data.schemas.rows import BadRow
from truetune.data.sources.formats.tables import (
    HEADER_WITHIN_LINES,
    Header,
    Knows,
    Record,
    Say,
    choose_header,
    table_rows,
)
from truetune.errors import require


def read_xlsx(file: IO[bytes], knows: Knows, say: Say) -> Iterator[tuple[int, Any]]:
    """Yield each row's number, with its cells by column or its error."""
    openpyxl = require("openpyxl", "xlsx", "An Excel workbook")
    results = openpyxl.load_workbook(file, read_only=True, data_only=True)
    formulas = openpyxl.load_workbook(file, read_only=True)
    visible_first = sorted(results.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
    name, *others = (sheet.title for sheet in visible_first)
    if others:
        say(1, f"only the sheet {name!r} is read, and not {', '.join(map(repr, others)):.300}")
    records = _records(results[name], formulas[name], say)
    head = list(islice(records, HEADER_WITHIN_LINES))
    lines = [(number, cells) for number, cells in head if isinstance(cells, list) and cells]
    width = max((len(cells) for _, cells in lines), default=0)
    header = choose_header([Header(number, _padded(cells, width)) for number, cells in lines], knows, say)
    below = (
        (number, cells if isinstance(cells, BadRow) else _padded(cells, width))
        for number, cells in chain(head, records)
        if number > header.line
    )
    yield from table_rows(header, below, knows, say)


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _records(results: Any, formulas: Any, say: Say) -> Iterator[Record]:
    for sheet in (results, formulas):
        sheet.reset_dimensions()  # some programs state a wrong size, and rows past it would be lost
    for number, (row, written) in enumerate(zip(results.iter_rows(), formulas.iter_rows(), strict=True), 1):
        if any(type(cell.value) in (int, float) and cell.number_format not in ("General", "@") for cell in row):
            say(number, "a number is read as it is stored, and not as its cell's format shows it")
        try:
            cells = list(map(_text, row, written))
        except BadRow as error:
            yield number, error
            continue
        yield number, cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=0)]


def _text(cell: Any, written: Any) -> str:
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e":
        raise BadRow(f"cell {cell.coordinate} holds the error {cell.value}")
    value = cell.value
    if value is None and written.data_type == "f" and cell.data_type == "n":
        raise BadRow(f"cell {written.coordinate} has a formula and no result. Open the workbook, and save it again")
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    return "" if value is None else str(value)
