"""A whole feed-forward block as one operation. It keeps its input and pre-activations, and nothing else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.cpu import allocator, native
from truetune.kernels.cpu.patching import takes
from truetune.kernels.cpu.product import product
from truetune.kernels.cpu.projection import Backward, project, supported
from truetune.kernels.fast_path import Undo, product_dtype
from truetune.kernels.matching import (
    FeedForward,
    activation_curve,
    feed_forwards,
    flattened,
    read_inner,
    replace_forwards,
    restored,
)


def install(model: nn.Module) -> Undo:
    return replace_forwards((module, _forward(block)) for module, block in feed_forwards(model) if not block.joined)


def _forward(block: FeedForward) -> Callable[..., Tensor]:
    def forward(module: Any, x: Tensor) -> Tensor:
        out = _fused(x, *(getattr(module, name) for name in (block.activation, *block.layers)))
        if out is None:
            return type(module).forward(module, x)
        return getattr(module, block.dropout)(out) if block.dropout else out

    return forward


def _fused(x: Tensor, activation: nn.Module, *modules: nn.Module) -> Tensor | None:
    curve = activation_curve(activation)
    if not (curve and takes(x) and product_dtype(x) in native.DTYPES):
        return None
    layers = [layer for module in modules if supported(layer := read_inner(module))]
    if len(layers) < len(modules):
        return None
    return _FeedForward.apply(x.to(product_dtype(x)), curve, *flattened(layers))


class _FeedForward(torch.autograd.Function):
    """The projections come as: down, gate, and up if there is one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, curve: tuple[float, float], rests: list[tuple[Any, ...]], *tensors: Any) -> Tensor:
        ctx.shape, ctx.curve, ctx.rests = x.shape, curve, rests
        x = native.rows(x)
        last, *first = restored(rests, tensors)
        with native.in_one_go():
            gate, gate_narrow = project(x, first[0])
            up, up_narrow = project(x, first[1]) if len(first) > 1 else (None, None)
            hidden = allocator.empty_like(gate)
            native.call("activate", hidden, gate, up, *curve)
            out, last_narrow = project(hidden, last)
        ctx.save_for_backward(x, gate, up, last_narrow, gate_narrow, up_narrow, *tensors)
        return out.view(*ctx.shape[:-1], -1).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, *saved = ctx.saved_tensors
        narrows, (last, *first) = saved[:3], restored(ctx.rests, saved[3:])
        with native.in_one_go():
            outer = Backward(last, native.rows(grad))
            grad_gate = product(outer.input_terms(), x.dtype)
            grad_up, hidden = None if up is None else allocator.empty_like(up), allocator.empty_like(gate)
            native.call("activate_backward", grad_gate, grad_up, hidden, gate, up, *ctx.curve)
            inner = [Backward(layer, g) for layer, g in zip(first, (grad_gate, grad_up), strict=False) if g is not None]

            grads: list[Tensor | None] = [None, None, None]
            if ctx.needs_input_grad[0]:
                grads[0] = product([term for part in inner for term in part.input_terms()], x.dtype).view(ctx.shape)
            for part, source, narrow in zip((outer, *inner), (hidden, x, x), narrows, strict=False):
                grads += part.tensor_gradients(source, narrow, ctx.needs_input_grad[len(grads) :])
        return tuple(grads)
