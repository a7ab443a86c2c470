"""Decompress a file by its contents, and not by its name: a browser can unpack a download and leave its `.gz`."""

import bz2
import io
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from xopen import xopen

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")

_GZIP = re.compile(rb"\x1f\x8b")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # pzstd begins with a frame that is skipped
_XZ = re.compile(rb"\xfd7zXZ\x00")
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_READ_SIZE = 1 << 16

Decompressor = lzma.LZMADecompressor | bz2.BZ2Decompressor


@contextmanager
def decompressed(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """Read `file` from its start, and leave it open. Bytes that cannot be decoded are an error, wherever they are."""
    file.seek(0)
    head = file.read(10)
    file.seek(0)
    if _XZ.match(head):
        yield io.BufferedReader(_Streams(file, lzma.LZMADecompressor))
    elif _BZIP2.match(head):
        yield io.BufferedReader(_Streams(file, bz2.BZ2Decompressor))
    elif _GZIP.match(head) or _ZSTD.match(head):
        format = "gz" if _GZIP.match(head) else "zst"
        with xopen(io.BufferedReader(_Unnamed(file)), "rb", threads=0, format=format) as stream:
            yield stream
    else:
        yield io.BufferedReader(_Unnamed(file), _READ_SIZE)


class _Unnamed(io.RawIOBase):
    """A view of a file that has no name to guess a format from, and can be closed without it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        found = self._read(len(buffer))
        buffer[: len(found)] = found
        return len(found)

    def _read(self, size: int) -> bytes:
        return self._file.read(size)


class _Streams(_Unnamed):
    """The compressed streams of one file, end to end.

    `lzma.open` and `bz2.open` take whatever they cannot decode after the first stream for the end of the file. That
    includes the zeros with which xz pads a stream, and a later stream that is damaged.
    """

    def __init__(self, file: IO[bytes], make_decompressor: Callable[[], Decompressor]) -> None:
        super().__init__(file)
        self._make_decompressor = make_decompressor
        self._decompressor = make_decompressor()

    def _read(self, size: int) -> bytes:
        found = b""
        while not found:
            compressed = b""
            if self._decompressor.eof:
                compressed = self._next_stream()
                if not compressed:
                    break
                self._decompressor = self._make_decompressor()
            elif self._decompressor.needs_input:
                compressed = self._file.read(_READ_SIZE)
                if not compressed:
                    raise EOFError("it ends in the middle of a compressed stream")
            found = self._decompressor.decompress(compressed, size)
        return found

    def _next_stream(self) -> bytes:
        """Return the first bytes after the padding, or none at the end of the file."""
        start = self._decompressor.unused_data.lstrip(b"\0")
        while not start and (more := self._file.read(_READ_SIZE)):
            start = more.lstrip(b"\0")
        return start
