"""Bringing a URL's local copy up to date, and sending what was written into it."""

import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from truetune import console, files, urls
from truetune.errors import InputError, RunError
from truetune.notices import notice
from truetune.storage import lease, objects, records
from truetune.storage.objects import Entry, StorageError
from truetune.storage.waiting import SECONDS_OF_RETRIES, Patience

STATE = "state.json"
COMMIT = "progress.json"  # a checkpoint in a store exists once this does
Wanted = Callable[[Path], bool]

_CONNECTIONS = 8
_ANNOUNCED_BYTES = 1 << 26
_PART_OF_A_RUN = re.compile(r"(.+)/(run\.yaml|checkpoints/step-\d+(/model)?|results/step-\d+)")
_IN_A_CHECKPOINT = re.compile(r"checkpoints/(damaged-)?step-\d+[^/]*/(?P<name>.+)")
_OF_TRAINING = ("reference", "teacher", "tensorboard")
_WEIGHTS = (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".onnx", ".h5", ".msgpack")
_PAIR = (".bin", ".idx")  # Megatron's
_WILDCARD = re.compile(r"[*?\[]")
# Without the first, a part of a model would pass for a whole one. With the last, a folder looks like a model.
_ORDER = {"truetune_checksums.json": 0, "config.json": 2, "adapter_config.json": 2}

_fetched: set[tuple[Path, bool]] = set()
_being_written: list[Path] = []


def fetch(name: urls.Name, weights: bool = True) -> str:
    """Bring the local copy of a URL up to date, and return its path. Any other name stays as it is.

    Args:
        name: A storage URL or its copy's path: a file, folder, glob or Megatron prefix; a run, or a part of one.
        weights: False leaves out the files of a model's weights. A checkpoint's are fetched when they are read.

    Examples:
        >>> Path(fetch("s3://runs/router"), "metrics.jsonl").read_text()
    """
    local = urls.as_local(name)
    path = Path(local)
    if not urls.is_copy(local) or _is_scratch(path) or any(map(path.is_relative_to, _being_written)):
        return local
    try:
        _fetch(path, weights)
    except StorageError as error:
        if not {(path, weights), (path, True)} & _fetched:
            remedy = "Check the URL, and the store's address and credentials in the environment."
            raise StorageError(f"Cannot read {error}", remedy=remedy, code="storage") from None
        notice("storage_unreachable", f"The store cannot be reached, so {path} is used as it was fetched.")
    except OSError as error:
        raise _no_room(path, str(error.strerror)) from None
    _fetched.add((path, weights))
    return local


def fetch_file(file: Path) -> Path:
    """Make one file of a checkpoint present, if its store has it. A local path stays as it is."""
    if not urls.is_copy(file) or ".." in file.parts:
        return file
    try:
        with records.turn(file):
            Patience(SECONDS_OF_RETRIES).retry(partial(_refresh, file))
    except OSError as error:
        raise _no_room(file, str(error.strerror)) from None
    return file


def fetch_files(checkpoint: Path) -> None:
    """Make all of a checkpoint's files present."""
    if urls.is_copy(checkpoint):
        _each(fetch_file, list(Patience(SECONDS_OF_RETRIES).retry(partial(objects.listing, checkpoint))))


def publish(name: urls.Name, replacing: str | None = None) -> None:
    """Send a file or folder that was written in a URL's copy. A local path needs nothing.

    A run that is training sends its own files, so this is for those that are written at other times.

    Args:
        name: The file or folder.
        replacing: A pattern for the names of a folder's objects that are removed if the copy does not have them.

    Examples:
        >>> files.write_text(run.path / "notes.txt", "Worth another epoch.")
        >>> publish(run.path / "notes.txt")
    """
    path = Path(urls.as_local(name))
    if not urls.is_copy(path) or any(map(path.is_relative_to, _being_written)):
        return
    patience = Patience(SECONDS_OF_RETRIES)
    try:
        send_all(unsent(path), lambda file: patience.retry(partial(send, file)))
        for file in objects.listing(path) if replacing else ():
            if file.parent == path and file.match(str(replacing)) and not file.exists():
                objects.delete(file)
    except StorageError as error:
        raise StorageError(f"Cannot write {error}", code="storage") from None


def send(file: Path, check: objects.Check | None = None) -> None:
    """Upload one file, unless the store has it as it is. `check` raises if the run has another writer."""
    if records.version_of(file) or not file.exists():
        return
    stamp = records.stamp_of(file)
    objects.upload(file, check)
    entry = objects.entry(file)
    if entry is None or entry.size < stamp[1]:
        raise StorageError(f"{file}: the store does not have what it was sent.", code="storage")
    records.note_same(file, entry.version, stamp)


