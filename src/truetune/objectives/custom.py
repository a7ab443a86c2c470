"""A loss that the user wrote."""

import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from truetune.errors import InputError
from truetune.objectives.objective import Inputs, Loss, Objective

if TYPE_CHECKING:
    from torch import Tensor

    from truetune.tree import Tree

LossFunction = Callable[["Tensor", Inputs], "Tensor"]
_DEEPEST = 6


@dataclass(frozen=True, kw_only=True)
class CustomLoss(Objective):
    function: LossFunction
    dropout = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"loss must be a function of (log_probs, inputs); got {self.function!r:.80}.")

    @cached_property
    def identity(self) -> str:
        """Its name and a hash of its code and constants, so that a run is not resumed with another loss."""
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{name} ({hashlib.sha256(_described(self.function).encode()).hexdigest()[:8]})"

    def count(self, tree: "Tree") -> int:
        return tree.target_count

    def loss(self, log_probs: "Tensor", inputs: Inputs) -> Loss:
        total = self.function(log_probs, inputs)
        if getattr(total, "ndim", None) != 0:
            found = f"the shape {list(total.shape)}" if hasattr(total, "shape") else repr(total)
            raise InputError(f"The loss must return one number, a sum over its tokens, as a tensor; got {found:.80}.")
        if log_probs.requires_grad and not total.requires_grad:
            raise InputError("The loss does not depend on log_probs, so nothing would be learned.")
        return Loss(total)


def _described(value: Any, depth: int = 0) -> str:
    """What decides a function's result, as far as that can be told. A list or a dict is more often its log."""
    if depth > _DEEPEST:
        return ""
    if isinstance(value, FunctionType):
        named = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
        cells = inspect.getclosurevars(value).nonlocals.values()
        parts: Any = value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items(), *cells, *named
        parts = parts if depth == 0 or "site-packages" not in value.__code__.co_filename else (value.__qualname__,)
    elif isinstance(value, CodeType):
        parts = value.co_code, value.co_names, *value.co_consts
    elif isinstance(value, partial):
        parts = value.func, *value.args, *value.keywords.items()
    elif isinstance(value, tuple):
        parts = value
    elif isinstance(value, int | float | str | bytes):
        return repr(value)
    elif hasattr(value, "shape") and not isinstance(value, type | ModuleType):
        return repr(value.tolist()) if hasattr(value, "tolist") else ""
    else:
        parts = tuple(vars(value).items()) if depth == 0 and hasattr(value, "__dict__") else ()
    return f"{type(value).__name__}({','.join(_described(part, depth + 1) for part in parts)})"
