"""What was trained on a run's result stays right when that run is extended."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import truetune
from tests.helpers.tiny import pair_rows, sft_rows, write_jsonl
from truetune.errors import InputError
from truetune.notices import recorded_notices

QUICK = {"precision": "fp32", "fast_paths": False, "batch_size": 2, "learning_rate": 0.01, "sample_max_new_tokens": 1}


@torch.no_grad()
def logits(folder):
    kind = AutoPeftModelForCausalLM if Path(folder, "adapter_config.json").exists() else AutoModelForCausalLM
    return kind.from_pretrained(folder).eval()(torch.arange(3, 384, 13)[None]).logits


def train(model, folder, **settings):
    return truetune.train(model=model, data="rows.jsonl", output_dir=folder, **{"max_steps": 2} | QUICK | settings)


@pytest.fixture(autouse=True)
def first(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("rows.jsonl", sft_rows(6))
    train(tiny_llama, "runs/first")


def test_adapters_stay_right_wherever_they_are():
    train("runs/first", "runs/adapter", lora_r=2)
    trainer = truetune.Trainer(model="runs/first", lora_r=2, **QUICK)
    trainer.forward_backward(sft_rows(2))
    trainer.optim_step()
    adapters = ["runs/adapter", shutil.copytree("runs/adapter", "far/copy"), trainer.save("far/own-loop")]
    assert Path("runs/first/model.safetensors").samefile("runs/first/results/step-2/model.safetensors")
    before = {folder: logits(folder) for folder in [*adapters, "runs/first"]}

    truetune.train("runs/first/run.yaml", max_steps=4)
    assert (logits("runs/first") - before["runs/first"]).abs().max() > 1e-2
    assert torch.equal(logits("runs/first/results/step-2"), before["runs/first"])
    train("runs/first", "runs/adapter", lora_r=2)  # the same command finds it finished, and leaves it right
    for folder in adapters:
        assert torch.equal(logits(folder), before[folder])
    torch.testing.assert_close(logits(truetune.export("far/copy", "out").path), before["runs/adapter"])


@pytest.mark.parametrize("method", [{}, {"lora_r": 2}], ids=["full", "lora"])
def test_a_run_that_began_on_the_earlier_result_goes_on_from_it(method):
    constant = method | {"lr_scheduler_type": "constant", "warmup_steps": 0}
    train("runs/first", "runs/whole", max_steps=3, **constant)
    train("runs/first", "runs/second", max_steps=1, **constant)
    truetune.train("runs/first/run.yaml", max_steps=4)
    with recorded_notices() as notices:
        train("runs/first", "runs/second", max_steps=3, **constant)
    assert "earlier_result_used" in {notice.code for notice in notices}
    assert torch.equal(logits("runs/second"), logits("runs/whole"))


def test_an_adapter_that_names_the_run_itself_follows_its_base(monkeypatch):
    """As one does that an earlier release made, or that was made where files cannot be linked."""

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    train("runs/first", "runs/adapter", lora_r=2)
    config = Path("runs/adapter/adapter_config.json")
    assert Path(json.loads(config.read_text())["base_model_name_or_path"]).samefile("runs/first")
    before = logits("runs/adapter")
    truetune.train("runs/first/run.yaml", max_steps=4)
    assert torch.equal(logits("runs/adapter"), before)
    with recorded_notices() as notices:
        torch.testing.assert_close(logits(truetune.export("runs/adapter", "out").path), before)
    assert not notices


def test_a_moved_run_stands_for_the_result_that_an_adapter_was_trained_on():
    train("runs/first", "runs/adapter", lora_r=2)
    before = logits("runs/adapter")
    truetune.train("runs/first/run.yaml", max_steps=4)
    shutil.move("runs/first", "moved")
    for index, source in enumerate(["runs/adapter", "runs/adapter/checkpoints/step-2"]):
        torch.testing.assert_close(logits(truetune.export(source, f"out-{index}", model="moved").path), before)


def _move_the_tree(runs):
    return Path(shutil.move(runs, "elsewhere"))


def _rename_what_was_built_on(runs):
    (runs / "old").mkdir()
    (runs / "first").rename(runs / "old/sft")
    (runs / "adapter").rename(runs / "renamed")
    return runs


@pytest.mark.parametrize("move", [_move_the_tree, _rename_what_was_built_on])
def test_runs_find_the_runs_that_they_started_from(tiny_llama, move):
    train(tiny_llama, "runs/another", seed=1)  # of the same shapes, and met first
    train("runs/first", "runs/adapter", lora_r=2)
    pairs = write_jsonl("pairs.jsonl", pair_rows(4))
    more = {"data": pairs, "eval_data": pairs, "lora_r": 2, "max_steps": 1, "save_steps": 1}
    truetune.train(model="runs/adapter", output_dir="runs/dpo", **more | QUICK)
    figures, before = truetune.evaluate("runs/dpo"), logits("runs/dpo")

    run = move(Path("runs")) / "dpo"
    with recorded_notices() as notices:
        assert truetune.evaluate(run) == figures
    assert "base_moved" in {notice.code for notice in notices}
    torch.testing.assert_close(logits(truetune.export(run / "checkpoints/step-1", "out").path), before)
    truetune.train(run / "run.yaml")  # as the notice advises
    assert torch.equal(logits(run), before)
    assert truetune.train(run / "run.yaml", max_steps=2).steps == 2


def test_another_run_in_the_place_of_a_base_that_is_gone_is_not_taken_for_it(tiny_llama):
    train("runs/first", "runs/adapter", lora_r=2)
    train(tiny_llama, "runs/another", seed=1)
    shutil.rmtree("runs/first")
    with pytest.raises(InputError, match="does not exist"):
        truetune.evaluate("runs/adapter")


def test_preferences_are_judged_against_the_result_that_the_run_began_on():
    pairs = write_jsonl("pairs.jsonl", pair_rows(4))
    truetune.train(model="runs/first", data=pairs, output_dir="runs/dpo", max_steps=1, **QUICK)
    before = truetune.evaluate("runs/dpo")
    truetune.train("runs/first/run.yaml", max_steps=4)
    assert truetune.evaluate("runs/dpo") == before


def test_an_earlier_result_is_evaluated_as_its_run_was():
    before = truetune.evaluate("runs/first")
    truetune.train("runs/first/run.yaml", max_steps=4)
    assert truetune.evaluate("runs/first/results/step-2") == before


def test_the_export_of_a_checkpoint_has_its_own_card():
    train("runs/first", "runs/adapter", lora_r=2, system_prompt="be quick", save_steps=1, save_total_limit=2)
    card = (truetune.export("runs/adapter/checkpoints/step-1", "out").path / "README.md").read_text()
    assert "be quick" in card
    assert "| steps | 1 |" in card


def test_a_student_is_judged_against_the_teacher_that_it_had(tiny_llama):
    train(tiny_llama, "runs/student", teacher_model="runs/first")
    before = truetune.evaluate("runs/student")
    truetune.train("runs/first/run.yaml", max_steps=4)
    assert truetune.evaluate("runs/student") == before
    shutil.rmtree("runs/first/results")
    with pytest.raises(InputError, match=r"teacher_model of .* is not as it was"):
        truetune.evaluate("runs/student")
