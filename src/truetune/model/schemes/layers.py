"""Linear layers that compute as a scheme's kernels do. Gradients pass straight through the rounding."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truetune.model.precision import product_dtype
from truetune.model.schemes.arithmetic import Scheme

_VALUES_AT_ONCE = 1 << 24

KeptWeights = dict[nn.Module, Tensor]
_kept: ContextVar[KeptWeights | None] = ContextVar("kept", default=None)


class Update(NamedTuple):
    """What an adapter adds to a weight: `scale * b @ a`."""

    a: Tensor
    b: Tensor
    scale: float


class SchemeLinear(nn.Linear):
    """A layer whose weight has been rounded already, and which rounds its inputs."""

    scheme: Scheme
    input_global_scale: float | None = None
    has_exact_inputs = False

    @classmethod
    def adopt(cls, layer: nn.Module, scheme: Scheme, input_global_scale: float | None = None) -> None:
        """Turn a plain layer into one of these. No fast path then takes it for a plain one."""
        layer.__class__ = cls
        vars(layer).update(scheme=scheme, input_global_scale=input_global_scale)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.rounded_inputs(x))

    def rounded_inputs(self, x: Tensor) -> Tensor:
        if self.has_exact_inputs or not self.scheme.rounds_inputs:
            return x
        rounded = self.scheme.rounded_inputs(x.detach().float(), self.input_global_scale).to(x.dtype)
        return rounded + (x - x.detach()) if x.requires_grad else rounded


class TrainedLinear(SchemeLinear):
    """A layer of a run with `qat`. It holds the weight that is trained, and computes with that weight rounded."""

    def forward(self, x: Tensor, update: Update | None = None) -> Tensor:
        dtype = product_dtype(x)
        x = self.rounded_inputs(x).to(dtype)
        kept = None
        if x.is_cpu and not torch.compiler.is_compiling():
            kept = _kept.get()
        if kept is None:
            out = _RoundedProduct.apply(self.scheme, x, self.weight, *(update or ()))
        else:
            if self not in kept:
                kept[self] = rounded_weight(self.scheme, self.weight, update, dtype)
            out = nn.functional.linear(x, kept[self])
        return out if self.bias is None else out + self.bias.to(dtype)


@torch.no_grad()
def rounded_weight(
    scheme: Scheme, weight: Tensor, update: Update | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return the values that a trained layer computes with, and is exported with.

    All starts from bf16, which is what some layouts gather. So every layout and precision gets the same codes.
    """
    narrow = weight.to(torch.bfloat16)
    rounded = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    rows = max(_VALUES_AT_ONCE // weight.shape[1], 1)
    for start in range(0, len(weight), rows):
        values = narrow[start : start + rows].float()
        if update is not None:
            b = update.b[start : start + rows].bfloat16().float()
            with torch.autocast(weight.device.type, enabled=False):
                values.addmm_(b, update.a.bfloat16().float(), alpha=update.scale)
        rounded[start : start + rows] = scheme.rounded(values)
    return rounded


@contextmanager
def exact_inputs(model: nn.Module) -> Iterator[None]:
    """Leave inputs unrounded, while two ways of computing are compared. Rounding makes a step of a last digit."""
    layers = [layer for layer in model.modules() if isinstance(layer, SchemeLinear) and not layer.has_exact_inputs]
    for layer in layers:
        layer.has_exact_inputs = True
    try:
        yield
    finally:
        for layer in layers:
            layer.has_exact_inputs = False


@contextmanager
def keeping_weights(kept: KeptWeights) -> Iterator[None]:
    """Round each weight once, into `kept`, for passes with no gradient. A GPU's memory is not spent on that."""
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)


class _RoundedProduct(torch.autograd.Function):
    """The weight is rounded again in the backward pass, so no second copy of the model is held."""

    @staticmethod
    def forward(ctx: Any, scheme: Scheme, x: Tensor, weight: Tensor, *fields: Any) -> Tensor:
        update = Update(*fields) if fields else None
        ctx.scheme = scheme
        ctx.scale = update.scale if update else None
        ctx.save_for_backward(x, weight, *fields[:2])
        return nn.functional.linear(x, rounded_weight(scheme, weight, update, x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *factors = ctx.saved_tensors
        update = Update(factors[0], factors[1], ctx.scale) if factors else None
        inputs = x.flatten(0, -2)
        rows = grad.flatten(0, -2).to(x.dtype)
        grad_x = None
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_x = (rows @ rounded_weight(ctx.scheme, weight, update, x.dtype)).view(x.shape)
        if ctx.needs_input_grad[2]:
            grad_weight = rows.T @ inputs
        if update is None:
            return None, grad_x, grad_weight
        grad_a = (rows @ update.b.to(x.dtype) * update.scale).T @ inputs
        grad_b = rows.T @ (inputs @ update.a.to(x.dtype).T * update.scale)
        return None, grad_x, grad_weight, grad_a, grad_b, None
