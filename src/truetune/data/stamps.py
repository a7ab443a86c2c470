"""Tell whether files that a run reads as it goes are those that it began with.

Such files can be too large to read twice. So the first ones get a checksum, and all get their size and time.
"""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypedDict

from truetune.data.wording import listed
from truetune.errors import InputError
from truetune.notices import notice

CHECKSUMMED_BYTES = 512 << 20  # over all the files: under a second
_READ_SIZE = 1 << 22
_SAME_FILES = "Give it the same files, or choose another `output_dir`."


class Stamp(TypedDict, total=False):
    """What is recorded of a file, to tell later whether it has changed."""

    version: str  # what its host calls these contents; a file that has one needs nothing else
    size: int
    time: int  # of its last change, in nanoseconds
    crc32: int


@dataclass(frozen=True)
class StampedFile:
    """A file to take a stamp of."""

    name: str  # as the user knows it
    path: Path
    version: str | None = None


class FileStamps:
    """The sizes and times that some files have now. Their checksums are made when first asked for."""

    def __init__(self, files: Sequence[StampedFile] = ()) -> None:
        self._files = files
        self._stamps = [_stamp(file) for file in files]

    @cached_property
    def stored(self) -> list[Stamp]:
        """What a checkpoint keeps."""
        room = CHECKSUMMED_BYTES
        for file, stamp in zip(self._files, self._stamps, strict=True):
            if "size" in stamp and stamp["size"] <= room:
                room -= stamp["size"]
                with suppress(OSError):  # reading its rows reports that
                    stamp["crc32"] = _checksum(file.path)
        return self._stamps

    def check(self, earlier: Sequence[Stamp]) -> None:
        """Refuse files that differ from `earlier`, and name those that may."""
        if earlier and len(earlier) != len(self._files):
            raise InputError(
                f"The run began with {len(earlier):,} of these files, and there are now {len(self._files):,}: "
                f"{listed([file.name for file in self._files])}.",
                remedy=_SAME_FILES,
                code="data_changed",
            )
        changed = []
        touched = []
        for file, now, then in zip(self._files, self.stored, earlier, strict=False):
            shared = now.keys() & then.keys()
            if any(now.get(key) != then.get(key) for key in shared - {"time"}):
                changed.append(file.name)
            elif "crc32" not in shared and "time" in shared and now["time"] != then["time"]:
                touched.append(file.name)
        if changed:
            raise InputError(
                f"The contents of {listed(changed)} have changed since the run began, so the run cannot go on.",
                remedy=_SAME_FILES,
                code="data_changed",
            )
        if touched:
            notice(
                "data_touched",
                f"Since the run began, {listed(touched)} got a new time of change, and kept the same size. "
                "That is too much to compare, so this is taken for the same run. If it was edited and not only copied, "
                "the steps so far have trained on the old contents.",
                settings=["data"],
            )


def _stamp(file: StampedFile) -> Stamp:
    if file.version:
        return Stamp(version=file.version)
    try:
        status = file.path.stat()
    except OSError:
        return Stamp()
    return Stamp(size=status.st_size, time=status.st_mtime_ns)


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(_READ_SIZE):
            total = zlib.crc32(block, total)
    return total
