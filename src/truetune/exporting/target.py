"""An export's folder: new or empty, filled whole or not at all, and tidied after a kill."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from truetune import files, storage, urls
from truetune.errors import InputError, RunError, first_line
from truetune.storage import objects

_MOVING = "moving.json"


def check_unused(target: Path) -> None:
    """Refuse a folder that holds anything but what a killed export left, and tidy that away."""
    is_stored = urls.is_copy(target) and bool(objects.listing(target))
    try:
        if urls.is_copy(target) and not is_stored:
            storage.fetch(target)  # which clears what the store no longer has
        for scratch in _scratch(target, target.parent), _scratch(target, target):
            if scratch.is_dir():
                _tidy(scratch, target)
        used = target.exists()
        if target.is_dir():
            used = any(not entry.name.startswith(files.PARTIAL_PREFIX) for entry in target.iterdir())
    except OSError as error:
        raise InputError(f"Cannot write to {target}: {error.strerror}.") from None
    if used or is_stored:
        raise InputError(
            f"{target} exists and is not an empty folder. Nothing is overwritten.", remedy="Choose another `to`."
        )


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a hidden folder that becomes `target` on success. Unlike `files.staged`, it never replaces anything."""
    from safetensors import SafetensorError

    in_place = target.is_dir()  # an empty folder may be a mount point, which cannot move
    scratch = _scratch(target, target if in_place else target.parent)
    lock = FileLock(scratch / "lock", timeout=5)
    try:
        scratch.parent.mkdir(parents=True, exist_ok=True)
        scratch.mkdir()
        lock.acquire()
    except OSError as error:
        if scratch.is_dir():
            raise _busy(target) from None
        raise InputError(f"Cannot write to {target}: {error.strerror}.") from None
    try:
        folder = scratch / "model"
        folder.mkdir()
        yield folder
        files.flush_to_disk(folder)
        names = sorted((entry.name for entry in folder.iterdir()), key=lambda name: name == "config.json")
        taken = [name for name in names if (target / name).exists()]
        if taken:
            raise InputError(f"{target / taken[0]} appeared during the export. Nothing is overwritten.")
        if in_place:
            files.write_text(scratch / _MOVING, json.dumps(names))
            for name in names:
                (folder / name).rename(target / name)
            (scratch / _MOVING).unlink()
        else:
            folder.rename(target)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {target}: {first_line(error)}. The run is unchanged.") from None
    finally:
        lock.release()
        _tidy(scratch, target)
    storage.publish(target)


def _scratch(target: Path, parent: Path) -> Path:
    """Name the scratch folder: the same each time, so that the next export finds what a killed one left."""
    digest = hashlib.sha256(bytes(Path(target.absolute().name))).hexdigest()[:12]
    return parent / f"{files.PARTIAL_PREFIX}export-{digest}"


def _tidy(scratch: Path, target: Path) -> None:
    """Remove the scratch folder, and the files that an export had moved out of it when it was killed."""
    try:
        with FileLock(scratch / "lock", timeout=0), suppress(FileNotFoundError):
            for name in json.loads((scratch / _MOVING).read_bytes()):
                if not (scratch / "model" / name).exists():  # it was moved before the kill
                    files.remove(target / Path(name).name)
    except Timeout:
        raise _busy(target) from None
    shutil.rmtree(scratch, ignore_errors=True)


def _busy(target: Path) -> InputError:
    return InputError(f"Another export is writing {target}.", remedy="Wait for it, or choose another `to`.")
