"""A linear layer, its adapter and its bias as one operation."""

from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.cpu import native
from truetune.kernels.cpu.patching import takes
from truetune.kernels.cpu.product import product
from truetune.kernels.cpu.projection import Backward, project, supported
from truetune.kernels.fast_path import Undo
from truetune.kernels.matching import TENSORS, Projection, is_linear, read_projection, replace_forwards
from truetune.model.precision import product_dtype


def install(model: nn.Module) -> Undo:
    """Replace the forward of each linear layer, and return what undoes that."""
    return replace_forwards((module, _forward) for module in model.modules() if is_linear(module))


def _forward(module: nn.Module, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    if not args and not kwargs and takes(x) and product_dtype(x) in native.DTYPES:
        layer = read_projection(module)
        if supported(layer):
            return _Linear.apply(x.to(product_dtype(x)), *layer)
    return type(module).forward(module, x, *args, **kwargs)


class _Linear(torch.autograd.Function):
    """Takes the input, and then the fields of a `Projection`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *fields: Any) -> Tensor:
        ctx.shape = x.shape
        ctx.rest = fields[TENSORS:]
        x = native.rows(x)
        with native.in_one_go():
            out, narrow = project(x, Projection(*fields))
        trains = any(ctx.needs_input_grad[1:])
        ctx.save_for_backward(x if trains else None, narrow, *fields[:TENSORS])
        return out.view(*ctx.shape[:-1], -1).detach()  # not a view, so that callers may change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, *tensors = ctx.saved_tensors
        grad_x = None
        with native.in_one_go():
            backward = Backward(Projection(*tensors, *ctx.rest), native.rows(grad))
            if ctx.needs_input_grad[0]:
                grad_x = product(backward.input_terms(), grad.dtype).view(ctx.shape)
            gradients = backward.tensor_gradients(x, narrow, ctx.needs_input_grad[1:])
        return grad_x, *gradients, *[None] * len(ctx.rest)
