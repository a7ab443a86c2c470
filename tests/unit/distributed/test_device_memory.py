"""The host's memory for each rank, and the GPU's allocator."""

from types import SimpleNamespace

import pytest
import torch

from truetune.distributed import device_memory
from truetune.distributed.device_memory import MemoryLimit


@pytest.mark.parametrize(("name", "value"), [("LOCAL_WORLD_SIZE", "4"), ("SLURM_STEP_TASKS_PER_NODE", "4(x2),1")])
def test_ranks_share_what_their_container_has_left(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(device_memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    monkeypatch.setattr(device_memory, "container_limits", lambda: [MemoryLimit(1000, 800)])
    assert device_memory.host_bytes_free() == 200


@pytest.mark.parametrize(
    ("own_choice", "maps", "expected"), [("", True, ["True"]), ("", False, ["True", "False"]), ("a:1", True, [])]
)
def test_segments_expand_unless_the_user_has_chosen_or_the_card_cannot(own_choice, maps, expected, monkeypatch):
    def allocate(*_, **__):
        if not maps:
            raise RuntimeError("CUDA driver error: operation not supported")

    options = []
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", own_choice)
    monkeypatch.setattr(device_memory.platform, "release", lambda: "6.8.0")
    monkeypatch.setattr(device_memory, "set_allocator", options.append)
    monkeypatch.setattr(torch, "empty", allocate)
    device_memory.use_expandable_segments(torch.device("cuda"))
    assert options == [f"expandable_segments:{value}" for value in expected]
