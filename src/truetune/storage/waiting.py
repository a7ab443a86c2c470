"""Work that goes on beside training, and how long it waits for others."""

import math
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from truetune import console
from truetune.errors import RunError
from truetune.notices import notice
from truetune.storage.objects import StorageError

Result = TypeVar("Result")
SECONDS_OF_RETRIES = 600  # for a call that a command has to wait for, once it has work to lose
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 10.0


class Patience:
    """A deadline for waiting. It has none at first, and another thread may set one."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.failing_since: float | None = None  # while a call is being retried
        self._deadline = time.monotonic() + seconds

    def end_in(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def pause(self, seconds: float, cause: RunError) -> None:
        """Sleep, or raise `cause` once the deadline has passed."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            if time.monotonic() > self._deadline:
                raise cause
            time.sleep(min(seconds, 0.1))

    def retry(self, call: Callable[[], Result]) -> Result:
        """Repeat a call to a store until it works."""
        seconds = _FIRST_PAUSE
        while True:
            try:
                result = call()
            except StorageError as error:
                if self.failing_since is None:
                    self.failing_since = time.monotonic()
                    notice("storage_outage", f"The store is failing, and is tried again until it works. {error}")
                self.pause(seconds, error)
                seconds = min(2 * seconds, _LONGEST_PAUSE)
                continue
            if self.failing_since is not None:
                self.failing_since = None
                console.say("The store works again.")
            return result


class Background:
    """Does jobs in order, in a thread that never keeps the process alive. After one fails, the rest are dropped."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._jobs: queue.Queue[Callable[[], object] | None] = queue.Queue()
        threading.Thread(target=self._work, daemon=True).start()

    @property
    def pending(self) -> int:
        """The number of jobs that have not ended."""
        return self._jobs.unfinished_tasks

    def add(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def wait(self) -> None:
        self._jobs.join()

    def close(self) -> None:
        """Let the thread end after the jobs that it has."""
        self._jobs.put(None)

    def _work(self) -> None:
        while True:
            job = self._jobs.get()
            try:
                if job is None:
                    return
                if self.error is None:
                    job()
            except BaseException as error:  # it is raised in the thread that asks
                self.error = error
            finally:
                job = None  # with all that it holds
                self._jobs.task_done()
