"""Run a command as a child process, and report its wall time and peak memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
_LOG_TAIL_CHARACTERS = 3000


@dataclass(frozen=True)
class Measurement:
    """What one process cost, from its start to its exit."""

    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int  # the resident set of the largest single process, not a sum over its children


class CommandFailed(RuntimeError):
    """The measured command did not end with status 0."""


def measure(
    command: Sequence[str | Path], *, log: Path | None = None, env: Mapping[str, str] | None = None
) -> Measurement:
    """Run `command` to its end. Its output goes to `log`, and `env` is added to this process's environment."""
    words = [str(word) for word in command]
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        log = log or Path(scratch, "output.log")
        # Linux starts a child's peak at its parent's, so a small process stands between the caller and the command.
        launcher = [sys.executable, "-I", "-S", __file__, str(report), *words]
        with log.open("wb") as output:
            status = subprocess.call(
                launcher, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env={**os.environ, **(env or {})}
            )
        if status != 0:
            tail = log.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]
            raise CommandFailed(f"`{' '.join(words)}` ended with status {status}:\n{tail}")
        return Measurement(**json.loads(report.read_text()))


def _launch(report: str, command: list[str]) -> int:
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    cost = Measurement(
        wall_seconds=time.perf_counter() - start,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        peak_bytes=usage.ru_maxrss * _MAXRSS_UNIT_BYTES,
    )
    Path(report).write_text(json.dumps(vars(cost)))
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(_launch(sys.argv[1], sys.argv[2:]))
