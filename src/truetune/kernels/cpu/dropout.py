"""Keyed dropout in one pass each way, keeping no mask."""

from typing import Any

import torch
from torch import Tensor

from truetune.kernels.cpu import allocator, native
from truetune.kernels.cpu.patching import takes
from truetune.model.layers.dropout import plain_drop


def native_drop(values: Tensor, pool: Tensor, offsets: Tensor, scale: float) -> Tensor:
    """Apply dropout with the native kernel, or in plain code where it does not take the values."""
    if not takes(values):
        return plain_drop(values, pool, offsets, scale)
    native.check_pool(pool, offsets, values.shape[-1])
    return _Drop.apply(values, pool, offsets.contiguous(), scale)


def _dropped(values: Tensor, pool: Tensor, offsets: Tensor, scale: float) -> Tensor:
    out = allocator.empty_like(values)
    rows = native.rows(values)
    native.call("drop", out.view(rows.shape), rows, pool, offsets, scale)
    return out


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, pool: Tensor, offsets: Tensor, scale: float) -> Tensor:
        ctx.mask = (pool, offsets, scale)
        return _dropped(values, pool, offsets, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _dropped(grad, *ctx.mask), None, None, None
