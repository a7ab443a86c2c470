"""What the public functions take from a run's folder, and what they leave."""

import json
import shutil

import pytest
import yaml

import truetune
from tests.helpers.tiny import sft_rows, write_jsonl
from truetune import InputError
from truetune.cli.main import main
from truetune.notices import recorded_notices


@pytest.fixture(scope="module")
def run(tiny_llama, tmp_path_factory):
    """A finished run with a checkpoint and no held-out rows."""
    folder = tmp_path_factory.mktemp("api")
    data = write_jsonl(folder / "rows.jsonl", sft_rows(4))
    return truetune.train(model=tiny_llama, data=data, lora_r=2, max_steps=1, output_dir=folder / "run").output_dir


def test_training_rows_are_named_as_such(run, capsys):
    assert main(["eval", str(run)]) == 0
    shown = capsys.readouterr()
    found = json.loads(shown.out)
    assert "train_loss" in found and not any(name.startswith("eval") for name in found)
    assert "the rows that the run trains on" in shown.err

    with recorded_notices() as said:  # rows that the caller names keep the names that programs read
        named = truetune.evaluate(model=run, data=run.parent / "rows.jsonl")
    assert named["eval_loss"] == pytest.approx(found["train_loss"], rel=1e-3)
    assert "scores_training_rows" in [notice.code for notice in said]


def test_other_rows_are_not(run):
    with recorded_notices() as said:
        assert "eval_loss" in truetune.evaluate(run, data=sft_rows(6)[4:])
    assert "scores_training_rows" not in [notice.code for notice in said]


@pytest.fixture
def foreign(run, tmp_path):
    """A copy of the run whose settings name code, which leaves the file `ran` beside the run."""
    folder = shutil.copytree(run, tmp_path / "foreign")
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()\ndef score(completions): return [0] * len(completions)\n"
    (folder / "code.py").write_text(code)
    stored = yaml.safe_load((folder / "run.yaml").read_text())
    stored |= {"reward_funcs": [f"{folder / 'code.py'}:score"], "trust_remote_code": True, "eval_fraction": 0.5}
    (folder / "run.yaml").write_text(yaml.safe_dump(stored | {"max_completion_length": 2}))
    return folder


@pytest.mark.parametrize(
    ("command", "target"),
    [("evaluate", ""), ("evaluate", "checkpoints/step-1"), ("inspect", "run.yaml"), ("plan", "run.yaml")],
)
def test_code_that_a_run_names_is_not_run_unasked(foreign, command, target):
    with pytest.raises(InputError, match="not run unasked"):
        getattr(truetune, command)(foreign / target)
    assert not (foreign.parent / "ran").exists()


def test_a_run_that_stands_for_a_model_runs_none_of_its_code(foreign, tmp_path):
    checkpoint = foreign / "checkpoints/step-1"
    truetune.generate(foreign / "run.yaml", model=checkpoint)
    truetune.train(model=foreign, data=sft_rows(2), lora_r=2, max_steps=1, output_dir=tmp_path / "next")
    truetune.export(checkpoint, to=tmp_path / "merged")
    assert main(["chat", str(foreign), "--prompt", "a", "--max_new_tokens", "1"]) == 0
    assert not (tmp_path / "ran").exists()


def test_it_runs_when_asked(foreign):
    assert truetune.evaluate(foreign, trust_remote_code=True)["eval_reward"] == 0
    assert (foreign.parent / "ran").exists()
