"""Tuned replacements for plain code. The start-up check tries each against its reference before a run relies on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from truetune.compat import ends_recomputation
from truetune.errors import first_line, lost_gpu
from truetune.model.execution import ExecutionPlan
from truetune.model.scorer import Scorer
from truetune.notices import notice

Undo = Callable[[], None]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Plain globals, since a GPU's backward pass runs in another thread.
_failures: dict[Callable[..., object], str] = {}
_fallbacks_allowed = True


@dataclass(frozen=True)
class FastPath:
    """A tuned replacement. It changes the model's modules, or names a kernel in the execution plan, or both.

    Attributes:
        name: What the summary and the notices call it.
        apply: Changes the scorer's modules, and returns a function that undoes that.
        plan: Returns the plan with this path's kernels in it.
    """

    name: str
    apply: Callable[[Scorer], Undo] = lambda scorer: lambda: None
    plan: Callable[[ExecutionPlan], ExecutionPlan] = lambda plan: plan

    @classmethod
    def kernel(cls, name: str, **fields: Any) -> "FastPath":
        """Make a path that only sets fields of the plan, as in `FastPath.kernel("the head", head_kernel=fused)`."""
        return cls(name, plan=lambda plan: replace(plan, **fields))


def assign(owner: object, name: str, value: object) -> Undo:
    """Set an attribute, and return a function that puts its old value back."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    return lambda: setattr(owner, name, before)


@contextmanager
def no_fallbacks() -> Iterator[None]:
    """Let a kernel that fails raise its error. A check must not pass on the strength of the reference."""
    global _fallbacks_allowed
    before = _fallbacks_allowed
    _fallbacks_allowed = False
    try:
        yield
    finally:
        _fallbacks_allowed = before


def fallbacks_allowed() -> bool:
    """Return whether a fast path that fails may give way to its reference now."""
    return _fallbacks_allowed


def falls_back_to(
    reference: Callable[..., Any], name: str
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorate a kernel so that `reference` takes its calls once it has failed.

    A kernel can fail to build for a new shape long after the start-up check.
    """

    def guard(kernel: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(kernel)
        def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            if kernel in _failures:
                return reference(*arguments, **keywords)
            try:
                return kernel(*arguments, **keywords)
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError) or ends_recomputation(error):  # no error of the kernel's
                    raise
                if lost_gpu(error):  # the reference would fail too
                    raise
                reason = first_line(error.__cause__ or error)  # Triton's own message starts with source code
                if not _fallbacks_allowed:
                    raise RuntimeError(f"the kernel for {name} failed: {reason}") from error
                _failures[kernel] = f"The kernel for {name} failed, so a slower one is used: {reason}."
                notice("kernel_failed", _failures[kernel])
            return reference(*arguments, **keywords)

        return run

    return guard


def forget_failures() -> list[str]:
    """Give the kernels that have failed another try, as a new run does. Returns what was said of each."""
    said = list(_failures.values())
    _failures.clear()
    return said
