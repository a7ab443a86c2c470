"""Checksums of a model's files: written with every result, and compared wherever one is used."""

import hashlib
import json
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import TypedDict

from filelock import FileLock
from safetensors import safe_open

from truetune import console, files, storage
from truetune.errors import InputError, check_version, first_line
from truetune.notices import notice

FILE = "truetune_checksums.json"
FORMAT_VERSION = 1
TensorChecksums = dict[str, str]  # by the tensor's name; another kind of weight file has one, by its own name
_WEIGHTS = ("*.safetensors", "*.gguf")
_DESCRIPTIONS = ("*.json", "*.jinja", "*.model", "*.txt")  # configs, the tokenizer and the chat template
_PROMPTING = ("*.jinja", "tokenizer_config.json")
_REMEMBERED_FROM_BYTES = 1 << 26
_READERS = 4


class HeaderEntry(TypedDict):
    """What the header of a safetensors file says of one tensor."""

    dtype: str
    shape: list[int]
    data_offsets: list[int]


class _Record(TypedDict):
    format_version: int
    weights: dict[str, str]
    others: dict[str, str]


def write_checksums(folder: Path, known: Mapping[str, TensorChecksums] | None = None) -> None:
    """Record the checksums of a new folder. Those in `known` were taken while writing, and need no reading."""
    record: _Record = {"format_version": FORMAT_VERSION, "weights": {}, "others": {}}
    for name in files.names_in(folder):
        file = folder / name
        if any(map(file.match, _WEIGHTS)):
            record["weights"][name] = digest_of(known[name] if known and name in known else _read_checksums(file))
        elif any(map(file.match, _DESCRIPTIONS)) and name != FILE:
            record["others"][name] = files.checksum(file)
    _write_record(folder, record)


def renew_checksum(file: Path) -> None:
    """Record a config that truetune itself has changed since the save."""
    record = _read_record(file.parent)
    if record and file.name in record["others"]:
        record["others"][file.name] = files.checksum(file)
        _write_record(file.parent, record)


def verify(folder: str | Path) -> None:
    """Refuse a result whose weights are not as they were saved. A folder with no record, or a Hub id, passes.

    People edit configs and templates on purpose, so a change in one of those gets a notice.
    """
    folder = Path(storage.fetch(folder))
    record = _read_record(folder)
    if record is None:
        return
    weights = [folder / name for name in record["weights"]]
    for file in weights:
        if not file.is_file():
            raise _damaged(folder, f"{file} is missing")
    for (name, recorded), found in zip(record["weights"].items(), tensor_checksums(weights), strict=True):
        if digest_of(found) != recorded:
            raise _damaged(folder, f"{folder / name} does not match the checksum that it was saved with")
    for name, recorded in record["others"].items():
        _verify_description(folder, folder / name, recorded)


def saved_with_others(folder: Path, tensors: TensorChecksums) -> bool:
    """Return whether a folder's record shows other weights than these. Only its files' headers are read."""
    record = _read_record(folder)
    if record is None:
        return False
    for name, recorded in record["weights"].items():
        header, _ = _read_header(folder / name)
        if digest_of({key: tensors.get(key) for key in header}) != recorded:
            return True
    return False


def tensor_checksums(weights: list[Path]) -> list[TensorChecksums]:
    """Return the checksums of each file's tensors. A large file is read once, and again only after it changes."""
    found = []
    with ThreadPoolExecutor(_READERS) as pool, console.progress("Checking the model's files", len(weights)) as advance:
        for checksums in pool.map(_checksums, weights):
            found.append(checksums)
            advance()
    return found


def tensor_checksum(entry: HeaderEntry, crc32: str) -> str:
    """Return one tensor's checksum: its type, its shape and the CRC-32 of its bytes."""
    return f"{entry['dtype']}{entry['shape']} {crc32}"


def digest_of(values: object) -> str:
    """Return a short hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _verify_description(folder: Path, file: Path, recorded: str) -> None:
    if not file.is_file():
        if any(map(file.match, _PROMPTING)):  # the base's, or none, would take its place
            raise _damaged(folder, f"{file} is missing")
        notice("result_edited", f"{file} has been removed since the model was saved.")
    elif files.checksum(file) != recorded:
        content = file.read_bytes()
        if not content or b"\0" in content:  # what a crash leaves, and no editor
            raise _damaged(folder, f"{file} does not match the checksum that it was saved with")
        notice("result_edited", f"{file} has changed since it was saved, and is used as it is now.")


def _damaged(folder: Path, cause: str) -> InputError:
    if any(folder.glob("checkpoints/step-*")):
        way_out = f"Restore it from a backup, or use a checkpoint in {folder / 'checkpoints'} as the model."
    else:
        way_out = "Restore it from a backup."
    return InputError(f"{cause}. {way_out} If you changed it on purpose, remove {folder / FILE}.", code="damaged")


def _read_record(folder: Path) -> _Record | None:
    file = folder / FILE
    if not file.is_file():
        return None
    try:
        values = json.loads(file.read_bytes())
        check_version(str(file), values["format_version"], FORMAT_VERSION)
        return {"format_version": FORMAT_VERSION, "weights": {**values["weights"]}, "others": {**values["others"]}}
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged: {first_line(error)}. Remove it to go on without its check.") from None


def _write_record(folder: Path, record: _Record) -> None:
    files.write_text(folder / FILE, json.dumps(record, indent=1) + "\n")


def _checksums(file: Path) -> TensorChecksums:
    status = file.stat()
    if status.st_size < _REMEMBERED_FROM_BYTES:
        return _read_checksums(file)
    return _remembered(file.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=1024)  # the cache folder may be read-only
def _remembered(file: Path, stamp: tuple[int, ...]) -> TensorChecksums:
    """Look the file up in the cache folder, by a stamp that any write to it changes."""
    note = files.cache_dir() / "checksums" / f"{digest_of([FORMAT_VERSION, str(file), stamp])}.json"
    with ExitStack() as stack:
        with suppress(OSError):  # a machine's workers all ask at once, and one of them reads
            stack.enter_context(FileLock(note.with_suffix(".lock")))
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(note.read_bytes()))
        found = _read_checksums(file)
        with suppress(OSError):
            files.write_text(note, json.dumps(found))
    return found


def _read_checksums(file: Path) -> TensorChecksums:
    if file.suffix != ".safetensors":
        return {file.name: files.checksum(file)}
    try:
        header, start = _read_header(file)
    except Exception as error:  # safetensors has an error type of its own
        raise InputError(f"Cannot load {file}: {first_line(error)}", code="damaged") from None
    found = {}
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        begin, end = entry["data_offsets"]
        found[key] = tensor_checksum(entry, files.checksum(file, start + begin, end - begin))
    return found


def _read_header(file: Path) -> tuple[dict[str, HeaderEntry], int]:
    """Return the entries of a safetensors file, and where its data starts."""
    with safe_open(file, "numpy"), file.open("rb") as stored:  # the library checks it
        (size,) = struct.unpack("<Q", stored.read(8))
        header = json.loads(stored.read(size))
    header.pop("__metadata__", None)
    return header, 8 + size
