"""Writes that are complete or absent, whatever happens to the process or the disk."""

import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PREFIX = ".partial-"


def cache_dir() -> Path:
    """Where token caches and compiled kernels live."""
    if chosen := os.environ.get("TRUETUNE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "truetune"


def checksum(file: Path, start: int = 0, length: int | None = None) -> str:
    """The CRC-32 of a file, or of a part of it."""
    value, left = 0, file.stat().st_size - start if length is None else length
    with file.open("rb") as stream:
        stream.seek(start)
        while left > 0 and (piece := stream.read(min(left, 1 << 22))):
            value, left = zlib.crc32(piece, value), left - len(piece)
    return f"{value:08x}"


def names_in(folder: Path) -> list[str]:
    """Return the sorted paths of all files below a folder, relative to it."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def flush_to_disk(path: Path) -> None:
    """Make a file, or a folder and all in it, survive a power cut."""
    for entry in [*path.rglob("*"), path] if path.is_dir() else [path]:
        if os.name == "posix":
            descriptor = os.open(entry, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or folder. A folder loses its name first, so that half of one is never seen."""
    if path.is_dir():
        shutil.rmtree(path.rename(_partial_name(path)), ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield an unused path beside `target`. The file or folder made there takes its place on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_name(target)
    try:
        yield partial
        flush_to_disk(partial)
        if target.is_dir():
            remove(target)
        partial.replace(target)
    finally:
        remove(partial)


def write_text(target: Path, text: str) -> None:
    with staged(target) as partial:
        partial.write_text(text, encoding="utf-8")


def _partial_name(path: Path) -> Path:
    return path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}")
