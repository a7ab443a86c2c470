"""Keys and values, in slots, and the token sequences that they belong to.

A prompt has one run of slots, which its completions share, and each of those another.
"""

import bisect
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from truetune.core.batch import Indices
from truetune.core.tree import shared_length
from truetune.kernels.cpu.allocator import add_hole
from truetune.model.layers.attention import AttentionCall

_ORDER = attrgetter("order")


class Layer(NamedTuple):
    """One call of attention in a pass."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    call: AttentionCall


class Place(NamedTuple):
    """A row of a decoding step: its last token, and where the keys before that are."""

    token: int
    position: int
    prompt_start: int
    prompt_length: int
    own_start: int


PADDING = Place(0, 0, 0, 0, 0)  # slot 0 is kept for it


class KVCache:
    """Every layer's keys and values."""

    def __init__(self, layers: Sequence[Layer], device: torch.device) -> None:
        self.layers = layers
        self.device = device
        self.slots = 1
        self.slot_bytes = sum(x.key_heads * (x.key_size + x.value_size) * x.dtype.itemsize for x in layers)
        self.keys = [self._empty((x.key_heads, 1, x.key_size), x.dtype) for x in layers]
        self.values = [self._empty((x.key_heads, 1, x.value_size), x.dtype) for x in layers]
        self._holes: list[tuple[int, int]] = []

    def take(self, count: int) -> range | None:
        """Return the first free run of so many slots, if there is one."""
        for at, (start, end) in enumerate(self._holes):
            if end - start >= count:
                self._holes[at] = (start + count, end)
                if start + count == end:
                    del self._holes[at]
                return range(start, start + count)
        return None

    def release(self, slots: range) -> None:
        if slots:
            add_hole(self._holes, slots.start, slots.stop)

    def release_all(self) -> None:
        self._holes = []
        self.release(range(1, self.slots))

    def grow(self, slots: int) -> None:
        """Make room for `slots` in all. The tensors move, so whatever holds their addresses is void."""
        for tensors in (self.keys, self.values):
            for at, old in enumerate(tensors):
                tensors[at] = self._empty((len(old), slots, old.shape[2]), old.dtype)
                tensors[at][:, : self.slots] = old
        self.release(range(self.slots, slots))
        self.slots = slots

    def store(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """Write keys and values into a layer's slots. `key` and `value` are `[1, key heads, tokens, size]`."""
        self.keys[layer].index_copy_(1, slots, key[0].to(self.keys[layer].dtype))
        self.values[layer].index_copy_(1, slots, value[0].to(self.values[layer].dtype))

    def read(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Return copies of the keys and values in these slots, shaped as `store` takes them."""
        return self.keys[layer].index_select(1, slots)[None], self.values[layer].index_select(1, slots)[None]

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=self.device)
        # Mapped pages cost memory only once they are written, and most completions end long before their limit.
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
        return torch.frombuffer(pages, dtype=dtype).view(shape)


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
