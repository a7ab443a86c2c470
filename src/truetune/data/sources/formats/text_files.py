"""Open a text file as people save them: compressed or not, in any Unicode encoding."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from xopen import xopen

from truetune.data.schemas.rows import BadRow

MAX_ROW_CHARACTERS = 32 * 2**20
TOO_LARGE = f"it is larger than the limit of {MAX_ROW_CHARACTERS // 2**20} MiB a row"
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
_UNDECODED = re.compile("[\udc80-\udcff]")


def is_remote(path: Path) -> bool:
    """Such a path is read through its own `open`."""
    return hasattr(path, "remote")


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """xopen is not told the name, since a browser can unpack a download and leave its `.gz`."""
    unnamed = path.open("rb") if is_remote(path) else os.fdopen(os.open(path, os.O_RDONLY), "rb")
    with unnamed, xopen(unnamed, "rb", threads=0) as stream:
        yield stream


def first_bytes(path: Path) -> bytes:
    with _open_bytes(path) as stream:
        return stream.read(4096)


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Line ends become LF. Bytes that are not UTF-8 become lone surrogates, so that their row can be named."""
    encoding = json.detect_encoding(first_bytes(path))  # statistical detectors can take UTF-8 for something else
    with _open_bytes(path) as stream:
        yield io.TextIOWrapper(stream, encoding, "surrogateescape" if "utf-8" in encoding else "strict")


def check_decoded(text: str) -> None:
    if not text.isascii() and (found := _UNDECODED.search(text)):
        byte = ord(found.group()) - 0xDC00
        raise BadRow(f"byte 0x{byte:02x} is not UTF-8, and the encoding cannot be told. Save the file as UTF-8")
