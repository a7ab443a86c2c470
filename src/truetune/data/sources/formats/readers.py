"""Read the rows of a data file of any format, one at a time."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetune.data.schemas.rows import BadRow, Unreadable
from truetune.data.sources.formats.csv_files import read_csv
from truetune.data.sources.formats.json_files import read_json
from truetune.data.sources.formats.text_files import COMPRESSED_SUFFIXES, check_decoded, first_bytes, open_text
from truetune.errors import InputError, first_line

MAX_TEXT_FILE_CHARACTERS = 2**30
FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_NOT_DATA = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"%PDF-": "a PDF. Save its text as a .txt file",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip or zstd",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip or zstd",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch it with `git lfs pull`",
}


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # as the user knows it

    @property
    def unit(self) -> str:
        return "row" if format_named(self.path) in ("parquet", "arrow") else "line"

    def place(self, number: int) -> str:
        return f"{self.name} {self.unit} {number}"


def format_named(path: Path) -> str | None:
    name = Path(path.name.lower())
    return FORMATS.get((name.with_suffix("") if name.suffix in COMPRESSED_SUFFIXES else name).suffix)


def read_file(file: DataFile, knows: Callable[[str], bool]) -> Iterator[tuple[int, Any]]:
    """Each row's line (or number), with its value or a `BadRow`. `knows` says whether a name is a known column."""
    try:
        yield from _read(file, knows)
    except InputError:
        raise
    except Unreadable as fault:
        raise InputError(f"{file.name} {fault}.") from None
    except (OSError, EOFError, ValueError, NotImplementedError, zlib.error) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
        raise InputError(f"{file.name} cannot be read: {cause}. Is it damaged or cut short?") from None


def _read(file: DataFile, knows: Callable[[str], bool]) -> Iterator[tuple[int, Any]]:
    format = _format(file)
    if format in ("parquet", "arrow"):
        from truetune.data.sources.formats.arrow_files import read_arrow

        return read_arrow(file.path, parquet=format == "parquet")
    if format in ("csv", "tsv"):
        return read_csv(file.path, knows, tabs=format == "tsv")
    return read_json(file.path) if format == "json" else _read_text(file.path)


def _format(file: DataFile) -> str:
    head = first_bytes(file.path)
    for magic, what in _NOT_DATA.items():
        if head.startswith(magic):
            raise InputError(f"{file.name} is {what}.")
    if format := next((name for magic, name in _MAGIC.items() if head.startswith(magic)), format_named(file.path)):
        return format
    if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b"["):
        return "json"
    raise InputError(f"The format of {file.name} is not known. Give it one of the endings {', '.join(FORMATS)}.")


def _read_text(path: Path) -> Iterator[tuple[int, Any]]:
    blocks: list[str] = []
    with open_text(path) as stream:
        while block := stream.read(2**20):
            try:
                check_decoded(block)
                if "\0" in block:
                    raise BadRow("it holds a NUL byte, so it is not a text file")
            except BadRow as fault:
                at = next(
                    at for at, character in enumerate(block) if character == "\0" or "\udc80" <= character <= "\udcff"
                )
                yield 1 + sum(text.count("\n") for text in (*blocks, block[:at])), fault
                return
            blocks.append(block)
            if len(blocks) * 2**20 > MAX_TEXT_FILE_CHARACTERS:
                raise Unreadable(1, "a text file is one document, and the limit is 1 GiB. Split it into several")
    yield 1, {"text": "".join(blocks)}
