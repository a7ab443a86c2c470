"""The first fault of any worker becomes the fault of all, and none is left waiting for it.

Workers share a key-value store. A failing one posts its cause there. A thread in each worker watches for that, and
for the silence of its neighbour, because a worker that is blocked in a collective can notice neither.
"""

import json
import os
import re
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from truetune import console
from truetune.distributed.launch.cluster import Place
from truetune.errors import InputError, Interrupted, RunError, TruetuneError, first_line

LAUNCHED = "TRUETUNE_WORKER"  # set by our launcher, which prints the cause itself
_BEAT_SECONDS = 1.0
_SILENT_BEATS = 35
_GRACE_SECONDS = 8.0  # for the main thread to meet the fault itself, and to tidy up
_KINDS = {kind.__name__: kind for kind in (InputError, RunError, Interrupted)}
_LOST_CONTACT = (
    "gloo",
    "remote process exited",
    "was aborted",
    "Connection closed by peer",
    "Connection reset",
    "Broken pipe",
)


def store_prefix(call: int, restart: str = "0") -> str:
    return f"truetune/{restart}/{call}"


def is_lost_contact(error: BaseException) -> bool:
    """Whether this is only the echo of something that happened to another worker."""
    library_error = isinstance(error, RuntimeError) and not isinstance(error, TruetuneError)
    return library_error and any(words in str(error) for words in _LOST_CONTACT)


def as_ours(error: BaseException, rank: int) -> TruetuneError:
    if isinstance(error, TruetuneError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Interrupted("Interrupted.")
    if is_lost_contact(error):
        gist = re.sub(r"^\[.*?\] ", "", first_line(error)).partition(". ")[0]  # without gloo's source line
        return RunError(f"Worker {rank} lost contact with another ({gist}). The same command resumes.")
    detail = " ".join(str(error).partition("Last error:")[2].split())[:300]  # where NCCL gives its reason
    return RunError(
        f"Worker {rank} failed with {type(error).__name__}: {f'{first_line(error)} {detail}'.strip()}\n"
        "The same command resumes. Set TRUETUNE_DEBUG=1 to see the traceback."
    )


def post(store: Any, error: TruetuneError, rank: int) -> tuple[TruetuneError, int]:
    """Offer a cause. Returns the one that came first, and who posted it."""
    kind = next((name for name, known in reversed(_KINDS.items()) if isinstance(error, known)), "RunError")
    return _decode(store.compare_set("fault", "", json.dumps([kind, str(error), rank])))


def posted(store: Any) -> TruetuneError | None:
    return _decode(store.get("fault"))[0] if store.check(["fault"]) else None


def _decode(text: bytes) -> tuple[TruetuneError, int]:
    kind, message, rank = json.loads(text)
    return _KINDS[kind](message), rank


class Watch:
    def __init__(self, store: Any, place: Place) -> None:
        self._store, self._place = store.clone(), place  # a connection that no collective can block
        self._store.set_timeout(timedelta(seconds=20))
        self._ended = threading.Event()
        self._cause: TruetuneError | None = None
        threading.Thread(target=self._watch, daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def blame(self, error: BaseException) -> TruetuneError:
        """Tell the others of this error, and learn whether it only follows from one of theirs."""
        self.end()
        rank, origin = self._place.rank, None
        if self._cause is None:
            self._cause = as_ours(error, rank)
            with suppress(RuntimeError):  # the store may have gone with its host
                if is_lost_contact(error) and posted(self._store) is None:
                    time.sleep(1)  # a launcher knows more about a death
                self._cause, origin = post(self._store, self._cause, rank)
            # One voice on each machine, and the worker at fault, since torchrun kills the rest when that one exits.
            same_machine = origin is not None and self._is_neighbour(origin)
            console.mute(origin != rank and (self._place.local_rank > 0 or same_machine))
        return self._cause

    def wait_for_all(self, patience: timedelta) -> None:
        """Until every worker has called this, or none has made progress for so long."""
        size, pause, heard, deadline = self._place.size, 0.001, -1, 0.0
        everyone = -(-self._store.add("arrivals", 1) // size) * size
        while self._store.add("arrivals", 0) < everyone:
            if cause := posted(self._store):
                raise cause
            if (progress := self._store.add("progress", 0)) != heard:
                heard, deadline = progress, time.monotonic() + patience.total_seconds()
            if time.monotonic() > deadline:
                raise RunError(
                    f"Worker {self._place.rank} has waited {console.duration(patience.total_seconds())} for others "
                    "that make no progress. The same command resumes."
                )
            time.sleep(pause := min(2 * pause, _BEAT_SECONDS / 4))

    def _is_neighbour(self, origin: int) -> bool:
        return 0 <= origin - self._place.rank < int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def _watch(self) -> None:
        try:
            cause = self._wait_for_fault()
        except RuntimeError as error:
            cause = RunError(
                f"Lost contact with {self._place.address} ({first_line(error)}). The same command resumes."
            )
        if cause is None or self._ended.wait(_GRACE_SECONDS):
            return
        if self._place.local_rank == 0 and LAUNCHED not in os.environ:
            os.write(2, console.printable(f"error: {cause}\n").encode())
        os._exit(cause.exit_status)

    def _wait_for_fault(self) -> TruetuneError | None:
        rank, neighbour = self._place.rank, (self._place.rank + 1) % self._place.size
        heard = silent = 0  # silence is counted in beats, so that a job which is suspended whole is not blamed
        told = console.last_progress
        while not self._ended.wait(_BEAT_SECONDS):
            if cause := posted(self._store):
                return cause
            if told != (told := console.last_progress):
                self._store.add("progress", 1)
            self._store.add(f"beats/{rank}", 1)
            beats = self._store.add(f"beats/{neighbour}", 0)
            heard, silent = beats, silent + 1 if beats and beats == heard else 0
            if silent >= _SILENT_BEATS:
                cause = RunError(f"Worker {neighbour} has stopped answering. The same command resumes.")
                return post(self._store, cause, rank)[0]
        return None
