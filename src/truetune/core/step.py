"""One step's examples, and where they come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from truetune.core.tree import Examples, Tree, row_of

SourceState = dict[str, Any]  # as JSON holds it


@dataclass(eq=False)
class StepBatch:
    """One step's examples. It is the same on every rank, and each rank computes its share."""

    examples: Examples
    indices: Sequence[int]
    name: str = ""  # of a fixed set, such as "train", whose reference log-probs can be stored
    ranks: Sequence[int] | None = None  # the data rank that computes each example; by default, they are balanced
    labels: Sequence[int] | None = None  # what a loss gets as `example`; by default, each one's row
    metrics: dict[str, float] = field(default_factory=dict)  # for the step's line, from its source
    last: bool = False  # its source has no more, though the plan may have

    @classmethod
    def of(cls, trees: Sequence[Tree], origins: Sequence[str], **options: Any) -> "StepBatch":
        return cls(TreeList(trees, origins), range(len(trees)), **options)

    @cached_property
    def trees(self) -> list[Tree]:
        return [self.examples[index] for index in self.indices]

    def origin(self, place: int) -> str:
        return self.examples.origin(self.indices[place])

    def label(self, place: int) -> int:
        """Return what a loss gets as `example` for the example at this place."""
        if self.labels is not None:
            return self.labels[place]
        return row_of(self.examples, self.indices[place])

    def view(self, name: str, examples: Examples) -> "StepBatch":
        """Return the step over other examples, each made from the one at the same index of these."""
        return StepBatch(examples, self.indices, self.name and f"{self.name}-{name}")

    def each(self, value: float | Callable[[Tree], float]) -> Tensor:
        """Return a tensor with a value for each example: a constant, or a function of its tree."""
        return torch.tensor([value(tree) if callable(value) else value for tree in self.trees], dtype=torch.float32)


@dataclass(frozen=True)
class TreeList:
    """`Examples` that are in memory."""

    trees: Sequence[Tree]
    origins: Sequence[str]

    def __len__(self) -> int:
        return len(self.trees)

    def __getitem__(self, index: int) -> Tree:
        return self.trees[index]

    def origin(self, index: int) -> str:
        return self.origins[index]


class StepSource(Protocol):
    """Gives the steps of a run, in order: a data set, a stream, or the model's own samples."""

    @property
    def prefetches(self) -> bool:
        """Whether a step can be made, in another thread, before the one ahead of it is trained."""

    def step(self, number: int) -> StepBatch | None:
        """Steps count from 1. None ends the run: the source has no more."""

    def state(self, done: int) -> SourceState:
        """Return what a checkpoint keeps, as JSON, to go on after step `done`.

        Later steps may have been made already.
        """

    def restore(self, done: int, state: SourceState) -> None:
        """Go on after step `done`, from what `state` gave."""
