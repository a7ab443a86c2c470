"""Stops, kills, full disks and mix-ups: a run ends as an unbroken one would, or is refused untouched."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import truetune
from tests.helpers.tiny import pair_rows, sft_rows, step_lines, write_jsonl
from truetune.distributed.engines.engine import Engine
from truetune.model.scorer import Scorer
from truetune.runs import checkpoint_writer, resume
from truetune.runs.folder import RunFolder
from truetune.settings import build_settings, dump_settings
from truetune.training import worker


@pytest.fixture
def job(tiny_llama, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", sft_rows(14))
    sizes = {"batch_size": 4, "num_train_epochs": 2, "learning_rate": 1e-2, "sample_max_new_tokens": 1}
    return {"model": tiny_llama, "data": data, "output_dir": tmp_path / "run", **sizes}


def assert_same_bits(first, second):
    (file,) = Path(first).glob("*.safetensors")
    torch.testing.assert_close(load_file(file), load_file(Path(second, file.name)), rtol=0, atol=0)
    curves = [[line | {"seconds": 0} for line in RunFolder(run).metrics()] for run in (first, second)]
    assert curves[0] == curves[1]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def on_call(monkeypatch, owner, name, number, action):
    """Run `action` just before the `number`th call of a method."""
    original, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(None)
        if len(calls) == number:
            action(*arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)


def test_sigkill_then_the_same_command_ends_with_the_same_bits(job, tiny_gpt2, tmp_path):
    job |= {"model": tiny_gpt2, "num_train_epochs": 15, "save_steps": 3, "save_total_limit": 2}  # it has dropout
    (tmp_path / "job.yaml").write_text(dump_settings(build_settings(**job)))
    process = subprocess.Popen(
        [sys.executable, "-m", "truetune", "train", tmp_path / "job.yaml"], stderr=subprocess.PIPE
    )
    folder = RunFolder(job["output_dir"])
    while process.poll() is None and len(folder.metrics()) < 7:
        time.sleep(0.005)
    process.kill()
    process.communicate()
    assert 7 <= len(folder.metrics()) < 60
    assert truetune.train(tmp_path / "job.yaml").steps == 60
    assert_same_bits(folder.path, truetune.train(**job | {"output_dir": tmp_path / "unbroken"}).output_dir)


@pytest.mark.parametrize(
    ("number", "extra"),
    [(signal.SIGINT, {"eval_fraction": 0.15}), (signal.SIGTERM, {"data": pair_rows(14), "lora_r": 4})],
    ids=["sft", "dpo"],
)
def test_a_signal_midway_through_the_second_epoch_saves(job, tmp_path, monkeypatch, number, extra):
    job |= extra
    on_call(monkeypatch, Engine, "update", 5, lambda *_: os.kill(os.getpid(), number))
    with pytest.raises(truetune.Interrupted, match="after step 5"):
        truetune.train(**job)
    folder = RunFolder(job["output_dir"])
    assert (folder.state().status, folder.checkpoint_steps()[-1]) == ("stopped", 5)
    truetune.train(folder.path / "run.yaml")
    assert_same_bits(folder.path, truetune.train(**job | {"output_dir": tmp_path / "unbroken"}).output_dir)


def test_a_full_disk_during_a_save_leaves_the_last_checkpoint(job, tmp_path, monkeypatch):
    def fill_disk(file, blocks):
        file.write_text("of a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    job |= {"save_steps": 2, "save_total_limit": 1}
    on_call(monkeypatch, checkpoint_writer, "write_blocks", 2, fill_disk)
    with pytest.raises(truetune.RunError, match="No space left"):
        truetune.train(**job)
    checkpoints = job["output_dir"] / "checkpoints"
    assert os.listdir(checkpoints) == ["step-2"]  # noqa: PTH208

    (checkpoints / ".partial-step-4").mkdir()  # as a kill during a save leaves it
    with (job["output_dir"] / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    truetune.train(**job)
    assert os.listdir(checkpoints) == ["step-8"]  # noqa: PTH208
    assert_same_bits(job["output_dir"], truetune.train(**job | {"output_dir": tmp_path / "unbroken"}).output_dir)


def test_the_best_and_the_latest_survive_a_limit_of_one(job):
    other = [{"prompt": "cat", "completion": "QZ#!%&*"}]  # gets less likely as the model learns the rows
    result = truetune.train(**job, eval_data=other, eval_steps=1, save_steps=1, save_total_limit=1)
    best = min((line for line in result.metrics if "eval_loss" in line), key=lambda line: line["eval_loss"])["step"]
    assert best < 8
    assert RunFolder(result.output_dir).checkpoint_steps() == [best, 8]


def test_other_settings_or_data_are_refused_and_nothing_is_overwritten(job, capsys):
    truetune.train(**job)
    before = contents(job["output_dir"])
    with pytest.raises(truetune.InputError, match=r"learning_rate was 0\.01, and is now 0\.5"):
        truetune.train(**job | {"learning_rate": 0.5})
    assert truetune.train(**job, micro_batch_tokens=7).steps == 8
    assert "already finished" in capsys.readouterr().err
    write_jsonl(job["data"], sft_rows(14, seed=1))
    with pytest.raises(truetune.InputError, match="data's contents"):
        truetune.train(**job)
    assert contents(job["output_dir"]) == before


def test_a_folder_with_a_model_in_it_is_not_overwritten(job):
    before = contents(job["model"])
    with pytest.raises(truetune.InputError, match="would overwrite"):
        truetune.train(**job | {"output_dir": job["model"]})
    assert contents(job["model"]) == before


def test_a_second_run_into_one_folder_is_refused(job, monkeypatch):
    refusals = []

    def start_another(*_):
        assert RunFolder(job["output_dir"]).is_active()
        with pytest.raises(truetune.InputError, match="Another run") as refusal:
            truetune.train(**job)
        refusals.append(refusal)

    on_call(monkeypatch, Engine, "update", 2, start_another)
    assert truetune.train(**job).steps == 8
    assert len(refusals) == 1


def test_what_the_planner_chose_for_some_machines_is_not_kept_for_fewer(job, monkeypatch):
    def on_device(setup, world, choose=worker.on_device):
        setup = choose(setup, world)
        return replace(setup, config=setup.config.updated(fsdp_shard_size=1))

    monkeypatch.setattr(worker, "on_device", on_device)
    folder = RunFolder(truetune.train(**job, max_steps=1).output_dir)
    assert folder.config().layout.fsdp_shard_size is None
    given = folder.config().updated(micro_batch_tokens=None)
    assert resume.with_earlier_choices(given, folder, ranks=1).layout.micro_batch_tokens
    assert resume.with_earlier_choices(given, folder, ranks=2).layout.micro_batch_tokens is None


def test_a_newer_format_is_refused(job):
    state = truetune.train(**job | {"max_steps": 1}).output_dir / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    with pytest.raises(truetune.InputError, match="format version 99"):
        truetune.train(**job | {"max_steps": 1})


def test_a_step_that_is_not_finite_stops_the_run_and_names_its_rows(job, monkeypatch):
    def poison(engine, *_):
        next(engine.scorer.parameters()).grad[0, 0] = torch.inf

    on_call(monkeypatch, Engine, "gradient_norm", 3, poison)
    with pytest.raises(truetune.RunError, match=r"Step 3 is not finite.*rows\.jsonl \w+ 9;"):
        truetune.train(**job, save_steps=1, shuffle=False)
    folder = RunFolder(job["output_dir"])
    assert (folder.checkpoint_steps(), len(folder.metrics()), folder.state().status) == ([1, 2], 2, "failed")
    assert not list(folder.path.glob("*.safetensors"))


def test_running_out_of_memory_repeats_the_step_in_smaller_pieces(job, tmp_path, monkeypatch, capsys):
    job |= {"precision": "fp32", "batch_size": 14, "micro_batch_tokens": 250}
    expected = truetune.train(**job | {"output_dir": tmp_path / "roomy"})
    forward, seen = Scorer.forward, []

    def cramped(scorer, batch, **options):
        seen.append(scorer.training and batch.tokens)
        if scorer.training and sum(map(bool, seen)) > 1 and batch.tokens > 70:  # after some gradients are in
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(scorer, batch, **options)

    monkeypatch.setattr(Scorer, "forward", cramped)
    found = truetune.train(**job)
    assert "Out of memory: the step is done again" in capsys.readouterr().err
    for name in ("loss", "grad_norm"):
        curves = [[line[name] for line in step_lines(run.output_dir)] for run in (found, expected)]
        assert curves[0] == pytest.approx(curves[1], rel=1e-4)
