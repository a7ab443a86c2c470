"""Call users' functions, sync or async, each within a time limit."""

import asyncio
import inspect
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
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
_MOST_THREADS = 4096


class Outcome(NamedTuple):
    """What a call returned, or what it raised."""

    value: Any = None
    error: BaseException | None = None


Offload = Callable[[Callable[[], list[Outcome]]], Awaitable[list[Outcome]]]  # runs sync work on another thread


def call_all(calls: Sequence[Call], seconds: float) -> list[Outcome]:
    """Return each call's outcome. Sync calls run in turn. Async ones run together, on one event loop that lasts."""
    seconds = min(seconds, _LONGEST_LIMIT)
    outcomes = _begin(calls, seconds)
    wait(_futures(outcomes), seconds)
    if _end(outcomes):
        replace_loop_if_blocked()
    return outcomes


async def await_all(calls: Sequence[Call], seconds: float, offload: Offload) -> list[Outcome]:
    """Do as `call_all` does, without holding up the event loop that awaits this."""
    seconds = min(seconds, _LONGEST_LIMIT)
    outcomes = await offload(partial(_begin, calls, seconds))
    futures = [asyncio.wrap_future(future) for future in _futures(outcomes)]
    try:
        if futures:
            await asyncio.wait(futures, timeout=seconds)
    finally:
        any_late = _end(outcomes)
    if any_late:
        await asyncio.to_thread(replace_loop_if_blocked)
    return outcomes


def start_awaiting(result: Awaitable[object]) -> Future[Outcome]:
    """Await something of the user's, on the event loop that all their async code shares."""
    return asyncio.run_coroutine_threadsafe(_await(result), _loop())


def start_calling(call: Call) -> tuple[threading.Thread, Future[Outcome]]:
    """Make a call in a thread of its own, with no time limit."""
    future: Future[Outcome] = Future()
    future.set_running_or_notify_cancel()
    thread = threading.Thread(target=lambda: future.set_result(_caught(call)), daemon=True)
    thread.start()
    return thread, future


class _Awaiting(NamedTuple):
    """Stands for the value of an async call that has begun."""

    future: Future[Outcome]


def _begin(calls: Sequence[Call], seconds: float) -> list[Outcome]:
    outcomes = []
    for call in calls:
        outcome = _call(call, seconds)
        if inspect.isawaitable(outcome.value):
            outcome = Outcome(_Awaiting(start_awaiting(outcome.value)))
        outcomes.append(outcome)
    return outcomes


def _futures(outcomes: list[Outcome]) -> list[Future[Outcome]]:
    return [outcome.value.future for outcome in outcomes if isinstance(outcome.value, _Awaiting)]


def _end(outcomes: list[Outcome]) -> bool:
    """Put in the outcomes of the async calls, cancel those that have none yet, and return whether there were such."""
    any_late = False
    for at, outcome in enumerate(outcomes):
        if not isinstance(outcome.value, _Awaiting):
            continue
        if outcome.value.future.cancel():
            any_late = True
            outcomes[at] = Outcome(error=TimedOut())
        else:
            outcomes[at] = outcome.value.future.result()
    return any_late


def _call(call: Call, seconds: float) -> Outcome:
    """Call on the main thread where that is ours: math-verify and sqlite3, among others, work nowhere else."""
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer"):
        # In a generator, whose record of the exception being handled goes with it: `_escape_handlers` leaves one.
        return next(_caught(partial(deadline.run, call)) for deadline in [_Deadline(seconds)])
    thread, future = start_calling(call)
    thread.join(seconds)
    if future.done():
        return future.result()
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
    # Agents run their sync tools in it. asyncio's own has as few as five threads, which slow tools would fill.
    loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def replace_loop_if_blocked() -> None:
    """Call this after a time-out, or all later async calls might wait behind one that blocks the loop."""
    loop = _loop()
    probe = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop)
    if wait([probe], _GRACE_SECONDS).not_done and _loop() is loop:
        _loop.cache_clear()
