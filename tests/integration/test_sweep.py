"""`truetune sweep`, on tiny runs."""

import json

import pytest
import torch

import truetune
from tests.helpers.tiny import sft_rows, write_jsonl
from truetune import api
from truetune.cli.main import main
from truetune.config import build_config
from truetune.sweeps import search
from truetune.sweeps.places import places_for
from truetune.sweeps.record import SweepRecord, Trial
from truetune.sweeps.space import read_space

RATES = {"learning_rate": [1e-2, 5e-3, 2e-3, 1e-6, 1e-7]}


@pytest.fixture
def settings(tiny_llama, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", sft_rows(28))
    return {"model": tiny_llama, "data": data, "eval_fraction": 12, "batch_size": 4, "output_dir": tmp_path / "sweep"}


def test_it_prunes_resumes_and_names_the_best_run(settings, monkeypatch):
    def in_order(record, seed):
        return {"learning_rate": RATES["learning_rate"][len(record.trials)]}

    def train_until_the_third(config, callbacks):
        trained.append(config.output.output_dir[-1])
        if trained == ["1", "2", "3"]:
            raise truetune.Interrupted("Stopped.")
        return train(config, callbacks=callbacks)

    trained = []
    train = api.train
    monkeypatch.setattr(search, "next_settings", in_order)
    monkeypatch.setattr(api, "train", train_until_the_third)
    with pytest.raises(truetune.Interrupted):
        truetune.sweep(over=RATES, trials=4, **settings)
    result = truetune.sweep(over=RATES, trials=4, **settings)
    assert trained == ["1", "2", "3", "3", "4"]
    assert [trial.status for trial in result.trials] == ["finished"] * 3 + ["pruned"]
    assert json.loads((result.output_dir / "trial-4" / "state.json").read_text())["last_step"] == 1
    assert (result.best.name, result.settings, result.metric) == ("trial-1", {"learning_rate": 1e-2}, "eval_loss")
    assert truetune.evaluate(result.best)["eval_loss"] == pytest.approx(result.value, rel=1e-5)

    low, high = truetune.compare(result.output_dir / "trial-2", result.best)["metrics"]["loss"]["interval"]
    assert (
        result.conclusion[2].startswith("It is really worse") and f"{low:+.3g} to {high:+.3g}" in result.conclusion[2]
    )
    report = (result.output_dir / "report.html").read_text()
    assert report.count('r="4.5"') == 4 and "The best is trial-1" in report
    with pytest.raises(truetune.InputError, match="differs in its settings"):
        truetune.sweep(over=RATES, trials=5, **settings | {"batch_size": 2})


def test_the_command_goes_on_after_a_trial_that_fails(settings, capsys):
    flags = [f"--{name}={value}" for name, value in settings.items()]
    assert main(["sweep", "--over", "lr=1e-3,1e38", "lora_r=2,4", "--max_steps", "2", "--trials", "9", *flags]) == 0
    said = capsys.readouterr()
    assert "learning_rate=0.001" in said.out and "2 failed" in said.out and "every choice has been tried" in said.err


def test_labels_are_ranked_by_accuracy_and_then_by_the_loss(settings, monkeypatch):
    rows = [{"text": row["prompt"], "label": "ab"[at % 2]} for at, row in enumerate(sft_rows(28))]
    monkeypatch.setattr(search, "next_settings", lambda record, _: {"learning_rate": [1e-7, 1e-6][len(record.trials)]})
    result = truetune.sweep(over=RATES, trials=2, max_steps=1, **settings | {"data": rows})
    assert result.trials[0].value == result.trials[1].value
    assert (result.metric, result.best.name) == ("eval_accuracy", "trial-2")
    assert "trial-2: Unclear whether it differs from the starting model in accuracy" in result.conclusion[-2]


@pytest.mark.on_request
def test_a_sweep_in_object_storage_goes_on_from_another_machine(settings, tmp_path, monkeypatch):
    settings = settings | {"output_dir": (tmp_path / "bucket" / "sweep").as_uri(), "max_steps": 2}
    first = truetune.sweep(over=RATES, trials=1, **settings)
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "another"))
    second = truetune.sweep(over=RATES, trials=2, **settings)
    assert second.trials[0] == first.trials[0] and "interval" in second.conclusion[2]
    assert "runner-up" in (tmp_path / "bucket" / "sweep" / "report.html").read_text()


@pytest.mark.on_request
def test_trials_run_side_by_side_as_they_do_alone(settings, tmp_path):
    together = truetune.sweep(over=RATES, trials=2, parallel=2, **settings)
    alone = truetune.train(**settings | {"output_dir": tmp_path / "alone"}, **together.settings)
    assert together.value == pytest.approx(alone.eval["eval_loss"], rel=1e-5)
    assert "Verdict:" in (together.output_dir / "trial-2.log").read_text()


def test_the_search_closes_in_on_the_best_value():
    record = SweepRecord("", read_space(["lr=1e-6..1", "lora_r=2..64"], build_config()), "eval_loss")
    for number in range(1, 21):
        values = search.next_settings(record, seed=0)
        distance = abs(torch.tensor(values["learning_rate"]).log10().item() + 4)
        record.trials.append(Trial(number, values, "finished", distance))
    assert all(type(trial.settings["lora_r"]) is int for trial in record.trials)
    assert record.ranked()[0].value < 0.2 and sorted(trial.value for trial in record.trials[10:])[5] < 1


@pytest.mark.parametrize(
    ("layout", "trials", "gpus"),
    [
        ({}, 12, ["4", "5", "6", "7"]),
        ({}, 2, ["45", "67"]),
        ({"nproc": 2, "fsdp": True}, 12, ["45", "67"]),
        ({"tensor_parallel_size": 2}, 12, ["45", "67"]),
        ({"fsdp": True}, 12, ["4567"]),
    ],
)
def test_every_gpu_is_used(layout, trials, gpus, monkeypatch):
    config = build_config(**layout)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert ["".join(place.gpus) for place in places_for(config, None, trials)] == gpus


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"over": "learning_rat=1,2"}, "Did you mean learning_rate"),
        ({"over": "lr=1e-3..1e-5"}, "lower end first"),
        ({"over": "lora_r=8"}, "one value"),
        ({"over": "lora_r=8,many"}, "lora_r"),
        ({"over": "lr"}, "gives no values"),
        ({"over": "lr=1,2 learning_rate=3,4"}, "twice"),
        ({"over": RATES, "eval_fraction": 0}, "held-out rows"),
        ({"over": "seed=1,2"}, "which rows are held out"),
        ({"over": RATES, "trials": 0}, "1 or more"),
    ],
)
def test_bad_input_is_refused_before_any_trial(settings, more, said):
    with pytest.raises(truetune.InputError, match=said):
        truetune.sweep(**settings | more)
    assert not settings["output_dir"].exists()
