"""The store of a frozen model's values, and the runs that load one."""

import math

import pytest
import torch

import truetune
from tests.helpers.tiny import pair_rows, save_model, step_lines
from truetune.core.step import StepBatch, TreeList
from truetune.distributed.world import World
from truetune.notices import recorded_notices
from truetune.training.frozen import store
from truetune.training.frozen.store import ValueStore

ALONE = World(torch.device("cpu"))
STEPS = [
    StepBatch(TreeList((), ()), indices, name)
    for name, indices in [("train", [4, 0]), ("train", [9, 2, 1]), ("eval_a/b", [0, 1])]
]


def values_of(step):
    """Example 0 has no rows, as one that was dropped."""
    return [torch.full((index, 3), len(step.name) + index / 10) for index in step.indices]


def filled(folder, origin="one"):
    values = ValueStore(ALONE, folder, origin)
    for step in STEPS:
        values.add(step, values_of(step))
        values.flush()
    return values


def reopened(folder, origin="one"):
    values = ValueStore(ALONE, folder, origin)
    values.open(STEPS, resuming=True)
    return values


@pytest.mark.parametrize("in_memory", [0, 1 << 20], ids=["from-files", "from-memory"])
def test_values_come_back_in_any_grouping(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(store, "_IN_MEMORY_BYTES", in_memory)
    regrouped = StepBatch(TreeList((), ()), [1, 4, 9], "train")
    for values in (filled(tmp_path), reopened(tmp_path)):
        for step in [*STEPS, regrouped]:
            assert values.holds(step)
            found = [values.get(step, place) for place in range(len(step.indices))]
            torch.testing.assert_close(found, values_of(step), rtol=0, atol=0)
        assert not values.holds(StepBatch(TreeList((), ()), [4, 3], "train"))
        assert not values.holds(StepBatch(TreeList((), ()), [10], "train"))


def test_only_a_damaged_file_is_computed_again(tmp_path):
    filled(tmp_path)
    file = sorted(tmp_path.iterdir())[1]
    file.write_bytes(file.read_bytes()[:-1] + b"\x00")
    with recorded_notices() as said:
        values = reopened(tmp_path)
    assert [values.holds(step) for step in STEPS] == [True, False, True]
    assert [record.code for record in said] == ["frozen_values_damaged"]


def test_another_origins_files_go_and_the_users_stay(tmp_path):
    filled(tmp_path)
    (tmp_path / "model.safetensors").write_text("the user keeps a model in a folder of this name")
    values = reopened(tmp_path, origin="two")
    assert not any(map(values.holds, STEPS))
    assert [file.name for file in tmp_path.iterdir()] == ["model.safetensors"]


def test_a_new_run_does_not_use_the_reference_that_another_model_left(tiny_llama, tmp_path):
    settings = {"data": pair_rows(4), "batch_size": 2, "max_steps": 3, "learning_rate": 0, "precision": "fp32"}
    truetune.train(model=save_model(tmp_path / "other", seed=1), output_dir=tmp_path / "first", **settings)
    (tmp_path / "second").mkdir()
    (tmp_path / "first/reference").rename(tmp_path / "second/reference")
    truetune.train(model=tiny_llama, output_dir=tmp_path / "second", **settings)
    assert [line["loss"] for line in step_lines(tmp_path / "second")] == pytest.approx([math.log(2)] * 3, abs=1e-5)


@pytest.mark.parametrize("named", [False, True], ids=["own-copy", "ref_model"])
def test_settings_for_training_do_not_reach_the_frozen_model(tiny_llama, named):
    settings = {"checkpointed_layers": 1, "trainable_layers": 1, "neftune_noise_alpha": 5, "precision": "fp32"}
    trainer = truetune.Trainer(model=tiny_llama, ref_model=tiny_llama if named else None, **settings)
    for _ in range(2):
        assert trainer.forward_backward(pair_rows(2))["loss"] == pytest.approx(math.log(2), abs=1e-5)
        trainer.optim_step(learning_rate=0)
