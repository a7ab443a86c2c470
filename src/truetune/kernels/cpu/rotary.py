"""Rotary position embedding in one pass each way."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from truetune.kernels.cpu import allocator, native
from truetune.kernels.cpu.patching import takes
from truetune.kernels.fast_path import Undo
from truetune.kernels.matching import replace_rotary


def install(model: nn.Module) -> Undo:
    """Replace each rotation of whole heads, and return what undoes that."""
    return replace_rotary(model, lambda rotary: None if rotary.partial else rotate)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    """Stand in for Llama's `apply_rotary_pos_emb`."""
    if unsqueeze_dim != 1 or not (_fits(query, cos, sin) and _fits(key, cos, sin)):
        return apply_rotary_pos_emb(query, key, cos, sin, unsqueeze_dim)
    cos = native.rows(cos)
    sin = native.rows(sin)
    return _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)


def _fits(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Tell whether `x` is `[rows, heads, tokens, size]`, with a fixed angle for each of a token's values."""
    if cos.requires_grad or sin.requires_grad or cos.shape[-1] % 2 or x.dim() != 4:
        return False
    return (len(x), *x.shape[2:]) == cos.shape == sin.shape and takes(x) and takes(cos) and takes(sin)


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
