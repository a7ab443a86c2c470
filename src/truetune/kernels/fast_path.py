"""Tuned replacements for plain code. The start-up check tries each against its reference before a run relies on it."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import _StopRecomputationError

from truetune import console
from truetune.errors import first_line

if TYPE_CHECKING:
    from truetune.model.scorer import Scorer

Undo = Callable[[], None]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_failures: dict[Callable[..., Any], str] = {}


class FastPath(NamedTuple):
    name: str
    apply: Callable[["Scorer"], Undo]


def assign(owner: object, name: str, value: Any) -> Undo:
    before = getattr(owner, name)
    setattr(owner, name, value)
    return lambda: setattr(owner, name, before)


def product_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def falls_back_to(
    reference: Callable[..., Any], name: str
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """A kernel can fail to build long after the start-up check. From then on, its `reference` takes its calls."""

    def guard(kernel: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(kernel)
        def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            if kernel not in _failures:
                try:
                    return kernel(*arguments, **keywords)
                except (torch.OutOfMemoryError, _StopRecomputationError):  # a smaller batch; a checkpoint's signal
                    raise
                except Exception as error:
                    reason = first_line(error.__cause__ or error)  # Triton's own message starts with source code
                    _failures[kernel] = f"The kernel for {name} failed, so a slower one is used: {reason}."
                    console.notice(_failures[kernel])
            return reference(*arguments, **keywords)

        return run

    return guard


def failures() -> list[str]:
    """What was said of each kernel that has failed, in order."""
    return list(_failures.values())


def forget_failures() -> list[str]:
    """Give those kernels another try, as a new run does."""
    said = failures()
    _failures.clear()
    return said
