"""A rank's share of a checkpoint, copied to host memory so that training can go on while it is written."""

from itertools import accumulate

import numpy as np
import torch

from truetune.distributed.device_memory import host_bytes_free
from truetune.distributed.engines.blocks import Block, Blocks, choose_writers
from truetune.distributed.world import World
from truetune.notices import notice

_SHARE_OF_FREE_MEMORY = 0.5  # pinned memory is rounded up to a power of two, and a step on a CPU needs room too
_ALIGNMENT = 64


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
        for block, value in share.items():
            self._buffers[block] = torch.empty(block.size, dtype=value.dtype, pin_memory=value.is_cuda)
        return True


def _in_huge_pages(share: Blocks) -> Blocks:
    """Cut the buffers from one array. NumPy asks the system for huge pages, which are far quicker to touch first."""
    sizes = [value.nbytes + -value.nbytes % _ALIGNMENT for value in share.values()]
    memory = torch.from_numpy(np.empty(sum(sizes) + _ALIGNMENT, np.uint8))
    buffers = {}
    for (block, value), start in zip(share.items(), accumulate(sizes, initial=0), strict=False):
        buffers[block] = memory[start : start + value.nbytes].view(value.dtype).view(block.size)
    return buffers
