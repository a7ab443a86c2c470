"""Open a text file as people save them: compressed or not, in any Unicode encoding."""

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import IO, Any

from truetune.data.schemas.rows import BadRow

MAX_ROW_CHARACTERS = 32 * 2**20
TOO_LARGE = f"it is larger than the limit of {MAX_ROW_CHARACTERS // 2**20} MiB a row"
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")


def open_bytes(path: Path) -> IO[bytes]:
    """The file's content. Compression is told from its first bytes, whatever its name says."""
    with path.open("rb") as raw:
        magic = raw.read(4)
    stream: Any
    if magic.startswith(b"\x1f\x8b"):
        stream = gzip.open(path)  # noqa: SIM115
    elif magic == b"\x28\xb5\x2f\xfd":
        import pyarrow

        stream = io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))
    else:
        stream = path.open("rb")
    return stream


def first_bytes(path: Path) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(4096)


def open_text(path: Path) -> IO[str]:
    """Line ends become LF. Bytes that are not UTF-8 become lone surrogates, so that their row can be named."""
    encoding = _encoding(first_bytes(path))
    return io.TextIOWrapper(open_bytes(path), encoding, "surrogateescape" if encoding == "utf-8-sig" else "strict")


def check_decoded(text: str) -> None:
    if not text.isascii() and (found := _UNDECODED.search(text)):
        byte = ord(found.group()) - 0xDC00
        raise BadRow(f"byte 0x{byte:02x} is not UTF-8, and the encoding cannot be told. Save the file as UTF-8")


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"
