"""Weights reach the GPU a tensor at a time, into segments that can grow."""

import pytest
import torch

import truetune
from truetune.model import loading

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("settings", [{}, {"lora_r": 4}, {"from_scratch": True}], ids=str)
def test_the_model_is_never_whole_on_the_host(settings, tiny_llama, monkeypatch):
    make_trainable = loading.make_trainable
    homes = set()

    def noting(model, *arguments):
        homes.update(weight.device.type for weight in model.parameters())
        return make_trainable(model, *arguments)

    monkeypatch.setattr(loading, "make_trainable", noting)
    on_gpu = truetune.Trainer(model=tiny_llama, precision="fp32", **settings)
    assert homes == {"cuda"}
    on_cpu = truetune.Trainer(model=tiny_llama, precision="fp32", device="cpu", **settings)
    torch.testing.assert_close(on_gpu.model.state_dict(), on_cpu.model.state_dict(), rtol=0, atol=0, check_device=False)


def test_segments_are_expandable(tiny_llama, monkeypatch):
    for name in "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":
        monkeypatch.delenv(name, raising=False)
    truetune.Trainer(model=tiny_llama)
    held = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    assert any(each["is_expandable"] and each["total_size"] >= len(held) for each in torch.cuda.memory_snapshot())
