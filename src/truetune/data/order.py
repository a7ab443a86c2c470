"""Which examples a step trains on. That depends on the seed and the step's number alone."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 6


class Permutation:
    """A shuffle of `range(size)` that holds no table: a Feistel network, repeated until it lands in range."""

    def __init__(self, size: int, seed: int | str) -> None:
        self.size = size
        self._half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
        self._key = hashlib.blake2b(str(seed).encode(), digest_size=16).digest()

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self.size:
            raise IndexError(index)
        index = self._scramble(int(index))
        while index >= self.size:
            index = self._scramble(index)
        return index

    def _scramble(self, value: int) -> int:
        left, right = divmod(value, 1 << self._half_bits)
        for turn in range(_ROUNDS):
            digest = hashlib.blake2b(self._key + (right << 3 | turn).to_bytes(8, "little"), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(digest, "little") % (1 << self._half_bits)
        return left << self._half_bits | right


@dataclass(frozen=True)
class StepPlan:
    """Each epoch shows every example once. Its last step may be short."""

    size: int
    batch_size: int
    seed: int = 0
    shuffle: bool = False
    epochs: float = 1
    max_steps: int | None = None
    endless: bool = False  # the examples are mixed already, and go on past `size` with the next epoch's
    repeats: int = 1  # steps on each batch

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.size / self.batch_size) * self.repeats

    @property
    def total_steps(self) -> int:
        return self.max_steps or math.ceil(round(self.epochs * self.steps_per_epoch, 9))

    def epoch(self, step: int) -> float:
        return round(step / self.steps_per_epoch, 4)

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def examples(self, step: int) -> list[int]:
        """The examples of a step, which counts from 1."""
        epoch, within = divmod(step - 1, self.steps_per_epoch)
        start = within // self.repeats * self.batch_size
        places = range(start, min(start + self.batch_size, self.size))
        if self.endless:
            return [epoch * self.size + place for place in places]
        if not self.shuffle:
            return list(places)
        order = Permutation(self.size, f"{self.seed}/{epoch}")
        return [order[place] for place in places]

    @property
    def reach(self) -> int:
        """One more than the highest index that a step can ask for."""
        return self.size * math.ceil(self.total_steps / self.steps_per_epoch) if self.endless else self.size

    def groups(self) -> list[list[int]]:
        """The examples of each step, until they begin to repeat."""
        last = self.total_steps if self.endless else min(self.total_steps, self.steps_per_epoch)
        return [self.examples(step) for step in range(1, last + 1)]


class StreamPlan(StepPlan):
    """Only the number of steps is known beforehand. `size` is that of the stream's first rows."""

    def ends_epoch(self, step: int) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class TokenStepPlan(StepPlan):
    """Each step takes examples for as long as they fit in `tokens`. `batch_size` is only their mean number."""

    tokens: int
    sizes: Callable[[int], NDArray[np.int64]]  # of an epoch's examples, by index
    _ends: list[NDArray[np.int64]] = field(default_factory=list, init=False)  # of each epoch's steps, in its order
    _orders: dict[int, NDArray[np.int64]] = field(default_factory=dict, init=False)  # the latest

    @property
    def steps_per_epoch(self) -> int:
        return len(self._step_ends(0))

    @property
    def total_steps(self) -> int:
        if self.max_steps:
            return self.max_steps
        shares = ((min(self.epochs - epoch, 1), epoch) for epoch in range(math.ceil(self.epochs)))
        return sum(math.ceil(round(share * len(self._step_ends(epoch)), 9)) for share, epoch in shares)

    def epoch(self, step: int) -> float:
        epoch, _, stop = self._span(step)
        return round(epoch + stop / self.size, 4)

    def ends_epoch(self, step: int) -> bool:
        return self._span(step)[2] == self.size

    def examples(self, step: int) -> list[int]:
        epoch, start, stop = self._span(step)
        return [index + epoch * self.size * self.endless for index in self._order(epoch)[start:stop].tolist()]

    @property
    def reach(self) -> int:
        return self.size * (self._span(max(self.total_steps, 1))[0] + 1 if self.endless else 1)

    def _span(self, step: int) -> tuple[int, int, int]:
        """A step's epoch, and its places in that epoch's order."""
        epoch = 0
        while step > len(ends := self._step_ends(epoch)):
            epoch, step = epoch + 1, step - len(ends)
        return epoch, int(ends[step - 2]) if step > 1 else 0, int(ends[step - 1])

    def _order(self, epoch: int) -> NDArray[np.int64]:
        if (order := self._orders.get(epoch)) is None:
            mixes = self.shuffle and not self.endless  # RandomState's stream is frozen, so any NumPy gives this order
            order = np.random.RandomState([self.seed, epoch]).permutation(self.size) if mixes else np.arange(self.size)
            self._orders.clear()
            self._orders[epoch] = order
        return order

    def _step_ends(self, epoch: int) -> NDArray[np.int64]:
        while len(self._ends) <= epoch:
            coming = len(self._ends)
            totals, ends = np.cumsum([0, *self.sizes(coming)[self._order(coming)]]), [0]
            while ends[-1] < self.size:  # a larger example is a step of its own
                ends.append(
                    max(int(np.searchsorted(totals, totals[ends[-1]] + self.tokens, "right")) - 1, ends[-1] + 1)
                )
            self._ends.append(np.array(ends[1:]))
        return self._ends[epoch]


def example_sizes(examples: Any, epoch: int) -> NDArray[np.int64]:
    """The tokens of each example of an epoch, from the cache's index where it has them."""
    if hasattr(examples, "column"):
        return examples.column("size")
    if not getattr(examples, "endless", False) and hasattr(examples, "parts"):
        return np.concatenate([example_sizes(part, epoch) for part in examples.parts])
    first = epoch * len(examples) * getattr(examples, "endless", False)
    return np.array([examples[first + index].size for index in range(len(examples))])
