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
    """`start + scale * sum(a @ b for a, b in terms)`, multiplied in `dtype`. `start` may be one row, or `out`."""
    height, width = terms[0][0].shape[0], terms[0][1].shape[1]
    out = allocator.empty((height, width), dtype) if out is None else out
    operands, empty = [], not (height and width)
    for a, b in terms:
        (rows, depth), (other_depth, columns) = a.shape, b.shape
        if (rows, columns) != out.shape or depth != other_depth:
            raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)} into {tuple(out.shape)}")
        operands += [a, b]
        empty = empty or not depth
    start = start if start is None or start is out else start.expand(height, width)
    if empty or not beats_torch(dtype):
        native.flush()
        return plain_product(terms, dtype, out, start, scale)
    native.call("product", out, operands, len(terms), start, float(scale), dtype is torch.bfloat16)
    return out


def plain_product(terms: Sequence[Term], dtype: torch.dtype, out: Tensor, start: Tensor | None, scale: float) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        total = terms[0][0].to(dtype) @ terms[0][1].to(dtype)
        for a, b in terms[1:]:
            total.addmm_(a.to(dtype), b.to(dtype))
    return torch.mul(total, scale, out=out) if start is None else torch.add(start, total, alpha=scale, out=out)


@cache
def beats_torch(dtype: torch.dtype) -> bool:
    """The kernel is tuned for x86 vectors. Matrix units (AMX) and other processors are left to torch's libraries."""
    features = cpu_features()
    return "avx2" in features and not (dtype is torch.bfloat16 and "amx_bf16" in features)
