"""Checkpoints: exact on the same layout, and readable on any other."""

import errno
import os
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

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
    assert_same_updates,
    first_weights,
    saved_weights,
)
from tests.helpers.workers import on_workers, train_on
from tests.integration.test_saves import at_stage
from truetune.model.weights import checksums, tensor_files
from truetune.runs import checkpoint_writer
from truetune.runs.folder import RunFolder
from truetune.storage import objects

pytestmark = pytest.mark.usefixtures("few_general_prompts")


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


def test_a_run_passes_between_deepspeeds_stages_and_the_other_layouts(runs):
    pytest.importorskip("deepspeed")
    settings = runs.settings("llama", "sft", save_steps=1, batch_size=2)
    whole = latest = truetune.train(**settings)
    offloaded = runs.zero(3, offload_optimizer={"device": "cpu"})
    for step, (count, layout) in enumerate([(2, runs.zero(1)), (2, offloaded), (2, runs.zero(2)), (1, {})], 1):
        latest = train(count, settings | layout | cut_short(runs, latest, step))
        assert_resumed(latest, whole)
        assert_same_run(latest, whole)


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


def _train_in_small_files(settings, cache=None, fails=None):
    """Return the names of the result's files that this rank wrote. With `cache`, each rank is a machine of its own."""
    rank = int(os.environ["RANK"])
    if cache:
        os.environ["TRUETUNE_CACHE"] = f"{cache}-{rank}"
    written = []
    write_tensors = tensor_files.write_tensors

    def recorded(file, *arguments):
        if fails == rank:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(file.name)
        return write_tensors(file, *arguments)

    with mock.patch.multiple(tensor_files, SHARD_BYTES=30_000, write_tensors=recorded):
        truetune.train(**settings)
    return written


def assert_same_model(folder, result):
    loaded = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert_same_updates(
        {name: loaded[name] for name in saved_weights(result)}, saved_weights(result), first_weights(result), 1e-3
    )
    checksums.verify(folder)
    assert not list(Path(folder).rglob(".partial*"))


@pytest.mark.parametrize("layout", [FSDP, pytest.param({}, marks=pytest.mark.on_request)], ids=["fsdp", "ddp"])
def test_each_rank_writes_its_share_of_the_result(runs, layout):
    frozen = {"trainable_parameters": ["mlp"]}
    settings = runs.settings("llama", "sft", **layout, **frozen)
    first, second = on_workers(2, _train_in_small_files, settings)
    names = sorted(file.name for file in Path(settings["output_dir"]).glob("*.safetensors"))
    assert (first, second) == (names[::2], names[1::2]) and second
    assert_same_model(settings["output_dir"], runs.alone("llama", "sft", **frozen))


def test_a_full_disk_under_another_ranks_share_of_the_result(runs):
    settings = runs.settings("llama", "sft", **FSDP)
    for error in on_workers(2, _train_in_small_files, settings, None, 1):
        assert "No space left" in str(error)
    folder = RunFolder(settings["output_dir"])
    assert not folder.has_result() and folder.checkpoint_steps() == [3]


def _lose_the_second_machine(settings, cache, stage, kills):
    def strike():
        while not Path(settings["output_dir"].removeprefix("file://"), "checkpoints/step-1/progress.json").exists():
            time.sleep(0.01)
        if kills:
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.ENOSPC, "No space left on device")

    if os.environ["RANK"] == "1":
        at_stage(pytest.MonkeyPatch(), stage(), strike)
    return _train_in_small_files(settings, cache)


def _writing():
    return checkpoint_writer, "write_blocks", "step-2/rank-1.tensors"


def _sending():
    return objects, "upload", "step-2/rank-1.tensors"


@pytest.mark.parametrize(
    ("stage", "kills"),
    [(_sending, True), *(pytest.param(_writing, kills, marks=pytest.mark.on_request) for kills in (True, False))],
)
def test_machines_with_no_shared_disk_lose_one_in_a_save_and_resume_on_others(runs, stage, kills):
    store = runs.folder()
    settings = runs.settings("llama", "sft", save_steps=1, output_dir=f"file://{store}", **FSDP)
    error, _ = on_workers(2, _lose_the_second_machine, settings, runs.folder(), stage, kills)
    assert isinstance(error, truetune.RunError)
    assert [file.parent.name for file in store.glob("checkpoints/*/progress.json")] == ["step-1"]
    cache = runs.folder()
    assert on_workers(2, _train_in_small_files, settings, cache)[1] == []
    assert_same_model(store, runs.alone("llama", "sft"))
