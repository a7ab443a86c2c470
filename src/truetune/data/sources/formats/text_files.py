"""Open a text file as people save them: compressed or not, in any Unicode encoding."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from truetune.data.schemas.rows import BadRow
from truetune.data.sources.formats.compression import decompressed

MAX_ROW_CHARACTERS = 32 * 2**20
TOO_LARGE = f"it is larger than the limit of {MAX_ROW_CHARACTERS // 2**20} MiB a row"
_UNDECODED = re.compile("[\udc80-\udcff]")


def first_bytes(file: IO[bytes]) -> bytes:
    """Return the start of a file's contents, decompressed."""
    with decompressed(file) as stream:
        return stream.read(4096)


@contextmanager
def open_text(file: IO[bytes]) -> Iterator[IO[str]]:
    """Read `file` from its start. Line ends become LF, and bytes that are not UTF-8 become lone surrogates."""
    encoding = json.detect_encoding(first_bytes(file))  # statistical detectors can take UTF-8 for something else
    with decompressed(file) as stream:
        yield io.TextIOWrapper(stream, encoding, "surrogateescape" if "utf-8" in encoding else "strict")


def check_decoded(text: str) -> None:
    """Refuse a row that has bytes which were not UTF-8."""
    found = None if text.isascii() else _UNDECODED.search(text)
    if found:
        byte = ord(found.group()) - 0xDC00
        raise BadRow(f"byte 0x{byte:02x} is not UTF-8, and the encoding cannot be told. Save the file as UTF-8")
