"""The real tracker libraries, offline."""

import json
import sys

import pytest
from tiny import sft_rows, step_lines, write_jsonl

import truetune
from truetune import console
from truetune.run.folder import RunFolder
from truetune.run.trackers import open_trackers
from truetune.settings import Settings


@pytest.fixture
def settings(tiny_llama, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", sft_rows(4))
    return {"model": tiny_llama, "data": data, "eval_data": data, "output_dir": tmp_path / "run", "max_steps": 3}


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def scalars(run, tag):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return [
        (event.step, event.value) for event in reader.EventAccumulator(str(run / "tensorboard")).Reload().Scalars(tag)
    ]


def wandb_history(file):
    """A .wandb file is a header and then records, each after a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, lines = file.read_bytes(), 7, []
    assert len(data) < 32768  # one block, so no record is split
    while at < len(data):
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        items, at = Record.FromString(data[at + 7 : end]).history.item, end
        if items:
            lines.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
    return lines


def attempts(folder, tracker):
    """A run that is killed after step 3, and resumed from its checkpoint at step 1."""
    with console.recorded_notices() as notices:
        for steps, loss in (((1, 2, 3), 1.0), ((2, 3, 4), 2.0)):
            with open_trackers(Settings(report_to=(tracker,)), RunFolder(folder)) as trackers:
                for step in steps:
                    trackers.log({"step": step, "loss": loss})
    assert not notices


def test_tensorboard_gets_what_metrics_jsonl_has(settings):
    pytest.importorskip("tensorboard")
    truetune.train(**settings, report_to="tensorboard")
    run = settings["output_dir"]
    assert scalars(run, "train/loss") == [(line["step"], pytest.approx(line["loss"])) for line in step_lines(run)]
    evaluations = [line for line in RunFolder(run).metrics() if "eval_loss" in line]
    assert scalars(run, "eval/loss") == [(line["step"], pytest.approx(line["eval_loss"])) for line in evaluations]


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    pytest.importorskip("tensorboard")
    attempts(tmp_path, "tensorboard")
    assert scalars(tmp_path, "train/loss") == [(1, 1.0), (2, 2.0), (3, 2.0), (4, 2.0)]


def test_a_resumed_run_continues_its_wandb_run(wandb, tmp_path):
    attempts(tmp_path, "wandb")
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(tmp_path / 'wandb' / 'run-id').read_text()}.wandb"}
    logged = [(line["step"], line["train/loss"]) for file in files for line in wandb_history(file)]
    assert logged == [(1, 1.0), (2, 1.0), (3, 1.0), (2, 2.0), (3, 2.0), (4, 2.0)]


def test_a_failing_tracker_never_stops_training(settings, monkeypatch):
    pytest.importorskip("tensorboard")
    monkeypatch.setitem(sys.modules, "wandb", None)  # not installed
    settings["output_dir"].mkdir()
    (settings["output_dir"] / "tensorboard").write_text("a file, where its folder should be")
    with console.recorded_notices() as notices:
        truetune.train(**settings, report_to=["wandb", "tensorboard"])
    assert len(step_lines(settings["output_dir"])) == 3
    assert [notice.split()[0] for notice in notices if " is off " in notice] == ["wandb", "tensorboard"]
