"""A loss that the user wrote."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import TYPE_CHECKING

from truetune.errors import InputError
from truetune.objectives.objective import Inputs, Loss, Objective

if TYPE_CHECKING:
    from torch import Tensor

    from truetune.tree import Tree

LossFunction = Callable[["Tensor", Inputs], "Tensor"]


@dataclass(frozen=True, kw_only=True)
class CustomLoss(Objective):
    function: LossFunction
    dropout = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"loss must be a function of (log_probs, inputs); got {self.function!r:.80}.")

    @property
    def identity(self) -> str:
        """Its name and a hash of its code, so that a run is not resumed with another loss."""
        code = getattr(self.function, "__code__", None)
        parts = code and (code.co_code, code.co_names, [x for x in code.co_consts if not isinstance(x, CodeType)])
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{name} ({hashlib.sha256(repr(parts).encode()).hexdigest()[:8]})"

    def count(self, tree: "Tree") -> int:
        return tree.target_count

    def loss(self, log_probs: "Tensor", inputs: Inputs) -> Loss:
        try:
            total = self.function(log_probs, inputs)
        except KeyError as error:
            raise InputError(
                f"The loss asks for {error}, but inputs has {', '.join(inputs)}. "
                "A column is there if every row gives it as a list as long as its input_ids."
            ) from error
        if getattr(total, "ndim", None) != 0:
            found = f"the shape {list(total.shape)}" if hasattr(total, "shape") else repr(total)
            raise InputError(f"The loss must return one number, a sum over its tokens, as a tensor; got {found:.80}.")
        if log_probs.requires_grad and not total.requires_grad:
            raise InputError("The loss does not depend on log_probs, so nothing would be learned.")
        return Loss(total)
