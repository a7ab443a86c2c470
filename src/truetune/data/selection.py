"""A source's examples, and which of them are trained on or held out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.tree import Examples, Tree, row_of
from truetune.data.cache.token_store import TokenStore
from truetune.data.config import DataConfig
from truetune.data.summary import DataSummary
from truetune.data.tokenized_sources import Part
from truetune.data.windows import Documents, Windows
from truetune.errors import InputError

_NAMED_REASONS = 12
_NAMED_SHAPES = 3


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
        """Return the `size`, `longest` or `trained` of each example, in tokens."""
        windows = self.examples
        if not isinstance(windows, Windows):
            return self.part.store.column(name)[self.indices]
        lengths = np.minimum(windows.max_length, windows.token_count - self.indices * windows.max_length)
        if name != "trained":
            return lengths
        if not windows.document_attention:
            return lengths - 1
        # The first token of a window is not predicted, and nor is that of a document inside it.
        starts = windows.documents.starts[:]
        inner_starts = starts[starts % windows.max_length > 0]
        return lengths - 1 - np.bincount(inner_starts // windows.max_length, minlength=len(windows))[self.indices]


def select(part: Part, config: DataConfig, fraction: float = 0.0) -> tuple[Selection, Selection]:
    """Return the examples to train on, and those held out.

    Which are held out depends on their count and the seed alone.
    """
    examples: Examples = part.store
    if part.kind == "text" and len(part.store):
        documents = Documents(*part.store.documents(), part.store.origin)
        examples = Windows(documents, config.max_length, config.document_attention)
    held = held_out_mask(len(examples), fraction, config.seed, part.name)
    return Selection(part, examples, np.flatnonzero(~held)), Selection(part, examples, np.flatnonzero(held))


def held_out_shares(counts: Sequence[int], size: float) -> list[float]:
    """Return the share to hold out of each source.

    A `size` above 1 is a number of examples, which the sources divide.
    """
    if size < 1:
        return [size] * len(counts)
    spare = np.cumsum([0, *(max(count - 1, 0) for count in counts)])  # each source keeps one to train on
    if size > spare[-1]:
        raise InputError(
            f"eval_fraction asks for {size:,.0f} examples, and the data has {sum(counts):,}. "
            f"Each source keeps one to train on, so {spare[-1]:,} can be held out at most.",
            settings=["eval_fraction"],
        )
    held = np.diff(spare * int(size) // spare[-1])
    return [int(taken) / max(count, 1) for taken, count in zip(held, counts, strict=True)]


def held_out_mask(count: int, fraction: float, seed: int, name: str) -> NDArray[np.bool_]:
    """Choose by the seed which of `count` examples are held out."""
    if fraction and count == 1:
        text = f"{name} gives one example, so eval_fraction has nothing to hold out."
        raise InputError(text, settings=["eval_fraction"], remedy="Use `eval_data`.")
    held = np.zeros(count, dtype=bool)
    if fraction and count:
        # RandomState's stream is frozen, so a newer NumPy holds out the same rows.
        order = np.random.RandomState(seed % 2**32).permutation(count)
        held[order[: min(max(round(count * fraction), 1), count - 1)]] = True
    return held


def summarize(selections: Sequence[Selection]) -> DataSummary:
    """Count the rows, examples and tokens of the selections together."""
    stores = [selection.part.store for selection in selections]

    def of_examples(name: str) -> NDArray[np.int64]:
        return np.concatenate([selection.column(name) for selection in selections])

    def total_of_rows(name: str) -> int:
        return sum(int(store.column(name).sum()) for store in stores)

    sizes = of_examples("size")
    return DataSummary(
        shape=_commonest_shapes(stores),
        rows=sum(len(store.rows) for store in stores),
        kept=sum(len(store) for store in stores),
        examples=len(sizes),
        tokens=int(sizes.sum()),
        trained_tokens=int(of_examples("trained").sum()),
        longest=int(of_examples("longest").max(initial=0)),
        largest=int(sizes.max(initial=0)),
        truncated=total_of_rows("truncated"),
        dropped=_dropped_by_reason(stores),
        typed_special=total_of_rows("typed_special"),
        streamed=selections[0].part.reader is not None,
        images=total_of_rows("images"),
        held_out=sum(len(selection.examples) - len(selection) for selection in selections),
        labels=dict(label_counts(selections).most_common()),
    )


def label_counts(selections: Sequence[Selection]) -> Counter[str]:
    """Count the examples of each label."""
    counts: Counter[str] = Counter()
    for selection in selections:
        labels = selection.part.store.facts["labels"]
        if labels:
            counts.update(dict(zip(labels, np.bincount(selection.column("label")).tolist(), strict=False)))
    return +counts


def _commonest_shapes(stores: list[TokenStore]) -> str:
    shapes: Counter[str] = Counter()
    for store in stores:
        shapes.update(store.facts["shapes"])
    names = [shape for shape, _ in shapes.most_common(_NAMED_SHAPES)]
    if len(shapes) > _NAMED_SHAPES:
        names.append("and others")
    return "; ".join(names)


def _dropped_by_reason(stores: list[TokenStore]) -> dict[str, int]:
    dropped: Counter[str] = Counter()
    for store in stores:
        for reason, tally in store.dropped().items():
            is_named = reason.text in dropped or len(dropped) < _NAMED_REASONS
            dropped[reason.text if is_named else "for other reasons"] += tally.rows
    return dict(dropped)
