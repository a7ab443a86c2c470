"""Streamed sources as one sequence of examples: shuffled within chunks, mixed by weight, and resumable."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from truetune.core.tree import Tree
from truetune.data import findings
from truetune.data.cache.chunks import Chunk, Cursor
from truetune.data.cache.token_store import SkippedRow
from truetune.data.config import DataConfig
from truetune.data.selection import select
from truetune.data.stamps import FileStamps, StampedFile
from truetune.data.tokenized_sources import Part
from truetune.errors import InputError, check_version
from truetune.notices import send

STATE_VERSION = 1
_MOST_EMPTY_CHUNKS = 20
_COUNTERS = ("offset", "drawn", "dropped", "truncated", "ended")


class Example(NamedTuple):
    """A stream's tree, and the row that it came from."""

    tree: Tree
    origin: str
    row: int  # in its file. Windows of text are numbered as they come.


class _Source:
    """The examples of one source, epoch after epoch."""

    def __init__(self, part: Part, config: DataConfig, index: int) -> None:
        assert part.reader is not None
        self.part = part
        self.reader = part.reader
        self.offset = 0  # of the next example, in the chunk's order
        self.drawn = 0
        self.dropped = 0
        self.truncated = 0
        self.ended = False
        self.skipped: list[SkippedRow] = []
        self._config = config
        self._index = index
        self._said = set(findings.losses(part))
        files = part.store.files
        self.stamps = FileStamps(
            [StampedFile(file.name, file.path, file.version) for file in files if file.rows is None]
        )
        # Their folder may move, and a lone file may be renamed.
        names = [file.path.name for file in files] if len(files) > 1 else []
        self._names_checksum = zlib.crc32(repr(names).encode())
        self._enter(self.reader.first)
        self._count()

    def ready(self) -> bool:
        """Go on to a chunk with an example left, and return whether there is one."""
        empty_chunks = 0
        while self.offset == len(self._order) and not self.ended:
            empty_chunks += 1
            if empty_chunks > _MOST_EMPTY_CHUNKS:
                raise InputError(f"No more rows of {self.part.name} can be trained on: many in a row were dropped.")
            self._enter(self.reader.chunk(self.chunk.following))
            begins_epoch = (self.chunk.start.file, self.chunk.start.row) == (0, 0)
            self.ended = begins_epoch and not len(self.chunk.store.rows)
            self._count()
        return not self.ended

    def peek(self) -> Example:
        index = int(self._order[self.offset])
        if self.part.kind == "text":
            row = self.drawn
        else:
            row = self.chunk.rows[self._examples.row(index)]
        return Example(self._examples[index], self._examples.origin(index), row)

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _COUNTERS} | {
            "files": self._names_checksum,
            "stamps": self.stamps.stored,
            "cursor": list(self.chunk.start),
            "fingerprint": self.chunk.store.facts["fingerprint"],
        }

    def restore(self, state: dict[str, Any]) -> None:
        if state["files"] != self._names_checksum:
            raise InputError(
                f"{self.part.name} no longer has the files that it had when the run began, and their order decides "
                "the steps.",
                remedy="Give it the same files, or choose another `output_dir`.",
                code="data_changed",
            )
        if not state["ended"]:
            self._enter(self.reader.chunk(Cursor(*state["cursor"])))
            if self.chunk.store.facts["fingerprint"] != state["fingerprint"]:
                raise InputError(
                    f"{self.part.name} no longer has the rows that it had where the run stopped, so the run cannot "
                    "go on.",
                    remedy="Give it the same rows in the same order, or choose another `output_dir`.",
                    code="data_changed",
                )
        self.stamps.check(state.get("stamps", ()))
        for name in _COUNTERS:
            setattr(self, name, state[name])

    def _enter(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self.offset = 0
        self._examples, _ = select(Part(self.part.source, self.part.kind, chunk.store), self._config)
        self._order = np.arange(len(self._examples))
        seed = self._config.shuffle_seed
        if seed is not None:  # RandomState's stream is frozen, so any NumPy gives this order
            np.random.RandomState([seed, self._index, chunk.start.number]).shuffle(self._order)

    def _count(self) -> None:
        """Add up what the chunk lost, and say each kind of loss the first time."""
        store = self.chunk.store
        self.dropped += len(store.rows) - len(store)
        self.truncated += int(store.column("truncated").sum())
        if self.chunk.start.number and not self.chunk.start.epoch:  # the first chunk's are listed before the run
            self.skipped += store.skipped()
        for kind, loss in findings.losses(self._examples.part).items():
            if kind not in self._said:
                self._said.add(kind)
                text = f"Further on in the stream: {loss.text} metrics.jsonl keeps the count from here on."
                send(replace(loss, text=text))


class Stream:
    """With weights, each source gives its share and starts again when it ends. Without, an epoch has each row once."""

    def __init__(self, parts: Sequence[Part], config: DataConfig) -> None:
        self._sources = [_Source(part, config, index) for index, part in enumerate(parts)]
        self._weighted = parts[0].source.weight is not None
        self._next: _Source | None = None

    def peek(self) -> Example | None:
        """Return the next example. None once a source that cannot start again has ended; without weights, all."""
        live = [source for source in self._sources if source.ready()]
        if not live or (self._weighted and len(live) < len(self._sources)):
            return None
        self._next = min(live, key=self._turn)
        return self._next.peek()

    def take(self) -> None:
        """Move past the example that `peek` gave."""
        assert self._next is not None
        self._next.offset += 1
        self._next.drawn += 1

    def _turn(self, source: _Source) -> tuple[int, float]:
        """The source that is furthest behind its share has the lowest."""
        epoch = 0 if self._weighted else source.chunk.start.epoch
        return epoch, (source.drawn + 0.5) / (source.part.source.weight or 1)

    def metrics(self) -> dict[str, float]:
        """Return the counts of the chunks that have been begun."""
        return {
            "epoch": min(source.chunk.start.epoch for source in self._sources),
            "dropped_rows": sum(source.dropped for source in self._sources),
            "truncated_rows": sum(source.truncated for source in self._sources),
        }

    @property
    def stamps(self) -> list[FileStamps]:
        """Those of each source's files."""
        return [source.stamps for source in self._sources]

    def newly_skipped(self) -> list[SkippedRow]:
        found = [row for source in self._sources for row in source.skipped]
        for source in self._sources:
            source.skipped = []
        return found

    def state(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "sources": [source.state() for source in self._sources]}

    def restore(self, state: dict[str, Any]) -> None:
        check_version("The checkpoint's place in the stream", state["version"], STATE_VERSION)
        for source, own in zip(self._sources, state["sources"], strict=True):
            source.restore(own)

    def close(self) -> None:
        for source in self._sources:
            source.reader.close()
