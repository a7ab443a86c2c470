"""The start-up check on a GPU: at a run's own size, with TF32, compiled blocks and memory savings in place."""

import pytest
import torch

import truetune
from tests.helpers.tiny import save_model
from truetune.kernels import startup_check, tf32
from truetune.kernels.fast_path import FastPath
from truetune.notices import recorded_notices

pytestmark = pytest.mark.cuda

LONG = {"max_length": 6000, "micro_batch_tokens": 8192, "lora_r": 8}
SAVINGS = {"gradient_checkpointing": True, "offload_checkpoints": True, "mlp_tile_tokens": 1024}
COMPLAINTS = {"fast_path_off", "padded", "kernel_failed", "compile_failed", "check_on_short_sequences"}


def long_model(folder, family="llama"):
    return save_model(folder, family, hidden_size=128, max_position_embeddings=8192)


def started(**settings):
    with recorded_notices() as notices:
        trainer = truetune.Trainer(**LONG | settings)
    return trainer, [notice for notice in notices if notice.code in COMPLAINTS]


def also_offer(monkeypatch, path):
    offered = startup_check.fast_paths_for
    monkeypatch.setattr(startup_check, "fast_paths_for", lambda *arguments: [*offered(*arguments), path])


@pytest.mark.parametrize("more", [{}, SAVINGS, {"precision": "fp16"}, {"precision": "fp32", "tf32": True}], ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "gpt2"])
def test_every_path_passes_at_a_long_runs_size(family, more, tmp_path):
    trainer, complaints = started(model=long_model(tmp_path, family), **more)
    assert not complaints
    assert "TF32" in trainer.engine.scorer.plan.fast_paths
    assert torch.get_float32_matmul_precision() == "high"


def test_tf32_leaves_far_positions_apart(tmp_path):
    rotary = started(model=long_model(tmp_path))[0].engine.scorer.base.model.rotary_emb
    hidden, positions = torch.zeros(1, device="cuda"), torch.arange(6000, device="cuda")[None]
    found = rotary(hidden, positions)
    with tf32.exact_products():
        expected = type(rotary).forward(rotary, hidden, positions)
    torch.testing.assert_close(found, expected)


def test_a_kernel_that_is_wrong_past_4096_tokens_is_off_alone(tmp_path, monkeypatch):
    def cut(_module, _inputs, output):
        return output * (torch.arange(output.shape[1], device=output.device) < 4096)[:, None]

    also_offer(monkeypatch, FastPath("cut", lambda scorer: scorer.base.model.norm.register_forward_hook(cut).remove))
    _, complaints = started(model=long_model(tmp_path))
    assert ["for cut is off" in notice.text for notice in complaints] == [True]


def test_running_out_of_memory_turns_nothing_off(tmp_path, monkeypatch):
    def hoard(_module, _inputs, output):
        if output.shape[1] > 3000:
            torch.empty(1 << 42, device="cuda")

    also_offer(monkeypatch, FastPath("big", lambda scorer: scorer.base.model.norm.register_forward_hook(hoard).remove))
    trainer, complaints = started(model=long_model(tmp_path))
    assert not complaints and "big" in trainer.engine.scorer.plan.fast_paths


@pytest.mark.parametrize("more", [{}, {"gradient_checkpointing": True}], ids=str)
def test_training_reuses_the_graphs_that_were_checked(more, tmp_path):
    torch.compiler.reset()
    trainer, complaints = started(model=long_model(tmp_path), compile=True, **more)
    assert not complaints and "compiled blocks" in trainer.engine.scorer.plan.fast_paths
    rows = [{"input_ids": [3, 4, 5] + [6 + row] * (300 + 41 * row)} for row in range(8)]
    with torch.compiler.set_stance("fail_on_recompile"):
        trainer.forward_backward(rows)
