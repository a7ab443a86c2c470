"""A whole feed-forward block as one operation. It keeps its input and pre-activations, and nothing else."""

from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.cpu import allocator, native
from truetune.kernels.cpu.patching import product_dtype, takes
from truetune.kernels.cpu.product import product
from truetune.kernels.cpu.projection import Backward, project, supported
from truetune.kernels.fast_path import Undo
from truetune.kernels.matching import (
    TENSORS,
    Projection,
    activation_curve,
    is_feed_forward,
    is_gated,
    read_inner,
    replace_forwards,
)


def install(model: nn.Module) -> Undo:
    return replace_forwards(
        (module, _gated_forward if is_gated(module) else _gpt2_forward)
        for module in model.modules()
        if is_feed_forward(module)
    )


def _gated_forward(module: Any, x: Tensor) -> Tensor:
    out = _fused(x, module.act_fn, module.down_proj, module.gate_proj, module.up_proj)
    return type(module).forward(module, x) if out is None else out


def _gpt2_forward(module: Any, x: Tensor) -> Tensor:
    out = _fused(x, module.act, module.c_proj, module.c_fc)
    return type(module).forward(module, x) if out is None else module.dropout(out)


def _fused(x: Tensor, activation: nn.Module, *modules: nn.Module) -> Tensor | None:
    curve = activation_curve(activation)
    if not (curve and takes(x) and product_dtype(x) in native.DTYPES):
        return None
    layers = [layer for module in modules if supported(layer := read_inner(module))]
    if len(layers) < len(modules):
        return None
    tensors = [tensor for layer in layers for tensor in layer[:TENSORS]]
    return _FeedForward.apply(x.to(product_dtype(x)), curve, [layer[TENSORS:] for layer in layers], *tensors)


def _layers(tensors: Any, rests: list[tuple[Any, ...]]) -> list[Projection]:
    return [Projection(*tensors[at * TENSORS : (at + 1) * TENSORS], *rest) for at, rest in enumerate(rests)]


class _FeedForward(torch.autograd.Function):
    """The projections come as: down, gate, and up if there is one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, curve: tuple[float, float], rests: list[tuple[Any, ...]], *tensors: Any) -> Tensor:
        ctx.shape, ctx.curve, ctx.rests = x.shape, curve, rests
        x = native.rows(x)
        last, *first = _layers(tensors, rests)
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
        narrows, (last, *first) = saved[:3], _layers(saved[3:], ctx.rests)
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
