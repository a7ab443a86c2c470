"""Sums of matrix products, with operands of mixed precision and either orientation."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from truetune.kernels.cpu import allocator, native
from truetune.kernels.cpu.build import cpu_features

Term = tuple[Tensor, Tensor]


def product(
    terms: Sequence[Term],
    dtype: torch.dtype,
    *,
    out: Tensor | None = None,
    start: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Return `start + scale * sum(a @ b for a, b in terms)`, multiplied in `dtype`. `start` may be a row, or `out`."""
    height = terms[0][0].shape[0]
    width = terms[0][1].shape[1]
    if out is None:
        out = allocator.empty((height, width), dtype)
    operands = []
    is_empty = height == 0 or width == 0
    for a, b in terms:
        rows, depth = a.shape
        other_depth, columns = b.shape
        if (rows, columns) != out.shape or depth != other_depth:
            raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)} into {tuple(out.shape)}")
        operands += [a, b]
        is_empty = is_empty or depth == 0
    if start is not None and start is not out:
        start = start.expand(height, width)
    if is_empty or not beats_torch(dtype):
        native.flush()
        return plain_product(terms, dtype, out, start, scale)
    native.call("product", out, operands, len(terms), start, float(scale), dtype is torch.bfloat16)
    return out


def plain_product(terms: Sequence[Term], dtype: torch.dtype, out: Tensor, start: Tensor | None, scale: float) -> Tensor:
    """Compute `product` with torch's own kernels."""
    with torch.autocast("cpu", enabled=False):
        total = terms[0][0].to(dtype) @ terms[0][1].to(dtype)
        for a, b in terms[1:]:
            total.addmm_(a.to(dtype), b.to(dtype))
    if start is None:
        return torch.mul(total, scale, out=out)
    return torch.add(start, total, alpha=scale, out=out)


@cache
def beats_torch(dtype: torch.dtype) -> bool:
    """Return whether to use the native product.

    The kernel is tuned for x86 vectors. Matrix units (AMX) and other processors are left to torch's libraries.
    """
    features = cpu_features()
    return "avx2" in features and not (dtype is torch.bfloat16 and "amx_bf16" in features)
