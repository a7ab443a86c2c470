"""Rollouts are coroutines on one event loop. The main thread runs the model, and the user's sync tools."""

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

Value = TypeVar("Value")
_SECONDS_TO_CLOSE = 10


class RolloutLoop:
    """An event loop in a thread of its own, on which no code of the user's runs."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def start(self, coroutine: Coroutine[Any, Any, Value]) -> Future[Value]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        """Cancel what is still running, and let it clean up."""
        with suppress(TimeoutError):
            self.start(_cancel_others()).result(_SECONDS_TO_CLOSE)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


class MainThread:
    """Work that rollouts hand to the main thread, which does it in turn between two steps of the model."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()

    async def run(self, work: Callable[[], Value]) -> Value:
        future: Future[Value] = Future()
        self._waiting.put((work, future))
        return await asyncio.wrap_future(future)

    def do_waiting(self, patience: float) -> None:
        """Do all that waits. If nothing does, give it `patience` seconds to come."""
        with suppress(queue.Empty):
            _fulfil(*self._waiting.get(timeout=patience))
            while True:
                _fulfil(*self._waiting.get_nowait())


def start_thread(work: Callable[[], Value]) -> tuple[threading.Thread, Future[Value]]:
    """Do `work` in a new thread. It is a daemon, so that a run which ends need not wait for it."""
    future: Future[Value] = Future()
    thread = threading.Thread(target=_fulfil, args=(work, future), daemon=True)
    thread.start()
    return thread, future


async def in_new_thread(work: Callable[[], Value]) -> Value:
    """Do `work` beside all other work."""
    return await asyncio.wrap_future(start_thread(work)[1])


def _fulfil(work: Callable[[], Value], future: Future[Value]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
