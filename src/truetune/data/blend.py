"""Several data sets as one, in given proportions. A look-up takes O(log parts) steps and no index."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, compress

import numpy as np

from truetune.config import Source
from truetune.core.tree import Examples, Tree, row_of
from truetune.data.order import Permutation
from truetune.errors import InputError
from truetune.notices import notice


class Blend:
    """An endless stream in which every stretch holds each part in proportion to its weight.

    A part gives all its examples before it repeats one, in a new order on each pass (in its own order if `seed` is
    None). An epoch is as long as the parts together. The next epoch reads on from index `len(blend)`, so that a part
    with a small weight still gets to its end.
    """

    endless = True

    def __init__(self, parts: Sequence[Examples], weights: Sequence[float], seed: int | None) -> None:
        if len(parts) != len(weights) or not all(map(len, parts)) or min(weights) <= 0:
            raise ValueError("each part of a blend needs examples and a weight above 0")
        self.parts = list(parts)
        self.seed = seed
        self._sums = [Fraction(0), *accumulate(map(Fraction, weights))]
        self._length = sum(map(len, parts))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Tree]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Tree:
        part, index = self.locate(index)
        return self.parts[part][index]

    def origin(self, index: int) -> str:
        part, index = self.locate(index)
        return self.parts[part].origin(index)

    def row(self, index: int) -> int:
        part, index = self.locate(index)
        return row_of(self.parts[part], index)

    def passes(self) -> list[float]:
        """Return how many times one epoch goes over each part."""
        shares = [(self._sums[at + 1] - self._sums[at]) / self._sums[-1] for at in range(len(self.parts))]
        return [float(share * len(self) / len(part)) for share, part in zip(shares, self.parts, strict=True)]

    def locate(self, index: int) -> tuple[int, int]:
        """Return the part that gives example `index`, and the example's index in it."""
        part, drawn = self._draw(int(index))
        passes, place = divmod(drawn, len(self.parts[part]))
        if self.seed is None:
            return part, place
        seed = int(np.random.SeedSequence([self.seed, part, passes]).generate_state(1)[0])
        return part, Permutation(len(self.parts[part]), seed)[place]

    def _draw(self, position: int) -> tuple[int, int]:
        """Halve the parts until one is left. Of the first n positions, the first half gets n times its share."""
        low = 0
        high = len(self.parts)
        while high - low > 1:
            middle = (low + high) // 2
            share = (self._sums[middle] - self._sums[low]) / (self._sums[high] - self._sums[low])
            before = int(position * share + Fraction(1, 2))
            if int((position + 1) * share + Fraction(1, 2)) > before:
                high = middle
                position = before
            else:
                low = middle
                position -= before
        return low, position


def weights_of(sources: Sequence[Source]) -> list[float]:
    """Return a weight for each source, or none."""
    weights = [source.weight for source in sources if source.weight is not None]
    if 0 < len(weights) < len(sources):
        raise InputError(
            "data: some sources have a weight and some have none. Give each one a weight, or none.", settings=["data"]
        )
    return weights


def blended(parts: Sequence[Examples], sources: Sequence[Source], seed: int | None) -> Examples:
    """Return the training examples of `sources`: mixed by their weights, or one after another if they have none."""
    if len(weights_of(sources)) < 2:
        return chained(parts)
    filled = [bool(len(part)) for part in parts]
    for source, has_rows in zip(sources, filled, strict=True):
        if not has_rows:
            text = f"{source.path} has no rows of its own, so the other sources share its weight."
            notice("empty_source", text, settings=["data"])
    sources = list(compress(sources, filled))
    blend = Blend(list(compress(parts, filled)), weights_of(sources), seed)
    passes = [f"{source.path} {count:.3g} times" for source, count in zip(sources, blend.passes(), strict=True)]
    notice("blend_passes", f"With these weights, an epoch reads {', '.join(passes)}.", settings=["data"])
    return blend


def chained(parts: Sequence[Examples]) -> Examples:
    """Return the parts as one data set, one after another."""
    if len(parts) == 1:
        return parts[0]
    return Chain(parts)


def interleaved(parts: Sequence[Examples]) -> Examples | None:
    """Return each example once, mixed so that an evaluation on the first few still covers every part."""
    parts = [part for part in parts if len(part)]
    if not parts:
        return None
    return Blend(parts, [len(part) for part in parts], None)


class Chain:
    """Data sets one after another, each example once."""

    def __init__(self, parts: Sequence[Examples]) -> None:
        self.parts = list(parts)
        self._starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Tree:
        part, index = self._locate(index)
        return part[index]

    def origin(self, index: int) -> str:
        part, index = self._locate(index)
        return part.origin(index)

    def row(self, index: int) -> int:
        return row_of(*self._locate(index))

    def _locate(self, index: int) -> tuple[Examples, int]:
        index = range(len(self))[index]
        part = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self.parts[part], index - int(self._starts[part])
