"""Read CSV and TSV as spreadsheets save them. A cell stays the string that was written, unless it holds a chat."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import IO, Any

from truetune.data.schemas.rows import BadRow, Unreadable
from truetune.data.sources.formats.tables import (
    HEADER_WITHIN_LINES,
    Header,
    Knows,
    Record,
    Say,
    choose_header,
    table_rows,
)
from truetune.data.sources.formats.text_files import MAX_ROW_CHARACTERS, TOO_LARGE, open_text

_DELIMITERS = ",\t;|"
_LONGEST_HEADER = 100_000


def read_csv(file: IO[bytes], knows: Knows, say: Say, tabs: bool) -> Iterator[tuple[int, Any]]:
    """Yield each row's first line, with its cells by column or its error."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(file) as stream:
        head = [line[:_LONGEST_HEADER] for line in islice(_lines(stream), HEADER_WITHIN_LINES)]
    header = choose_header(_possible_headers(head, knows, tabs), knows, say)
    header = replace(header, line=header.line + sum(name.count("\n") for name in header.names))
    if not header.line and head and _names_the_delimiter(head[0]):
        header = replace(header, line=1)
    bad_quote = None
    if header.delimiter == "\t":
        bad_quote = _first_bad_quote(file, header)
    if bad_quote:
        say(bad_quote, "its quotes enclose no cell, so all quotes in the file are read as text")
        header = replace(header, quoted=False)
    yield from table_rows(header, _checked(_records(file, header), header, say), knows, say)


def _lines(stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise Unreadable(number, TOO_LARGE)
        yield line.removeprefix("\ufeff")


def _possible_headers(head: list[str], knows: Knows, tabs: bool) -> list[Header]:
    """The lines that begin a record, each cut at the delimiter that suits it."""
    usual = "\t" if tabs else ","
    delimiters = sorted(_DELIMITERS, key=lambda delimiter: delimiter != usual)
    inside: set[int] = set()  # the lines that go on with a quoted cell
    widths: dict[str, set[int]] = {}
    for delimiter in delimiters:
        widths[delimiter], continued = _scan(head, delimiter)
        inside |= continued
    if any(knows(str(number)) for number in range(1, 100)):  # with no header, the rows must agree on the delimiter
        agreed = [each for each in delimiters if len(widths[each]) == 1 and widths[each] != {1}]
        delimiters = (agreed or delimiters)[:1]
    headers = []
    for number, line in enumerate(head, 1):
        if line.strip(f"{_DELIMITERS} \n") and not _names_the_delimiter(line) and number not in inside:
            readings = [_as_header(number, head, delimiter, inside) for delimiter in delimiters]
            headers.append(max(readings, key=lambda header: (sum(map(knows, header.names)), header.filled)))
    return headers


def _names_the_delimiter(line: str) -> bool:
    """As Excel's `sep=;` does."""
    return line.lower().startswith("sep=")


def _scan(head: list[str], delimiter: str) -> tuple[set[int], set[int]]:
    """Return the widths that the first records have under a delimiter, and the lines that go on with a record."""
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True, strict=True)
    widths: set[int] = set()
    continued: set[int] = set()
    start = 1
    with suppress(csv.Error):
        for cells in reader:
            continued.update(range(start + 1, reader.line_num + 1))
            if cells and not _names_the_delimiter(cells[0]):
                widths.add(len(cells))
            start = reader.line_num + 1
    return widths, continued


def _as_header(number: int, head: list[str], delimiter: str, inside: set[int]) -> Header:
    last = next(at for at in range(number, len(head) + 1) if at + 1 not in inside)
    names = next(csv.reader(head[number - 1 : last], delimiter=delimiter, skipinitialspace=True))
    return Header(number, names, delimiter, spaced=0 < head[number - 1].count(f"{delimiter} ") == len(names) - 1)


def _checked(records: Iterator[Record], header: Header, say: Say) -> Iterator[Record]:
    for line, cells in records:
        if isinstance(cells, list) and _spans_rows(cells, header):
            say(line, "a quoted cell spans lines that each look like a row. If they are rows, mend its first quote")
        yield line, cells


def _spans_rows(cells: list[str], header: Header) -> bool:
    text = header.delimiter.join(cells)
    if len(header.names) < 2 or "\n" not in text:
        return False
    return all(line.count(header.delimiter) == len(header.names) - 1 for line in text.split("\n"))


def _records(file: IO[bytes], layout: Header) -> Iterator[Record]:
    with open_text(file) as stream:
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
                unclosed = BadRow(f'a quoted cell is not closed properly ({error}). Write a quote inside one as ""')
                if layout.line + reader.line_num > line:  # it swallowed other rows, which cannot be listed
                    raise Unreadable(line, unclosed) from None
                yield line, unclosed


def _first_bad_quote(file: IO[bytes], layout: Header) -> int | None:
    """Tab-separated files are often written with no quoting, and then a quote is only a character."""
    merged = None
    try:
        for line, cells in _records(file, layout):
            if isinstance(cells, BadRow):
                return line
            if any("\n" in cell for cell in cells):
                if not _spans_rows(cells, layout) or any('"' in cell for cell in cells if "\n" in cell):
                    merged = 0  # a cell that only a program which quotes can have written
                elif merged is None:
                    merged = line
    except Unreadable as error:
        return error.line
    return merged
