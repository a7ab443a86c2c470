"""Runs the screening in a child process, and starts another when a path has killed it.

A fault on a GPU leaves its process unable to use the card again, so only a process of its own can survive one.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from queue import SimpleQueue
from typing import IO, NoReturn

import cloudpickle

from truetune import console
from truetune.errors import first_line, lost_gpu
from truetune.kernels.screening.bench import Subject, screen
from truetune.kernels.screening.verdicts import Verdict

_SECONDS_A_PATH = 600.0  # some kernels tune themselves for minutes
_LAST_WORDS = 2000  # bytes of the child's output


class ChildScreening:
    """Screens the subjects in the background, from the moment that it is made.

    Attributes:
        verdicts: For each subject, those that have come so far.
        failure: Why the screening ended early, if it did so through no path's fault.
    """

    def __init__(self, subjects: Sequence[Subject]) -> None:
        self.verdicts: list[list[Verdict]] = [[] for _ in subjects]
        self.failure: str | None = None
        self._subjects = subjects
        self._current = 0  # the subject
        self._process: subprocess.Popen[bytes] | None = None
        self._cancelled = False
        self._ended: SimpleQueue[int | None] = SimpleQueue()  # each subject's number, and at last None
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        self._thread.join()

    def as_they_end(self) -> Iterator[int]:
        """Yield each subject's number once no more of its verdicts will come."""
        return iter(self._ended.get, None)

    def cancel(self) -> None:
        """End the child, if it still runs."""
        self._cancelled = True
        if self._process is not None:
            self._process.kill()

    def _supervise(self) -> None:
        try:
            while self._current < len(self._subjects) and self.failure is None and not self._cancelled:
                self._run_child()
        except Exception as error:  # no process can be started, or a subject cannot be pickled
            self.failure = first_line(error)
        if self._current < len(self._subjects):
            self._ended.put(self._current)
        self._ended.put(None)

    def _run_child(self) -> None:
        """Run one child until it ends. If that is in the middle of a path, the path has crashed."""
        task = cloudpickle.dumps((self._subjects[self._current :], self.verdicts[self._current]))
        with tempfile.TemporaryFile() as output, _start(output) as process:
            self._process = process
            assert process.stdin is not None
            if self._cancelled:
                process.kill()
            with suppress(BrokenPipeError):  # how it ended is found below
                process.stdin.write(task)
                process.stdin.flush()
            path, reason, overdue = self._follow(process)
            status = process.wait()
            if self._current == len(self._subjects):
                return
            if overdue:
                reason = f"it did not finish in {console.duration(_SECONDS_A_PATH)}"
            reason = reason or _how_it_ended(status, output)
        if path is None:
            self.failure = reason
            return
        was_killed = status == -signal.SIGKILL  # for its time, or by the system for want of memory
        self.verdicts[self._current].append(Verdict(path, "crashed", reason, may_not_recur=was_killed))

    def _follow(self, process: subprocess.Popen[bytes]) -> tuple[str | None, str | None, bool]:
        """Read the child's events. Returns the path that it was trying, its error, and whether its time ran out."""
        assert process.stdout is not None
        path = None
        reason = None
        overdue = threading.Event()

        def end() -> None:
            overdue.set()
            process.kill()

        while True:
            timer = threading.Timer(_SECONDS_A_PATH, end)
            timer.daemon = True
            timer.start()
            line = process.stdout.readline()
            timer.cancel()
            if not line:
                return path, reason, overdue.is_set()
            kind, value = json.loads(line)
            if kind == "trying":
                path = value
            elif kind == "verdict":
                self.verdicts[self._current].append(Verdict(**value))
                path = None
            elif kind == "done":
                self._ended.put(self._current)
                self._current += 1
            else:
                reason = value


def _start(output: IO[bytes]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-c", _SERVE]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # In a session of its own, so that Ctrl-C is not taken for a crash.
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=output, start_new_session=True
    )


def _how_it_ended(status: int, output: IO[bytes]) -> str:
    if status < 0:
        return f"its process was ended by {signal.Signals(-status).name}"
    output.seek(max(output.seek(0, os.SEEK_END) - _LAST_WORDS, 0))
    last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
    return f"its process exited with status {status} ({last_line or 'in silence'})"


# Libraries print as they are imported, so the pipe for events is set apart from stdout first.
_SERVE = (
    "import os; events = os.dup(1); os.dup2(2, 1); "
    "from truetune.process import hasten_start; hasten_start(); "
    f"from {__name__} import serve; serve(events)"
)


def serve(descriptor: int) -> NoReturn:
    """Be the child process, until it ends. Its task comes on stdin, and it writes a line of JSON for each event."""
    events = os.fdopen(descriptor, "w")

    def tell(kind: str, value: object = None) -> None:
        print(json.dumps([kind, value]), file=events, flush=True)

    try:
        subjects, known = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        for subject in subjects:
            with console.quiet_libraries():
                for verdict in screen(subject, known, lambda path: tell("trying", path)):
                    tell("verdict", asdict(verdict))
            tell("done")
            known = []
    except Exception as error:
        fault = lost_gpu(error)
        tell("error", f"it faulted on the GPU ({first_line(fault)})" if fault else first_line(error))
    os._exit(0)  # after a fault, the device's libraries can hang as they tidy up


def _exit_with_parent() -> None:
    """The parent writes nothing after the task, and the system closes the pipe however the parent ends."""
    os.read(0, 1)
    os._exit(1)
