"""Starts workers on this machine, as new interpreters, so that the caller's script needs no `__main__` guard.

A worker's task, which may hold the user's loss function, travels as a pickle in a temporary file that has no name. Only
the launcher and that worker have it open, and it is gone when they end. Nothing pickled reaches a run's folder.
"""

import importlib
import math
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import IO, TYPE_CHECKING, Any, NoReturn

import cloudpickle

from truetune import console
from truetune.config import RunConfig
from truetune.distributed.launch import failures
from truetune.distributed.launch.cluster import LOOPBACK
from truetune.errors import Interrupted, RunError, TruetuneError

if TYPE_CHECKING:
    from torch.distributed import Store

_GRACE_SECONDS = 20.0  # from the first failure until the rest are killed
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ADDRESS = "127.0.0.1"


class Relay:
    """Lets a worker call a function in the launcher's process: it is sent `remote`."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._near, self.far = multiprocessing.Pipe()
        self.remote = partial(_call_launcher, self.far.fileno())

    def serve(self, seconds: float) -> None:
        if self._near.poll(seconds):
            self._near.send(self._function(self._near.recv()))

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *_: object) -> None:
        self._near.close()
        self.far.close()


def _call_launcher(descriptor: int, argument: object) -> Any:
    with Connection(os.dup(descriptor)) as launcher:
        launcher.send(argument)
        return launcher.recv()


def launch(function: str, config: RunConfig, count: int, *arguments: Any, relay: Relay | None = None) -> Any:
    """Call `module:function` with the config and `arguments` in `count` workers. Returns the first one's result."""
    store, port = open_store()
    with ExitStack() as stack:
        task_files: list[IO[bytes]] = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(count)]
        workers: list[subprocess.Popen[bytes]] = []
        signals = stack.enter_context(_forwarding_signals(workers))
        for rank, task_file in enumerate(task_files):
            _write(task_file, (function, (config, *arguments)))
            command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({task_file.fileno()})"]
            environment = worker_environment(rank, count, port)
            shared = [task_file.fileno()]
            if relay:
                shared.append(relay.far.fileno())
            worker = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, pass_fds=shared)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        _wait(workers, task_files, store, signals, relay.serve if relay else time.sleep)
        cause = failures.posted(store)
        if cause:
            raise cause
        outcome = _read(task_files[0])
    if isinstance(outcome, TruetuneError):
        raise outcome
    return outcome


def serve(descriptor: int) -> NoReturn:
    """Be the child process, until it ends.

    A worker's whole life. The open file holds its task, and takes its outcome.
    """
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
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


def open_store() -> tuple["Store", int]:
    """Start the key-value store that the workers meet at, on loopback. Returns it with its port."""
    from torch import distributed

    listener = socket.create_server((_ADDRESS, 0))  # left to itself, the store listens on every interface
    port = listener.getsockname()[1]
    store = distributed.TCPStore(
        _ADDRESS, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return distributed.PrefixStore(failures.store_prefix(0), store), port


def worker_environment(rank: int, count: int, port: int) -> dict[str, str]:
    """Return the environment of one of `count` workers on this machine."""
    import torch

    defaults = {
        "OMP_NUM_THREADS": max(1, torch.get_num_threads() // count),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "NCCL_SOCKET_IFNAME": LOOPBACK,
        "TORCH_CPP_LOG_LEVEL": "WARNING" if os.environ.get("TRUETUNE_DEBUG") else "ERROR",
    }
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    meeting = {"MASTER_ADDR": _ADDRESS, "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
    ours = {
        failures.LAUNCHED: 1,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    return {name: str(value) for name, value in {**defaults, **os.environ, **place, **meeting, **ours}.items()}


@contextmanager
def _forwarding_signals(workers: list[subprocess.Popen[bytes]]) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        for worker in workers:
            worker.send_signal(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, forward) for number in _SIGNALS if in_main_thread}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _wait(
    workers: list[subprocess.Popen[bytes]],
    task_files: list[IO[bytes]],
    store: "Store",
    signals: list[int],
    pause: Callable[[float], None],
) -> None:
    """Wait until all have ended, or the rest have had their time after one failed."""
    running = set(range(len(workers)))
    deadline = math.inf
    while running and time.monotonic() < deadline:
        pause(0.05)
        for rank in [rank for rank in running if workers[rank].poll() is not None]:
            running.remove(rank)
            status = workers[rank].returncode
            if status == 0:
                continue
            outcome = _read(task_files[rank]) if status > 0 else None
            cause = outcome if isinstance(outcome, TruetuneError) else _death(rank, status, signals)
            failures.post(store, cause, rank)
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)


def _death(rank: int, status: int, signals: list[int]) -> TruetuneError:
    if -status in signals:
        return Interrupted("Stopped. The same command resumes.")
    how = f"exited with status {status}" if status > 0 else f"was ended by {signal.Signals(-status).name}"
    hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
    return RunError(f"Worker {rank} {how}.{hint} The same command resumes.")


def _write(task_file: IO[bytes], value: object) -> None:
    """A pickle marks its own end, so the rest of an older, longer one does no harm."""
    os.pwrite(task_file.fileno(), cloudpickle.dumps(value), 0)


def _read(task_file: IO[bytes]) -> Any:
    return pickle.loads(os.pread(task_file.fileno(), os.fstat(task_file.fileno()).st_size, 0))
