"""Rotary position embedding in one pass each way: whole or partial, in halves or in neighbouring pairs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.cuda.jit import pointwise
from truetune.kernels.cuda.jit.launch import TILE, launch, power_of_two, takes, tiles
from truetune.kernels.fast_path import Undo, falls_back_to
from truetune.kernels.matching import Rotary, replace_rotary


def install(model: nn.Module) -> Undo:
    return replace_rotary(model, lambda rotary: partial(rotate, rotary))


def rotate(
    rotary: Rotary, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Take the place of transformers' `apply_rotary_pos_emb`."""
    usual = unsqueeze_dim == 1 and cos.dim() == 3 and cos.shape == sin.shape and cos.shape[2] % 2 == 0
    if not usual or cos.requires_grad or sin.requires_grad or not all(_fits(x, cos, rotary) for x in (query, key)):
        return rotary.own(query, key, cos, sin, unsqueeze_dim)
    query, key = _Rotate.apply(query, key, cos.contiguous(), sin.contiguous(), rotary.interleaved)
    return query, key


def _fits(x: Tensor, cos: Tensor, rotary: Rotary) -> bool:
    if not takes(x) or x.dim() != 4 or cos.shape[0] not in (1, x.shape[0]) or cos.shape[1] != x.shape[2]:
        return False
    if rotary.partial:
        return cos.shape[2] <= x.shape[3]
    return cos.shape[2] == x.shape[3]


def _plain_rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backward: bool) -> Tensor:
    size = cos.shape[-1]
    # Where the two values of each pair are in `x`, and where their angles are.
    first = low = slice(size // 2)
    second = high = slice(size // 2, size)
    if interleaved:
        first = slice(0, size, 2)
        second = slice(1, size, 2)
        high = low
    cos = cos[:, :, None].float()
    sin = sin[:, :, None].float()
    to_first = sin[..., high] if backward else -sin[..., low]
    to_second = -sin[..., low] if backward else sin[..., high]
    out = x.clone(memory_format=torch.contiguous_format)
    out[..., first] = x[..., first] * cos[..., low] + x[..., second] * to_first
    out[..., second] = x[..., second] * cos[..., high] + x[..., first] * to_second
    return out


@falls_back_to(_plain_rotated, "rotary embeddings")
def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backward: bool) -> Tensor:
    """Rotate `x`, which is `[rows, tokens, heads, size]`. With `backward`, `x` is a gradient."""
    out = x.new_empty(x.shape)
    heads, size = x.shape[2:]
    turned = cos.shape[-1]
    x = x.flatten(0, 1)
    if x.stride(2) != 1:
        x = x.contiguous()
    count = x.shape[0] * heads
    rows = max(TILE // 2 // power_of_two(size), 1)
    arguments = (out, x, cos, sin, count, cos.numel() // turned, x.stride(0), x.stride(1))
    launch(
        pointwise.rotate,
        (tiles(count, rows),),
        *arguments,
        HEADS=heads,
        SIZE=size,
        ROTATED=turned,
        INTERLEAVED=interleaved,
        BACKWARD=backward,
        ROWS=rows,
        PAIRS=power_of_two(turned // 2),
        REST=power_of_two(max(size - turned, 1)),
    )
    return out


def _rotated_heads(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backward: bool) -> Tensor:
    """`x` is `[rows, heads, tokens, size]`, as attention has it."""
    return rotated(x.transpose(1, 2), cos, sin, interleaved, backward).transpose(1, 2)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return tuple(_rotated_heads(x, cos, sin, interleaved, backward=False) for x in (query, key))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        by_query, by_key = (_rotated_heads(grad, cos, sin, ctx.interleaved, backward=True) for grad in grads)
        return by_query, by_key, None, None, None
