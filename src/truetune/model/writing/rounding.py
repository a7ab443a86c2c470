"""Rounding to 16 bits, and what it leaves of a small update.

A base in bf16 has each weight on that type's grid. An update of less than half a step is rounded back to where it
began, for all weights alike, so rounding to the nearest value can undo most of a run.
"""

import zlib
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from truetune.model.weights.lazy import lazily, value_of

_VALUES_AT_ONCE = 1 << 22
_SAMPLED_TENSORS = 16
_SAMPLED_VALUES = 1 << 18


def rounded_to_nearest(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a lazy tensor of the same type, with the values that a cast to `dtype` gives."""
    return lazily(tensor, lambda values: values.to(dtype).to(values.dtype))


def rounded_at_random(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a lazy tensor of the same type, with values that `dtype` holds exactly and that are right on average.

    Each goes to one of its two neighbours, the nearer one the likelier. The draws follow from `name` alone.
    """
    return lazily(tensor, partial(_round_at_random, zlib.crc32(name.encode()), dtype))


def share_of_update_kept(before: Mapping[str, Tensor], after: Mapping[str, Tensor], dtype: torch.dtype) -> float | None:
    """Estimate how much of an update a cast to `dtype` leaves, from a sample of the matrices. None if it has none."""
    keys = [
        key
        for key, tensor in after.items()
        if key in before and before[key].shape == tensor.shape and tensor.ndim > 1 and tensor.dtype == torch.float32
    ]
    kept = 0.0
    whole = 0.0
    for key in keys[:: len(keys) // _SAMPLED_TENSORS + 1]:
        old = value_of(before[key]).flatten()[:_SAMPLED_VALUES].double()
        new = value_of(after[key]).flatten()[:_SAMPLED_VALUES]
        update = new.double() - old
        kept += float(update @ (new.to(dtype).double() - old))
        whole += float(update @ update)
    return kept / whole if whole else None


def _round_at_random(seed: int, dtype: torch.dtype, values: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    result = values.contiguous().clone()
    for piece in result.view(-1).split(_VALUES_AT_ONCE):
        nearest = piece.to(dtype)
        error = piece - nearest.to(piece.dtype)
        other = torch.nextafter(nearest, torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
        step = (other.to(piece.dtype) - nearest.to(piece.dtype)).abs()
        takes_other = torch.rand(piece.shape, generator=generator) * step < error.abs()
        rounded = torch.where(takes_other, other, nearest).to(piece.dtype)
        piece.copy_(torch.where(rounded.isfinite(), rounded, piece))  # the writer refuses what is out of range
    return result
