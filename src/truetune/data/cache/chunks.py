"""A streamed source, tokenized a chunk of rows at a time. Nothing of it is kept on disk."""

import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from truetune.data.cache.token_store import TokenStore, token_type, write_store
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
    lap: int = 0  # passes over the source that are complete
    file: int = 0  # in the lap's order of the files
    row: int = 0


@dataclass(frozen=True)
class Chunk:
    start: Cursor
    store: TokenStore
    following: Cursor
    rows: list[int]  # each one's index in its file


class ChunkReader:
    """A chunk follows from its cursor alone, so any process makes the same one, at any time."""

    def __init__(self, job: TokenizeTask, most_rows: int, seed: int | None) -> None:
        self._job, self._most_rows, self._seed = job, most_rows, seed
        self._entries: Iterator[tuple[Cursor, Entry]] = iter(())
        self._at: Cursor | None = None  # of the row that `_entries` gives next, with no number
        self._coming: tuple[Cursor, Future[Chunk]] | None = None
        self.first = self._make(Cursor())

    def chunk(self, start: Cursor) -> Chunk:
        """Meanwhile the next one is made in a thread, unless the rows come from the caller's own code."""
        expected, coming = self._coming or (None, None)
        if coming:
            coming.exception()  # waits
        chunk = coming.result() if coming and expected == start else self._make(start) if any(start) else self.first
        self._coming = None
        if self._job.files[0].rows is None:
            self._coming = chunk.following, Future()
            threading.Thread(target=self._make_ahead, args=self._coming, daemon=True).start()
        return chunk

    def close(self) -> None:
        if self._coming:
            self._coming[1].exception()

    def _make_ahead(self, start: Cursor, future: Future[Chunk]) -> None:
        try:
            future.set_result(self._make(start))
        except BaseException as error:
            future.set_exception(error)

    def _make(self, start: Cursor) -> Chunk:
        entries, rows, following = self._read(start)
        job, scratch = self._job, cache_dir()
        dtype, markers = token_type(job.renderer.options.vocabulary), job.renderer.encoder.marker_ids.values()
        try:
            scratch.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=scratch, ignore_cleanup_errors=True) as folder:
                write_store(Path(folder, "chunk"), [job.run(entries)], dtype, markers)
                store = TokenStore(Path(folder, "chunk"), job.files)  # maps outlive files
                return Chunk(start, store, following, rows)
        except OSError as error:
            raise RunError(f"A chunk of tokens cannot be written in {scratch}: {error.strerror}.") from None

    def _read(self, start: Cursor) -> tuple[list[Entry], list[int], Cursor]:
        at, wanted, self._at = self._at, start._replace(number=0), None
        if at is None or (at.lap, at.file) != (start.lap, start.file) or at.row > start.row:
            self._entries = self._from(wanted)
        else:  # an iterator cannot start again
            next(islice(self._entries, start.row - at.row, start.row - at.row), None)
        most = min(FIRST_ROWS << min(start.number, 32), self._most_rows)
        entries, rows, room = [], [], most * _BYTES_A_ROW
        for after, entry in self._entries:
            entries.append(entry)
            rows.append(after.row - 1)
            room -= len(repr(entry[2]))
            if len(entries) == most or room <= 0:
                self._at = after
                return entries, rows, after._replace(number=start.number + 1)
        return entries, rows, Cursor(start.number + 1, start.lap + 1)

    def _from(self, start: Cursor) -> Iterator[tuple[Cursor, Entry]]:
        """The rest of the lap's rows, each with the cursor that follows it."""
        files = self._job.files
        order = range(len(files)) if self._seed is None else Permutation(len(files), f"{self._seed}/files/{start.lap}")
        for place in range(start.file, len(files)):
            rows = enumerate(read_file(files[order[place]], self._job.finder.knows), 1)
            for row, (line, value) in islice(rows, start.row if place == start.file else 0, None):
                yield Cursor(0, start.lap, place, row), (order[place], line, value)
