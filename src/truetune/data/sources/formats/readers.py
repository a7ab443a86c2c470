"""Read the rows of a data file of any format, one at a time."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any

from fsspec import AbstractFileSystem

from truetune.data.schemas.rows import BadRow, Unreadable
from truetune.data.sources.formats.class_labels import Features, with_class_names
from truetune.data.sources.formats.compression import COMPRESSED_SUFFIXES
from truetune.data.sources.formats.csv_files import read_csv
from truetune.data.sources.formats.json_files import is_one_line_array, read_json
from truetune.data.sources.formats.tables import Knows, Say
from truetune.data.sources.formats.text_files import check_decoded, first_bytes, open_text
from truetune.data.sources.formats.xlsx_files import read_xlsx
from truetune.errors import InputError, RunError, TruetuneError, first_line
from truetune.notices import notice
from truetune.storage.reading import PatientFile

MAX_TEXT_FILE_CHARACTERS = 2**30
REMOTE_BLOCK_BYTES = 4 << 20
FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_REMOTE_BLOCKS = 8  # that are kept: a reader goes back to a file's start, and Parquet moves between its columns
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
class Remote:
    """Where a file lies that is read over the network."""

    filesystem: AbstractFileSystem
    path: str
    size: int | None = None
    in_object_storage: bool = False  # whose outages are waited out

    def open(self) -> IO[bytes]:
        cache = {"cache_type": "blockcache", "cache_options": {"maxblocks": _REMOTE_BLOCKS}}
        return self.filesystem.open(self.path, "rb", block_size=REMOTE_BLOCK_BYTES, size=self.size, **cache)


@dataclass(frozen=True)
class DataFile:
    """One file of a source, and the span of its rows that is read."""

    path: Path  # of a remote file, only the name counts
    name: str  # as the user knows it
    span: tuple[int, int | None] = (0, None)  # the rows that are read
    rows: Iterable[Any] | None = field(default=None, compare=False)  # of a Python iterable, in place of the file's
    remote: Remote | None = None
    version: str | None = None  # what its host calls its contents
    features: Features = field(default_factory=dict, compare=False)  # those with class names, from a dataset's card
    partition: tuple[tuple[str, str | None], ...] = ()  # columns that its folders hold, as `language=en` does

    def open(self) -> IO[bytes]:
        remote = self.remote
        if remote is None:
            return self.path.open("rb")
        if remote.in_object_storage and remote.size is not None:
            return io.BufferedReader(PatientFile(self.name, remote.size, remote.open))
        return remote.open()

    def place(self, number: int) -> str:
        """Name a row for the user, as "train.jsonl line 7"."""
        return f"{self.name} {self._unit} {number}"

    @cached_property
    def _unit(self) -> str:
        if self.rows is not None or format_named(self.path) in ("parquet", "arrow", "xlsx"):
            return "row"
        with suppress(Exception), self.open() as file:  # a run outlives its data files
            if _format(self, file) == "json" and is_one_line_array(file):
                return "row"
        return "line"


def format_named(path: Path) -> str | None:
    """Return the format that a file's ending stands for."""
    name = Path(path.name.lower())
    if name.suffix in COMPRESSED_SUFFIXES:
        name = name.with_suffix("")
    inner = FORMATS.get(Path(name.stem).suffix)
    if name.suffix == ".txt" and inner in ("json", "csv", "tsv"):  # editors and browsers add .txt
        return inner
    return FORMATS.get(name.suffix)


def read_file(file: DataFile, knows: Knows, say: Say | None = None) -> Iterator[tuple[int, Any]]:
    """Yield each row's line (or number), with its value or a `BadRow`. `say` gets what else a line is taken for."""
    if file.rows is not None:  # what the caller's code raises stays as it is
        yield from islice(enumerate(file.rows, 1), *file.span)
        return
    said: set[str] = set()

    def notice_once(line: int, text: str) -> None:
        if text not in said:
            said.add(text)
            notice("file_remark", f"{file.place(line)}: {text}.")

    try:
        with file.open() as opened:
            for line, value in islice(_read(file, opened, knows, say or notice_once), *file.span):
                if file.partition and isinstance(value, dict):
                    value = dict(file.partition) | value
                yield line, with_class_names(value, file.features)
    except TruetuneError:
        raise
    except Unreadable as error:
        raise InputError(f"{file.place(error.line)}: {error}.") from None
    except Exception as error:  # each decompressor, and each client, has classes of its own
        if isinstance(error, OSError) and error.strerror:
            cause = error.strerror
        else:
            cause = first_line(error)
        if file.remote:
            raise RunError(f"{file.name} cannot be read over the network: {cause}") from None
        raise InputError(f"{file.name} cannot be read: {cause}. Is it damaged or cut short?") from None


def read_quietly(file: DataFile, knows: Knows) -> Iterator[tuple[int, Any]]:
    """Read as `read_file` does, for a first look or a count: what else a line is taken for is not said."""
    return read_file(file, knows, lambda *_: None)


def _read(file: DataFile, opened: IO[bytes], knows: Knows, say: Say) -> Iterator[tuple[int, Any]]:
    format = _format(file, opened)
    if format in ("parquet", "arrow"):
        from truetune.data.sources.formats.arrow_files import read_arrow

        return read_arrow(opened, say, parquet=format == "parquet")
    if format in ("csv", "tsv"):
        return read_csv(opened, knows, say, tabs=format == "tsv")
    if format == "xlsx":
        return read_xlsx(opened, knows, say)
    if format == "json":
        return read_json(opened, knows)
    return _read_text(opened, knows, say)


def _format(file: DataFile, opened: IO[bytes]) -> str:
    """Tell the format by the first bytes, and where they do not say, by the name."""
    head = first_bytes(opened)
    named = format_named(file.path)
    if head.startswith(b"PK") and named == "xlsx":
        return named
    for magic, what in _NOT_DATA.items():
        if head.startswith(magic):
            raise InputError(f"{file.name} is {what}.")
    for magic, format in _MAGIC.items():
        if head.startswith(magic):
            return format
    if named:
        return named
    if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b"["):
        return "json"
    raise InputError(f"The format of {file.name} is not known. Give it one of the endings {', '.join(FORMATS)}.")


def _read_text(file: IO[bytes], knows: Knows, say: Say) -> Iterator[tuple[int, Any]]:
    """A text file is one row."""
    text = ""
    with open_text(file) as stream:
        while block := stream.read(2**24):
            text += block
            if len(text) > MAX_TEXT_FILE_CHARACTERS:
                raise Unreadable(1, "a text file is one document, and the limit is 1 GiB. Split it into several")
    found = _NOT_TEXT.search(text)
    if found:
        yield 1 + text.count("\n", 0, found.start()), _why_not_text(found.group())
        return
    ending = _ending_for_rows(text, knows)
    if ending:
        say(1, f"it looks like rows, but a text file is one document. To read its rows, give it the ending {ending}")
    yield 1, {"text": text}


def _why_not_text(character: str) -> BadRow:
    try:
        check_decoded(character)
    except BadRow as error:
        return error
    return BadRow("it holds a NUL byte, so it is not a text file, or is UTF-16 with no BOM. Save it as UTF-8")


def _ending_for_rows(text: str, knows: Knows) -> str | None:
    if _JSON_ROWS.match(text):
        return ".jsonl"
    names = re.split("[,;\t]", text[:1000].partition("\n")[0])
    if sum(map(knows, names)) > 1:
        return ".csv"
    return None
