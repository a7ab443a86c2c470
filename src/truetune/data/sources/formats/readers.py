"""Read the rows of a data file of any format, one at a time."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from truetune import console
from truetune.data.schemas.rows import BadRow, Unreadable
from truetune.data.sources.formats.csv_files import read_csv
from truetune.data.sources.formats.json_files import is_one_line_array, read_json
from truetune.data.sources.formats.tables import Knows, Say
from truetune.data.sources.formats.text_files import COMPRESSED_SUFFIXES, check_decoded, first_bytes, open_text
from truetune.data.sources.formats.xlsx_files import read_xlsx
from truetune.errors import InputError, TruetuneError, first_line

MAX_TEXT_FILE_CHARACTERS = 2**30
FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "xlsx",
}
_JSON_ROWS = re.compile(r'\s*(\[\s*)*\{\s*"[^"\n]+"\s*:')
_NOT_TEXT = re.compile("[\0\u0a00\udc80-\udcff]")  # U+0A00 is no character, but a line end with its bytes swapped
_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_NOT_DATA = {
    b"PK\x03\x04": "a zip archive. Unpack it; or, if it is an Excel workbook, give it the ending .xlsx",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook. Save it as .xlsx or CSV",
    b"%PDF-": "a PDF. Save its text as a .txt file",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch it with `git lfs pull`",
}


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # as the user knows it
    span: tuple[int, int | None] = (0, None)  # the rows that are read
    rows: Iterable[Any] | None = field(default=None, compare=False)  # of a Python iterable, in place of the file's

    @cached_property
    def unit(self) -> str:
        if self.rows is not None:
            return "row"
        with suppress(OSError):  # a run outlives its data files
            if _format(self) == "json" and is_one_line_array(self.path):
                return "row"
        return "row" if format_named(self.path) in ("parquet", "arrow", "xlsx") else "line"

    def place(self, number: int) -> str:
        return f"{self.name} {self.unit} {number}"


def format_named(path: Path) -> str | None:
    name = Path(path.name.lower())
    name = name.with_suffix("") if name.suffix in COMPRESSED_SUFFIXES else name
    inner = FORMATS.get(Path(name.stem).suffix) if name.suffix == ".txt" else None  # editors and browsers add .txt
    return inner if inner in ("json", "csv", "tsv") else FORMATS.get(name.suffix)


def read_file(file: DataFile, knows: Knows, say: Say | None = None) -> Iterator[tuple[int, Any]]:
    """Each row's line (or number), with its value or a `BadRow`. `say` gets what else a line is taken for."""
    said = set()

    def notice_once(line: int, text: str) -> None:
        if text not in said:
            console.notice(f"{file.place(line)}: {text}.")
        said.add(text)

    if file.rows is not None:  # what the caller's code raises stays as it is
        yield from islice(enumerate(file.rows, 1), *file.span)
        return
    try:
        yield from islice(_read(file, knows, say or notice_once), *file.span)
    except TruetuneError:
        raise
    except Unreadable as fault:
        raise InputError(f"{file.place(fault.line)}: {fault}.") from None
    except Exception as error:  # each decompressor has a class of its own
        cause = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
        raise InputError(f"{file.name} cannot be read: {cause}. Is it damaged or cut short?") from None


def read_quietly(file: DataFile, knows: Knows) -> Iterator[tuple[int, Any]]:
    """As `read_file`, for a first look or a count: what else a line is taken for is not said."""
    return read_file(file, knows, lambda *_: None)


def _read(file: DataFile, knows: Knows, say: Say) -> Iterator[tuple[int, Any]]:
    format = _format(file)
    if format in ("parquet", "arrow"):
        from truetune.data.sources.formats.arrow_files import read_arrow

        return read_arrow(file.path, parquet=format == "parquet")
    if format in ("csv", "tsv"):
        return read_csv(file.path, knows, say, tabs=format == "tsv")
    if format == "xlsx":
        return read_xlsx(file.path, knows, say)
    return read_json(file.path, knows) if format == "json" else _read_text(file.path, knows, say)


def _format(file: DataFile) -> str:
    head = first_bytes(file.path)
    if head.startswith(b"PK") and format_named(file.path) == "xlsx":
        return "xlsx"
    for magic, what in _NOT_DATA.items():
        if head.startswith(magic):
            raise InputError(f"{file.name} is {what}.")
    if format := next((name for magic, name in _MAGIC.items() if head.startswith(magic)), format_named(file.path)):
        return format
    if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b"["):
        return "json"
    raise InputError(f"The format of {file.name} is not known. Give it one of the endings {', '.join(FORMATS)}.")


def _read_text(path: Path, knows: Knows, say: Say) -> Iterator[tuple[int, Any]]:
    text = ""
    with open_text(path) as stream:
        while (block := stream.read(2**24)) and len(text) <= MAX_TEXT_FILE_CHARACTERS:
            text += block
    if len(text) > MAX_TEXT_FILE_CHARACTERS:
        raise Unreadable(1, "a text file is one document, and the limit is 1 GiB. Split it into several")
    if not (found := _NOT_TEXT.search(text)):
        names = re.split("[,;\t]", text[:1000].partition("\n")[0])
        if ending := ".jsonl" if _JSON_ROWS.match(text) else ".csv" if sum(map(knows, names)) > 1 else None:
            say(
                1, f"it looks like rows, but a text file is one document. To read its rows, give it the ending {ending}"
            )
        yield 1, {"text": text}
        return
    try:
        check_decoded(found.group())
        raise BadRow("it holds a NUL byte, so it is not a text file, or is UTF-16 with no BOM. Save it as UTF-8")
    except BadRow as fault:
        yield 1 + text.count("\n", 0, found.start()), fault
