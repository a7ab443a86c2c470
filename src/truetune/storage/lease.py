"""One writer to a run in object storage.

A writer creates the next numbered object in the run's `.writers/`, which the store lets only one do, and renews it as
long as it lives. The highest number holds the run. A writer looks for a higher one before each write, so one that was
cut off and replaced stops. A wrong clock can thus end a run early, but cannot give it two writers. What the replaced
one has under way cannot land on its successor's objects: see `objects.upload`.
"""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from truetune import console
from truetune.errors import InputError, RunError, check_version
from truetune.storage import objects, records

FOLDER = ".writers"
FORMAT_VERSION = 1
SECONDS = 30.0  # without a renewal, after which the writer counts as gone
_RENEWALS = 6  # in that time


@dataclass(frozen=True)
class Holder:
    """One start of a run."""

    number: int
    token: str = ""
    host: str = ""
    job: str = ""  # the launch, and which of its restarts this is
    attempt: int = 0
    renewed: float = 0.0
    released: bool = False

    @property
    def is_alive(self) -> bool:
        return not self.released and time.time() - self.renewed < SECONDS


def latest_holder(run: Path) -> Holder | None:
    """Return the run's last writer, if it has had one."""
    numbers = _numbers(run)
    if not numbers:
        return None
    file = _file(run, max(numbers))
    content = objects.read(file)
    if content is None:  # its successor has just removed it
        return latest_holder(run)
    try:
        values = json.loads(content)
        version = values.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError):
        # A store with folders shows it as it is made, and some leave it empty when a renewal is cut off.
        return Holder(max(numbers), records.own_lease(run, max(numbers)) or "", renewed=time.time())
    check_version(str(file), version, FORMAT_VERSION)
    return Holder(**values)


def is_held_elsewhere(run: Path) -> bool:
    """Return whether a live writer has the run. One that ran in this copy is told by the copy's lock, not by this."""
    holder = latest_holder(run)
    return holder is not None and holder.is_alive and holder.token != records.own_lease(run)


def check_held(run: Path, holder: Holder) -> None:
    """Raise if another writer has taken the run."""
    latest = latest_holder(run)
    if latest is None or latest.number < holder.number:
        return
    if latest.number > holder.number or latest.token not in ("", holder.token):  # with none, a renewal was cut off
        raise RunError(
            f"Another run, on {latest.host or 'some machine'}, has taken over {run}, so this one writes no more there.",
            code="lease_lost",
        )


class Lease:
    """The right to write a run, which a thread renews until `release`.

    Args:
        run: The run's local copy.
        dead_token: That of a writer which is known to have ended, and is not waited for.

    Attributes:
        previous: The writer before this one.
    """

    def __init__(self, run: Path, dead_token: str | None) -> None:
        self._run = run
        job = os.environ.get("TRUETUNE_JOB", "")
        attempt = int(os.environ.get("TRUETUNE_ATTEMPT", "0"))
        self.holder = Holder(0, uuid.uuid4().hex, socket.gethostname(), job, attempt)
        self.previous = latest_holder(run)
        if self.previous and self.previous.token != dead_token and not self._restarts(self.previous):
            self._outwait(self.previous)
        self.holder = replace(self.holder, number=self.previous.number + 1 if self.previous else 1)
        if self.previous:
            records.note_next_writer(run, self.previous.token, self.holder.token)
        objects.create(_file(run, self.holder.number), self._content())
        latest = latest_holder(run)  # the answer may have been lost, and some stores ignore the condition
        if latest is None or latest.token != self.holder.token:
            raise self._in_use(latest)
        for number in _numbers(run):
            if number < self.holder.number:
                objects.delete(_file(run, number))
        self._ended = threading.Event()
        self._writing = threading.Lock()
        threading.Thread(target=self._renew, daemon=True).start()

    def release(self, leaves_trace: bool = True) -> None:
        """Let the next writer start at once. Where the store cannot be told, the lease runs out."""
        self._ended.set()
        with self._writing, suppress(RunError):
            check_held(self._run, self.holder)
            if leaves_trace:
                objects.write(_file(self._run, self.holder.number), self._content(released=True))
            else:
                objects.delete(_file(self._run, self.holder.number))

    def _renew(self) -> None:
        while not self._ended.wait(SECONDS / _RENEWALS):
            with self._writing, suppress(RunError):  # the run's own next write reports it
                if not self._ended.is_set():
                    check_held(self._run, self.holder)
                    objects.write(_file(self._run, self.holder.number), self._content())

    def _restarts(self, other: Holder) -> bool:
        return bool(self.holder.job) and other.job == self.holder.job and other.attempt < self.holder.attempt

    def _outwait(self, other: Holder) -> None:
        """Wait until a lease has run out. Refuse if it is renewed meanwhile."""
        if not other.is_alive:
            return
        console.say(f"{self._run} was in use a moment ago. Waiting up to {SECONDS:.0f} s to see whether it still is.")
        deadline = time.monotonic() + SECONDS
        while other.is_alive and time.monotonic() < deadline:
            time.sleep(SECONDS / _RENEWALS / 5)
            latest = latest_holder(self._run)
            if latest is None or latest.released:
                self.previous = latest
                return
            if latest.token and latest != other:
                raise self._in_use(latest)

    def _in_use(self, other: Holder | None) -> InputError:
        host = f", on {other.host}," if other and other.host else ""
        text = f"Another run{host} is using {self._run}."
        return InputError(text, remedy="Wait for it, or choose another `output_dir`.")

    def _content(self, released: bool = False) -> bytes:
        holder = replace(self.holder, renewed=time.time(), released=released)
        return json.dumps({"format_version": FORMAT_VERSION} | asdict(holder)).encode()


def _numbers(run: Path) -> list[int]:
    return [int(file.name) for file in objects.listing(run / FOLDER) if file.name.isdecimal()]


def _file(run: Path, number: int) -> Path:
    return run / FOLDER / f"{number:06d}"
