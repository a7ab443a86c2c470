"""A linear layer with its adapter as one operation, and attention's three projections as one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.cuda import adapters
from truetune.kernels.cuda.adapter_casts import AdapterCasts
from truetune.kernels.cuda.jit.launch import takes
from truetune.kernels.cuda.projection import LayerGroup, can_group
from truetune.kernels.fast_path import Undo
from truetune.kernels.matching import (
    Projection,
    attention_inputs,
    is_linear,
    read_inner,
    read_projection,
    replace_forwards,
)
from truetune.model.precision import product_dtype
from truetune.model.scorer import Scorer

Forward = Callable[..., Tensor]


def install(scorer: Scorer) -> Undo:
    casts = AdapterCasts(scorer)
    alone = _single_forward(casts)
    forwards = {module: alone for module in scorer.model.modules() if is_linear(module)}
    for module in scorer.model.modules():
        group = attention_inputs(module)
        if group:
            forwards |= dict.fromkeys(group, _shared_forward(group, casts, alone))
    return casts.install(replace_forwards(forwards.items()))


def _single_forward(casts: AdapterCasts) -> Forward:
    def forward(module: nn.Module, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        layer = None
        if not args and not kwargs and takes(x):
            layer = read_projection(module)
        if layer is None or not can_group([layer]):
            if adapters.is_plain_lora(module):
                return adapters.forward(module, x, *args, **kwargs)
            return type(module).forward(module, x, *args, **kwargs)
        if layer.lora_a is None and layer.weight.dtype == product_dtype(x):  # one product, and nothing to save on
            return type(module).forward(module, x)
        return _project(x, [layer], casts)[0]

    return forward


def _shared_forward(group: Sequence[nn.Module], casts: AdapterCasts, alone: Forward) -> Forward:
    """The first layer's call computes them all. The others collect their outputs, if they are given that input."""
    waiting: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # each layer's input and output

    def forward(module: nn.Module, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if args or kwargs:
            return alone(module, x, *args, **kwargs)
        ready = waiting.pop(module, None)
        if ready is not None and ready[0] is x:
            return ready[1]
        if module is not group[0] or not takes(x):
            return alone(module, x)
        waiting.clear()
        layers = [layer for layer in map(read_inner, group) if layer is not None]
        if len(layers) < len(group) or not can_group(layers):
            return alone(module, x)
        first, *others = _project(x, layers, casts)
        for member, out in zip(group[1:], others, strict=True):
            waiting[member] = (x, out)
        return first

    return forward


def _project(x: Tensor, layers: Sequence[Projection], casts: AdapterCasts) -> list[Tensor]:
    group = LayerGroup(layers, product_dtype(x), casts)
    return list(_Linear.apply(x.to(group.dtype), group, *group.trained))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: LayerGroup, *trained: Tensor) -> tuple[Tensor, ...]:
        rows = x.flatten(0, -2)
        narrow = group.narrow(rows)
        outputs = group.empty_outputs(x)
        group.fill(outputs, rows, narrow)
        ctx.save_for_backward(x if trained else None, narrow)
        ctx.group = group
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow = ctx.saved_tensors
        group: LayerGroup = ctx.group
        grad_rows = [grad.flatten(0, -2) for grad in grads]
        grad_narrow = group.narrow_gradient(grad_rows)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = group.input_gradient(grad_rows, grad_narrow).view(*grads[0].shape[:-1], -1)
        if x is None:
            return grad_x, None
        return grad_x, None, *group.weight_gradients(x.flatten(0, -2), narrow, grad_rows, grad_narrow)
