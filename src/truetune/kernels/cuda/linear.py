"""A linear layer with its adapter as one operation, and attention's three projections as one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.cuda import adapters
from truetune.kernels.cuda.jit.launch import takes
from truetune.kernels.cuda.projection import Backward, project, shares_casts
from truetune.kernels.fast_path import Undo, product_dtype
from truetune.kernels.matching import (
    Projection,
    attention_inputs,
    flattened,
    is_linear,
    read_inner,
    read_projection,
    replace_forwards,
    restored,
)


def install(model: nn.Module) -> Undo:
    forwards = {module: _forward for module in model.modules() if is_linear(module)}
    for module in model.modules():
        if group := attention_inputs(module):
            forwards |= dict.fromkeys(group, _shared_forward(group))
    return replace_forwards(forwards.items())


def _forward(module: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    layer = read_projection(module) if not args and not kwargs and takes(x) else None
    if layer is None or shares_casts([layer]):
        own = adapters.forward if adapters.is_plain_lora(module) else type(module).forward
        return own(module, x, *args, **kwargs)
    if layer.lora_a is None and layer.weight.dtype == product_dtype(x):  # one product, and nothing to save on
        return type(module).forward(module, x)
    return _apply(x, [layer])[0]


def _shared_forward(group: Sequence[nn.Module]) -> Callable[..., Tensor]:
    """The first layer's call computes them all. The others collect their outputs, if they are given that input."""
    waiting: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def forward(module: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not takes(x):
            return _forward(module, x, *args, **kwargs)
        if (ready := waiting.pop(module, None)) is not None and ready[0] is x:
            return ready[1]
        if module is group[0]:
            waiting.clear()
            layers = [layer for member in group if (layer := read_inner(member)) is not None]
            if len(layers) == len(group) and not shares_casts(layers):
                first, *others = _apply(x, layers)
                waiting.update({member: (x, out) for member, out in zip(group[1:], others, strict=True)})
                return first
        return _forward(module, x)

    return forward


def _apply(x: Tensor, layers: Sequence[Projection]) -> list[Tensor]:
    outputs = _Linear.apply(x.to(product_dtype(x)).flatten(0, -2), *flattened(layers))
    return [out.view(*x.shape[:-1], -1) for out in outputs]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rests: list[tuple[Any, ...]], *tensors: Any) -> tuple[Tensor, ...]:
        outputs, narrow = project(x, restored(rests, tensors))
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2:]) else None, narrow, *tensors)
        ctx.rests = rests
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, *tensors = ctx.saved_tensors
        backward = Backward(restored(ctx.rests, tensors), grads)
        grad_x = backward.input_gradient() if ctx.needs_input_grad[0] else None
        return grad_x, None, *backward.tensor_gradients(x, narrow, ctx.needs_input_grad[2:])
