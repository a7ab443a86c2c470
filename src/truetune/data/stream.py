"""Streamed sources as one sequence of examples: shuffled within chunks, mixed by weight, and resumable."""

import re
import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from truetune import console
from truetune.core.tree import Tree
from truetune.data import findings
from truetune.data.cache.chunks import Chunk, Cursor
from truetune.data.config import DataConfig
from truetune.data.selection import select
from truetune.data.tokenized_sources import Part
from truetune.errors import InputError, check_version

STATE_VERSION = 1
_MOST_EMPTY_CHUNKS = 20


class Example(NamedTuple):
    tree: Tree
    origin: str
    row: int  # in its file. Windows of text are numbered as they come.


class _Source:
    """The examples of one source, lap after lap."""

    def __init__(self, part: Part, config: DataConfig, index: int) -> None:
        assert part.reader is not None
        self.part, self.reader, self._config, self._index = part, part.reader, config, index
        self.drawn = self.dropped = self.truncated = 0
        self.ended = False
        self.skipped: list[dict[str, Any]] = []
        self._said = set(map(_gist, findings.losses(part)))
        self._enter(self.reader.first)
        self._count()

    def ready(self) -> bool:
        """Go on to a chunk with an example left, if there is one."""
        empty = 0
        while self.offset == len(self._order) and not self.ended:
            if (empty := empty + 1) > _MOST_EMPTY_CHUNKS:
                raise InputError(f"No more rows of {self.part.name} can be trained on: many in a row were dropped.")
            self._enter(self.reader.chunk(self.chunk.following))
            self.ended = not len(self.chunk.store.rows) and self.chunk.start[2:] == (0, 0)  # a lap with no row
            self._count()
        return not self.ended

    def peek(self) -> Example:
        index = int(self._order[self.offset])
        row = self.drawn if self.part.kind == "text" else self.chunk.rows[self._examples.row(index)]
        return Example(self._examples[index], self._examples.origin(index), row)

    def state(self) -> dict[str, Any]:
        kept = {name: getattr(self, name) for name in ("offset", "drawn", "dropped", "truncated", "ended")}
        kept["files"] = self._files
        return kept | {"cursor": list(self.chunk.start), "fingerprint": self.chunk.store.facts["fingerprint"]}

    def restore(self, state: dict[str, Any]) -> None:
        if state["files"] != self._files:
            raise InputError(
                f"{self.part.name} no longer has the files that it had when the run began, and their order decides "
                "the steps. Give it the same files, or choose another output_dir."
            )
        if not state["ended"]:
            self._enter(self.reader.chunk(Cursor(*state["cursor"])))
            if self.chunk.store.facts["fingerprint"] != state["fingerprint"]:
                raise InputError(
                    f"{self.part.name} no longer has the rows that it had where the run stopped, so the run cannot "
                    "go on. Give it the same rows in the same order, or choose another output_dir."
                )
        for name in ("offset", "drawn", "dropped", "truncated", "ended"):
            setattr(self, name, state[name])

    @cached_property
    def _files(self) -> int:
        """Their folder may move, and a lone file may be renamed."""
        files = self.part.store.files
        return zlib.crc32(repr([file.path.name for file in files] if len(files) > 1 else []).encode())

    def _enter(self, chunk: Chunk) -> None:
        self.chunk, self.offset = chunk, 0
        self._examples, _ = select(Part(self.part.source, self.part.kind, chunk.store), self._config)
        self._order = np.arange(len(self._examples))
        if (seed := self._config.shuffle_seed) is not None:  # RandomState's stream is frozen
            np.random.RandomState([seed, self._index, chunk.start.number]).shuffle(self._order)

    def _count(self) -> None:
        store, start = self.chunk.store, self.chunk.start
        self.dropped += len(store.rows) - len(store)
        self.truncated += int(store.column("truncated").sum())
        self.skipped += store.skipped() if start.number and not start.lap else []
        for finding in findings.losses(self._examples.part):
            if _gist(finding) not in self._said:
                self._said.add(_gist(finding))
                console.notice(f"Further on in the stream: {finding} metrics.jsonl keeps the count from here on.")


def _gist(finding: str) -> str:
    return re.sub(r"[\d,]+( rows?)?", "", finding.partition(". The first is")[0])


class Stream:
    """With weights, each source gives its share and starts again when it ends. Without, a lap has each row once."""

    def __init__(self, parts: Sequence[Part], config: DataConfig) -> None:
        self._sources = [_Source(part, config, index) for index, part in enumerate(parts)]
        self._weighted = parts[0].source.weight is not None
        self._next: _Source | None = None

    def peek(self) -> Example | None:
        """None once a source that cannot start again has ended, or without weights, once all have."""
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
        return 0 if self._weighted else source.chunk.start.lap, (source.drawn + 0.5) / (source.part.source.weight or 1)

    def metrics(self) -> dict[str, float]:
        """Of the chunks that have been begun."""
        return {
            "epoch": min(source.chunk.start.lap for source in self._sources),
            "dropped_rows": sum(source.dropped for source in self._sources),
            "truncated_rows": sum(source.truncated for source in self._sources),
        }

    def newly_skipped(self) -> list[dict[str, Any]]:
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
