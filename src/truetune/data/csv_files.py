"""Read CSV and TSV as spreadsheets save them. Every cell stays the string that was written."""

import csv
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from truetune.data.rows import BadRow, Unreadable
from truetune.data.text_files import MAX_ROW_CHARACTERS, TOO_LARGE, check_decoded, open_text

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 30


def read_csv(path: Path, knows: Callable[[str], bool], tabs: bool) -> Iterator[tuple[int, Any]]:
    """Each row's first line, with its cells by column or its fault. `knows` tells the header from a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path) as stream:
        skipped, delimiter, names = _find_header(list(islice(_lines(stream), _HEADER_WITHIN_LINES)), knows, tabs)
    if twice := [name for name in set(names) if names.count(name) > 1 and knows(name)]:
        raise Unreadable(skipped, f"the header has two columns named {twice[0]!r}. Rename one")
    # Tab-separated files are often written with no quoting, and then a quote is only a character.
    quoted = delimiter != "\t" or _quotes_are_sound(path, skipped)
    for line, cells in _records(path, skipped, delimiter, quoted):
        if isinstance(cells, BadRow):
            yield line, cells
        elif any(cell.strip() for cell in cells) and cells != names:
            yield line, _row(names, cells, delimiter)


def _lines(stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise Unreadable(number, TOO_LARGE)
        yield line.removeprefix("\ufeff")


def _find_header(lines: list[str], knows: Callable[[str], bool], tabs: bool) -> tuple[int, str, list[str]]:
    """The header's line, the delimiter and the names. A title or Excel's `sep=` line may come first."""
    delimiters = sorted(_DELIMITERS, key=lambda delimiter: delimiter != ("\t" if tabs else ","))
    candidates = []
    for number, line in enumerate(lines, 1):
        if not line.strip(f"{_DELIMITERS} \n") or line.lower().startswith("sep="):
            continue
        splits = [(mark, next(csv.reader([line], delimiter=mark, skipinitialspace=True))) for mark in delimiters]
        delimiter, names = max(splits, key=lambda split: (sum(map(knows, split[1])), len(split[1])))
        candidates.append((number, delimiter, names))
    known = [entry for entry in candidates if any(map(knows, entry[2]))]
    return (known or candidates or [(0, ",", [])])[0]


def _records(path: Path, skipped: int, delimiter: str, quoted: bool) -> Iterator[tuple[int, list[str] | BadRow]]:
    with open_text(path) as stream:
        lines = islice(_lines(stream), skipped, None)
        reader = csv.reader(
            lines, delimiter=delimiter, strict=True, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        )
        while True:
            line = skipped + reader.line_num + 1
            try:
                yield line, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    raise Unreadable(line, TOO_LARGE) from None
                fault = BadRow(f'a quoted cell is not closed as it should be ({error}). Write a quote inside one as ""')
                if skipped + reader.line_num > line:  # it has swallowed other rows, which could not be listed
                    raise Unreadable(line, fault) from None
                yield line, fault


def _quotes_are_sound(path: Path, skipped: int) -> bool:
    try:
        return not any(isinstance(cells, BadRow) for _, cells in _records(path, skipped, "\t", quoted=True))
    except Unreadable:
        return False


def _row(names: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadRow:
    try:
        check_decoded("".join(cells))
    except BadRow as fault:
        return fault
    if any(cell.strip() for cell in (*cells[len(names) :], *names[len(cells) :])):
        advice = f". Put quotes around a cell that holds {delimiter!r}" if len(cells) > len(names) else ""
        return BadRow(f"it has {len(cells)} cells, and the header has {len(names)}{advice}")
    if names and not names[-1].strip() and len(cells) >= len(names) and cells[len(names) - 1].strip():
        return BadRow(f"its last cell has no column name. Put quotes around a cell that holds {delimiter!r}")
    return {name: cell for name, cell in zip(names, cells, strict=False) if name.strip()}
