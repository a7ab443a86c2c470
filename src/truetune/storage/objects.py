"""The few calls that are made to a store. Each names its object by the path of the local copy."""

import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from truetune import urls
from truetune.errors import InputError, RunError, TruetuneError, first_line, require
from truetune.files import PARTIAL_PREFIX

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

Check = Callable[[], None]  # raises if this writer may no longer write

_S3 = ("s3", "s3a")
_ONE_REQUEST_BYTES = 1 << 26  # s3fs sends a larger file in parts
# These have no folders, and an object appears whole or not at all. To make a "folder" there would make a bucket.
_FLAT = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oci", "oss", "tos", "lakefs", "memory"}
_ABSENT = (FileNotFoundError, NotADirectoryError)
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "modify", "modificationTime", "created")


class StorageError(RunError):
    """A store did not do what was asked. It may later."""


class Entry(NamedTuple):
    """What a store says of an object. Its `version` changes with its contents."""

    size: int
    version: str


def filesystem(path: Path) -> "tuple[AbstractFileSystem, str]":
    """Return the store's client, which takes its address and credentials from the environment, and the object's key."""
    from fsspec.core import url_to_fs

    url = urls.as_url(path)
    if _scheme(path) in _S3:
        require("s3fs", "s3", url)
    try:
        client, key = url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        raise InputError(f"{url} needs a package that is missing: {first_line(error)}") from None
    return client, key


def listing(path: Path) -> dict[Path, Entry]:
    """Return the object at this path, or all those below it."""
    found = {}
    with _reached(path) as (client, key), suppress(*_ABSENT):
        if _scheme(path) in _FLAT:
            below = client.find(key, detail=True)
        else:
            below = _walk(client, client.info(key))
        for name, details in below.items():
            parts = PurePosixPath(name).relative_to(key).parts
            is_folder = details["type"] == "directory" or name.endswith("/") or not (parts or details["size"])
            if not is_folder and ".." not in parts:
                found[path.joinpath(*parts)] = _entry(details)
    return found


def entry(path: Path) -> Entry | None:
    """Describe one object. None if there is none."""
    with _reached(path) as (client, key), suppress(*_ABSENT):
        details = client.info(key)
        if details["type"] != "directory":
            return _entry(details)
    return None


def read(path: Path) -> bytes | None:
    """Return a small object's contents. None if there is no such object."""
    with _reached(path) as (client, key), suppress(*_ABSENT):
        return bytes(client.cat_file(key))
    return None


def create(path: Path, content: bytes) -> bool:
    """Write a small object, unless there is one. Returns whether it did."""
    try:
        with _reached(path) as (client, key):
            if _scheme(path) not in _FLAT:
                client.makedirs(str(PurePosixPath(key).parent), exist_ok=True)
            client.pipe_file(key, content, mode="create")
    except StorageError:
        if entry(path) is None:  # each store words its refusal in its own way
            raise
        return False
    return True


def write(path: Path, content: bytes) -> None:
    """Write a small object, whole or not at all."""
    with _replaced(path) as (client, key):
        client.pipe_file(key, content)


def upload(path: Path, check: Check | None = None) -> None:
    """Write the local file as its object, whole or not at all.

    With `check`, the write fails if another writer has got in since that passed, however long it takes to arrive.
    """
    with _replaced(path, check) as (client, key):
        condition = {}
        if check and _scheme(path) in _FLAT:
            condition = _unless_changed(path)
            check()  # after the look, so that the version is never a successor's
        if "IfMatch" in condition and path.stat().st_size >= _ONE_REQUEST_BYTES:
            # `put_file` would drop this condition from an upload in parts.
            with path.open("rb") as source, client.open(key, "wb", autocommit=False, **condition) as parts:
                shutil.copyfileobj(source, parts)
            parts.commit()
        elif path.suffix == ".jsonl":  # a log grows as it is read
            client.pipe_file(key, path.read_bytes(), **condition)
        else:
            client.put_file(str(path), key, **condition)


def cancel_uploads(folder: Path) -> None:
    """Remove the files that are on their way into a store with folders, so that they never get their names."""
    if _scheme(folder) in _FLAT:
        return
    for file in listing(folder):
        if file.name.startswith(PARTIAL_PREFIX):
            delete(file)


def download(path: Path, target: Path) -> None:
    """Write an object into the local file `target`."""
    target.touch()  # a folder that cannot be written is no fault of the store's
    with _reached(path) as (client, key):
        client.get_file(key, str(target))


def copy(path: Path, target: Path) -> None:
    """Copy an object within its store."""
    with _replaced(target) as (client, key):
        client.cp_file(filesystem(path)[1], key)


def delete(path: Path) -> None:
    """Remove an object, if there is one."""
    with _reached(path) as (client, key), suppress(*_ABSENT):
        client.rm_file(key)
        if _scheme(path) not in _FLAT:
            with suppress(OSError):  # unless it is empty
                client.rmdir(str(PurePosixPath(key).parent))


@contextmanager
def _reached(path: Path) -> "Iterator[tuple[AbstractFileSystem, str]]":
    try:
        yield filesystem(path)
    except TruetuneError:
        raise
    except Exception as error:  # the clients have no common base for their errors
        raise StorageError(f"{path}: {first_line(error).rstrip('.')}.", code="storage") from None


@contextmanager
def _replaced(path: Path, check: Check | None = None) -> "Iterator[tuple[AbstractFileSystem, str]]":
    """Yield the key to write to. A store with folders shows a file as it grows, so there it is renamed at the end."""
    with _reached(path) as (client, key):
        if _scheme(path) in _FLAT:
            yield client, key
            return
        folder = PurePosixPath(key).parent
        partial = str(folder / f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}")
        client.makedirs(str(folder), exist_ok=True)
        try:
            yield client, partial
            if check:
                check()  # a writer that comes after this finds the file, and cancels it
            client.mv(partial, key)
        except Exception:
            with suppress(OSError):
                client.rm_file(partial)
            raise


def _unless_changed(path: Path) -> dict[str, str]:
    """Return the options that make a write fail if the object is no longer as it is now.

    fsspec has such an option for a new object. For one that is replaced, only S3's is known.
    """
    with _reached(path) as (client, key), suppress(*_ABSENT):
        details = client.info(key)
        if _scheme(path) in _S3 and details.get("ETag"):
            return {"IfMatch": details["ETag"]}
        return {}
    return {"mode": "create"}


def _walk(client: "AbstractFileSystem", top: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Describe the files at or below `top`. fsspec's `find` would take a folder that it cannot read for empty."""
    if top["type"] != "directory":
        return {top["name"]: top}
    found: dict[str, Mapping[str, Any]] = {}
    with suppress(*_ABSENT):  # rotation has just removed it
        for details in client.ls(top["name"], detail=True):
            if details["name"].rstrip("/") != top["name"].rstrip("/"):
                found |= _walk(client, details)
    return found


def _entry(details: Mapping[str, Any]) -> Entry:
    mark = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
    return Entry(details["size"], f"{details['size']} {mark}".replace('"', ""))


def _scheme(path: Path) -> str:
    return path.relative_to(urls.copies_dir()).parts[0]
