"""Writes a run's checkpoints while it trains. A step waits only for the copy of the state to host memory.

1. Each rank's thread writes its file, and tells the main rank its checksum.
2. The main rank's thread writes the index, the checksums and last the progress. In a folder, a rename then commits it.
3. For a URL, a second thread of each rank uploads its file, and then the main rank's commits it in the store.
4. Only then are earlier checkpoints removed.

The threads make no collective call. They leave their receipts in the ranks' key-value store.
"""

import errno
import json
import shutil
import time
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from truetune import console, files
from truetune.distributed.engines.blocks import Block, Blocks, HostCopy
from truetune.distributed.engines.checkpoint import INDEX, file_name, write_blocks, write_index
from truetune.distributed.world import World
from truetune.errors import RunError, TruetuneError, first_line
from truetune.notices import Notice
from truetune.runs import remote
from truetune.runs.checkpoints import CHECKSUMS, FORMAT_VERSION, PROGRESS, Progress, check_finite
from truetune.runs.folder import RunFolder
from truetune.storage.waiting import Background, Patience

_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class _Save:
    """One checkpoint on its way."""

    step: int
    place: Path  # where its files are written
    progress: str
    writers: dict[Block, int]
    then: Callable[[], None]


class CheckpointWriter:
    """One rank's part in saving. Use it in a `with`. Every rank makes each call."""

    def __init__(self, folder: RunFolder, world: World) -> None:
        self._folder = folder
        self._world = world
        self._uploads = folder.uploads
        self._copy = HostCopy(world)
        self._jobs = Background()
        self._patience = Patience()
        self._kept: deque[int] = deque()
        self._is_prepared = False
        self._latest: _Save | None = None
        self._store = world.control.get_group_store() if world.control and world.size > 1 else None

    def prepare(self, state: Callable[[], Blocks]) -> None:
        """Have the memory for the first checkpoint's copy made while a step runs.

        Not on a GPU, where memory that another thread pins would break the capture of a graph.
        """
        if not self._is_prepared and self._latest is None and self._world.device.type != "cuda":
            self._is_prepared = True
            self._jobs.add(partial(self._copy.reserve, self._copy.share(state())))

    def save(self, state: Blocks, progress: Progress, then: Callable[[], None], background: bool = True) -> None:
        """Begin the checkpoint of `progress.step`.

        Args:
            state: This rank's blocks.
            progress: Where the run stands.
            then: The main rank calls it once the checkpoint is committed.
            background: False writes the state from where it lies, and waits for the disk.
        """
        world = self._world
        self._wait_for(lambda: self._jobs.pending)
        share = self._copy.share(state)
        self._kept = self._folder.kept_steps  # listed before the first new one appears
        place = self._folder.checkpoint(progress.step)
        if not self._uploads:
            place = place.with_name(f"{files.PARTIAL_PREFIX}{place.name}")  # the same name on every rank
        text = json.dumps({"format_version": FORMAT_VERSION} | asdict(progress))
        self._latest = _Save(progress.step, place, text, self._copy.writers, then)
        self.check()  # a failure to prepare
        copied = self._copy.copy(share) if background else None
        self._jobs.add(partial(self._write, self._latest, copied or share))
        if world.any(copied is None):
            self._wait_for(lambda: self._jobs.pending)

    def check(self) -> None:
        """Raise on every rank if a save has failed on any."""
        if self._latest is None:
            return
        failure = self._failure()
        first = self._world.agree(json.dumps(failure.to_json()) if failure else None)
        if first:
            raise RunError.from_notice(Notice.from_json(json.loads(first)))

    def is_behind(self, saves_by_time: bool) -> bool:
        """Return whether a checkpoint had better be left out, since the store has yet to take earlier ones.

        Those that were asked for by their step queue up on the disk, for as long as it has room.
        """
        if self._uploads is None or self._latest is None:
            return False
        is_queued = self._uploads.jobs.pending >= 2
        return self._world.any(is_queued and (saves_by_time or not _has_room_for_more(self._latest.place)))

    def finish(self) -> None:
        """Wait until every checkpoint that was begun is committed."""
        self._wait_for(self._pending)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """End the thread. After an error, a save that is under way still ends, if the other ranks do their part."""
        waits = kind is None or issubclass(kind, Exception)  # a second Ctrl-C quits at once
        self._patience.end_in(remote.SECONDS_AFTER_FAILURE if waits else 0)
        if waits:
            self._jobs.wait()
        self._jobs.close()
        self._copy.release()
        if self._jobs.error and self._latest and self._world.is_main:
            files.remove(self._latest.place)

    def _pending(self) -> int:
        pending = self._jobs.pending  # first, since its job adds the upload before it ends
        if self._uploads:
            self._uploads.watch()
            pending += self._uploads.jobs.pending
        return pending

    def _wait_for(self, pending: Callable[[], int]) -> None:
        """Wait in collectives, so that a rank that has died is noticed."""
        while self._world.any(pending() > 0):
            self.check()
            console.last_progress = time.monotonic()  # a slow disk is no stuck rank
            time.sleep(_POLL_SECONDS)
        self.check()

    def _failure(self) -> Notice | None:
        assert self._latest
        error = self._jobs.error
        if error is None and self._uploads and self._uploads.jobs.error:
            error = remote.explained(self._uploads.jobs.error)
        if error is None:
            return None
        if isinstance(error, TruetuneError):
            return error.notice
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        text = f"Could not save {self._folder.checkpoint(self._latest.step)}: {first_line(error)}."
        if self._uploads:
            text += f" It is written under {files.cache_dir()} before it is sent."
        return Notice(
            "disk_full" if is_full else "save_failed",
            f"{text} Earlier checkpoints stand, and the same command resumes.",
        )

    # The rest runs in the threads.

    def _write(self, save: _Save, share: Blocks) -> None:
        check_finite(share, World(self._world.device))  # this rank's alone; `check` tells the others
        file = save.place / file_name(self._world.rank)
        save.place.mkdir(parents=True, exist_ok=True)
        write_blocks(file, share)
        files.flush_to_disk(file)
        checksums = self._collect(f"written/{save.step}", files.checksum(file))
        if self._world.is_main:
            self._describe(save, checksums)
        if self._uploads:
            self._uploads.jobs.add(partial(self._upload, save, file))
        elif self._world.is_main:
            self._commit(save, partial(save.place.rename, self._folder.checkpoint(save.step)))

    def _describe(self, save: _Save, by_rank: list[str]) -> None:
        checksums = {file_name(rank): checksum for rank, checksum in enumerate(by_rank)}
        write_index(save.place, save.writers)
        checksums[INDEX] = files.checksum(save.place / INDEX)
        if self._folder.exists():  # in case that one is damaged
            files.write_text(save.place / "state.json", (self._folder.path / "state.json").read_text(encoding="utf-8"))
            checksums["state.json"] = files.checksum(save.place / "state.json")
        checksums[PROGRESS] = f"{zlib.crc32(save.progress.encode()):08x}"
        files.write_text(save.place / CHECKSUMS, json.dumps(checksums, indent=1))
        self._folder.flush()
        files.write_text(save.place / PROGRESS, save.progress)
        files.flush_to_disk(save.place, with_contents=False)

    def _upload(self, save: _Save, file: Path) -> None:
        assert self._uploads
        self._uploads.send([file])
        self._collect(f"sent/{save.step}", "")
        if self._world.is_main:
            self._commit(save, partial(self._uploads.commit, save.step))
        self._uploads.free_disk(save.step)

    def _commit(self, save: _Save, make_visible: Callable[[], object]) -> None:
        make_visible()
        files.flush_to_disk(save.place.parent, with_contents=False)
        self._kept.append(save.step)
        save.then()

    def _collect(self, stage: str, receipt: str) -> list[str]:
        """Hand in this rank's receipt. The main rank waits for all of them, and gets them."""
        if self._store is None:
            return [receipt]
        self._store.set(f"checkpoint/{stage}/{self._world.rank}", receipt)
        if not self._world.is_main:
            return []
        receipts = []
        for rank in range(self._world.size):
            key = f"checkpoint/{stage}/{rank}"
            while not self._store.check([key]):  # `wait` would keep the store from this process's other threads
                self._patience.pause(_POLL_SECONDS, RunError(f"Worker {rank} did not finish its part of a checkpoint."))
            receipts.append(self._store.get(key).decode())
            self._store.delete_key(key)
        return receipts


def _has_room_for_more(checkpoint: Path) -> bool:
    """Return whether the disk has room for another checkpoint like this one, and then for the last one."""
    size = sum(file.stat().st_size for file in checkpoint.glob("*.tensors"))
    return shutil.disk_usage(files.cache_dir()).free > 3 * size
