"""The first failure of any worker becomes the failure of all, and none is left waiting for it.

Workers share a key-value store. A failing one posts its cause there. A thread in each worker watches for that, and
for the silence of its neighbour, because a worker that is blocked in a collective can notice neither.
"""

import errno
import json
import math
import os
import re
import threading
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from truetune import console
from truetune.distributed.launch.cluster import Place
from truetune.distributed.launch.stalls import STALLED, StallReporter
from truetune.errors import (
    InputError,
    Interrupted,
    RunError,
    TruetuneError,
    first_line,
    gpu_fault_error,
    is_out_of_memory,
    lost_gpu,
)
from truetune.notices import Notice, send

if TYPE_CHECKING:
    from torch.distributed import Store

LAUNCHED = "TRUETUNE_WORKER"  # the attempt's name, set by our launcher, which prints the cause itself
HISTORY = "TRUETUNE_HISTORY"  # the launcher's notices of earlier attempts, as JSON
RESUMES = "The same command resumes."
WORKER_LOST = "worker_lost"
LOST_CONTACT = "lost_contact"
# The failures that a restart may mend. Any other would only come again.
_MAY_PASS = (WORKER_LOST, LOST_CONTACT, STALLED, "gpu_fault", "machine_error")
_OF_THE_MACHINE = ("NCCL", "CUDA error", "CUDA driver")
_BEAT_SECONDS = 1.0
_SILENT_BEATS = 35
_GRACE_SECONDS = 8.0  # for the main thread to meet the failure itself, and to tidy up
_KEY = "failure"
_KINDS = {kind.__name__: kind for kind in (Interrupted, InputError, RunError)}  # the most specific first
_ECHOES = (
    "gloo",
    "remote process exited",
    "was aborted",
    "Connection closed by peer",
    "Connection reset",
    "Broken pipe",
)


class Failure(NamedTuple):
    """An error, and the worker that met it."""

    cause: TruetuneError
    rank: int  # that posted it


def store_prefix(call: int, attempt: str = "0") -> str:
    """Return the prefix that keeps one call's keys apart from other calls' and restarts'."""
    return f"truetune/{attempt}/{call}"


def is_lost_contact(error: BaseException) -> bool:
    """Return whether this is only the echo of something that happened to another worker."""
    library_error = isinstance(error, RuntimeError) and not isinstance(error, TruetuneError)
    return library_error and any(words in str(error) for words in _ECHOES)


def as_ours(error: BaseException, rank: int) -> TruetuneError:
    """Word any error of a worker as one that is shown with no traceback."""
    if lost_gpu(error):
        return RunError.from_notice(gpu_fault_error(error).notice, f"Worker {rank}: ")
    if isinstance(error, TruetuneError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Interrupted("Interrupted.")
    if is_lost_contact(error):
        summary = re.sub(r"^\[.*?\] ", "", first_line(error)).partition(". ")[0]  # without gloo's source line
        return RunError(f"Worker {rank} lost contact with another ({summary}). {RESUMES}", code=LOST_CONTACT)
    detail = " ".join(str(error).partition("Last error:")[2].split())[:300]  # where NCCL gives its reason
    reason = f"{first_line(error)} {detail}".strip()
    return RunError(
        f"Worker {rank} failed with {type(error).__name__}: {reason}\n"
        f"{RESUMES} Set TRUETUNE_DEBUG=1 to see the traceback.",
        code="machine_error" if _is_of_the_machine(error) else "error",
    )


def _is_of_the_machine(error: BaseException) -> bool:
    """Return whether a device, the network or a file system has failed, and not the run's own code or data."""
    from torch.distributed import DistError

    if is_out_of_memory(error):
        return False
    if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE):
        return True
    if isinstance(error, DistError | ConnectionError | TimeoutError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OF_THE_MACHINE)


def may_pass(cause: TruetuneError) -> bool:
    """Return whether a restart can mend this failure."""
    return cause.notice.code in _MAY_PASS


def gist(cause: TruetuneError) -> str:
    """Return what happened, without the advice."""
    return cause.notice.text.partition(RESUMES)[0].strip()


def last_word(cause: TruetuneError, max_restarts: int) -> TruetuneError:
    """Return the error that ends a run, with the reason why no restart follows."""
    if not max_restarts or isinstance(cause, InputError | Interrupted):
        return cause
    reason = "No restart is tried, since the error would come again."
    if may_pass(cause):
        reason = f"No restart is left: max_restarts is {max_restarts}."
    return type(cause).from_notice(replace(cause.notice, text=f"{cause.notice.text} {reason}"))


def say_history() -> None:
    """In a worker, repeat why the launcher has started it again, so that the run's report has it too."""
    for stored in json.loads(os.environ.pop(HISTORY, "[]")):
        send(Notice.from_json(stored))


def post(store: "Store", error: TruetuneError, rank: int) -> Failure:
    """Offer a cause. Returns the one that came first."""
    kind = next((name for name, known in _KINDS.items() if isinstance(error, known)), RunError.__name__)
    return _decode(store.compare_set(_KEY, "", json.dumps([kind, error.notice.to_json(), rank])))


