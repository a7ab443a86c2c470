"""A run as the input of another command, and a run whose surroundings change between starts."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import truetune
from tests.helpers.tiny import pair_rows, save_model, sft_rows, write_jsonl
from tests.integration.test_resume import assert_same_bits, on_call
from truetune.cli.main import main
from truetune.distributed.engines.engine import Engine
from truetune.settings import build_settings, dump_settings

QUICK = {"batch_size": 4, "learning_rate": 1e-2, "precision": "fp32", "sample_max_new_tokens": 1}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("rows.jsonl", sft_rows(8))
    write_jsonl("held.jsonl", sft_rows(3, seed=1))
    write_jsonl("pairs.jsonl", pair_rows(8))


def evaluated(capsys, command):
    assert main(["eval", *command.split()]) == 0
    return json.loads(capsys.readouterr().out)


def stopped(monkeypatch, **settings):
    on_call(monkeypatch, Engine, "update", 1, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(truetune.Interrupted):
        truetune.train(**settings)


def test_a_training_file_serves_eval_with_another_model_or_data(tiny_llama, capsys):
    settings = build_settings(model=tiny_llama, from_scratch=True, data="rows.jsonl", eval_data="held.jsonl", **QUICK)
    Path("job.yaml").write_text(dump_settings(build_settings(settings, output_dir="run", max_steps=4)))
    logged = truetune.train("job.yaml").eval
    assert evaluated(capsys, "job.yaml --model run") == pytest.approx(logged | {"step": 0})
    assert evaluated(capsys, "job.yaml --model run --data rows.jsonl")["eval_examples"] == 8
    assert truetune.train("job.yaml", num_train_epochs=0, output_dir="none").steps == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"data": "rows.jsonl", "lora_r": 4, "model_config": {"hidden_act": "relu"}},
        {"data": "pairs.jsonl", "objective": "simpo", "simpo_gamma": 0.1},
        {"data": "pairs.jsonl", "beta": 0.5, "lora_r": 4},
    ],
    ids=str,
)
def test_eval_gives_the_metrics_that_the_run_logged(tiny_llama, capsys, settings):
    data = settings["data"]
    logged = truetune.train(model=tiny_llama, eval_data=data, output_dir="run", **settings, **QUICK).eval | {"step": 0}
    assert evaluated(capsys, f"--model run --data {data}") == pytest.approx(logged, rel=1e-5, abs=1e-5)
    unchanged = truetune.train(model="run", data=data, num_train_epochs=0, output_dir="again")
    assert unchanged.eval == pytest.approx(logged, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("adapter", [{}, {"lora_r": 4}], ids=str)
def test_a_checkpoint_stands_for_a_model(tiny_llama, capsys, adapter):
    settings = {"data": "rows.jsonl", "eval_data": "held.jsonl", "eval_steps": 1, "save_steps": 1, **adapter}
    first = truetune.train(model=tiny_llama, output_dir="run", **settings, **QUICK).metrics[1]
    assert main("export run/checkpoints/step-1 --to early".split()) == 0
    capsys.readouterr()
    for model in ("run/checkpoints/step-1", "early"):
        assert evaluated(capsys, f"--model {model} --data held.jsonl") == pytest.approx(first | {"step": 0}, rel=1e-4)


def test_other_starting_weights_are_refused(monkeypatch):
    settings = {"model": save_model("base"), "data": "rows.jsonl", "lora_r": 4, "output_dir": "run", **QUICK}
    stopped(monkeypatch, **settings)
    save_model("base", seed=1)
    with pytest.raises(truetune.InputError, match=r"weights .* have changed"):
        truetune.train(**settings)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("torn")])
def test_a_moved_run_resumes_even_without_its_reference(tiny_llama, monkeypatch, damage):
    settings = {"model": tiny_llama, "data": "pairs.jsonl", "num_train_epochs": 2, **QUICK}
    stopped(monkeypatch, output_dir="old", **settings)
    shutil.move("old", "new")
    damage(Path("new/reference/values-000000.safetensors"))
    truetune.train("new/run.yaml")
    assert not Path("old").exists()
    assert_same_bits("new", truetune.train(output_dir="unbroken", **settings).output_dir)


def test_a_linked_file_and_a_run_inside_the_data_folder(tiny_llama, monkeypatch):
    Path("data").mkdir()
    Path("rows.jsonl").rename("blob")
    Path("data/rows.jsonl").symlink_to("../blob")
    assert truetune.inspect(model=tiny_llama, data="data/rows.jsonl").summary.rows == 8
    settings = {"model": tiny_llama, "data": "data", "output_dir": "data/run", **QUICK}
    stopped(monkeypatch, **settings)
    assert truetune.train(**settings).steps == 2


def test_the_card_has_the_saved_models_evaluation(tiny_llama):
    unlike = [{"prompt": "cat", "completion": "QZ#!%&*"}]
    settings = {"eval_data": unlike, "eval_steps": 1, "max_steps": 6, "load_best_model_at_end": True}
    result = truetune.train(model=tiny_llama, data="rows.jsonl", output_dir="run", **settings, **QUICK)
    assert result.eval["step"] < 6
    assert f"{result.eval['eval_loss']:.4g}" in Path("run/README.md").read_text()


def test_rotation_spares_a_checkpoint_that_is_used_as_a_model(tiny_llama, monkeypatch):
    settings = {"model": tiny_llama, "data": "rows.jsonl", "output_dir": "run", "save_steps": 1, "save_total_limit": 1}
    Path("raw").mkdir()  # the name of a template, too
    stopped(monkeypatch, **settings, **QUICK, chat_template="raw")
    truetune.train(model="run/checkpoints/step-1", data="rows.jsonl", lora_r=2, output_dir="adapter", **QUICK)
    truetune.train("run/run.yaml")
    assert truetune.evaluate(model="adapter", data="held.jsonl")["eval_examples"] == 3
