"""The token sequences whose keys and values are in the cache, so that a prompt need not compute its beginning."""

import bisect
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np

from truetune.core.batch import Indices
from truetune.core.tree import shared_length

_ORDER = attrgetter("order")


@dataclass(eq=False)
class Cached:
    """A sequence from position 0, and the slot of each of its tokens."""

    ids: Indices
    slots: Indices

    @cached_property
    def order(self) -> bytes:
        return self.ids.tobytes()


class Prefixes:
    """Sequences in sorted order, in which the one that shares most with any other is that one's neighbour."""

    def __init__(self) -> None:
        self._sorted: list[Cached] = []

    def add(self, cached: Cached) -> None:
        bisect.insort(self._sorted, cached, key=_ORDER)

    def remove(self, cached: Cached) -> None:
        self._sorted.remove(cached)

    def longest(self, ids: Indices) -> tuple[Cached | None, Indices]:
        """Return the sequence that shares the longest beginning with `ids`, and the slots of that beginning."""
        at = bisect.bisect(self._sorted, ids.tobytes(), key=_ORDER)
        neighbours = self._sorted[max(at - 1, 0) : at + 1]
        if not neighbours:
            return None, np.zeros(0, np.int64)
        best = max(neighbours, key=lambda cached: shared_length(cached.ids, ids))
        return best, best.slots[: shared_length(best.ids, ids)]
