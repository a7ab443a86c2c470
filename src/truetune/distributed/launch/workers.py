"""The worker processes of one machine. They are new interpreters, so the caller's script needs no `__main__` guard.

A worker's task, which may hold the user's loss function, travels as a pickle in a temporary file that has no name. Only
the launcher and that worker have it open, and it is gone when they end. Nothing pickled reaches a run's folder.
"""

import importlib
import json
import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import IO, TYPE_CHECKING, Any, NamedTuple, NoReturn

import cloudpickle

from truetune import console
from truetune.distributed.launch import failures
from truetune.distributed.launch.cluster import RENDEZVOUS, Place
from truetune.errors import Interrupted, RunError, TruetuneError
from truetune.notices import Notice
from truetune.process import hasten_start

if TYPE_CHECKING:
    from torch.distributed import Store

_GRACE_SECONDS = 20.0  # from the first failure until the rest are killed
_MOST_NOTICES = 20


class Task(NamedTuple):
    """What every worker calls."""

    function: str  # as `module:name`
    arguments: tuple[object, ...]


class Attempt(NamedTuple):
    """One start of a launch's workers."""

    job: str  # the same on every machine, and after a restart
    number: int
    notices: tuple[Notice, ...] = ()  # of what led to it, which the workers say and the run records

    @property
    def name(self) -> str:
        return f"{self.job}-{self.number}"

    def keys_in(self, store: "Store") -> "Store":
        """Return the part of the launch's store that these workers use."""
        from torch.distributed import PrefixStore

        return PrefixStore(failures.store_prefix(0, self.name), store)


class Relay:
    """Lets a worker call a function in its launcher's process, through `call_launcher`."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._near, self.far = multiprocessing.Pipe()

    def serve(self, seconds: float) -> None:
        if self._near.poll(seconds):
            self._near.send(self._function(self._near.recv()))

    def close(self) -> None:
        self._near.close()
        self.far.close()


def call_launcher(argument: object) -> Any:
    """In a worker, call the function that its launcher was given as `relayed`."""
    with Connection(os.dup(int(os.environ["TRUETUNE_RELAY"]))) as launcher:
        launcher.send(argument)
        return launcher.recv()


class Workers:
    """Starts a process for each place, and follows them. A failure is posted in `store`, for all machines to see.

    Attributes:
        cause: The first failure, of a worker here or elsewhere, once one has ended with it.
    """

    def __init__(
        self,
        task: Task,
        places: Sequence[Place],
        attempt: Attempt,
        store: "Store",
        relayed: Callable[[Any], Any] | None = None,
        defaults: Mapping[str, str] | None = None,
    ) -> None:
        """`defaults` are environment variables that the user's own override."""
        self.cause: TruetuneError | None = None
        self._store = store
        self._stack = ExitStack()
        self._relay = Relay(relayed or bool)
        self._stack.callback(self._relay.close)
        self._task_files: list[IO[bytes]] = []
        self._running: dict[int, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}
        self._signals: set[int] = set()
        self._deadline = math.inf
        try:
            for place in places:
                self._start(task, place, {**(defaults or {}), **worker_environment(place, attempt)})
        except BaseException:
            self.close()
            raise

    @property
    def result(self) -> Any:
        """What the first of them returned."""
        return _read(self._task_files[0]) if self._task_files else None

    def send_signal(self, number: int) -> None:
        self._signals.add(number)
        for process, _ in list(self._running.values()):
            process.send_signal(number)

    def have_ended(self, seconds: float = 0.2) -> bool:
        """Wait for a moment. Returns whether all have ended, or the rest have had their time after a failure."""
        self._relay.serve(seconds)
        for rank, (process, task_file) in list(self._running.items()):
            status = process.poll()
            if status is None:
                continue
            del self._running[rank]
            if status != 0:
                outcome = _read(task_file) if status > 0 else None
                self._note(outcome if isinstance(outcome, TruetuneError) else self._death(rank, status), rank)
        return not self._running or time.monotonic() > self._deadline

    def give_up_soon(self, cause: TruetuneError) -> None:
        """Leave the workers a little time to end by themselves, for `cause`."""
        self.cause = cause
        self._deadline = min(self._deadline, time.monotonic() + _GRACE_SECONDS)

    def close(self) -> None:
        """Kill those that are left."""
        self._stack.close()

    def _start(self, task: Task, place: Place, environment: dict[str, str]) -> None:
        task_file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        _write(task_file, task)
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({task_file.fileno()})"]
        environment["TRUETUNE_RELAY"] = str(self._relay.far.fileno())
        shared = [task_file.fileno(), self._relay.far.fileno()]
        process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, pass_fds=shared)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self._task_files.append(task_file)
        self._running[place.rank] = process, task_file

    def _note(self, cause: TruetuneError, rank: int) -> None:
        with suppress(RuntimeError):  # the store may have gone with its machine
            cause = failures.post(self._store, cause, rank).cause
        self.give_up_soon(self.cause or cause)

    def _death(self, rank: int, status: int) -> TruetuneError:
        if -status in self._signals:
            return Interrupted("Stopped. The same command resumes.")
        if status > 0:
            how = f"exited with status {status}"
        else:
            how = f"was ended by {signal.Signals(-status).name}"
        hint = ""
        if status == -signal.SIGKILL:
            hint = " The system does that when memory runs out."
        return RunError(f"Worker {rank} {how}.{hint} {failures.RESUMES}", code=failures.WORKER_LOST)


