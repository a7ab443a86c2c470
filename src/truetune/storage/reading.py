"""Reading an object in place, through its store's outages."""

import io
import time
from collections.abc import Callable
from functools import partial
from typing import IO, TYPE_CHECKING

from truetune import console
from truetune.errors import first_line
from truetune.storage.objects import StorageError
from truetune.storage.waiting import SECONDS_OF_RETRIES, Patience

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class PatientFile(io.RawIOBase):
    """A remote file whose reads are repeated, from the same byte, while its store fails."""

    def __init__(self, name: str, size: int, open_remote: Callable[[], IO[bytes]]) -> None:
        self._name = name
        self._size = size
        self._open_remote = open_remote
        self._remote: IO[bytes] | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        content = Patience(SECONDS_OF_RETRIES).retry(partial(self._read, len(view)))
        view[: len(content)] = content
        self._position += len(content)
        return len(content)

    def close(self) -> None:
        if self._remote is not None:
            self._remote.close()
        super().close()

    def _read(self, size: int) -> bytes:
        try:
            if self._remote is None:
                self._remote = self._open_remote()
            self._remote.seek(self._position)
            return self._remote.read(size)
        except FileNotFoundError:  # the store has answered
            raise
        except Exception as error:  # the clients have no common base for their errors
            console.last_progress = time.monotonic()  # a rank that waits for its store is not stuck
            raise StorageError(f"{self._name}: {first_line(error).rstrip('.')}.", code="storage") from None
