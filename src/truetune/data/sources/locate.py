"""Find the files that a source stands for."""

import difflib
import glob
import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from truetune import storage, urls
from truetune.config.sources import Source
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.schemas.rows import BadRow, Document
from truetune.data.sources.formats.compression import COMPRESSED_SUFFIXES
from truetune.data.sources.formats.readers import FORMATS, DataFile, Remote, format_named, read_quietly
from truetune.data.sources.in_memory import ITERABLE, StreamedRows
from truetune.data.sources.listing import Listing
from truetune.data.sources.slices import sliced
from truetune.data.sources.splits import files_of_split, pick_split, say_mixed_splits
from truetune.errors import InputError, first_line
from truetune.notices import notice
from truetune.storage import copies, objects

_HUB_ID = re.compile(r"(?:hf://(?:datasets/)?)?(\w[\w.-]*/\w[\w.-]*)")
_HUB_FILES = re.compile(r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)/(.+)")
_WILDCARD = re.compile(r"[*?\[]")
_PARTITION = re.compile(r"(\w+)=(.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_LAYOUT_MARKS = {"_delta_log", "dataset_dict.json", "dataset_info.json", "run.yaml"}
_OTHER_SUFFIXES = (*COMPRESSED_SUFFIXES, ".zip", ".bin", ".idx")


def find_files(source: Source, evaluation: bool = False) -> list[DataFile]:
    """Return the files of a path, a glob or a Hub dataset. With `evaluation`, the default split is a held-out one."""
    if source.rows is not None:
        return sliced([DataFile(Path(source.path), source.path, rows=StreamedRows(source.rows))], source)
    if source.path == ITERABLE:
        raise InputError("This run streamed a Python iterable. To go on, call truetune.train with the same rows again.")
    source = replace(source, path=urls.as_local(source.path))
    if urls.is_copy(source.path):
        in_place = _stored_files(source, evaluation) if source.streams else None
        if in_place:
            return sliced(in_place, source)
        storage.fetch(source.path)
    try:
        path = Path(source.path).expanduser()
        files = _local_files(path, source, evaluation)
    except (OSError, RuntimeError) as error:
        raise InputError(f"{source.path:.300} cannot be read: {getattr(error, 'strerror', error)}.") from None
    if files is not None:
        _say_unused(source, path)
        return sliced(files, source)
    on_the_hub = _hub_address(source.path)
    if on_the_hub:
        from truetune.data.sources.hub import hub_files

        repository, pattern = on_the_hub
        return hub_files(repository, source, evaluation, pattern)
    if re.match(r"\w+://", source.path):
        raise InputError(f"{source.path} is a URL. Download the file first, or name a Hub dataset as OWNER/NAME.")
    raise InputError(f"{source.path} does not exist.{_suggestion(path)}")


def _stored_files(source: Source, evaluation: bool) -> list[DataFile] | None:
    """Return a URL's files, to be read in place. None for a folder with a layout of its own, which is downloaded."""
    path = Path(source.path)
    entries = copies.matching(path)
    if not entries or any(_LAYOUT_MARKS.intersection(file.parts[len(path.parts) :]) for file in entries):
        return None
    fixed = next((at for at, part in enumerate(path.parts) if _WILDCARD.search(part)), len(path.parts))
    folder = Path(*path.parts[:fixed])
    listing = Listing(source.path, (file.relative_to(folder).as_posix() for file in entries))
    if folder != path:
        say_mixed_splits(listing.names, source, evaluation)
    elif path not in entries:
        listing.keep_data_files()
        listing.keep(files_of_split(listing.names, source, evaluation), "not of the chosen split")
        if len(listing.formats()) != 1:
            return None
    if folder != path or path in entries:
        _say_unused(source, path)
    found = []
    for file in (folder / name for name in listing.close()):
        remote = Remote(*objects.filesystem(file), entries[file].size, in_object_storage=True)
        version = entries[file].version
        found.append(replace(_found(str(file), fixed), name=urls.as_url(file), remote=remote, version=version))
    return found


def _hub_address(name: str) -> tuple[str, str] | None:
    """Return the repository that a name which is no local path stands for, and a glob of its files or ""."""
    path = Path(name)
    looks_local = format_named(path) or path.suffix in _OTHER_SUFFIXES or path.parent.exists()
    whole = _HUB_ID.fullmatch(name)
    if whole and (name.startswith("hf://") or not looks_local):
        return whole[1], ""
    some = _HUB_FILES.fullmatch(name)
    return (some[1], some[2]) if some else None


def _say_unused(source: Source, path: Path) -> None:
    given = {"dataset_config": source.config, "dataset_revision": source.revision}
    if not path.is_dir() and not source.part:
        given["dataset_split"] = source.split
    for name, value in given.items():
        if value:
            notice("setting_ignored", f"{name} does not apply to {source.path}, which is read whole.", settings=[name])


def _local_files(path: Path, source: Source, evaluation: bool) -> list[DataFile] | None:
    if path.is_dir():
        return [_found(str(found), len(path.parts)) for found in _in_folder(path, source, evaluation)]
    if path.is_file():
        return [DataFile(path, source.path)]
    if path.exists():
        raise InputError(f"{source.path} is a pipe or a device, and data is read twice. Save it to a file first.")
    if not _WILDCARD.search(source.path) or "://" in source.path:
        return None
    found = glob.glob(str(path), recursive=True)  # noqa: PTH207
    files = [name for name in found if Path(name).is_file()]
    if not files:
        raise InputError(f"No file matches {source.path}.")
    parents = {parent for name in files for parent in Path(name).parents}
    listing = Listing(source.path, (name for name in found if Path(name) not in parents))
    listing.leave_out("not files", lambda name: not Path(name).is_file())
    shared = os.path.commonpath([Path(name).parent for name in files])
    say_mixed_splits([os.path.relpath(name, shared or None) for name in listing.names], source, evaluation)
    fixed = next((at for at, part in enumerate(path.parts) if _WILDCARD.search(part)), len(path.parts))
    return [_found(name, fixed) for name in listing.close()]


def _found(name: str, given_parts: int) -> DataFile:
    """A partitioned table keeps columns in the names of its folders: those below the parts that the user gave."""
    path = Path(name)
    partition = []
    if format_named(path) in ("parquet", "arrow"):
        for column in filter(None, map(_PARTITION.fullmatch, path.parts[given_parts:-1])):
            partition.append((column[1], None if column[2] == _NULL_PARTITION else unquote(column[2])))
    return DataFile(path, name, partition=tuple(partition))


def _in_folder(folder: Path, source: Source, evaluation: bool) -> list[Path]:
    if any(b'"remove":' in log.read_bytes() for log in folder.glob("_delta_log/*.json")):
        raise InputError(
            f"{source.path} is a Delta table, and its files still hold rows that were deleted or replaced.",
            remedy="Write its present rows to a new folder, as plain Parquet.",
        )
    if (folder / "dataset_dict.json").is_file():
        folder /= pick_split(source, _listed_in(folder / "dataset_dict.json", "splits"), evaluation)
    entries = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    listing = Listing(source.path, (path.relative_to(folder).as_posix() for path in entries))
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        listing.names = [name for name in listing.names if name not in ("state.json", "dataset_info.json")]
        saved = [entry["filename"] for entry in _listed_in(folder / "state.json", "_data_files")]
        listing.keep(saved, "no part of the saved dataset")
        return [folder / name for name in listing.close()]
    runs = tuple(f"{file.parent.relative_to(folder).as_posix()}/" for file in folder.rglob("run.yaml"))
    listing.leave_out("a run's files", lambda name: name.startswith(runs))
    listing.leave_out("links that lead to no file", lambda name: not (folder / name).is_file())
    listing.keep_data_files()
    if not listing.names:
        listing.close()
        raise InputError(f"{source.path} holds no data file. Their endings are {', '.join(FORMATS)}.")
    listing.keep(files_of_split(listing.names, source, evaluation), "not of the chosen split")
    tables = [folder / name for name in listing.names if format_named(Path(name)) != "text"]
    if 0 < len(tables) < len(listing.names) and not _holds_text(tables[0], source):
        listing.leave_out("text files beside other rows", lambda name: format_named(Path(name)) == "text")
    return [folder / name for name in listing.close()]


def _holds_text(path: Path, source: Source) -> bool:
    finder = ShapeFinder(source.columns)
    for _, value in islice(read_quietly(DataFile(path, str(path)), finder.knows), 10):
        with suppress(BadRow):
            return isinstance(finder.read(value)[0], Document)
    return False


def _listed_in(path: Path, key: str) -> list[Any]:
    try:
        return list(json.loads(path.read_bytes())[key])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not as `save_to_disk` writes it: {first_line(error)}.") from None


def _suggestion(path: Path) -> str:
    names = []
    if path.parent.is_dir():
        names = [entry.name for entry in path.parent.glob("*")]
    close = difflib.get_close_matches(path.name, names, 1, 0.75)
    if close:
        return f" Did you mean {path.with_name(close[0])}?"
    if path.suffix or len(path.parts) > 1:
        return ""
    return " A Hub dataset is named OWNER/NAME."
