"""Signals that stop a run: Ctrl-C, SIGTERM, and Slurm's warning before a time limit."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from truetune.errors import Interrupted, RunError, first_line

_STOPPING = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 0.5  # a terminal and a launcher can both deliver one key press
_time_is_short = threading.Event()


@contextmanager
def forwarded_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Give Ctrl-C and SIGTERM to `handle` inside the block. Slurm's warning, even an earlier one, comes as SIGTERM."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = [signal.signal(number, lambda number, _: handle(number)) for number in _STOPPING]
    try:
        if _time_is_short.is_set():
            handle(signal.SIGTERM)
        yield
    finally:
        for number, handler in zip(_STOPPING, previous, strict=True):
            signal.signal(number, handler)


@contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """Hold back those signals inside the block, until the step is done and can be saved.

    The event is set by the first signal. A second Ctrl-C interrupts at once.
    """
    stop = threading.Event()
    first_at = 0.0

    def handle(number: int) -> None:
        nonlocal first_at
        if not stop.is_set():
            first_at = time.monotonic()
            stop.set()
            if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":  # print is not safe in a handler
                advice = b""
                if number == signal.SIGINT:
                    advice = b" Press Ctrl-C again to quit without saving."
                os.write(2, b"\nStopping after this step, to save.%b\n" % advice)
        elif number == signal.SIGINT and time.monotonic() - first_at > _ECHO_SECONDS:
            raise KeyboardInterrupt

    with forwarded_signals(handle):
        yield stop


@contextmanager
def requeued_at_time_limit() -> Iterator[None]:
    """In a Slurm job, let SIGUSR1 stop the run inside the block, and then put the job back in the queue."""
    job = os.environ.get("SLURM_JOB_ID")
    if job is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def warn(_number: int, frame: object) -> None:
        _time_is_short.set()
        stop = signal.getsignal(signal.SIGTERM)
        if callable(stop):  # else the run is still starting, and stops when it has
            stop(signal.SIGTERM, None)

    previous = signal.signal(signal.SIGUSR1, warn)
    try:
        yield
    except Interrupted as stopped:
        if not _time_is_short.is_set() or os.environ.get("SLURM_PROCID", "0") != "0":
            raise
        _requeue(job, stopped)
    finally:
        _time_is_short.clear()
        signal.signal(signal.SIGUSR1, previous)


def _requeue(job: str, stopped: Interrupted) -> None:
    """Slurm ends the job as it requeues it, so this is said first."""
    os.write(2, f"Slurm's time limit is near, so job {job} goes back into the queue.\n".encode())
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.SubprocessError) as error:
        reason = str(getattr(error, "stderr", None) or first_line(error)).strip()
        remedy = "Submit it again, with #SBATCH --requeue."
        raise RunError(f"{stopped} Job {job} could not be requeued: {reason}.", remedy=remedy) from None
    raise stopped
