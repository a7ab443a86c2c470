"""Work that builds or runs a model in the server takes turns: loading one changes torch's global state."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """A lock that is given in the order of asking. A plain one would let a long answer keep it, word after word."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self.holder: str | None = None  # what is being done now, as in "an export"

    @contextmanager
    def take(self, work: str) -> Iterator[None]:
        place = object()
        with self._changed:
            self._waiting.append(place)
            self._changed.wait_for(lambda: self._waiting[0] is place)
            self.holder = work
        try:
            yield
        finally:
            with self._changed:
                self.holder = None
                self._waiting.popleft()
                self._changed.notify_all()
