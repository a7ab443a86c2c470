"""OpenAI's fine-tuning jobs."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tests.helpers.judges import scored
from tests.helpers.notices import said_notices
from tests.unit.config.dialects.checks import assert_has
from truetune.cli.main import main
from truetune.errors import InputError
from truetune.settings import build_settings

JOB = {"model": "gpt-4.1-mini-2025-04-14", "training_file": "file-abc", "seed": 7}


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def job(keys, **flags):
        Path("job.json").write_text(json.dumps(JOB | keys, indent="\t"))
        with said_notices() as job.said:
            return build_settings("job.json", **flags)

    return job


def test_a_finished_job_as_the_openai_package_writes_it(job):
    from openai.types.fine_tuning import FineTuningJob

    used = {"n_epochs": 3, "batch_size": 4, "learning_rate_multiplier": 1.8}
    finished = FineTuningJob(
        **JOB,
        id="ftjob-1",
        object="fine_tuning.job",
        created_at=1,
        organization_id="org-1",
        result_files=["file-r"],
        status="succeeded",
        hyperparameters=used,
        method={"type": "supervised", "supervised": {"hyperparameters": used}},
        integrations=[{"type": "wandb", "wandb": {"project": "mine"}}],
    )
    Path("file-abc.jsonl").touch()
    settings = job(finished.to_dict(exclude_unset=False))
    assert_has(settings, objective="sft", num_train_epochs=3, batch_size=4, seed=7, model=None, learning_rate=None)
    assert settings.data[0].path == "file-abc.jsonl"
    said = "\n".join(job.said)
    assert "are not public" in said and "learning_rate_multiplier" in said and "WANDB_PROJECT to mine" in said


def test_dpo_with_flags_for_what_the_job_cannot_name(job):
    method = {"type": "dpo", "dpo": {"hyperparameters": {"beta": 0.3, "n_epochs": "auto"}}}
    settings = job({"method": method, "validation_file": "file-v"}, model="a/b", data="pairs.jsonl")
    assert_has(settings, objective="dpo", beta=0.3, model="a/b", eval_data=())
    assert any("no file file-v here" in line for line in job.said)


def test_a_reinforcement_job_converts_to_a_run_that_finds_its_grader(job, capsys):
    grader = {"type": "string_check", "input": "{{sample.output_text}}", "reference": "{{item.a}}", "operation": "eq"}
    tuning = {"grader": grader, "hyperparameters": {"eval_interval": 5, "reasoning_effort": "low"}}
    job({"method": {"type": "reinforcement", "reinforcement": tuning}})
    assert main(["convert", "job.json", "--model", "a/b", "--eval_fraction", "0.1"]) == 0
    converted = yaml.safe_load(capsys.readouterr().out)
    assert (converted["objective"], converted["eval_steps"]) == ("grpo", 5)
    assert scored(converted["reward_funcs"], ["1", "2"], {"a": 2})[0] == [0, 1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": {"type": "ppo"}}, "its type is 'ppo'"),
        ({"method": {"type": "reinforcement"}}, "needs a grader"),
        ({"hyperparameters": {"n_epoch": 2}}, "hyperparameters.n_epoch"),
        ({"method": "dpo"}, "method cannot be"),
    ],
)
def test_a_wrong_job_is_refused(job, keys, message):
    with pytest.raises(InputError, match=message):
        job(keys)


WORDS = st.sampled_from("model training_file method type dpo reinforcement grader graders hyperparameters beta".split())
VALUES = st.recursive(WORDS | st.integers(-1, 2), lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner))


@hypothesis_settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.sampled_from(["model", "training_file", "method", "hyperparameters", "integrations"]), VALUES)
def test_any_job_gives_settings_or_an_input_error(job, key, value):
    with suppress(InputError):
        assert job({key: value}).seed == 7
