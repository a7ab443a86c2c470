"""A loss that the user wrote."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from truetune.code_digest import code_digest
from truetune.errors import InputError
from truetune.objectives.interfaces import Inputs, Loss
from truetune.objectives.objective import Objective

if TYPE_CHECKING:
    from torch import Tensor

    from truetune.core.tree import Tree

LossFunction = Callable[["Tensor", Inputs], "Tensor"]


@dataclass(frozen=True, kw_only=True)
class CustomLoss(Objective):
    """An objective whose loss is the user's function."""

    function: LossFunction
    dropout = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"loss must be a function of (log_probs, inputs); got {self.function!r:.80}.")

    @cached_property
    def identity(self) -> str:
        """Its name and a hash of its code and constants, so that a run is not resumed with another loss."""
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{name} ({code_digest(self.function, strict=True)})"

    def count(self, tree: "Tree") -> int:
        return tree.target_count

    def loss(self, log_probs: "Tensor", inputs: Inputs) -> Loss:
        total = self.function(log_probs, inputs)
        if getattr(total, "ndim", None) != 0:
            if hasattr(total, "shape"):
                found = f"the shape {list(total.shape)}"
            else:
                found = repr(total)
            raise InputError(f"The loss must return one number, a sum over its tokens, as a tensor; got {found:.80}.")
        if log_probs.requires_grad and not total.requires_grad:
            raise InputError("The loss does not depend on log_probs, so nothing would be learned.")
        return Loss(total)
