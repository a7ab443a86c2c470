"""What this machine knows of its copies: the object that each file came from or went to, and each run's writer."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from truetune import files, urls


def note_same(file: Path, version: str, stamp: list[int]) -> None:
    """Record that the file, as it was when it had `stamp`, is this version of its object."""
    _write(_place("files", file), [version, stamp])


def forget(file: Path) -> None:
    _place("files", file).unlink(missing_ok=True)


def is_known(file: Path) -> bool:
    """Return whether this machine has ever sent or fetched the file."""
    return _place("files", file).exists()


def version_of(file: Path) -> str | None:
    """Return the version of the object that the file is the same as. None if it is new, changed or gone."""
    with suppress(OSError, ValueError):
        version, stamp = json.loads(_place("files", file).read_bytes())
        if stamp == stamp_of(file):
            return str(version)
    return None


def stamp_of(file: Path) -> list[int]:
    """Return numbers that any write to the file changes."""
    status = file.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def note_writer(run: Path, token: str | None) -> None:
    """Record that the copy has been brought in line with what this writer left."""
    known = writers_of(run)
    if token is None and known:
        _place("writers", run).unlink(missing_ok=True)
    elif token is not None and token not in known:
        _write_writers(run, [token])


def note_next_writer(run: Path, previous: str, token: str) -> None:
    """Record a start on this machine before the store hears of it, since it may fail at any moment after that."""
    if previous in writers_of(run):
        _write_writers(run, [previous, token])


def writers_of(run: Path) -> list[str]:
    """Return the tokens of the writers that have written nothing behind this copy's back."""
    with suppress(OSError, ValueError, TypeError):
        return list(json.loads(_place("writers", run).read_bytes()))
    return []


def note_own_lease(run: Path, token: str, number: int) -> None:
    _write(_place("leases", run), [token, number])


def own_lease(run: Path, number: int | None = None) -> str | None:
    """Return the token of the last writer that ran in this copy. With `number`, only if its lease had that."""
    with suppress(OSError, ValueError):
        token, its_number = json.loads(_place("leases", run).read_bytes())
        if number in (None, its_number):
            return str(token)
    return None


def turn(path: Path) -> FileLock:
    """Return the lock by which a machine's processes take turns to fetch a path."""
    return FileLock(_place("locks", path))


def _place(kind: str, path: Path) -> Path:
    return urls.copies_dir() / f".{kind}" / hashlib.sha256(bytes(path)).hexdigest()[:32]


def _write_writers(run: Path, tokens: list[str]) -> None:
    """This record is never torn: without it, what has not been sent would be taken for outdated."""
    file = _place("writers", run)
    file.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(file, json.dumps(tokens))


def _write(file: Path, value: object) -> None:
    """A record that a kill has torn counts as none, which costs a transfer."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(value), encoding="utf-8")
