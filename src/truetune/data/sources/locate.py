"""Find the files that a source stands for."""

import difflib
import glob
import json
import re
from pathlib import Path
from typing import Any

from truetune import console
from truetune.data.sources.formats.readers import FORMATS, DataFile, format_named
from truetune.data.sources.formats.text_files import COMPRESSED_SUFFIXES
from truetune.data.sources.splits import files_of_split, in_number_order, is_side_file, pick_split
from truetune.errors import InputError, first_line
from truetune.settings.sources import Source

_HUB_ID = re.compile(r"(?:hf://(?:datasets/)?)?(\w[\w.-]*/\w[\w.-]*)")
_OTHER_SUFFIXES = (*COMPRESSED_SUFFIXES, ".zip", ".xlsx", ".bin", ".idx")


def find_files(source: Source, evaluation: bool = False) -> list[DataFile]:
    try:
        path = Path(source.path).expanduser()
        files = _local_files(path, source, evaluation)
    except (OSError, RuntimeError) as error:
        raise InputError(f"{source.path:.300} cannot be read: {getattr(error, 'strerror', error)}.") from None
    if files is not None:
        unused = {"config": source.config, "revision": source.revision, "split": not path.is_dir() and source.split}
        for name in filter(unused.get, unused):
            console.notice(f"dataset_{name} does not apply to {source.path}, which is read whole.")
        return files
    looks_local = format_named(path) or path.suffix in _OTHER_SUFFIXES or path.parent.exists()
    if (hub_id := _HUB_ID.fullmatch(source.path)) and (source.path.startswith("hf://") or not looks_local):
        from truetune.data.sources.hub import hub_files

        return hub_files(hub_id.group(1), source, evaluation)
    if re.match(r"\w+://", source.path):
        raise InputError(f"{source.path} is a URL. Download the file first, or name a Hub dataset as OWNER/NAME.")
    raise InputError(f"{source.path} does not exist.{_suggestion(path)}")


def _local_files(path: Path, source: Source, evaluation: bool) -> list[DataFile] | None:
    if path.is_dir():
        return [DataFile(found, str(found)) for found in _in_folder(path, source, evaluation)]
    if path.is_file():
        return [DataFile(path, source.path)]
    if path.exists():
        raise InputError(f"{source.path} is a pipe or a device, and data is read twice. Save it to a file first.")
    if not re.search(r"[*?\[]", source.path) or "://" in source.path:
        return None
    found = in_number_order(glob.glob(str(path), recursive=True))  # noqa: PTH207
    if not (files := [DataFile(Path(name), name) for name in found if Path(name).is_file()]):
        raise InputError(f"No file matches {source.path}.")
    return files


def _in_folder(folder: Path, source: Source, evaluation: bool) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        folder /= pick_split(source, _listed_in(folder / "dataset_dict.json", "splits"), evaluation)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return [folder / entry["filename"] for entry in _listed_in(folder / "state.json", "_data_files")]
    everything = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    runs = tuple(f"{file.parent.relative_to(folder).as_posix()}/" for file in folder.rglob("run.yaml"))
    names = in_number_order(name for name in everything if not is_side_file(name) and not name.startswith(runs))
    if not (readable := [name for name in names if format_named(Path(name))]):
        raise InputError(f"{source.path} holds no data file. Their endings are {', '.join(FORMATS)}.")
    if others := set(names) - set(readable):
        example = f"{len(others):,} files, such as {min(others)}"
        console.notice(f"Not read in {source.path}, as their format is not known: {example}.")
    return [folder / name for name in files_of_split(readable, source, evaluation)]


def _listed_in(path: Path, key: str) -> list[Any]:
    try:
        return list(json.loads(path.read_bytes())[key])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not as `save_to_disk` writes it: {first_line(error)}.") from None


def _suggestion(path: Path) -> str:
    names = [entry.name for entry in path.parent.glob("*")] if path.parent.is_dir() else []
    if close := difflib.get_close_matches(path.name, names, 1, 0.75):
        return f" Did you mean {path.with_name(close[0])}?"
    return "" if path.suffix or len(path.parts) > 1 else " A Hub dataset is named OWNER/NAME."
