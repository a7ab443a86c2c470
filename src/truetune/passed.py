"""Files for the rows and models that Python callers pass as objects.

Each is written to the cache under the digest of its content, so the same call has the same settings, and resumes. It
stays there only while a process uses it. A run, or a saved adapter, keeps what it needs in its own `inputs` folder.
"""

import atexit
import json
import os
import shutil
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from truetune import files

INPUTS = "inputs"
_KINDS = ("rows", "models")
_USERS = "passed"  # in the cache: for each process, a lock that it holds and a list of what it uses


def reserve(kind: Literal["rows", "models"], name: str) -> Path:
    """Return the place in the cache for passed content of this name. Call it before writing or reading there."""
    cache_folder = files.cache_dir().absolute()
    entry = f"{kind}/{name}"
    own_list = _own_list(cache_folder, os.getpid())
    with FileLock(cache_folder / _USERS / ".lock"):
        listed = {each for file in own_list.parent.glob("*.list") for each in _entries(file)}
        # What is there and is in nobody's list is from a release whose runs name it, so it is never removed.
        if entry in listed or not (cache_folder / entry).exists():
            with own_list.open("a", encoding="utf-8") as file:
                file.write(f"{entry}\n")
    (cache_folder / kind).mkdir(exist_ok=True)
    return cache_folder / entry


def kept_in(folder: Path, name: str) -> str:
    """Return where `folder` keeps the passed content at `name`, and put it there. Any other name stays as it is."""
    source = Path(name)
    if source.parent not in [files.cache_dir().absolute() / kind for kind in _KINDS]:
        return name
    target = folder.resolve() / INPUTS / source.name
    if not target.exists():
        with files.staged(target) as partial:
            if source.is_dir():
                shutil.copytree(source, partial, copy_function=_link_or_copy)
                _keep_base(partial / "adapter_config.json", folder)
            else:
                _link_or_copy(source, partial)
    return str(target)


def _keep_base(adapter_config: Path, folder: Path) -> None:
    if adapter_config.is_file():
        values = json.loads(adapter_config.read_bytes())
        values["base_model_name_or_path"] = kept_in(folder, values["base_model_name_or_path"])
        files.write_text(adapter_config, json.dumps(values))  # a new file, and so not the cache's


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # they are on two file systems
        shutil.copy2(source, target)


@cache
def _own_list(cache_folder: Path, process: int) -> Path:
    """Enter this process as a user of the cache, and clear up after those that were killed."""
    users = cache_folder / _USERS
    users.mkdir(parents=True, exist_ok=True)
    _remove_unused(cache_folder)
    own = users / f"{uuid.uuid4().hex}.list"
    lock = FileLock(own.with_suffix(".lock"), thread_local=False)
    lock.acquire()

    def leave() -> None:
        if os.getpid() == process:  # and not a fork of it
            lock.release()
            with suppress(OSError):
                _remove_unused(cache_folder)

    atexit.register(leave)
    return own


def _remove_unused(cache_folder: Path) -> None:
    """Remove what only processes that have ended were using."""
    with FileLock(cache_folder / _USERS / ".lock"):
        lists = list((cache_folder / _USERS).glob("*.list"))
        ended = [file for file in lists if _has_ended(file)]
        in_use = {entry for file in lists if file not in ended for entry in _entries(file)}
        for file in ended:
            for entry in _entries(file) - in_use:
                files.remove(cache_folder / entry)
            file.unlink()
            file.with_suffix(".lock").unlink(missing_ok=True)


def _has_ended(list_file: Path) -> bool:
    try:
        with FileLock(list_file.with_suffix(".lock"), timeout=0):
            return True
    except Timeout:
        return False


def _entries(list_file: Path) -> set[str]:
    """Read a process's list. A line that a kill has torn names no entry."""
    lines = list_file.read_text(encoding="utf-8").split("\n")[:-1]
    return {line for line in lines if Path(line).parent.name in _KINDS and len(Path(line).parts) == 2}
