"""Read the first sheet of an Excel workbook."""

from collections.abc import Iterator
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any

from truetune.data.schemas.rows import BadRow
from truetune.data.sources.formats.tables import HEADER_WITHIN_LINES, Header, Knows, Say, choose_header, table_rows
from truetune.errors import require

Record = tuple[int, list[str] | BadRow]


def read_xlsx(path: Path, knows: Knows, say: Say) -> Iterator[tuple[int, Any]]:
    openpyxl = require("openpyxl", "xlsx", "An Excel workbook")
    with path.open("rb") as first, path.open("rb") as second:  # one view has the results, and one the formulas
        results = openpyxl.load_workbook(first, read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(second, read_only=True)
        name, *others = (sheet.title for sheet in sorted(results.worksheets, key=lambda s: s.sheet_state != "visible"))
        if others:
            say(1, f"only the sheet {name!r} is read, and not {', '.join(map(repr, others)):.300}")
        records = _records(results[name], formulas[name], say)
        head = list(islice(records, HEADER_WITHIN_LINES))
        lines = [(number, cells) for number, cells in head if isinstance(cells, list) and cells]
        width = max((len(cells) for _, cells in lines), default=0)
        header = choose_header([Header(number, _padded(cells, width)) for number, cells in lines], knows, say)
        below = (
            (n, c if isinstance(c, BadRow) else _padded(c, width)) for n, c in chain(head, records) if n > header.line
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
        except BadRow as fault:
            yield number, fault
            continue
        yield number, cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=0)]


def _text(cell: Any, written: Any) -> str:
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e":
        raise BadRow(f"cell {cell.coordinate} holds the error {cell.value}")
    if (value := cell.value) is None and written.data_type == "f" and cell.data_type == "n":
        raise BadRow(f"cell {written.coordinate} has a formula and no result. Open the workbook, and save it again")
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    return "" if value is None else str(value).upper() if isinstance(value, bool) else str(value)
