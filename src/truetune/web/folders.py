"""The folders that the page was given, and the checks that keep every path inside them."""

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from truetune.errors import InputError

TRACKER_FOLDERS = ("wandb",)  # it links to its logs in the home folder, and no model is read from there
# Files that name other files, and the keys under which they can name folders.
_INDEXES = re.compile(r"(state|dataset_dict|special_tokens_map|(\w+_)?config|.*\.index)\.json")
_FOLDER_KEYS = re.compile(r".*_files?|splits")
_WILDCARD = re.compile(r"[*?\[]")
_LARGEST_INDEX = 64 << 20


class Folders:
    """The workspace is read and written. The others are only read."""

    def __init__(self, workspace: str | Path, others: Sequence[str | Path] = ()) -> None:
        self.roots = [Path(name).expanduser().resolve() for name in (workspace, *others)]
        self.workspace = self.roots[0]
        self.runs = self.workspace / "runs"
        self.private = self.workspace / ".truetune-ui"
        self.incoming = self.private / "incoming"  # where Gradio puts uploads

    def readable(self, what: str, name: str | Path, unread: Sequence[str] = ()) -> Path:
        """Return the real path of `name`, which need not exist. What a folder links to or lists is checked too."""
        path = self._inside(what, name, self.roots)
        for entry in _contents(path, unread) if path.is_dir() else [path]:
            self._check_entry(what, entry)
        return path

    def writable(self, what: str, name: str | Path) -> Path:
        """Return the real path of a folder in the workspace, no link in which leads out of it."""
        path = self._inside(what, name, [self.workspace])
        if path == self.workspace:
            raise InputError(f"{what}: name a folder inside the workspace, not the workspace itself.")
        for entry in _contents(path, TRACKER_FOLDERS):
            if entry.is_symlink():
                self._inside(what, entry, [self.workspace])
        return path

    def place(self, what: str, name: str | Path) -> Path:
        """Return the real path of `name`, with no look at what is in it."""
        return self._inside(what, name, self.roots)

    def check_beside(self, what: str, file: Path) -> None:
        """Check a file's neighbours, where those are read with it, as merges.txt is with vocab.json."""
        for entry in file.parent.iterdir():
            if entry.is_file() and not entry.name.startswith("."):
                self._check_entry(what, entry)

    def data(self, what: str, name: str) -> str:
        """Return a file, folder, glob or Megatron prefix, made absolute. Any other name is left for the Hub."""
        path = self.readable(what, name)
        given = str(self.workspace / Path(name).expanduser())
        halves = [stem + end for stem in (given, given[:-4]) for end in (".bin", ".idx") if os.path.lexists(stem + end)]
        for half in halves:
            self.readable(what, half)
        if path.exists():
            return str(path)
        if _WILDCARD.search(name):
            return self._pattern(what, name)
        return given if halves else name

    def _pattern(self, what: str, name: str) -> str:
        """Return a glob made absolute, if all that it matches may be read."""
        if ".." in Path(name).parts:
            raise InputError(f"{what}: a pattern cannot hold `..`. Write {name} without it.")
        pattern = str(Path(glob.escape(str(self.workspace))) / Path(name).expanduser())
        for ending in ("", ".idx"):
            for match in glob.iglob(pattern + ending, recursive=True):  # noqa: PTH207
                self._inside(what, match, self.roots, said=name)
                if Path(match).is_file():
                    self.data(what, match)
        if name.startswith("hf://"):
            return name
        return pattern

    def local_models(self) -> list[str]:
        """Return the folders that hold a model or an adapter, down to two levels below each root."""
        found = set()
        for root, depth, name in product(self.roots, range(3), ("config.json", "adapter_config.json")):
            for file in root.glob("[!.]*/" * depth + name):
                if file.parent.resolve() == file.parent:
                    found.add(self.short(file.parent))
        return sorted(found)

    def run_folders(self) -> list[Path]:
        """Return the folders that may hold a run: those in runs/, and the trials of the sweeps among them."""
        return [*self.runs.glob("[!.]*"), *self.runs.glob("[!.]*/trial-*")]

    def relative(self, path: Path) -> str:
        return path.relative_to(self.workspace).as_posix()

    def short(self, text: str | Path) -> str:
        """Return `text`, with paths in the workspace made relative to it."""
        return str(text).replace(f"{self.workspace}{os.sep}", "")

    def _check_entry(self, what: str, entry: Path) -> None:
        if entry.is_symlink():
            target = self._inside(what, entry, self.roots)
            if target.is_dir():
                raise InputError(f"{what}: {self.short(entry)} is a link to a folder. Name that folder itself.")
        if _INDEXES.fullmatch(entry.name):
            self._check_named_files(what, entry)

    def _check_named_files(self, what: str, index: Path) -> None:
        """Check each string as a file's name. Only some keys can name folders, since `/` is also a token."""
        named = {(value, any(map(_FOLDER_KEYS.fullmatch, keys))) for keys, value in strings(read_json(index))}
        for value, may_be_folder in named:
            for path in (index.parent / value, self.workspace / value):
                if os.path.isfile(path) or (may_be_folder and os.path.isdir(path)):  # noqa: PTH112, PTH113
                    self._inside(what, path, self.roots, said=f"a file that {self.short(index)} names")

    def _inside(self, what: str, name: str | Path, roots: Sequence[Path], said: str = "") -> Path:
        try:
            path = (self.workspace / Path(name).expanduser()).resolve()
            path.exists()
        except (OSError, RuntimeError, ValueError):
            raise InputError(f"{what}: {str(name)!r:.200} cannot be used as a path.") from None
        below = [path.relative_to(root).parts for root in roots if path.is_relative_to(root)]
        if not below:
            way_out = "The page writes only in its workspace."
            if roots is self.roots:
                way_out = "Move it there, or start the page with: truetune ui --allow FOLDER"
            raise InputError(f"{what}: {said or self.short(name)} is outside the folders of this page. {way_out}")
        if all(any(part.startswith(".") for part in parts) for parts in below):
            raise InputError(f"{what}: {said or self.short(name)} is hidden, and the page leaves hidden files alone.")
        return path


def read_json(file: Path) -> object:
    """Return a file's value, or None if it is not JSON: whatever reads it next says what is wrong with it."""
    try:
        if not file.is_file():
            return None
        if file.stat().st_size <= _LARGEST_INDEX:
            return json.loads(file.read_bytes())
    except (OSError, ValueError):
        return None
    except RecursionError:
        pass
    raise InputError(f"{file} is too large, or too deeply nested, for the page to check the files that it names.")


def strings(value: object) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each string in a JSON value, with the keys that lead to it."""
    pending: list[tuple[tuple[str, ...], object]] = [((), value)]
    while pending:
        keys, value = pending.pop()
        if isinstance(value, str):
            yield keys, value
        elif isinstance(value, dict):
            pending += [((*keys, str(key)), entry) for key, entry in value.items()]
        elif isinstance(value, list | tuple):
            pending += [(keys, entry) for entry in value]


def _contents(folder: Path, unread: Sequence[str]) -> Iterator[Path]:
    """Yield all in a folder but what is hidden, which no reader opens, and what is in its `unread` folders."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in (*folders, *files) if not name.startswith("."))
        folders[:] = [name for name in folders if name not in unread]
