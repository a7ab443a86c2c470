"""A packed batch as the attention kernels want it. This is arithmetic only, and runs on any device."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truetune.batch import Segments, to_device

BLOCK = 128


class VarlenPlan(NamedTuple):
    """Each segment is one sequence of a variable-length call, with its ancestors' keys gathered before its own."""

    query_starts: Tensor
    key_starts: Tensor
    key_index: Tensor | None  # None where the keys are in place already
    most_queries: int
    most_keys: int


class BlockPlan(NamedTuple):
    """For flex attention, over the tokens padded to a power of two so that few shapes are compiled."""

    visible_until: Tensor
    positions: Tensor
    key_block_counts: Tensor  # [1, 1, query blocks]
    key_blocks: Tensor  # [1, 1, query blocks, key blocks]: those that a query block may see come first


def varlen_plan(segments: Segments, device: torch.device) -> VarlenPlan:
    return VarlenPlan(
        _send(segments.query_starts, device),
        _send(segments.key_starts, device),
        _send(segments.key_index, device, np.int64) if segments.shares_keys else None,
        # A single query would send the kernel down its decoding path.
        max(int(np.diff(segments.query_starts).max()), 2),
        max(int(np.diff(segments.key_starts).max()), 2),
    )


def block_plan(segments: Segments, window: int | None, device: torch.device) -> BlockPlan:
    tokens = int(segments.query_starts[-1])
    size = max(2 * BLOCK, 1 << (tokens - 1).bit_length())
    until, positions = np.arange(1, size + 1), np.zeros(size, dtype=np.int64)  # padding sees itself alone
    until[:tokens] = segments.visible_until
    # A segment's last token is the last of its keys.
    shifts = np.diff(segments.key_starts) - segments.query_starts[1:]
    positions[:tokens] = np.arange(tokens) + np.repeat(shifts, np.diff(segments.query_starts))

    blocks = np.arange(size // BLOCK)
    seen = (blocks <= blocks[:, None]) & (until.reshape(-1, BLOCK).max(1) > BLOCK * blocks[:, None])
    if window:
        by_block = positions.reshape(-1, BLOCK)
        seen &= by_block.max(1) > by_block.min(1)[:, None] - window
    order = np.argsort(~seen, axis=1, kind="stable")
    return BlockPlan(*(_send(part, device) for part in (until, positions, seen.sum(1)[None, None], order[None, None])))


def _send(values: NDArray[Any], device: torch.device, dtype: Any = np.int32) -> Tensor:
    return to_device(torch.from_numpy(values.astype(dtype)), device)
