"""A whole feed-forward block as one operation. It keeps its input and pre-activations, and nothing else."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.cuda.jit import pointwise
from truetune.kernels.cuda.jit.launch import TILE, launch, power_of_two, takes, tiles
from truetune.kernels.cuda.projection import Backward, project, shares_casts
from truetune.kernels.fast_path import Undo, falls_back_to, product_dtype
from truetune.kernels.matching import (
    TENSORS,
    FeedForward,
    activation_kind,
    feed_forwards,
    flattened,
    read_inner,
    replace_forwards,
    restored,
)

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": lambda x: nn.functional.gelu(x, approximate="tanh"),
}


def install(model: nn.Module) -> Undo:
    return replace_forwards((module, _forward(block)) for module, block in feed_forwards(model))


def _forward(block: FeedForward) -> Callable[..., Tensor]:
    def forward(module: Any, x: Tensor) -> Tensor:
        kind = activation_kind(getattr(module, block.activation))
        if kind is None or not takes(x):
            return type(module).forward(module, x)
        down, *first = parts = [getattr(module, name) for name in block.layers]
        layers = [layer for part in parts if (layer := read_inner(part)) is not None]
        if len(layers) == len(parts) and not shares_casts(layers):
            rows = x.to(product_dtype(x)).flatten(0, -2)
            out = _FeedForward.apply(rows, kind, block.joined, *flattened(layers)).view(*x.shape[:-1], -1)
        else:  # they must be called, for their hooks, their adapters' dropout or autocast's copies
            out = down(_Activate.apply(kind, block.joined, *(part(x) for part in first)))
        return getattr(module, block.dropout)(out) if block.dropout else out

    return forward


def _gate_and_up(inputs: Sequence[Tensor], joined: bool) -> tuple[Tensor, Tensor | None]:
    gate, *up = inputs[0].chunk(2, -1) if joined else inputs
    return gate, up[0] if up else None


def _plain_activate(
    hidden: Tensor | None, inputs: Sequence[Tensor], kind: str, joined: bool, grad: Tensor | None
) -> list[Tensor]:
    with torch.enable_grad():
        leaves = [part.detach().float().requires_grad_() for part in inputs]
        gate, up = _gate_and_up(leaves, joined)
        values = _PLAIN[kind](gate) if up is None else _PLAIN[kind](gate) * up
    grads = () if grad is None else torch.autograd.grad(values, leaves, grad.float())
    if hidden is not None:
        hidden.copy_(values.detach())
    return [part.to(inputs[0].dtype) for part in grads]


@falls_back_to(_plain_activate, "activations")
def activate(
    hidden: Tensor | None, inputs: Sequence[Tensor], kind: str, joined: bool, grad: Tensor | None
) -> list[Tensor]:
    """Fills `hidden`. Given its gradient, which may be in that same tensor, returns those of the contiguous inputs."""
    gate, up = _gate_and_up(inputs, joined)
    grads = [] if grad is None else [torch.empty_like(part) for part in inputs]
    width = gate.shape[-1]
    count, columns = gate.numel() // width, min(power_of_two(width), 256)
    rows = TILE // 2 // columns
    launch(
        pointwise.activate,
        (tiles(count, rows), tiles(width, columns)),
        *(hidden, *(_gate_and_up(grads, joined) if grads else (None, None)), grad, gate, up, count),
        **{"WIDTH": width, "STRIDE": inputs[0].shape[-1], "KIND": kind, "ROWS": rows, "COLUMNS": columns},
    )
    return grads


def _activated(inputs: Sequence[Tensor], kind: str, joined: bool) -> Tensor:
    hidden = inputs[0].new_empty(_gate_and_up(inputs, joined)[0].shape)
    activate(hidden, inputs, kind, joined, None)
    return hidden


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: str, joined: bool, *inputs: Tensor) -> Tensor:
        inputs = tuple(part.contiguous() for part in inputs)
        ctx.save_for_backward(*inputs)
        ctx.kind, ctx.joined = kind, joined
        return _activated(inputs, kind, joined)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *activate(None, ctx.saved_tensors, ctx.kind, ctx.joined, grad.contiguous())


class _FeedForward(torch.autograd.Function):
    """The layers come as: down, and then those that read the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, joined: bool, rests: list[tuple[Any, ...]], *tensors: Any) -> Tensor:
        ctx.kind, ctx.joined, ctx.rests = kind, joined, rests
        down, *first = restored(rests, tensors)
        inputs, first_narrow = project(x, first)
        (out,), down_narrow = project(_activated(inputs, kind, joined), [down])
        ctx.save_for_backward(x, first_narrow, down_narrow, *inputs, *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, first_narrow, down_narrow, *saved = ctx.saved_tensors
        count, needed = len(ctx.rests) - 1, ctx.needs_input_grad[4:]
        down, *first = restored(ctx.rests, saved[count:])
        outer = Backward([down], [grad])
        hidden = outer.input_gradient()  # its gradient, until the kernel puts the values in that place
        inner_grads = activate(hidden, saved[:count], ctx.kind, ctx.joined, hidden)
        grads = outer.tensor_gradients(hidden, down_narrow, needed[:TENSORS])
        del hidden
        inner = Backward(first, inner_grads)
        grads += inner.tensor_gradients(x, first_narrow, needed[TENSORS:])
        return inner.input_gradient() if ctx.needs_input_grad[0] else None, None, None, None, *grads