def send_all(names: Iterable[Path], send_one: Callable[[Path], object]) -> None:
    """Send files side by side, but in an order that never shows a part of a model as a whole one."""
    names = list(names)
    for turn in range(3):
        _each(send_one, [file for file in names if _ORDER.get(file.name, 1) == turn])


def unsent(path: Path) -> list[Path]:
    """List the files at or below a path that are new or changed. Hidden ones and links are this machine's own."""
    found = [file for file in _local_files(path) if not any(part[0] == "." for part in file.relative_to(path).parts)]
    return [file for file in found if not file.is_symlink() and not records.version_of(file)]


def pull(folder: Path, listing: Mapping[Path, Entry], wanted: Wanted, writer: str | None) -> None:
    """Make a copy agree with its store's `listing`, and download what is `wanted`.

    What was written here and not sent is kept, as long as the run's last `writer` is the one that this machine knows.
    """
    with records.turn(folder):
        keeps_own = writer in records.writers_of(folder) or _is_in_own_run(folder)
        if writer is None and records.writers_of(folder):
            _set_aside_unsent(folder)
        inner_runs = _runs_in(folder, listing)
        for file in _local_files(folder):
            version = records.version_of(file)
            is_current = file in listing and listing[file].version == version
            if is_current or inner_runs.intersection(file.parents):
                continue
            if not (keeps_own and _is_ahead(file)):
                _discard(file)
        records.note_writer(folder, writer)
        missing = [file for file in listing if wanted(file) and not _is_scratch(file) and not file.exists()]
        _download_all(folder, {file: listing[file] for file in missing if inner_runs.isdisjoint(file.parents)})


def needed_at_once(run: Path, file: Path) -> bool:
    """Return whether a run's file is fetched with the run. Of a checkpoint, only what shows that it is there."""
    inside = _IN_A_CHECKPOINT.fullmatch(file.relative_to(run).as_posix())
    return inside is None or inside["name"] == COMMIT


def writer_in(run: Path, listing: Mapping[Path, Entry]) -> str | None:
    """Identify a run's last writer. One that was copied into the store has had none, and goes by its state."""
    if any(file.parent == run / lease.FOLDER for file in listing):
        holder = lease.latest_holder(run)
        if holder:
            return holder.token
    if run / STATE in listing and run / "run.yaml" in listing:
        return listing[run / STATE].version
    return None


@contextmanager
def being_written(run: Path) -> Iterator[None]:
    """Inside the block, the copy is ahead of the store: it is neither fetched, nor sent by `publish`."""
    _being_written.append(run)
    try:
        yield
    finally:
        _being_written.remove(run)
        _fetched.add((run, True))


def matching(path: Path) -> dict[Path, Entry]:
    """List the objects of a file, a folder or a glob."""
    folder, matches = _glob(path)
    return {file: entry for file, entry in objects.listing(folder).items() if matches(file)}


def _fetch(path: Path, weights: bool) -> None:
    folder, is_named = _glob(path)
    part = _PART_OF_A_RUN.fullmatch(path.as_posix())
    in_a_run = folder == path and part is not None and objects.entry(Path(part[1], STATE)) is not None
    if part and in_a_run:
        folder = Path(part[1])
    listing = objects.listing(folder)
    writer = writer_in(folder, listing)

    def wanted(file: Path) -> bool:
        if file.suffix in _WEIGHTS and not (weights and is_named(file)):
            return False
        if writer is None:
            return in_a_run or is_named(file)
        if path.name == "model" and is_named(file):
            return True
        return needed_at_once(folder, file) and file.relative_to(folder).parts[0] not in _OF_TRAINING

    pull(folder, listing, wanted, writer)
    for run in _runs_in(folder, listing):
        if is_named(run):
            _fetch(run, weights)
    if folder == path and weights and (not listing or path.suffix in _PAIR):
        prefix = path.with_suffix("") if path.suffix in _PAIR else path
        for file in (Path(f"{prefix}{suffix}") for suffix in _PAIR):
            pull(file, objects.listing(file), lambda _: True, None)


