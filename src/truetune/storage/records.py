"""What this machine knows of its copies: the object that each file came from or went to, and each run's writer."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from truetune import urls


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
    _write(_place("writers", run), token)


def writer_of(run: Path) -> str | None:
    """Return the token of the run's last writer, as of this machine's last look."""
    return _read(_place("writers", run))


def note_own_lease(run: Path, token: str) -> None:
    _write(_place("leases", run), token)


def own_lease(run: Path) -> str | None:
    """Return the token of the last writer that ran in this copy."""
    return _read(_place("leases", run))


def turn(path: Path) -> FileLock:
    """Return the lock by which a machine's processes take turns to fetch a path."""
    return FileLock(_place("locks", path))


def _place(kind: str, path: Path) -> Path:
    return urls.copies_dir() / f".{kind}" / hashlib.sha256(bytes(path)).hexdigest()[:32]


def _write(file: Path, value: object) -> None:
    """A record that a kill has torn counts as none, which costs a transfer."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(value), encoding="utf-8")


def _read(file: Path) -> str | None:
    with suppress(OSError, ValueError):
        return json.loads(file.read_bytes())
    return None
