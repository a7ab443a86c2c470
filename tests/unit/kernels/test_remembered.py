"""A start-up check is skipped only where the same one has passed."""

import shutil

import pytest

import truetune
from tests.helpers.notices import said_notices
from tests.helpers.tiny import save_model
from truetune.distributed.engines import plan
from truetune.kernels import remembered, startup_check
from truetune.kernels.fast_path import FastPath
from truetune.kernels.probe import Probe

SETTINGS = {"lora_r": 2, "precision": "fp32", "max_length": 64, "micro_batch_tokens": 64}


@pytest.fixture
def start(tmp_path, tiny_llama, monkeypatch):
    """Starts a Trainer on a copy of the model. Gives its plan, and whether the check ran."""
    shutil.copytree(tiny_llama, tmp_path / "model")
    monkeypatch.setattr(plan, "_REMEMBERED_FROM_WEIGHTS", 0)
    passes, run = [], Probe.run
    monkeypatch.setattr(Probe, "run", lambda *arguments: passes.append(1) or run(*arguments))

    def started(**changes):
        passes.clear()
        trainer = truetune.Trainer(**SETTINGS | {"model": tmp_path / "model"} | changes)
        return trainer.engine.scorer.plan, bool(passes)

    return started


@pytest.mark.parametrize(("family", "sizes"), [("gemma2", {"final_logit_softcapping": 5.0}), ("mixtral", {})])
def test_a_second_start_gets_the_same_plan_and_notices_with_no_pass(start, tmp_path, family, sizes):
    model = save_model(tmp_path / family, family, **sizes)
    with said_notices() as first_notices:
        first, first_checked = start(model=model)
    with said_notices() as second_notices:
        second, second_checked = start(model=model)
    assert (first_checked, second_checked) == (True, False)
    assert first == second and first_notices == second_notices
    assert first.transform.cap or first.balance


def test_other_settings_and_larger_passes_are_checked(start):
    start()
    assert not start(max_length=32)[1]
    for change in {"max_length": 96}, {"precision": "bf16"}, {"lora_r": 4}, {"gradient_checkpointing": True}:
        assert start(**change)[1], change


def test_other_weights_code_and_machines_are_checked(start, tmp_path, monkeypatch):
    start()
    weights = tmp_path / "model" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert start()[1] and not start()[1]

    monkeypatch.setattr(remembered, "_PACKAGE", tmp_path)
    for source in "one", "two":
        (tmp_path / "kernel.c").write_text(source)
        assert start()[1]
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "ALL")
    assert start()[1]


def test_a_check_that_left_something_out_is_made_again(start, monkeypatch):
    monkeypatch.setattr(startup_check, "fast_paths_for", lambda *_: [FastPath.kernel("broken", attention=None)])
    for _ in range(2):
        chosen, checked = start()
        assert checked and chosen.fast_paths == ()


def test_a_damaged_record_is_no_record(start):
    start()
    for record in (truetune.files.cache_dir() / "checks").iterdir():
        record.write_text("{")
    assert start()[1]
