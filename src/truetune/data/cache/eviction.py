"""Keep the token cache within its size. An entry that a process holds is never removed."""

import math
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from filelock import FileLock

from truetune import console
from truetune.errors import InputError
from truetune.files import cache_dir, remove

LIMIT_VARIABLE = "TRUETUNE_CACHE_GB"
DEFAULT_LIMIT_GB = 50
JUDGE_REPLIES = "judges"  # a folder beside the tokens
SOURCE = "source"  # the file in an entry that says what was tokenized


@dataclass(frozen=True)
class Entry:
    """One folder of the cache, with its size and the time of its last use."""

    folder: Path
    size: int
    used: float
    source: str


def limit() -> int:
    """Return the most bytes that the token cache may hold."""
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 1e9)
    raise InputError(f"{LIMIT_VARIABLE} is {text!r:.40}. Set it to a number of gigabytes, such as 50.")


def size_of(folder: Path) -> int:
    """Return the bytes of all files below a folder."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def in_words(size: int) -> str:
    """Word a number of bytes in GB or MB."""
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:,.1f} MB"


def entries() -> list[Entry]:
    """List the cache's entries, the least recently used first."""
    found = []
    for folder in (cache_dir() / "tokens").glob("*/"):
        with suppress(OSError):  # another process has just removed it
            source = ""
            if (folder / SOURCE).is_file():
                source = (folder / SOURCE).read_bytes().decode(errors="replace")
            found.append(Entry(folder, size_of(folder), folder.stat().st_mtime, source or folder.name))
    return sorted(found, key=lambda entry: entry.used)


def hold(folder: Path) -> IO[bytes]:
    """Mark an entry as in use, until the returned file is closed or its process ends."""
    file = (folder / "store.json").open("rb")
    if sys.platform != "win32":  # there, a folder with an open file cannot be renamed
        import fcntl

        fcntl.flock(file, fcntl.LOCK_SH)
    with suppress(OSError):  # a cache that cannot be written can still be read
        os.utime(folder)
    return file


def evict(entry: Entry) -> bool:
    """Remove the entry, unless it is being read or written."""
    marker = entry.folder / "store.json"
    try:
        with FileLock(entry.folder.with_suffix(".lock"), timeout=0):
            if sys.platform == "win32" or not marker.exists():
                remove(entry.folder)
                return True
            import fcntl

            with marker.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(entry.folder)
    except OSError:
        return False
    return True


def trim() -> None:
    """Remove the entries that were used longest ago, until the cache is within its limit."""
    found = entries()
    most = limit()
    before = sum(entry.size for entry in found)
    size = before
    for entry in found:
        if size > most and evict(entry):
            size -= entry.size
    if size < before:
        console.say(f"The token cache was over {in_words(most)}, so its oldest {in_words(before - size)} are removed.")
