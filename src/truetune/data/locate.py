"""Find the files that a source stands for."""

import difflib
import glob
import json
import re
from pathlib import Path

from truetune import console
from truetune.data.readers import FORMATS, DataFile, format_named
from truetune.errors import InputError, first_line
from truetune.settings.sources import Source

_HUB_ID = re.compile(r"(?:hf://(?:datasets/)?)?(\w[\w.-]*/\w[\w.-]*)")
_SIDE_FILE = re.compile(r"(readme|licen[cs]e|notice|changelog)(\.\w+)?|dataset_infos?\.json|[._].*", re.IGNORECASE)
_SPLIT_NAMES = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def find_files(source: Source, evaluation: bool = False) -> list[DataFile]:
    """`evaluation` prefers the validation or test split, where the source has splits and names none."""
    path = Path(source.path).expanduser()
    try:
        if path.is_dir():
            return _in_folder(path, source, evaluation)
        if path.is_file():
            return [DataFile(path, source.path)]
        if path.exists():
            raise InputError(f"{source.path} is a pipe or a device, and data is read twice. Save it to a file first.")
    except OSError as error:
        raise InputError(f"{source.path} cannot be read: {error.strerror}.") from None
    if re.search(r"[*?\[]", source.path):
        found = sorted(glob.glob(str(path), recursive=True), key=_in_number_order)  # noqa: PTH207
        if not (files := [DataFile(Path(name), name) for name in found if Path(name).is_file()]):
            raise InputError(f"No file matches {source.path}.")
        return files
    hub_id = _HUB_ID.fullmatch(source.path)
    looks_local = format_named(path) or path.suffix in (".gz", ".zst", ".xlsx", ".bin", ".idx") or path.parent.exists()
    if hub_id and (source.path.startswith("hf://") or not looks_local):
        from truetune.data.hub import hub_files

        return hub_files(hub_id.group(1), source, evaluation)
    raise InputError(f"{source.path} does not exist.{_suggestion(path)}")


def pick_split(source: Source, splits: list[str], evaluation: bool) -> str:
    wanted = [source.split] if source.split else ["validation", "test"] if evaluation else ["train"]
    found = [split for name in wanted for split in splits if re.fullmatch(_spellings(name), split)]
    if not found and (source.split or len(splits) != 1):
        setting = "`split` in its `eval_data` entry" if evaluation else "--dataset_split"
        raise InputError(f"{source.path} has no split {wanted[0]!r}. Choose one with {setting}: {', '.join(splits)}.")
    split = source.split if source.split in splits else (found or splits)[0]
    if not source.split and len(splits) > 1:
        console.notice(f"{source.path} has the splits {', '.join(splits)}. Using {split}.")
    return split


def _spellings(split: str) -> str:
    return _SPLIT_NAMES.get(split, re.escape(split))


def _in_folder(folder: Path, source: Source, evaluation: bool) -> list[DataFile]:
    if (folder / "dataset_dict.json").is_file():
        folder /= pick_split(source, _listed_in(folder / "dataset_dict.json", "splits"), evaluation)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        paths = [folder / entry["filename"] for entry in _listed_in(folder / "state.json", "_data_files")]
        return [DataFile(path, str(path)) for path in paths]
    everything = [
        path
        for path in sorted(folder.rglob("*"), key=_in_number_order)
        if path.is_file() and not any(map(_SIDE_FILE.fullmatch, path.relative_to(folder).parts))
    ]
    if not (paths := [path for path in everything if format_named(path)]):
        raise InputError(f"{source.path} holds no data file. Their endings are {', '.join(FORMATS)}.")
    if others := [path.name for path in everything if not format_named(path)]:
        console.notice(
            f"Not read in {source.path}, as their format is not known: {len(others):,} files, such as {others[0]}."
        )
    return [DataFile(path, str(path)) for path in _of_split(paths, folder, source, evaluation)]


def _of_split(paths: list[Path], folder: Path, source: Source, evaluation: bool) -> list[Path]:
    """A folder with train.jsonl and test.jsonl has splits, and the test rows must not be trained on."""
    splits: dict[str, list[Path]] = {}
    for name in dict.fromkeys([*_SPLIT_NAMES, source.split or "train"]):
        pattern = re.compile(rf"(?<![a-z])({_spellings(name)})(?![a-z])", re.IGNORECASE)
        if named := [path for path in paths if pattern.search(str(path.relative_to(folder)))]:
            splits[name] = named
    if not splits or not (source.split or ("train" in splits and len(splits) > 1)):
        return paths
    chosen = splits[pick_split(source, list(splits), evaluation)]
    if loose := set(paths).difference(*splits.values()):
        console.notice(
            f"Not read in {source.path}, as no split is in their name: {len(loose):,} files, such as {min(loose).name}."
        )
    return chosen


def _listed_in(path: Path, key: str) -> list:
    try:
        return list(json.loads(path.read_bytes())[key])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not as `save_to_disk` writes it: {first_line(error)}.") from None


def _in_number_order(path: object) -> list[str]:
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", str(path))]


def _suggestion(path: Path) -> str:
    names = [entry.name for entry in path.parent.glob("*")] if path.parent.is_dir() else []
    if close := difflib.get_close_matches(path.name, names, 1, 0.75):
        return f" Did you mean {path.with_name(close[0])}?"
    return "" if path.suffix or len(path.parts) > 1 else " A Hub dataset is named OWNER/NAME."