def worker_environment(place: Place, attempt: Attempt) -> dict[str, str]:
    """Return this process's environment, with a worker's place in it."""
    values = {
        "TORCH_CPP_LOG_LEVEL": "WARNING" if os.environ.get("TRUETUNE_DEBUG") else "ERROR",
        **os.environ,
        "RANK": place.rank,
        "WORLD_SIZE": place.size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
        "MASTER_ADDR": place.address,
        "MASTER_PORT": place.port,
        RENDEZVOUS: "",  # the launcher may not have used it
        "TORCHELASTIC_USE_AGENT_STORE": True,
        failures.LAUNCHED: attempt.name,
        failures.HISTORY: json.dumps([record.to_json() for record in attempt.notices[-_MOST_NOTICES:]]),
        "TRUETUNE_JOB": attempt.job,  # a later attempt takes over the run's lease in object storage at once
        "TRUETUNE_ATTEMPT": attempt.number,
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    return {name: str(value) for name, value in values.items()}


def serve(descriptor: int) -> NoReturn:
    """Be a worker, until it ends. The open file holds its task, and takes its outcome."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Slurm's warning reaches every process; the launcher acts on it
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    hasten_start()
    task_file = os.fdopen(descriptor, "r+b")
    status = 0
    try:
        function, arguments = _read(task_file)
        _write(task_file, None)
        module, _, name = function.partition(":")
        with console.quiet_libraries():
            outcome = getattr(importlib.import_module(module), name)(*arguments)
    except BaseException as error:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if os.environ.get("TRUETUNE_DEBUG"):
            traceback.print_exc()
        outcome = failures.as_ours(error, int(os.environ["RANK"]))
        status = outcome.exit_status
    _write(task_file, outcome)
    sys.stdout.flush()
    os._exit(status)  # a device library can hang in its own tidying, once a peer has gone


def _exit_with_launcher() -> None:
    """The launcher never writes to this pipe, and the system closes it however the launcher ends."""
    os.read(0, 1)
    os._exit(1)


def _write(task_file: IO[bytes], value: object) -> None:
    """A pickle marks its own end, so the rest of an older, longer one does no harm."""
    os.pwrite(task_file.fileno(), cloudpickle.dumps(value), 0)


def _read(task_file: IO[bytes]) -> Any:
    return pickle.loads(os.pread(task_file.fileno(), os.fstat(task_file.fileno()).st_size, 0))
