"""Work that builds or runs a model in the server takes turns: loading one changes torch's global state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.holder: str | None = None  # what is being done now, as in "an export"

    @contextmanager
    def take(self, work: str) -> Iterator[None]:
        with self._lock:
            self.holder = work
            try:
                yield
            finally:
                self.holder = None
