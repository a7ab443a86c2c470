"""Call users' functions, sync or async, each within a time limit."""

import asyncio
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from functools import cache
from typing import Any, NamedTuple


class TimedOut(BaseException):
    """Not an `Exception`, which the function that it ends might catch."""


_FAILURES = (Exception, SystemExit, asyncio.CancelledError, TimedOut)  # a tool may run a program that the model wrote
_LONGEST_LIMIT = 1e8  # seconds; timers overflow not far above it
_SECONDS_TO_YIELD = 1


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


def call_all(calls: Sequence[Callable[[], Any]], seconds: float) -> list[Outcome]:
    """Sync calls run in turn. Async ones run together, on one event loop that lasts."""
    started: list[Outcome | Future[Outcome]] = []
    seconds = min(seconds, _LONGEST_LIMIT)
    for call in calls:
        outcome = _call(call, seconds)
        waits = inspect.isawaitable(outcome.value)
        started.append(asyncio.run_coroutine_threadsafe(_await(outcome.value), _loop()) if waits else outcome)
    _, late = wait([each for each in started if isinstance(each, Future)], seconds)
    for future in late:
        future.cancel()
    if late and wait([asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _loop())], _SECONDS_TO_YIELD).not_done:
        _loop.cache_clear()  # a call blocks the loop, and all later ones would wait behind it
    return [
        each if isinstance(each, Outcome) else Outcome(error=TimedOut()) if each in late else each.result()
        for each in started
    ]


def _call(call: Callable[[], Any], seconds: float) -> Outcome:
    """On the main thread where that can be interrupted: math-verify and sqlite3, among others, work nowhere else."""
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer"):
        return _caught(lambda: _interrupted_after(call, seconds))
    outcomes: list[Outcome] = []
    thread = threading.Thread(target=lambda: outcomes.append(_caught(call)), daemon=True)
    thread.start()
    thread.join(seconds)
    return outcomes[0] if outcomes else Outcome(error=TimedOut())


def _interrupted_after(call: Callable[[], Any], seconds: float) -> Any:
    """SIGALRM is left to the function. A thread ends a wait, and the CPU timer ends a loop that holds the GIL."""
    deadline, armed, returned = time.monotonic() + seconds, True, threading.Event()

    def expire(*_: object) -> None:
        if armed and time.monotonic() >= deadline:
            raise TimedOut

    def watch(caller: int) -> None:
        while not returned.wait(max(deadline - time.monotonic(), 0.1)):
            signal.pthread_kill(caller, signal.SIGVTALRM)

    watcher = threading.Thread(target=watch, args=(threading.get_ident(),), daemon=True)
    before = signal.signal(signal.SIGVTALRM, expire)
    watcher.start()
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 1)
        return call()
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        returned.set()
        watcher.join()
        signal.signal(signal.SIGVTALRM, before)


def _caught(call: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(call())
    except _FAILURES as error:
        return Outcome(error=error)


async def _await(result: Awaitable[Any]) -> Outcome:
    try:
        return Outcome(await result)
    except _FAILURES as error:
        return Outcome(error=error)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