def posted(store: "Store") -> TruetuneError | None:
    """Return the failure that a worker has posted, if one has."""
    if not store.check([_KEY]):
        return None
    return _decode(store.get(_KEY)).cause


def _decode(text: bytes) -> Failure:
    kind, record, rank = json.loads(text)
    return Failure(_KINDS[kind].from_notice(Notice.from_json(record)), rank)


class Watch:
    """One worker's thread that looks out for the others' failures, and ends this process if it does not end itself."""

    def __init__(self, store: "Store", place: Place, seconds_stalled: float) -> None:
        self._store = store.clone()  # type: ignore[attr-defined]  # a connection that no collective can block
        self._store.set_timeout(timedelta(seconds=20))
        self._place = place
        self._ended = threading.Event()
        self._cause: TruetuneError | None = None
        self.stalls = StallReporter(self._store, place.rank, place.size, seconds_stalled)
        self._beats = 0
        threading.Thread(target=self._watch, daemon=True).start()
        threading.Thread(target=self._watch_the_watch, daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def blame(self, error: BaseException) -> TruetuneError:
        """Tell the others of this error, and learn whether it only follows from one of theirs."""
        self.end()
        if self._cause is not None:
            return self._cause
        rank = self._place.rank
        origin = None
        self._cause = as_ours(error, rank)
        with suppress(RuntimeError):  # the store may have gone with its host
            if is_lost_contact(error) and posted(self._store) is None:
                time.sleep(1)  # a launcher knows more about a death
            self._cause, origin = post(self._store, self._cause, rank)
        # One voice on each machine, and the worker that failed, since torchrun kills the rest when that one exits.
        same_machine = origin is not None and self._is_neighbour(origin)
        console.mute(origin != rank and (self._place.local_rank > 0 or same_machine))
        return self._cause

    def wait_for_all(self, patience: timedelta) -> None:
        """Wait until every worker has called this, or none has made progress for so long."""
        self.stalls.barriers += 1
        size = self._place.size
        everyone = math.ceil(self._store.add("arrivals", 1) / size) * size
        pause = 0.001
        last_progress = None
        deadline = 0.0
        while self._read("arrivals") < everyone:
            cause = posted(self._store)
            if cause:
                raise cause
            progress = self._read("progress")
            if progress != last_progress:
                last_progress = progress
                deadline = time.monotonic() + patience.total_seconds()
            if time.monotonic() > deadline:
                raise RunError(
                    f"Worker {self._place.rank} has waited {console.duration(patience.total_seconds())} for others "
                    f"that make no progress. {RESUMES}",
                    code=STALLED,
                )
            pause = min(2 * pause, _BEAT_SECONDS / 4)
            time.sleep(pause)

    def _read(self, counter: str) -> int:
        return int(self._store.add(counter, 0))

    def _is_neighbour(self, origin: int) -> bool:
        return 0 <= origin - self._place.rank < int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def _watch(self) -> None:
        try:
            cause = self._wait_for_failure()
        except RuntimeError as error:
            cause = self._lost_store(first_line(error))
        if cause is not None and not self._ended.wait(_GRACE_SECONDS):
            self._exit(cause, says=LAUNCHED not in os.environ)

    def _watch_the_watch(self) -> None:
        """A call to the store has no time limit, so where the network is cut, the other thread waits in one."""
        heard = 0
        silent = 0
        while not self._ended.wait(_BEAT_SECONDS):
            silent = silent + 1 if self._beats == heard else 0
            heard = self._beats
            if silent >= _SILENT_BEATS + _GRACE_SECONDS / _BEAT_SECONDS:
                self._exit(self._lost_store("it does not answer"), says=True)  # the launcher is cut off too

    def _lost_store(self, reason: str) -> RunError:
        return RunError(f"Lost contact with {self._place.address} ({reason}). {RESUMES}", code=LOST_CONTACT)

    def _exit(self, cause: TruetuneError, says: bool) -> None:
        if says and self._place.local_rank == 0:
            os.write(2, console.printable(f"error: {cause}\n").encode())
        os._exit(cause.exit_status)

    def _wait_for_failure(self) -> TruetuneError | None:
        """Beat, and listen to the next rank. Returns None when this worker ends first."""
        rank = self._place.rank
        neighbour = (rank + 1) % self._place.size
        reported = console.last_progress
        heard = 0
        silent = 0  # counted in beats, so that a job which is suspended whole is not blamed
        while not self._ended.wait(_BEAT_SECONDS):
            cause = posted(self._store)
            if cause:
                return cause
            if console.last_progress != reported:
                reported = console.last_progress
                self._store.add("progress", 1)
            stall = self.stalls.beat(_BEAT_SECONDS)
            if stall is not None:
                return post(self._store, stall, rank).cause
            self._beats += 1
            self._store.add(f"beats/{rank}", 1)
            beats = self._read(f"beats/{neighbour}")
            silent = silent + 1 if beats and beats == heard else 0
            heard = beats
            if silent >= _SILENT_BEATS:
                cause = RunError(f"Worker {neighbour} has stopped answering. {RESUMES}", code=WORKER_LOST)
                return post(self._store, cause, rank).cause
        return None