def _glob(path: Path) -> tuple[Path, Wanted]:
    """Return the folder to list for a path that may have wildcards, and a test for the files that it names."""
    from fsspec.utils import glob_translate

    names = path.relative_to(urls.copies_dir()).parts
    fixed = next((at for at, name in enumerate(names) if _WILDCARD.search(name)), None)
    if fixed is None:
        return path, lambda file: file.is_relative_to(path)
    folder = urls.copies_dir().joinpath(*names[:fixed])
    try:
        pattern = re.compile(glob_translate("/".join(names[fixed:])))
    except ValueError as error:
        raise InputError(f"{path} is not a valid glob: {error}.") from None

    def matches(file: Path) -> bool:
        spellings = [file]
        if file.suffix in _PAIR:
            spellings += [file.with_suffix(suffix) for suffix in ("", *_PAIR)]
        return file.is_relative_to(path) or any(
            pattern.match(each.relative_to(folder).as_posix()) for each in spellings
        )

    return folder, matches


def _runs_in(folder: Path, listing: Iterable[Path]) -> set[Path]:
    """Return the runs below a folder. Each has a writer of its own, and so is pulled by itself."""
    return {file.parents[1] for file in listing if file.parent.name == lease.FOLDER} - {folder}


def _is_in_own_run(path: Path) -> bool:
    """Return whether a path lies within a run whose last writer is the one that this machine knows."""
    for run in path.parents:
        known = records.writers_of(run)
        if known:
            holder = lease.latest_holder(run)
            return holder is not None and holder.token in known
    return False


def _is_ahead(file: Path) -> bool:
    """Return whether a file is unsent, or was sent after its folder was listed: its run may be training here."""
    version = records.version_of(file)
    if version is None:
        return True
    entry = objects.entry(file)
    return records.version_of(file) != version or (entry is not None and entry.version == version)


def _set_aside_unsent(run: Path) -> None:
    """The run is gone from its store. It may have been deleted, but this may as well be the wrong store."""
    names = unsent(run)
    if not names:
        return
    aside = files.cache_dir() / "unsent" / f"{run.name}-{uuid.uuid4().hex[:8]}"
    for file in names:
        target = aside / file.relative_to(run)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, target)
    notice("unsent_set_aside", f"The store no longer has {run}. What this machine had yet to send is in {aside}.")


def _refresh(file: Path) -> None:
    version = records.version_of(file)
    if version is None and file.exists():  # it was written here
        return
    entry = objects.entry(file)
    if entry is None:
        file.unlink(missing_ok=True)
    elif entry.version != version:
        _check_room(file, entry.size)
        _download(file, entry)


def _check_room(path: Path, size: int) -> None:
    """A client reports a full disk as it does an outage, which would be waited out."""
    free = shutil.disk_usage(urls.copies_dir()).free
    if size > free:
        raise _no_room(path, f"it takes {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")


def _download_all(folder: Path, entries: Mapping[Path, Entry]) -> None:
    if not entries:
        return
    size = sum(entry.size for entry in entries.values())
    _check_room(folder, size)
    if size < _ANNOUNCED_BYTES:
        _each(lambda file: _download(file, entries[file]), list(entries))
        return
    console.say(f"Downloading {size >> 20:,} MiB of {folder} to {files.cache_dir()}.")
    with console.progress("Downloading", len(entries)) as advance:

        def download(file: Path) -> None:
            _download(file, entries[file])
            advance(1, "files")

        _each(download, list(entries))


def _download(file: Path, entry: Entry) -> None:
    with files.staged(file) as partial_file:
        objects.download(file, partial_file)
        records.note_same(file, entry.version, records.stamp_of(partial_file))  # a rename keeps the stamp


def _each(call: Callable[[Path], object], names: list[Path]) -> None:
    if len(names) == 1:
        call(names[0])
        return
    pool = ThreadPoolExecutor(_CONNECTIONS)
    try:
        list(pool.map(call, names))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _local_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    found: list[Path] = []
    with suppress(FileNotFoundError):  # there is no copy, or rotation has just removed this folder
        for entry in sorted(path.iterdir()):
            if not _is_scratch(entry) and not entry.is_symlink():
                found += _local_files(entry)
    return found


def _is_scratch(path: Path) -> bool:
    names = path.relative_to(urls.copies_dir()).parts
    return any(name.startswith(files.PARTIAL_PREFIX) or name in (".lock", lease.FOLDER) for name in names)


def _discard(file: Path) -> None:
    """Remove a file, and the folders that it leaves empty."""
    file.unlink(missing_ok=True)
    records.forget(file)
    with suppress(OSError):
        for folder in file.parents:
            folder.rmdir()


def _no_room(path: Path, cause: str) -> RunError:
    text = f"The local copy of {path} cannot be written in {files.cache_dir()}: {cause}."
    return RunError(text, remedy="Free some space, or set TRUETUNE_CACHE to a larger disk.", code="disk_full")
