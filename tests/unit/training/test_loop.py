"""Steps of a number of tokens, longer runs, evaluation sets, and what else a run can be asked for."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import Adafactor

import truetune
from tests.helpers import oracle
from tests.helpers.tiny import pair_rows, sft_rows, step_lines
from truetune.data.order import TokenStepPlan


@pytest.fixture
def train(tiny_llama, tmp_path):
    usual = {"model": tiny_llama, "data": sft_rows(10), "precision": "fp32", "lr": 0.01, "sample_max_new_tokens": 1}
    return lambda name="run", **more: truetune.train(**usual | more, output_dir=tmp_path / name)


def weights(result):
    return load_file(next(result.output_dir.glob("*.safetensors")))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=40), st.integers(1, 60))
def test_each_step_is_as_full_as_whole_examples_allow(sizes, tokens):
    plan = TokenStepPlan(len(sizes), 1, shuffle=True, epochs=2, tokens=tokens, sizes=lambda _: np.array(sizes))
    steps = [plan.examples(step) for step in range(1, plan.total_steps + 1)]
    assert sorted(index for step in steps for index in step) == sorted([*range(len(sizes))] * 2)
    for number, step in enumerate(steps, 1):
        total = sum(sizes[index] for index in step)
        assert total <= tokens or len(step) == 1
        assert plan.ends_epoch(number) or total + sizes[steps[number][0]] > tokens


def test_batch_tokens_bounds_each_step(train, tiny_llama):
    result = train(data=pair_rows(12), batch_tokens=120, epochs=2)
    tokens = [line["tokens"] for line in step_lines(result.output_dir)]
    plan = truetune.plan(model=tiny_llama, data=pair_rows(12), batch_tokens=120, epochs=2)
    assert max(tokens) <= 120 < 2 * np.median(tokens) and plan.steps == len(tokens)
    assert sum(tokens) == 2 * truetune.inspect(model=tiny_llama, data=pair_rows(12)).summary.tokens


@pytest.mark.parametrize(
    "more", [{}, {"data": pair_rows(10), "lora_r": 2}, {"optim": "adafactor"}], ids=["sft", "dpo", "adafactor"]
)
def test_more_epochs_on_a_finished_run_equal_an_unbroken_one(train, capsys, more):
    more = more | {"batch_size": 4, "lr_scheduler_type": "constant"}
    train(**more)
    longer = train(**more, epochs=2)
    assert "extended from 3 to 6 steps" in capsys.readouterr().err
    torch.testing.assert_close(weights(longer), weights(train("unbroken", **more, epochs=2)), rtol=0, atol=1e-6)
    assert train(**more, epochs=2).metrics == longer.metrics
    with pytest.raises(truetune.InputError, match="num_train_epochs was 2"):
        train(**more)


def test_a_run_that_stopped_early_goes_on_only_with_more_patience(train):
    idle = {"eval_data": sft_rows(2, 1), "eval_steps": 1, "lr": 0, "batch_size": 2}
    assert train(**idle, early_stopping_patience=1).steps == 2
    with pytest.raises(truetune.InputError, match="Raise early_stopping_patience above 1"):
        train(**idle, early_stopping_patience=1, epochs=2)
    assert train(**idle, early_stopping_patience=3, epochs=2).steps == 4


def test_a_run_that_kept_no_checkpoint_names_the_way_to_go_on(train):
    train(save_steps=0)
    with pytest.raises(truetune.InputError, match="Start a new run from its weights"):
        train(save_steps=0, epochs=2)


def test_named_sets_the_start_and_shares_of_the_steps(train, tiny_llama):
    sets = {"short": sft_rows(2, 1), "long": sft_rows(5, 2)}
    result = train(eval_data=sets, eval_on_start=True, batch_size=1, eval_steps=0.5, save_steps=0.25)
    lines = [line for line in result.metrics if "eval_loss" in line]
    assert [line["step"] for line in lines] == [0, 5, 10] and result.settings.save_steps == 3
    model = oracle.load(tiny_llama)
    for name, rows in {
        "eval_short": sets["short"],
        "eval_long": sets["long"],
        "eval": sets["short"] + sets["long"],
    }.items():
        expected = oracle.sft_loss(model, oracle.sequences(tiny_llama, rows)).item()
        assert (lines[0][f"{name}_loss"], lines[0][f"{name}_examples"]) == (
            pytest.approx(expected, rel=1e-5),
            len(rows),
        )


def test_adafactor_is_transformers(train, tiny_llama):
    model, rows = oracle.load(tiny_llama), oracle.sequences(tiny_llama, sft_rows(10))
    optimizer = Adafactor(model.parameters(), lr=0.01, scale_parameter=False, relative_step=False)
    for _ in range(2):
        optimizer.zero_grad()
        oracle.sft_loss(model, rows).backward()
        optimizer.step()
    result = train(optim="adafactor", max_steps=2, max_grad_norm=0, lr_scheduler_type="constant")
    torch.testing.assert_close(oracle.load(result.output_dir).state_dict(), model.state_dict(), rtol=0, atol=1e-4)


def test_neftunes_noise_has_its_size_in_any_layout_and_is_for_training_only(tiny_llama):
    rows, losses = [{"input_ids": list(range(5, 5 + length))} for length in (50, 8)], []
    for layout in ({"packing": False}, {"micro_batch_tokens": 50}):
        trainer, seen = truetune.Trainer(model=tiny_llama, precision="fp32", neftune_noise_alpha=5, **layout), []
        trainer.model.model.layers[0].register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs[0][0]))
        losses.append(trainer.forward_backward(rows)["loss"])
    trainer.log_probs(rows)
    for noisy, clean in zip(seen[:2], seen[2:], strict=True):
        assert torch.equal(clean, trainer.model.model.embed_tokens.weight[5 : 5 + len(clean)])
        assert (noisy - clean).abs().max().item() == pytest.approx(5 / (len(clean) * 32) ** 0.5, rel=0.03)
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_mlflow_gets_one_run_over_two_starts(train, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_ALLOW_FILE_STORE", raising=False)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setattr("truetune.reporting.trackers.find_spec", lambda _: None)  # Optuna brings SQLAlchemy
    monkeypatch.chdir(tmp_path)
    from mlflow import MlflowClient

    train(report_to="mlflow")
    result, client = train(report_to="mlflow", epochs=2), MlflowClient((tmp_path / "mlruns").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("truetune").experiment_id])
    logged = client.get_metric_history(run.info.run_id, "train/loss")
    assert [(each.step, each.value) for each in logged] == [(line["step"], line["loss"]) for line in result.metrics]
    assert (run.info.status, run.data.params["learning_rate"]) == ("FINISHED", "0.01")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "other").as_uri())
    train(report_to="mlflow", epochs=3)
    assert len(MlflowClient().search_runs([MlflowClient().get_experiment_by_name("truetune").experiment_id])) == 1
