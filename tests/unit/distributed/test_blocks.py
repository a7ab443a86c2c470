import math
from unittest.mock import Mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from truetune.distributed.engines.blocks import Block, HostCopy, flat_blocks
from truetune.distributed.world import World
from truetune.notices import recorded_notices


@given(st.lists(st.integers(1, 5), max_size=4), st.integers(1, 7))
def test_the_stretches_of_a_flattened_tensor_tile_it_as_blocks(shape, ranks):
    whole = torch.arange(1, math.prod(shape) + 1).view(shape)
    length = -(-whole.numel() // ranks)
    padded = torch.cat([whole.flatten(), torch.full([length * ranks - whole.numel()], -1)])
    rebuilt = torch.zeros_like(whole)
    for rank, stretch in enumerate(padded.split(length)):
        blocks = flat_blocks("key", tuple(shape), rank * length, stretch)
        assert len(blocks) <= max(2 * len(shape) - 1, 1)
        for block, values in blocks.items():
            rebuilt[tuple(slice(at, at + size) for at, size in zip(block.corner, block.size, strict=True))] += values
    assert torch.equal(rebuilt, whole)


def test_a_host_that_cannot_pin_a_copy_makes_training_wait_for_the_write(monkeypatch):
    share = {Block(key, (2,), "float32", (0,), (2,)): torch.ones(2) for key in "ab"}
    monkeypatch.setattr(
        torch, "empty", Mock(side_effect=[torch.ones(2), RuntimeError("CUDA error: out of memory")] * 2)
    )
    copy = HostCopy(World(torch.device("cuda")))
    with recorded_notices() as notices:
        assert not copy.reserve(share) and copy.copy(share) is None
    assert [notice.code for notice in notices] == ["checkpoint_not_in_background"]
