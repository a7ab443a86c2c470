"""The GPU paths beside their reference implementations, on a GPU."""

import pytest
import torch

import truetune
from tests.helpers.kernel_cases import (
    FLEX_CASES,
    SHORT_RUN,
    VARLEN_CASES,
    assert_same_training,
    forest,
    inputs,
    with_gradients,
)
from tests.helpers.tiny import pair_rows, save_model, sft_rows
from truetune.cli.main import main
from truetune.distributed.engines.engine import Engine
from truetune.kernels.cuda.attention import FusedAttention
from truetune.model.attention import plain_attention

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("options", VARLEN_CASES + FLEX_CASES, ids=str)
def test_attention_on_the_gpu(options, capsys):
    tensors, call = inputs(forest(3), torch.device("cuda"), torch.bfloat16, **options)
    exact = with_gradients(plain_attention, [tensor.detach().float().requires_grad_() for tensor in tensors], call)
    for found, expected in zip(with_gradients(FusedAttention(), tensors, call), exact, strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "on_gpu", "settings"),
    [
        ("llama", {"precision": "fp32"}, {}),
        ("llama", {"precision": "fp16", "gradient_checkpointing": True}, {"lora_r": 4}),
        ("llama", {"compile": True}, {"optim": "muon"}),
        ("llama", {"compile": True, "gradient_checkpointing": True}, {"lora_r": 4, "data": pair_rows(16)}),
        ("llama", {"optim": "paged_adamw_32bit"}, {"lora_r": 4, "load_in_4bit": True}),
        ("gemma2", {}, {"data": pair_rows(16)}),
        ("gpt2", {}, {}),
        ("gpt2", {"compile": True}, {"num_train_epochs": 2}),
    ],
)
def test_a_gpu_run_follows_the_cpus(tmp_path, capsys, family, on_gpu, settings):
    if settings.get("load_in_4bit"):
        pytest.importorskip("bitsandbytes")
    model = save_model(tmp_path / "model", family, hidden_size=64)
    settings = SHORT_RUN | {"model": model, "data": sft_rows(16)} | settings
    plain = on_gpu | {"fast_paths": False, "compile": False}
    exact = {"device": "cpu", "precision": "fp32", "fast_paths": False}
    if on_gpu.get("precision") == "fp32":
        assert_same_training(tmp_path, settings, on_gpu, exact)
    else:
        assert_same_training(tmp_path, settings, on_gpu, plain, exact)
    report = capsys.readouterr().err
    assert "cuda:0" in report
    assert "slower reference implementation" not in report
    assert "padded" not in report


def test_the_host_never_waits_for_the_gpu_inside_a_step(tiny_llama, tmp_path, monkeypatch):
    accumulate, steps = Engine.accumulate, []

    def watched(engine, batches, *arguments, **keywords):
        steps.append(len(batches))
        torch.cuda.set_sync_debug_mode("error" if len(steps) > 1 else "default")  # the first step may compile
        try:
            accumulate(engine, batches, *arguments, **keywords)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Engine, "accumulate", watched)
    truetune.train(model=tiny_llama, data=pair_rows(24), lora_r=4, output_dir=tmp_path, **SHORT_RUN)
    assert len(steps) == 3
    assert min(steps) > 1


def test_doctor_passes_on_the_gpu(capsys):
    assert main(["doctor"]) == 0
    assert "On cuda:0" in capsys.readouterr().out
