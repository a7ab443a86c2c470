"""Writes that are complete or absent, whatever happens to the process or the disk."""

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PREFIX = ".partial-"
WORKSPACE_VARIABLE = "TRUETUNE_WORKSPACE"  # set by the page: its runs leave models outside this folder as they are
_PIECE_BYTES = 1 << 22


def cache_dir() -> Path:
    """Return the folder of token caches and compiled kernels."""
    chosen = os.environ.get("TRUETUNE_CACHE")
    if chosen:
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "truetune"


def is_outside_workspace(path: Path) -> bool:
    """Return whether this process works for the page, and the path is one that the page may only read."""
    workspace = os.environ.get(WORKSPACE_VARIABLE)
    if not workspace:
        return False
    return not path.resolve().is_relative_to(workspace)


def checksum(file: Path, start: int = 0, length: int | None = None) -> str:
    """Return the CRC-32 of a file, or of `length` bytes from `start`."""
    left = file.stat().st_size - start if length is None else length
    value = 0
    with file.open("rb") as stream:
        stream.seek(start)
        while left > 0:
            piece = stream.read(min(left, _PIECE_BYTES))
            if not piece:
                break
            value = zlib.crc32(piece, value)
            left -= len(piece)
    return f"{value:08x}"


def names_in(folder: Path) -> list[str]:
    """Return the sorted paths of all files below a folder, relative to it."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def flush_to_disk(path: Path, with_contents: bool = True) -> None:
    """Make a file, or a folder and all in it, survive a power cut."""
    if os.name != "posix":
        return
    inside = []
    if with_contents and path.is_dir():
        inside = list(path.rglob("*"))
    for entry in [*inside, path]:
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


def empty(folder: Path) -> None:
    """Delete all that a folder holds."""
    for entry in list(folder.iterdir()):
        remove(entry)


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
    """Write a file as UTF-8, whole or not at all."""
    with staged(target) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(file: Path, values: Mapping[str, object], original: str = "{}") -> None:
    """Write a JSON object. If the text `original` holds the same values, that is written, byte for byte."""
    if values != json.loads(original):
        original = json.dumps(values, indent=2, ensure_ascii=False) + "\n"
    file.write_text(original, encoding="utf-8")


def _partial_name(path: Path) -> Path:
    return path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}")
