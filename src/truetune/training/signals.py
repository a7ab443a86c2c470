"""Ctrl-C and SIGTERM, put off until the step is done and can be saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 0.5  # a terminal and a launcher can both deliver one key press


@contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """Hold back Ctrl-C and SIGTERM inside the block.

    The event is set by the first signal. A second Ctrl-C interrupts at once.
    """
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return
    first_at = 0.0

    def handle(number: int, _frame: FrameType | None) -> None:
        nonlocal first_at
        if not stop.is_set():
            first_at = time.monotonic()
            stop.set()
            if os.environ.get("RANK", "0") == "0":  # print is not safe in a handler
                os.write(2, b"\nStopping after this step, to save. Press Ctrl-C again to quit without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - first_at > _ECHO_SECONDS:
            raise KeyboardInterrupt

    previous = [signal.signal(number, handle) for number in _SIGNALS]
    try:
        yield stop
    finally:
        for number, handler in zip(_SIGNALS, previous, strict=True):
            signal.signal(number, handler)
