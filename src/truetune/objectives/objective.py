"""What an objective takes and gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from truetune.settings import Settings
from truetune.tree import Tree


class Answers(NamedTuple):
    """The examples of one micro-batch. The first three tensors are `[examples, branches]`."""

    log_probs: Tensor  # summed over the targets
    lengths: Tensor
    reference: Tensor  # the reference model's `log_probs`
    desirable: Tensor  # [examples]: the labels of unpaired rows
    baseline: Tensor  # KTO's estimate, over the whole step, of how far the model is from the reference
    chosen_length: float  # the mean over the whole step


@dataclass(frozen=True)
class Loss:
    """Sums over a micro-batch. The loop divides them by the count of the whole step."""

    total: Tensor
    figures: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Objective:
    loss: Callable[[Answers, Settings], Loss]
    per_token: bool = False  # a mean over targets, not over examples
    needs_reference: bool = False
    needs_baseline: bool = False

    def count(self, tree: Tree) -> int:
        """What an example adds to the step's denominator."""
        return tree.target_count if self.per_token else 1
