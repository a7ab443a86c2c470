"""Call users' functions, sync or async, each within a time limit."""

import asyncio
import inspect
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple

Call = Callable[[], object]


class TimedOut(BaseException):
    """Not an `Exception`, which the function that it ends might catch."""


_FAILURES = (Exception, SystemExit, asyncio.CancelledError, TimedOut)  # a tool may run a program that the model wrote
_LONGEST_LIMIT = 1e8  # seconds; timers overflow not far above it
_GRACE_SECONDS = 1
_SECONDS_BETWEEN_INTERRUPTS = 0.1


class Outcome(NamedTuple):
    """What a call returned, or what it raised."""

    value: Any = None
    error: BaseException | None = None


def call_all(calls: Sequence[Call], seconds: float) -> list[Outcome]:
    """Return each call's outcome. Sync calls run in turn. Async ones run together, on one event loop that lasts."""
    seconds = min(seconds, _LONGEST_LIMIT)
    outcomes = []
    futures: dict[int, Future[Outcome]] = {}
    for at, call in enumerate(calls):
        outcome = _call(call, seconds)
        outcomes.append(outcome)
        if inspect.isawaitable(outcome.value):
            futures[at] = asyncio.run_coroutine_threadsafe(_await(outcome.value), _loop())
    late = wait(futures.values(), seconds).not_done
    for at, future in futures.items():
        if future in late:
            future.cancel()
            outcomes[at] = Outcome(error=TimedOut())
        else:
            outcomes[at] = future.result()
    if late and _loop_is_blocked():
        _loop.cache_clear()  # or all later calls would wait behind the one that blocks it
    return outcomes


def _call(call: Call, seconds: float) -> Outcome:
    """Call on the main thread where that is ours: math-verify and sqlite3, among others, work nowhere else."""
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer"):
        # In a generator, whose record of the exception being handled goes with it: `_escape_handlers` leaves one.
        return next(_caught(partial(deadline.run, call)) for deadline in [_Deadline(seconds)])
    outcomes: list[Outcome] = []
    thread = threading.Thread(target=lambda: outcomes.append(_caught(call)), daemon=True)
    thread.start()
    thread.join(seconds)
    if outcomes:
        return outcomes[0]
    return Outcome(error=TimedOut())


class _Deadline:
    """Interrupts a call on the main thread, which only a signal can do. SIGALRM is left to the function.

    A thread sends the signal. It cannot while the call holds the GIL, as a regular expression or `9**9**9` does, so
    the timer of CPU time sends it too.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = time.monotonic() + seconds
        self._is_running = True
        self._has_expired = False

    def run(self, call: Call) -> object:
        returned = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(threading.get_ident(), returned), daemon=True)
        earlier_trace = sys.gettrace()
        earlier_handler = signal.signal(signal.SIGVTALRM, self._interrupt)
        watcher.start()
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, self._seconds, 1)
            return call()
        finally:
            self._is_running = False
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            returned.set()
            watcher.join()
            signal.signal(signal.SIGVTALRM, earlier_handler)
            if self._has_expired:  # whatever the function made of the interrupt, its result is not to be used
                sys.settrace(earlier_trace)
                raise TimedOut

    def _watch(self, caller: int, returned: threading.Event) -> None:
        while not returned.wait(max(self._end - time.monotonic(), _SECONDS_BETWEEN_INTERRUPTS)):
            signal.pthread_kill(caller, signal.SIGVTALRM)

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        overdue = time.monotonic() - self._end
        has_returned = not self._is_running or (frame and frame.f_code is _Deadline.run.__code__)
        if has_returned or overdue < 0:  # to raise within `run` would skip its cleaning up
            return
        if self._has_expired and overdue > _GRACE_SECONDS:
            _escape_handlers(frame)
        self._has_expired = True
        raise TimedOut


def _escape_handlers(frame: FrameType | None) -> None:
    """Raise again from within the handler that catches the interrupt, to end a loop that retries for ever."""

    def trace(_: FrameType, event: str, __: object) -> Any:
        if event == "line":
            raise TimedOut
        return trace

    sys.settrace(lambda *_: None)
    while frame and frame.f_code is not _Deadline.run.__code__:
        frame.f_trace = trace
        frame = frame.f_back


def _caught(call: Call) -> Outcome:
    try:
        return Outcome(call())
    except _FAILURES as error:
        return Outcome(error=error)


async def _await(result: Awaitable[object]) -> Outcome:
    try:
        return Outcome(await result)
    except _FAILURES as error:
        return Outcome(error=error)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _loop_is_blocked() -> bool:
    probe = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _loop())
    return bool(wait([probe], _GRACE_SECONDS).not_done)
