"""Rotary position embedding in one pass each way."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, rotate_half

from truetune.kernels.cpu import allocator, native
from truetune.kernels.cpu.patching import replace_forwards, same_code, takes
from truetune.kernels.fast_path import Undo

_NAME = "apply_rotary_pos_emb"


def install(model: nn.Module) -> Undo:
    return replace_forwards((module, forward) for module in model.modules() if (forward := _rebound(type(module))))


def _rebound(kind: type[nn.Module]) -> Callable[..., Any] | None:
    """The class's own `forward`, seeing `rotate` in place of Llama's function. Other models keep the original."""
    forward = inspect.unwrap(kind.forward)
    if not isinstance(forward, FunctionType) or _NAME not in forward.__code__.co_names:
        return None
    names = forward.__globals__
    if not (same_code(names.get(_NAME), apply_rotary_pos_emb) and same_code(names.get("rotate_half"), rotate_half)):
        return None
    rebound = FunctionType(forward.__code__, names | {_NAME: rotate}, None, forward.__defaults__, forward.__closure__)
    rebound.__kwdefaults__ = forward.__kwdefaults__

    def choose(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # The decorators that were unwrapped rename the arguments of a key-value cache.
        cached = kwargs.get("cache") is not None or kwargs.get("past_key_values") is not None
        return (kind.forward if cached else rebound)(module, *args, **kwargs)

    return choose


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    fits = unsqueeze_dim == 1 and not (cos.requires_grad or sin.requires_grad) and cos.shape[-1] % 2 == 0
    fits = fits and all(x.dim() == 4 and (len(x), *x.shape[2:]) == cos.shape == sin.shape for x in (query, key))
    if not (fits and all(map(takes, (query, key, cos, sin)))):
        return apply_rotary_pos_emb(query, key, cos, sin, unsqueeze_dim)
    cos, sin = native.rows(cos), native.rows(sin)
    return _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    by_token = x.transpose(1, 2)
    out = allocator.empty_like(by_token)
    native.call("rotate", out.view(len(cos), -1), native.rows(by_token.flatten(2)), cos, sin, backward)
    return out.transpose(1, 2).detach()


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, backward=True), None, None
