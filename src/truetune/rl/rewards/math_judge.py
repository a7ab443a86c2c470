"""Ask math-verify, in a process of its own, whether two answers are equal."""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache

from truetune.errors import RunError
from truetune.rl.rewards import math_worker
from truetune.rl.rewards.math_text import MathText
from truetune.rl.rewards.math_units import units_conflict

SECONDS_TO_COMPARE = 5
_ATTEMPTS = 2  # the first may have met a pause of the machine


class MathJudge:
    """Any thread can use it. Its process starts with the first comparison, and again after a time-out."""

    def __init__(self, seconds: float = SECONDS_TO_COMPARE) -> None:
        self.seconds = seconds
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def is_equal(self, reference: MathText, answer: MathText) -> bool | None:
        """Return None if the reference holds no expression. Raise TimeoutError if the comparison does not end."""
        verdict = self._compare(reference, answer)
        if verdict:
            return not units_conflict(reference.unit, answer.unit)
        as_variables = (reference.with_unit_as_variable(), answer.with_unit_as_variable())
        if as_variables != (reference, answer) and self._compare(*as_variables):
            return True
        return verdict

    def close(self) -> None:
        if self._process is None:
            return
        self._process.kill()
        with suppress(OSError, ValueError):
            self._process.communicate()
        self._process = None

    def _compare(self, reference: MathText, answer: MathText) -> bool | None:
        request = json.dumps([[each.text, each.is_latex] for each in (reference, answer)]) + "\n"
        with self._lock:
            for _ in range(_ATTEMPTS):
                if verdict := self._ask(request):
                    return json.loads(verdict)
        raise TimeoutError

    def _ask(self, request: str) -> str:
        """Return the worker's line, which is empty if it has ended."""
        verdict = ""
        try:
            if self._process is None:
                self._start()
            verdict = self._exchange(request)
        finally:
            if not verdict:  # also after an interrupt, or the next request would get this one's verdict
                self.close()
        return verdict

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", math_worker.__file__, str(self.seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C lets the step finish
        )
        if not self._exchange(json.dumps([["1", True], ["1", True]]) + "\n"):
            raise RunError(f"math-verify does not start. To see why: {sys.executable} {math_worker.__file__} 5")

    def _exchange(self, request: str) -> str:
        assert self._process and self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(request)
            self._process.stdin.flush()
        except BrokenPipeError:
            return ""
        return self._process.stdout.readline()


@cache
def shared_judge() -> MathJudge:
    """Return this process's judge, which is closed at exit."""
    judge = MathJudge()
    atexit.register(judge.close)
    return judge
