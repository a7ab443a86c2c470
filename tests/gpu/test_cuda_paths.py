"""The GPU paths beside their reference implementations, on a GPU."""

import gc
import re

import pytest
import torch

import truetune
from tests.helpers.kernel_cases import (
    SHORT_RUN,
    TREE_CASES,
    VARLEN_CASES,
    assert_same_training,
    forest,
    inputs,
    with_gradients,
)
from tests.helpers.tiny import pair_rows, save_model, sft_rows
from truetune.cli.main import main
from truetune.core.batch import Packing, build_batch
from truetune.core.tree import TokenPath, Tree
from truetune.distributed.engines.engine import Engine
from truetune.kernels.cuda.attention import FusedAttention
from truetune.kernels.fast_path import forget_failures
from truetune.model.layers.attention import plain_attention
from truetune.model.precision import DTYPES

pytestmark = pytest.mark.cuda


CUDA = torch.device("cuda")


def half():
    return "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"


def assert_attends(kernel, batch, **options):
    tensors, call = inputs(batch, CUDA, DTYPES[half()], **options)
    exact = with_gradients(plain_attention, [tensor.detach().float().requires_grad_() for tensor in tensors], call)
    own = with_gradients(plain_attention, tensors, call)
    for found, plain, expected in zip(with_gradients(kernel, tensors, call), own, exact, strict=True):
        assert (found - expected).norm() <= max(3 * (plain - expected).norm(), 0.005 * expected.norm())
    assert not forget_failures()


@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize("options", [*VARLEN_CASES, *TREE_CASES, {"softcap": 5.0, "sizes": (256,) * 3}], ids=str)
def test_attention_over_trees(options, flash):
    from truetune.kernels.cuda.flex import tree_attention

    kernel = FusedAttention(flash=flash and half() == "bf16", tree=tree_attention)
    assert_attends(kernel, forest(3), **options)


@pytest.mark.parametrize(("starts", "length"), [([0], 16400), ([0, 1, 2], 1023), ([0, 1, 1], 1024)], ids=str)
def test_dense_attention(starts, length):
    trees = [Tree((TokenPath.of([start] + [at] * length),)) for at, start in enumerate(starts)]
    sizes = {"sizes": (128,) * 3, "heads": (2, 1, 1) if half() == "bf16" else (2, 2, 2)}
    assert_attends(
        FusedAttention(packed=False, dense=True, tree=pytest.fail), build_batch(trees, Packing(multiple=64)), **sizes
    )


@pytest.mark.parametrize("lora", [{}, {"lora_r": 8}, {"lora_r": 8, "load_in_4bit": True}], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "phi3", "glm4", "gpt2"])
def test_fifty_steps_give_the_plain_paths_curve_and_weights(family, lora, tmp_path, capsys):
    if "load_in_4bit" in lora:
        pytest.importorskip("bitsandbytes")
    model = save_model(tmp_path / "model", family, hidden_size=64)
    settings = SHORT_RUN | lora | {"model": model, "data": sft_rows(400), "max_steps": 50, "precision": half()}
    assert_same_training(tmp_path, settings, {}, {"fast_paths": False}, {"fast_paths": False, "precision": "fp32"})
    assert not re.search("is off|are off|a slower one", capsys.readouterr().err)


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
    assert not re.search("is off|are off|a slower one|slower reference", report)
    assert "padded" not in report


def test_checkpoints_save_memory_beside_the_fused_kernels(tmp_path):
    model, peaks = save_model(tmp_path, hidden_size=256, intermediate_size=1024, num_hidden_layers=16), []
    for saving in {"gradient_checkpointing": False}, {"gradient_checkpointing": True}, {"offload_checkpoints": True}:
        trainer = truetune.Trainer(model=model, lora_r=4, precision=half(), micro_batch_tokens=1 << 14, **saving)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        trainer.forward_backward([{"input_ids": [3 + row] * 500} for row in range(32)])
        peaks.append(torch.cuda.max_memory_allocated() - before)
        del trainer
        gc.collect()
    assert peaks[0] / 2 > peaks[1] > peaks[2]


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
