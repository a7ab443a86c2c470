"""A streamed source, tokenized a chunk of rows at a time. Nothing of it is kept on disk."""

import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from truetune.data.cache.token_store import TokenStore, write_store
from truetune.data.cache.tokenizing import Entry, TokenizeTask
from truetune.data.order import Permutation
from truetune.data.sources.formats.readers import read_file
from truetune.errors import RunError
from truetune.files import PARTIAL_PREFIX, cache_dir

FIRST_ROWS = 1000  # chunks start small, for an early first step, and double up to `stream_buffer`
_BYTES_A_ROW = 2048  # on average: longer rows make a chunk of fewer


class Cursor(NamedTuple):
    """Where a chunk starts."""

    number: int = 0
    epoch: int = 0  # passes over the source that are complete
    file: int = 0  # in the epoch's order of the files
    row: int = 0


@dataclass(frozen=True)
class Chunk:
    """Some tokenized rows of a stream, with the cursors before and after them."""

    start: Cursor
    store: TokenStore
    following: Cursor
    rows: list[int]  # each one's index in its file


class ChunkReader:
    """A chunk follows from its cursor alone, so any process makes the same one, at any time."""

    def __init__(self, task: TokenizeTask, most_rows: int, seed: int | None) -> None:
        self._task = task
        self._most_rows = most_rows
        self._seed = seed
        self._entries: Iterator[tuple[Cursor, Entry]] = iter(())
        self._position: Cursor | None = None  # of the row that `_entries` gives next, with no number
        self._coming: tuple[Cursor, Future[Chunk]] | None = None
        self.first = self._make(Cursor())

    def chunk(self, start: Cursor) -> Chunk:
        """Return the chunk at `start`, and begin the next in a thread, unless the rows come from the caller's code."""
        self.close()
        if self._coming and self._coming[0] == start:
            chunk = self._coming[1].result()
        elif start == Cursor():
            chunk = self.first
        else:
            chunk = self._make(start)
        self._coming = None
        if self._task.files[0].rows is None:
            self._coming = (chunk.following, Future())
            threading.Thread(target=self._make_ahead, args=self._coming, daemon=True).start()
        return chunk

    def close(self) -> None:
        """Wait for the thread that reads ahead."""
        if self._coming:
            wait([self._coming[1]])

    def _make_ahead(self, start: Cursor, future: Future[Chunk]) -> None:
        try:
            future.set_result(self._make(start))
        except BaseException as error:
            future.set_exception(error)

    def _make(self, start: Cursor) -> Chunk:
        entries, rows, following = self._read(start)
        task = self._task
        scratch = cache_dir()
        try:
            scratch.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=scratch, ignore_cleanup_errors=True) as folder:
                write_store(Path(folder, "chunk"), [task.run(entries)], task.dtype, task.encoder.text.marker_id_set)
                store = TokenStore(Path(folder, "chunk"), task.files)  # maps outlive files
                return Chunk(start, store, following, rows)
        except OSError as error:
            raise RunError(f"A chunk of tokens cannot be written in {scratch}: {error.strerror}.") from None

    def _read(self, start: Cursor) -> tuple[list[Entry], list[int], Cursor]:
        """Return a chunk's entries, the index of each in its file, and the next chunk's cursor."""
        self._seek(start)
        most = min(FIRST_ROWS << min(start.number, 32), self._most_rows)
        room = most * _BYTES_A_ROW
        entries = []
        rows = []
        for after, entry in self._entries:
            entries.append(entry)
            rows.append(after.row - 1)
            room -= len(repr(entry.value))
            if len(entries) == most or room <= 0:
                self._position = after
                return entries, rows, after._replace(number=start.number + 1)
        return entries, rows, Cursor(start.number + 1, start.epoch + 1)

    def _seek(self, start: Cursor) -> None:
        position = self._position
        self._position = None
        if position is None or (position.epoch, position.file) != (start.epoch, start.file) or position.row > start.row:
            self._entries = self._from(start)
        else:  # read on, since an iterator cannot start again
            skipped = start.row - position.row
            next(islice(self._entries, skipped, skipped), None)

    def _from(self, start: Cursor) -> Iterator[tuple[Cursor, Entry]]:
        """Yield the rest of the epoch's rows, each with the cursor that follows it."""
        files = self._task.files
        order: range | Permutation = range(len(files))
        if self._seed is not None:
            order = Permutation(len(files), f"{self._seed}/files/{start.epoch}")
        for place in range(start.file, len(files)):
            rows = enumerate(read_file(files[order[place]], self._task.finder.knows), 1)
            for row, (line, value) in islice(rows, start.row if place == start.file else 0, None):
                yield Cursor(0, start.epoch, place, row), Entry(order[place], line, value)
