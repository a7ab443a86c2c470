"""Checkpoints: exact on the same layout, and readable on any other."""

import shutil
from unittest import mock

import psutil
import pytest
import torch

import truetune
from tests.helpers.layout_runs import (
    CONTEXT,
    FSDP,
    LORA,
    PIPELINE,
    TENSOR,
    Runs,
    Tolerance,
    assert_same_run,
    saved_weights,
)
from tests.helpers.workers import on_workers, train_on
from truetune.runs.folder import RunFolder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("resume"))


def train(count, settings):
    return truetune.train(**settings) if count == 1 else train_on(count, **settings)


def cut_short(runs, result, step=1):
    """A copy of the run's folder, as a kill after that step's checkpoint would have left it."""
    folder = RunFolder(
        shutil.copytree(result.output_dir, runs.folder(), ignore=shutil.ignore_patterns("*.safetensors"))
    )
    for later in folder.checkpoints()[step:]:
        shutil.rmtree(later)
    state = folder.state()
    state.status = "running"
    folder.write_state(state)
    return {"output_dir": str(folder.path)}


def assert_resumed(found, whole):
    assert found.metrics[0]["seconds"] == whole.metrics[0]["seconds"] != found.metrics[1]["seconds"]
    assert found.metrics[1]["seconds"] != whole.metrics[1]["seconds"]


@pytest.mark.parametrize(
    ("count", "more"),
    [
        (1, {"optim": "muon"}),
        (1, {"optim": "adamw_8bit"}),
        (1, {"optim": "sgd"}),
        (2, FSDP),
        (2, TENSOR | LORA),
        (2, 3),
    ],
    ids=["muon", "8-bit", "sgd", "fsdp", "tensor-lora", "zero-3"],
)
def test_the_same_layout_resumes_to_the_same_bits(runs, count, more):
    if more in (3, {"optim": "adamw_8bit"}):
        pytest.importorskip("deepspeed" if more == 3 else "bitsandbytes")
    settings = runs.settings("wide", "sft", save_steps=1, **runs.zero(3) if more == 3 else more)
    whole = train(count, settings)
    resumed = train(count, settings | cut_short(runs, whole))
    assert_resumed(resumed, whole)
    torch.testing.assert_close(saved_weights(resumed), saved_weights(whole), rtol=0, atol=0)


def test_a_run_passes_from_layout_to_layout(runs):
    settings = runs.settings("gpt2", "sft", save_steps=1, batch_size=2, optim="muon")
    whole = latest = truetune.train(**settings)
    for step, (count, layout) in enumerate([(4, FSDP | TENSOR), (2, PIPELINE), (2, CONTEXT), (1, {})], 1):
        latest = train(count, settings | layout | cut_short(runs, latest, step))
        assert_resumed(latest, whole)
        assert_same_run(latest, whole)


def test_deepspeed_and_the_other_layouts_refuse_each_others_checkpoints(runs):
    pytest.importorskip("deepspeed")
    settings = runs.settings("llama", "sft", save_steps=1)
    saved = cut_short(runs, train(2, settings | runs.zero(1)))
    with pytest.raises(truetune.InputError, match="DeepSpeed's format"):
        train(1, settings | saved)
    with pytest.raises(truetune.InputError, match="ZeRO stage 1 on 2 processes"):
        train(2, settings | saved | runs.zero(2))


@pytest.mark.cuda
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("more", [{}, {"optim": "muon"}, LORA | {"load_in_4bit": True}], ids=["full", "muon", "qlora"])
def test_fsdp_and_its_checkpoints_on_one_gpu(runs, monkeypatch, offload, more):
    if more:
        pytest.importorskip("bitsandbytes")
    settings = runs.settings("wide", "sft", device="cuda", nproc=1, save_steps=1, **more)
    alone = truetune.train(**settings)
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "0"}.items():
        monkeypatch.setenv(name, value)
    sharded = truetune.train(**settings | FSDP | {"fsdp_cpu_offload": offload} | cut_short(runs, alone))
    assert_resumed(sharded, alone)
    assert_same_run(sharded, alone, Tolerance(2e-3, 0.02))
    assert_same_run(truetune.train(**settings | cut_short(runs, sharded, 2)), alone, Tolerance(2e-3, 0.02))


def _train_with_no_room(settings):
    full = psutil.virtual_memory()._replace(available=0)
    with mock.patch("truetune.distributed.engines.exchange.psutil", virtual_memory=lambda: full):
        return truetune.train(**settings)


def test_a_result_too_large_for_memory_is_gathered_on_disk(runs):
    gathered = on_workers(2, _train_with_no_room, runs.settings("llama", "sft", **FSDP))[0]
    assert_same_run(gathered, truetune.train(**runs.settings("llama", "sft")))
    assert not list(gathered.output_dir.glob(".partial*"))
