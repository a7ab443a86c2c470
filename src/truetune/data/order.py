"""Which examples a step trains on. That depends on the seed and the step's number alone."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from truetune.core.tree import Examples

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
            mixed = left ^ (int.from_bytes(digest, "little") % (1 << self._half_bits))
            left, right = right, mixed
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
        """Return how many epochs are done after a step."""
        return round(step / self.steps_per_epoch, 4)

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def examples(self, step: int) -> list[int]:
        """Return the examples of a step, which counts from 1."""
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
        if self.endless:
            return self.size * math.ceil(self.total_steps / self.steps_per_epoch)
        return self.size

    def groups(self) -> list[list[int]]:
        """Return the examples of each step, until they begin to repeat."""
        if self.endless:
            last = self.total_steps
        else:
            last = min(self.total_steps, self.steps_per_epoch)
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
        first = epoch * self.size if self.endless else 0
        return [first + index for index in self._order(epoch)[start:stop].tolist()]

    @property
    def reach(self) -> int:
        if not self.endless:
            return self.size
        last_epoch, _, _ = self._span(max(self.total_steps, 1))
        return self.size * (last_epoch + 1)

    def _span(self, step: int) -> tuple[int, int, int]:
        """Return a step's epoch, and where it starts and stops in that epoch's order."""
        epoch = 0
        while step > len(self._step_ends(epoch)):
            step -= len(self._step_ends(epoch))
            epoch += 1
        ends = self._step_ends(epoch)
        start = int(ends[step - 2]) if step > 1 else 0
        return epoch, start, int(ends[step - 1])

    def _order(self, epoch: int) -> NDArray[np.int64]:
        order = self._orders.get(epoch)
        if order is None:
            order = np.arange(self.size)
            if self.shuffle and not self.endless:  # RandomState's stream is frozen, so any NumPy gives this order
                order = np.random.RandomState([self.seed, epoch]).permutation(self.size)
            self._orders.clear()
            self._orders[epoch] = order
        return order

    def _step_ends(self, epoch: int) -> NDArray[np.int64]:
        while len(self._ends) <= epoch:
            self._ends.append(self._cut_into_steps(len(self._ends)))
        return self._ends[epoch]

    def _cut_into_steps(self, epoch: int) -> NDArray[np.int64]:
        totals = np.cumsum([0, *self.sizes(epoch)[self._order(epoch)]])
        ends = []
        start = 0
        while start < self.size:
            fitting = int(np.searchsorted(totals, totals[start] + self.tokens, "right")) - 1
            start = max(fitting, start + 1)  # a larger example is a step of its own
            ends.append(start)
        return np.array(ends)


def example_sizes(examples: Examples, epoch: int) -> NDArray[np.int64]:
    """Return the tokens of each example of an epoch, from the cache's index where it has them."""
    if hasattr(examples, "column"):
        return examples.column("size")
    endless = getattr(examples, "endless", False)
    if hasattr(examples, "parts") and not endless:
        return np.concatenate([example_sizes(part, epoch) for part in examples.parts])
    first = epoch * len(examples) if endless else 0
    return np.array([examples[first + index].size for index in range(len(examples))])
