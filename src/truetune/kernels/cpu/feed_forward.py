"""A whole feed-forward block as one operation. It keeps its input and pre-activations, and nothing else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.cpu import allocator, native
from truetune.kernels.cpu.patching import takes
from truetune.kernels.cpu.product import product
from truetune.kernels.cpu.projection import Backward, project, supported
from truetune.kernels.fast_path import Undo
from truetune.kernels.matching import (
    FeedForward,
    activation_curve,
    feed_forwards,
    flattened,
    read_inner,
    replace_forwards,
    restored,
)
from truetune.model.precision import product_dtype


def install(model: nn.Module) -> Undo:
    """Replace the forward of each feed-forward block that fits, and return what undoes that."""
    return replace_forwards((module, _forward(block)) for module, block in feed_forwards(model) if not block.joined)


def _forward(block: FeedForward) -> Callable[..., Tensor]:
    def forward(module: nn.Module, x: Tensor) -> Tensor:
        out = _fused(x, getattr(module, block.activation), [getattr(module, name) for name in block.layers])
        if out is None:
            return type(module).forward(module, x)
        if block.dropout:
            return getattr(module, block.dropout)(out)
        return out

    return forward


def _fused(x: Tensor, activation: nn.Module, modules: list[nn.Module]) -> Tensor | None:
    """Return the block's output, or None if the kernels cannot compute it."""
    curve = activation_curve(activation)
    if not (curve and takes(x) and product_dtype(x) in native.DTYPES):
        return None
    layers = []
    for module in modules:
        layer = read_inner(module)
        if not supported(layer):
            return None
        layers.append(layer)
    return _FeedForward.apply(x.to(product_dtype(x)), curve, *flattened(layers))


class _FeedForward(torch.autograd.Function):
    """The projections come as: down, gate, and up if there is one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, curve: tuple[float, float], rests: list[tuple[Any, ...]], *tensors: Any) -> Tensor:
        ctx.shape = x.shape
        ctx.curve = curve
        ctx.rests = rests
        x = native.rows(x)
        down_layer, gate_layer, *up_layers = restored(rests, tensors)
        up = up_narrow = None
        with native.in_one_go():
            gate, gate_narrow = project(x, gate_layer)
            if up_layers:
                up, up_narrow = project(x, up_layers[0])
            hidden = allocator.empty_like(gate)
            native.call("activate", hidden, gate, up, *curve)
            out, down_narrow = project(hidden, down_layer)
        ctx.save_for_backward(x, gate, up, down_narrow, gate_narrow, up_narrow, *tensors)
        return out.view(*ctx.shape[:-1], -1).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, down_narrow, gate_narrow, up_narrow, *tensors = ctx.saved_tensors
        down_layer, gate_layer, *up_layers = restored(ctx.rests, tensors)
        with native.in_one_go():
            down = Backward(down_layer, native.rows(grad))
            grad_gate = product(down.input_terms(), x.dtype)  # that of `hidden`, until the kernel overwrites it
            grad_up = allocator.empty_like(up) if up_layers else None
            hidden = allocator.empty_like(gate)
            native.call("activate_backward", grad_gate, grad_up, hidden, gate, up, *ctx.curve)
            widening = [(Backward(gate_layer, grad_gate), gate_narrow)]
            if grad_up is not None:
                widening.append((Backward(up_layers[0], grad_up), up_narrow))

            grads: list[Tensor | None] = [None, None, None]  # of `x`, `curve` and `rests`
            if ctx.needs_input_grad[0]:
                terms = [term for backward, _ in widening for term in backward.input_terms()]
                grads[0] = product(terms, x.dtype).view(ctx.shape)
            grads += down.tensor_gradients(hidden, down_narrow, ctx.needs_input_grad[len(grads) :])
            for backward, narrow in widening:
                grads += backward.tensor_gradients(x, narrow, ctx.needs_input_grad[len(grads) :])
        return tuple(grads)
