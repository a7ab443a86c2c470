"""Read CSV and TSV as spreadsheets save them. A cell stays the string that was written, unless it holds a chat."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

from truetune.data.schemas.rows import BadRow, Unreadable
from truetune.data.sources.formats.tables import HEADER_WITHIN_LINES, Header, Knows, Say, choose_header, table_rows
from truetune.data.sources.formats.text_files import MAX_ROW_CHARACTERS, TOO_LARGE, open_text

_DELIMITERS = ",\t;|"
_LONGEST_HEADER = 100_000


def read_csv(path: Path, knows: Knows, say: Say, tabs: bool) -> Iterator[tuple[int, Any]]:
    """Each row's first line, with its cells by column or its fault."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path) as stream:
        head = [line[:_LONGEST_HEADER] for line in islice(_lines(stream), HEADER_WITHIN_LINES)]
    header = choose_header(_possible_headers(head, knows, tabs), knows, say)
    header = replace(header, line=header.line + sum(name.count("\n") for name in header.names))
    if not header.line and head and head[0].lower().startswith("sep="):
        header = replace(header, line=1)
    if header.delimiter == "\t" and (line := _first_bad_quote(path, header)):
        say(line, "its quotes enclose no cell, so all quotes in the file are read as text")
        header = replace(header, quoted=False)
    yield from table_rows(header, _checked(_records(path, header), header, say), knows, say)


def _lines(stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise Unreadable(number, TOO_LARGE)
        yield line.removeprefix("\ufeff")


def _possible_headers(head: list[str], knows: Knows, tabs: bool) -> list[Header]:
    """The lines that begin a record, each cut at the delimiter that suits it."""
    delimiters = sorted(_DELIMITERS, key=lambda delimiter: delimiter != ("\t" if tabs else ","))
    inside, widths = set[int](), {}
    for delimiter in delimiters:
        reader, start = csv.reader(head, delimiter=delimiter, skipinitialspace=True, strict=True), 1
        widths[delimiter] = set[int]()
        with suppress(csv.Error):
            for cells in reader:
                inside.update(range(start + 1, reader.line_num + 1))
                widths[delimiter] |= {len(cells)} if cells and not cells[0].lower().startswith("sep=") else set()
                start = reader.line_num + 1
    if any(knows(str(number)) for number in range(1, 100)):  # with no header, the rows must agree on the delimiter
        delimiters = [next((d for d in delimiters if len(widths[d]) == 1 and widths[d] != {1}), delimiters[0])]
    return [
        max(
            (_as_header(number, head, delimiter, inside) for delimiter in delimiters),
            key=lambda header: (sum(map(knows, header.names)), header.filled),
        )
        for number, line in enumerate(head, 1)
        if line.strip(f"{_DELIMITERS} \n") and not line.lower().startswith("sep=") and number not in inside
    ]


def _as_header(number: int, head: list[str], delimiter: str, inside: set[int]) -> Header:
    last = next(at for at in range(number, len(head) + 1) if at + 1 not in inside)
    names = next(csv.reader(head[number - 1 : last], delimiter=delimiter, skipinitialspace=True))
    return Header(number, names, delimiter, spaced=0 < head[number - 1].count(f"{delimiter} ") == len(names) - 1)


def _checked(
    records: Iterator[tuple[int, list[str] | BadRow]], header: Header, say: Say
) -> Iterator[tuple[int, list[str] | BadRow]]:
    for line, cells in records:
        if isinstance(cells, list) and _spans_rows(cells, header):
            say(line, "a quoted cell spans lines that each look like a row. If they are rows, mend its first quote")
        yield line, cells


def _spans_rows(cells: list[str], header: Header) -> bool:
    if len(header.names) < 2 or "\n" not in (text := header.delimiter.join(cells)):
        return False
    return all(line.count(header.delimiter) == len(header.names) - 1 for line in text.split("\n"))


def _records(path: Path, layout: Header) -> Iterator[tuple[int, list[str] | BadRow]]:
    with open_text(path) as stream:
        reader = csv.reader(
            islice(_lines(stream), layout.line, None),
            delimiter=layout.delimiter,
            skipinitialspace=layout.spaced,
            quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
            strict=True,
        )
        while True:
            line = layout.line + reader.line_num + 1
            try:
                yield line, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    raise Unreadable(line, TOO_LARGE) from None
                fault = BadRow(f'a quoted cell is not closed properly ({error}). Write a quote inside one as ""')
                if layout.line + reader.line_num > line:  # it swallowed other rows, which cannot be listed
                    raise Unreadable(line, fault) from None
                yield line, fault


def _first_bad_quote(path: Path, layout: Header) -> int | None:
    """Tab-separated files are often written with no quoting, and then a quote is only a character."""
    merged = None
    try:
        for line, cells in _records(path, layout):
            if isinstance(cells, BadRow):
                return line
            if any("\n" in cell for cell in cells):
                if not _spans_rows(cells, layout) or any('"' in cell for cell in cells if "\n" in cell):
                    merged = 0  # a cell that only a program which quotes can have written
                elif merged is None:
                    merged = line
    except Unreadable as fault:
        return fault.line
    return merged
