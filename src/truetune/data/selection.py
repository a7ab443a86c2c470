"""A source's examples, and which of them are trained on or held out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.tree import Examples, Tree, row_of
from truetune.data.config import DataConfig
from truetune.data.pretraining.windows import Documents, Windows
from truetune.data.run_data import DataSummary
from truetune.data.schemas.rows import without_advice
from truetune.data.tokenized_sources import Part
from truetune.errors import InputError

_NAMED_REASONS = 12


@dataclass(frozen=True, eq=False)
class Selection:
    """Some of one source's examples, which are its kept rows, or the windows of its text."""

    part: Part
    examples: Examples
    indices: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Tree:
        return self.examples[int(self.indices[index])]

    def row(self, index: int) -> int:
        return row_of(self.examples, int(self.indices[index]))

    def origin(self, index: int) -> str:
        return self.examples.origin(int(self.indices[index]))

    def column(self, name: str) -> NDArray[Any]:
        """The `size`, `longest` or `trained` of each example, in tokens."""
        if not isinstance(windows := self.examples, Windows):
            return self.part.store.column(name)[self.indices]
        lengths = np.minimum(windows.max_length, windows.token_count - self.indices * windows.max_length)
        if name != "trained":
            return lengths
        starts = windows.documents.starts[:] if windows.document_attention else np.empty(0, np.int64)
        inner_starts = np.bincount(
            starts[starts % windows.max_length > 0] // windows.max_length, minlength=len(windows)
        )
        return lengths - 1 - inner_starts[self.indices]


def select(part: Part, config: DataConfig, fraction: float = 0.0) -> tuple[Selection, Selection]:
    """The examples to train on, and those held out. Which are held out depends on their count and the seed alone."""
    examples: Examples = part.store
    if part.kind == "text" and len(part.store):
        documents = Documents(*part.store.documents(), part.store.origin)
        examples = Windows(documents, config.max_length, config.document_attention)
    held = held_out_mask(len(examples), fraction, config.seed, part.name)
    return Selection(part, examples, np.flatnonzero(~held)), Selection(part, examples, np.flatnonzero(held))


def held_out_shares(counts: Sequence[int], size: float) -> list[float]:
    """The share to hold out of each source. A `size` above 1 is a number of examples, which the sources divide."""
    if size < 1:
        return [size] * len(counts)
    spare = np.cumsum([0, *(max(count - 1, 0) for count in counts)])  # each source keeps one to train on
    if size > spare[-1]:
        raise InputError(
            f"eval_fraction asks for {size:,.0f} examples, and the data has {sum(counts):,}. "
            f"Each source keeps one to train on, so {spare[-1]:,} can be held out at most."
        )
    held = np.diff(spare * int(size) // spare[-1])
    return [int(taken) / max(count, 1) for taken, count in zip(held, counts, strict=True)]


def held_out_mask(count: int, fraction: float, seed: int, name: str) -> NDArray[np.bool_]:
    if fraction and count == 1:
        raise InputError(f"{name} gives one example, so eval_fraction has nothing to hold out. Use --eval_data.")
    held = np.zeros(count, dtype=bool)
    if fraction and count:
        # RandomState's stream is frozen, so a newer NumPy holds out the same rows.
        order = np.random.RandomState(seed % 2**32).permutation(count)
        held[order[: min(max(round(count * fraction), 1), count - 1)]] = True
    return held


def summarize(selections: Sequence[Selection]) -> DataSummary:
    shapes: Counter[str] = Counter()
    dropped: Counter[str] = Counter()
    for selection in selections:
        shapes.update(selection.part.store.facts["shapes"])
        for reason, (count, _) in selection.part.store.dropped().items():
            cause = without_advice(reason)
            dropped[cause if cause in dropped or len(dropped) < _NAMED_REASONS else "for other reasons"] += count
    sizes, trained, longest = (
        np.concatenate([s.column(name) for s in selections]) for name in ("size", "trained", "longest")
    )
    return DataSummary(
        shape="; ".join(shape for shape, _ in shapes.most_common(3)) + ("; and others" if len(shapes) > 3 else ""),
        rows=sum(len(s.part.store.rows) for s in selections),
        kept=sum(len(s.part.store) for s in selections),
        examples=len(sizes),
        tokens=int(sizes.sum()),
        trained_tokens=int(trained.sum()),
        longest=int(longest.max(initial=0)),
        largest=int(sizes.max(initial=0)),
        truncated=sum(int(s.part.store.column("truncated").sum()) for s in selections),
        dropped=dict(dropped),
        typed_special=sum(int(s.part.store.column("typed_special").sum()) for s in selections),
        streamed=selections[0].part.reader is not None,
        images=sum(int(s.part.store.column("images").sum()) for s in selections),
        held_out=sum(len(s.examples) - len(s) for s in selections),
    )
