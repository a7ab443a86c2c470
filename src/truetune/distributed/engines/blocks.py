"""Rectangular parts of whole tensors, and their copy on the host. A rank's state is a set of them, in any layout."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from truetune.distributed.device_memory import host_bytes_free
from truetune.distributed.shards import ShardedParameter, ShardSpec
from truetune.distributed.world import World
from truetune.model.wrappers import local
from truetune.notices import notice

WEIGHT = "weight"  # a key is `parameter name/weight`, or `parameter name/the optimizer's key`
Position = tuple[int, ...]
_SHARE_OF_FREE_MEMORY = 0.5  # pinned memory is rounded up to a power of two, and a step on a CPU needs room too
_ALIGNMENT = 64


class Block(NamedTuple):
    """Where a part lies in its tensor."""

    key: str
    shape: Position  # of the whole tensor
    dtype: str
    corner: Position
    size: Position


Blocks = dict[Block, Tensor]


def blocks_of(shard: ShardedParameter, key: str, value: Tensor) -> Blocks:
    """Return each block of a weight, or of an entry of its state, with a view of its values."""
    data = local(value)
    is_sharded_alike = value.shape == shard.parameter.shape
    if is_sharded_alike:
        spec = shard.spec
    else:
        spec = ShardSpec.whole(value.shape)
    found = {}
    for outer, inner in spec.blocks():
        view = data[inner]
        corner = tuple(part.start for part in outer)
        found[Block(f"{shard.name}/{key}", spec.shape, _type_name(data), corner, tuple(view.shape))] = view
    return found


def weight_blocks(parameters: Iterable[ShardedParameter]) -> Blocks:
    """Return the blocks of these parameters."""
    held: Blocks = {}
    for shard in parameters:
        held |= blocks_of(shard, WEIGHT, shard.parameter)
    return held


def flat_blocks(key: str, shape: Position, start: int, values: Tensor) -> Blocks:
    """Return the blocks of a stretch of a flattened tensor, with views. What lies past its end is padding."""
    found = {}
    offset = 0
    for corner, size in _rectangles(shape, start, min(start + values.numel(), math.prod(shape))):
        count = math.prod(size)
        found[Block(key, shape, _type_name(values), corner, size)] = values.detach()[offset : offset + count].view(size)
        offset += count
    return found


def choose_writers(held: list[Block], world: World) -> tuple[list[Block], dict[Block, int]]:
    """Give each block to one of the ranks that hold it. Every rank calls this.

    Returns:
        This rank's blocks, and on the main rank alone, the rank of every block.
    """
    if world.size == 1:
        return held, dict.fromkeys(held, 0)
    held_by_rank: list[list[Block]] = [[] for _ in range(world.size if world.is_main else 0)]
    distributed.gather_object(held, held_by_rank or None, 0, world.control)
    writers = _least_loaded(held_by_rank)
    shares: list[list[Block]] = [[] for _ in held_by_rank]
    for block, rank in writers.items():
        shares[rank].append(block)
    ours: list[list[Block]] = [[]]
    distributed.scatter_object_list(ours, shares or None, 0, world.control)
    return ours[0], writers


class HostCopy:
    """Keeps its buffers, and the division of the blocks among the ranks, from one checkpoint to the next.

    Attributes:
        writers: On the main rank, the rank that writes each block.
    """

    def __init__(self, world: World) -> None:
        self.writers: dict[Block, int] = {}
        self._world = world
        self._held: list[Block] | None = None
        self._ours: list[Block] = []
        self._buffers: Blocks = {}

    def share(self, held: Blocks) -> Blocks:
        """Return the blocks that this rank writes, as they lie in its state. Every rank calls this."""
        if self._world.any(list(held) != self._held):
            self._held = list(held)
            self._ours, self.writers = choose_writers(self._held, self._world)
            self._buffers = {}
        return {block: held[block] for block in self._ours}

    def reserve(self, share: Blocks) -> None:
        """Make the buffers ahead of the first copy, and touch them: memory that is new is slower to write."""
        if self._make_buffers(share):
            for buffer in self._buffers.values():
                buffer.zero_()

    def copy(self, share: Blocks) -> Blocks | None:
        """Copy a share over the last copy. None if the host has no room for it."""
        if not self._make_buffers(share):
            text = "The host has no room for a copy of the state, so training waits for each checkpoint's write."
            notice("checkpoint_not_in_background", text)
            return None
        for block, value in share.items():
            self._buffers[block].copy_(value, non_blocking=value.is_cuda)
        if self._world.device.type == "cuda":
            torch.cuda.synchronize(self._world.device)
        return self._buffers

    def release(self) -> None:
        self._buffers = {}

    def _make_buffers(self, share: Blocks) -> bool:
        """Return whether there are buffers, for which the host may have no room."""
        if self._buffers:
            return True
        if sum(value.nbytes for value in share.values()) > host_bytes_free() * _SHARE_OF_FREE_MEMORY:
            return False
        if self._world.device.type != "cuda":
            self._buffers = _in_huge_pages(share)
            return True
        try:
            for block, value in share.items():
                self._buffers[block] = torch.empty(block.size, dtype=value.dtype, pin_memory=value.is_cuda)
        except RuntimeError:  # WSL and some virtual machines pin less than is free
            self._buffers = {}
            return False
        return True


def _least_loaded(held_by_rank: list[list[Block]]) -> dict[Block, int]:
    holders: dict[Block, list[int]] = defaultdict(list)
    for rank, blocks in enumerate(held_by_rank):
        for block in blocks:
            holders[block].append(rank)
    loads = [0] * len(held_by_rank)
    writers = {}
    for block, ranks in holders.items():
        if block.shape:
            writers[block] = min(ranks, key=loads.__getitem__)
        else:  # every rank reads the counts of steps, and should need no more files for them
            writers[block] = ranks[0]
        loads[writers[block]] += math.prod(block.size)
    return writers


def _rectangles(shape: Position, start: int, stop: int) -> Iterator[tuple[Position, Position]]:
    """Yield corners and sizes, in order: the end of a row, whole rows, and the start of a row."""
    if not shape and start < stop:
        yield (), ()
        return
    row_length = math.prod(shape[1:])
    while start < stop:
        row, offset = divmod(start, row_length)
        whole_rows = 0 if offset else (stop - start) // row_length
        if whole_rows:
            yield (row, *[0] * len(shape[1:])), (whole_rows, *shape[1:])
            start += whole_rows * row_length
            continue
        end = min(stop - row * row_length, row_length)
        for corner, size in _rectangles(shape[1:], offset, end):
            yield (row, *corner), (1, *size)
        start += end - offset


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _in_huge_pages(share: Blocks) -> Blocks:
    """Cut the buffers from one array. NumPy asks the system for huge pages, which are far quicker to touch first."""
    sizes = [value.nbytes + -value.nbytes % _ALIGNMENT for value in share.values()]
    memory = torch.from_numpy(np.empty(sum(sizes) + _ALIGNMENT, np.uint8))
    buffers = {}
    for (block, value), start in zip(share.items(), accumulate(sizes, initial=0), strict=False):
        buffers[block] = memory[start : start + value.nbytes].view(value.dtype).view(block.size)
    return buffers
