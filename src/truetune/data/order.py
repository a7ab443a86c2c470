"""Which examples a step trains on. That depends on the seed and the step's number alone."""

import hashlib
import math
from dataclasses import dataclass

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

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.size / self.batch_size)

    @property
    def total_steps(self) -> int:
        return self.max_steps or math.ceil(round(self.epochs * self.steps_per_epoch, 9))

    def epoch(self, step: int) -> float:
        return round(step / self.steps_per_epoch, 4)

    def examples(self, step: int) -> list[int]:
        """The examples of a step, which counts from 1."""
        epoch, within = divmod(step - 1, self.steps_per_epoch)
        places = range(within * self.batch_size, min((within + 1) * self.batch_size, self.size))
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
