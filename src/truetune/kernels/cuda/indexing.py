"""A packed batch as the attention kernels want it. This is arithmetic only, and runs on any device."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truetune.core.batch import Segments, to_device

# cuDNN builds a kernel for each shape. That pays where a shape recurs, or where one example takes seconds.
_SHORTEST_WINDOW = 512
_SHORTEST_ALONE = 16384
_LONGEST_PADDING = 64
_MOST_REPEATED = 1.1  # the dense rows' tokens over the batch's, where rows share their beginnings


class Gather(NamedTuple):
    """Rows that are copies of tokens, and for the backward pass, the copies that each token has."""

    tokens: Tensor  # each row's
    copies: Tensor  # the rows, sorted by their tokens
    first_copy: Tensor  # where each token's begin in `copies`


class VarlenPlan(NamedTuple):
    """Each segment is one sequence of a variable-length call, with its ancestors' keys gathered before its own."""

    query_starts: Tensor
    key_starts: Tensor
    keys: Gather | None  # None where the keys are in place already
    most_queries: int
    most_keys: int

    def bounds(self) -> tuple[Tensor, Tensor, int, int]:
        """Return the kernels' arguments that say where the sequences are."""
        return self.query_starts, self.key_starts, self.most_queries, self.most_keys


class DensePlan(NamedTuple):
    """The first `tokens` tokens are paths of one length. The few after them are a sequence of their own."""

    length: int
    tokens: int
    gather: Gather | None  # each row's tokens; None where they are in place already
    own: Tensor | None  # each token's place among the rows


class BlockPlan(NamedTuple):
    """For FlexAttention, over the tokens and their padding. In each list, the blocks to visit come first."""

    visible_until: Tensor
    positions: Tensor
    key_counts: Tensor  # [query blocks]
    key_blocks: Tensor  # [query blocks, key blocks]


def varlen_plan(segments: Segments, device: torch.device) -> VarlenPlan:
    return VarlenPlan(
        _send(segments.query_starts, device),
        _send(segments.key_starts, device),
        _gather(segments.key_index, device) if segments.shares_keys else None,
        # A single query would send the kernel down its decoding path.
        max(int(np.diff(segments.query_starts).max()), 2),
        max(int(np.diff(segments.key_starts).max()), 2),
    )


def dense_plan(segments: Segments, device: torch.device) -> DensePlan | None:
    """Return the batch as rows of one length, or None if it is not that, or if dense attention would not pay."""
    queries = np.diff(segments.query_starts)
    keys = np.diff(segments.key_starts)
    rows = len(keys)
    if rows > 1 and queries[-1] == keys[-1] < _LONGEST_PADDING:
        rows -= 1
    length = int(keys[0])
    tokens = int(segments.query_starts[rows])
    shortest = _SHORTEST_WINDOW if rows > 1 else _SHORTEST_ALONE
    if (keys[:rows] != length).any() or length < shortest or rows * length > _MOST_REPEATED * tokens:
        return None
    if rows * length == tokens:
        return DensePlan(length, tokens, None, None)
    own = np.flatnonzero(np.arange(length) >= (keys - queries)[:rows, None])
    gather = _gather(segments.key_index[: rows * length], device)
    return DensePlan(length, tokens, gather, _send(own, device, np.int64))


def block_plan(segments: Segments, size: int, block: int, window: int | None, device: torch.device) -> BlockPlan:
    """Return, for each block of queries, the blocks of keys that it can see. `size` counts the padding too."""
    tokens = int(segments.query_starts[-1])
    until = np.arange(1, size + 1)  # padding sees itself alone
    until[:tokens] = segments.visible_until
    # A segment's last token is the last of its keys.
    shifts = np.diff(segments.key_starts) - segments.query_starts[1:]
    positions = np.zeros(size, dtype=np.int64)
    positions[:tokens] = np.arange(tokens) + np.repeat(shifts, np.diff(segments.query_starts))

    blocks = np.arange(size // block)
    seen = (blocks <= blocks[:, None]) & (until.reshape(-1, block).max(1) > block * blocks[:, None])
    if window:
        by_block = positions.reshape(-1, block)
        seen &= by_block.max(1) > by_block.min(1)[:, None] - window
    tables = [until, positions, seen.sum(1), np.argsort(~seen, axis=1, kind="stable")]
    return BlockPlan(*(_send(table, device) for table in tables))


def _gather(tokens: NDArray[np.int64], device: torch.device) -> Gather:
    """Every token has at least one copy, in its own sequence."""
    counts = np.bincount(tokens)
    parts = (tokens, np.argsort(tokens, kind="stable"), np.cumsum(counts) - counts)
    return Gather(*(_send(part, device, np.int64) for part in parts))


def _send(values: NDArray[np.integer], device: torch.device, dtype: type[np.integer] = np.int32) -> Tensor:
    return to_device(torch.from_numpy(values.astype(dtype, order="C")), device)
