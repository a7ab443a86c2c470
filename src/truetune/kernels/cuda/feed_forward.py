"""A whole feed-forward block as one operation. It keeps its input and pre-activations, and nothing else."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truetune.kernels.cuda.adapter_casts import AdapterCasts
from truetune.kernels.cuda.jit import pointwise
from truetune.kernels.cuda.jit.launch import TILE, launch, power_of_two, takes, tiles
from truetune.kernels.cuda.projection import LayerGroup, can_group
from truetune.kernels.fast_path import Undo, falls_back_to
from truetune.kernels.matching import FeedForward, activation_kind, feed_forwards, read_inner, replace_forwards
from truetune.model.precision import product_dtype
from truetune.model.scorer import Scorer

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": lambda x: nn.functional.gelu(x, approximate="tanh"),
}


class _Block(NamedTuple):
    first: LayerGroup  # the layers that read the input
    down: LayerGroup
    kind: str  # of activation
    joined: bool  # one layer gives both gate and up


def install(scorer: Scorer) -> Undo:
    casts = AdapterCasts(scorer)
    forwards = [(module, _forward(names, casts)) for module, names in feed_forwards(scorer.model)]
    return casts.install(replace_forwards(forwards))


def _forward(names: FeedForward, casts: AdapterCasts) -> Callable[..., Tensor]:
    def forward(module: nn.Module, x: Tensor) -> Tensor:
        kind = activation_kind(getattr(module, names.activation))
        if kind is None or not takes(x):
            return type(module).forward(module, x)
        parts = [getattr(module, name) for name in names.layers]
        layers = [layer for layer in map(read_inner, parts) if layer is not None]
        if len(layers) == len(parts) and can_group(layers):
            dtype = product_dtype(x)
            first = LayerGroup(layers[1:], dtype, casts)
            down = LayerGroup(layers[:1], dtype, casts)
            out = _fused(x.to(dtype), _Block(first, down, kind, names.joined))
        else:  # they must be called, for their hooks, their adapters' dropout or autocast's copies
            inputs = [part(x) for part in parts[1:]]
            out = parts[0](_Activate.apply(kind, names.joined, *inputs))
        if names.dropout:
            return getattr(module, names.dropout)(out)
        return out

    return forward


def _fused(x: Tensor, block: _Block) -> Tensor:
    """The last product comes after the operation has saved its tensors, which is where a recomputation stops."""
    out, hidden, narrow = _FeedForward.apply(x, block, *block.first.trained, *block.down.trained)
    with torch.no_grad():
        block.down.fill([out.detach()], hidden, narrow)
    return out


def _gate_and_up(inputs: Sequence[Tensor], joined: bool) -> tuple[Tensor, Tensor | None]:
    if joined:
        gate, up = inputs[0].chunk(2, -1)
        return gate, up
    return inputs[0], inputs[1] if len(inputs) > 1 else None


def _plain_activate(
    hidden: Tensor | None, inputs: Sequence[Tensor], kind: str, joined: bool, grad: Tensor | None
) -> list[Tensor]:
    with torch.enable_grad():
        leaves = [part.detach().float().requires_grad_() for part in inputs]
        gate, up = _gate_and_up(leaves, joined)
        values = _PLAIN[kind](gate)
        if up is not None:
            values = values * up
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
    grads = []
    grad_gate = grad_up = None
    if grad is not None:
        grads = [torch.empty_like(part) for part in inputs]
        grad_gate, grad_up = _gate_and_up(grads, joined)
    width = gate.shape[-1]
    count = gate.numel() // width
    columns = min(power_of_two(width), 256)
    rows = TILE // 2 // columns
    grid = (tiles(count, rows), tiles(width, columns))
    arguments = (hidden, grad_gate, grad_up, grad, gate, up, count)
    launch(
        pointwise.activate,
        grid,
        *arguments,
        WIDTH=width,
        STRIDE=inputs[0].shape[-1],
        KIND=kind,
        ROWS=rows,
        COLUMNS=columns,
    )
    return grads


def _activated(inputs: Sequence[Tensor], kind: str, joined: bool) -> Tensor:
    gate, _ = _gate_and_up(inputs, joined)
    hidden = gate.new_empty(gate.shape)
    activate(hidden, inputs, kind, joined, None)
    return hidden


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: str, joined: bool, *inputs: Tensor) -> Tensor:
        inputs = tuple(part.contiguous() for part in inputs)
        ctx.save_for_backward(*inputs)
        ctx.kind = kind
        ctx.joined = joined
        return _activated(inputs, kind, joined)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *activate(None, ctx.saved_tensors, ctx.kind, ctx.joined, grad.contiguous())


class _FeedForward(torch.autograd.Function):
    """Returns room for the block's output, and the two inputs from which `_fused` fills it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, block: _Block, *trained: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        rows = x.flatten(0, -2)
        first_narrow = block.first.narrow(rows)
        inputs = block.first.empty_outputs(rows)
        block.first.fill(inputs, rows, first_narrow)
        hidden = _activated(inputs, block.kind, block.joined)
        down_narrow = block.down.narrow(hidden)
        ctx.save_for_backward(x, first_narrow, down_narrow, *inputs)
        ctx.block = block
        ctx.mark_non_differentiable(*(part for part in (hidden, down_narrow) if part is not None))
        ctx.set_materialize_grads(False)
        return block.down.empty_outputs(x)[0], hidden, down_narrow

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        x, first_narrow, down_narrow, *inputs = ctx.saved_tensors
        block: _Block = ctx.block
        grads = [grad.flatten(0, -2)]
        grad_narrow = block.down.narrow_gradient(grads)
        hidden = block.down.input_gradient(grads, grad_narrow)  # its gradient, until the kernel puts its values there
        inner_grads = activate(hidden, inputs, block.kind, block.joined, hidden)
        by_down = block.down.weight_gradients(hidden, down_narrow, grads, grad_narrow)
        del hidden

        grad_narrow = block.first.narrow_gradient(inner_grads)
        by_first = block.first.weight_gradients(x.flatten(0, -2), first_narrow, inner_grads, grad_narrow)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = block.first.input_gradient(inner_grads, grad_narrow).view(x.shape)
        return grad_x, None, *by_first, *by_down
