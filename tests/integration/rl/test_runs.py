"""A GRPO run is the same on any layout, and after a resume."""

import os
import signal

import pytest
import torch

import truetune
from tests.helpers.rollouts import PROMPTS, SMALL, divisible, patchy, rollouts, weights
from tests.helpers.tiny import step_lines
from tests.helpers.workers import train_on
from truetune.cli.main import main
from truetune.inference.decoders.continuous import ContinuousDecoder
from truetune.notices import recorded_notices
from truetune.planning.memory import spare_bytes
from truetune.runs.rollout_log import RolloutLog
from truetune.training.passes import PassRunner

pytest_plugins = ["tests.helpers.rollouts"]

RUN = SMALL | {"data": PROMPTS, "reward_funcs": [divisible, patchy], "shuffle": True, "lora_r": 4, "beta": 0.1}
RUN |= {"max_steps": 4, "num_iterations": 2, "learning_rate": 0.3, "eval_fraction": 0.25}


def lines(run):
    return [{name: value for name, value in line.items() if name != "seconds"} for line in step_lines(run)]


@pytest.fixture(scope="module")
def whole(policy, tmp_path_factory):
    return truetune.train(model=policy, output_dir=tmp_path_factory.mktemp("whole"), **RUN)


@pytest.mark.parametrize("layout", [{"micro_batch_tokens": 20}, {"fsdp": True}], ids=["ddp", "fsdp"])
def test_two_ranks_equal_one(whole, policy, tmp_path, layout):
    result = train_on(2, model=policy, output_dir=tmp_path, **RUN | layout)
    assert rollouts(tmp_path) == rollouts(whole.output_dir) and result.eval == whole.eval
    assert lines(tmp_path) == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in lines(whole.output_dir)]
    torch.testing.assert_close(weights(tmp_path), weights(whole.output_dir), rtol=0, atol=1e-5)


def test_a_run_resumes_exactly_within_a_batch_and_between_two(whole, policy, tmp_path):
    def stop_after(step):
        return lambda line: line["step"] == step and os.kill(os.getpid(), signal.SIGTERM)

    def fail_after(step):
        return lambda line: 1 / (line["step"] - step)

    with pytest.raises(truetune.Interrupted):
        truetune.train(model=policy, output_dir=tmp_path, callbacks=stop_after(1), **RUN)
    with pytest.raises(truetune.Interrupted):
        truetune.train(tmp_path / "run.yaml", callbacks=stop_after(2))
    with pytest.raises(ZeroDivisionError):  # step 3's rollouts are logged, and no checkpoint has them
        truetune.train(tmp_path / "run.yaml", callbacks=fail_after(3))
    assert main(["train", str(tmp_path / "run.yaml")]) == 0
    assert rollouts(tmp_path) == rollouts(whole.output_dir) and lines(tmp_path) == lines(whole.output_dir)
    torch.testing.assert_close(weights(tmp_path), weights(whole.output_dir), rtol=0, atol=0)


def test_a_kept_sampler_changes_no_rollout_and_gives_way_when_memory_runs_out(policy, tmp_path, monkeypatch):
    settings = SMALL | {"model": policy, "data": PROMPTS, "reward_funcs": divisible, "max_steps": 3}
    truetune.train(**settings, output_dir=tmp_path / "plain")
    built, by_step = [], []
    make, backward = ContinuousDecoder.__init__, PassRunner.backward

    def short_of_memory(self, call, number, *others):
        by_step.append(len(built))
        if len(by_step) == 2:
            raise torch.OutOfMemoryError
        return backward(self, call, number, *others)

    def keep(trainer):  # as on a GPU
        trainer.sampler.keep_between_steps(spare_bytes(trainer.setup, trainer.world))

    monkeypatch.setattr(ContinuousDecoder, "__init__", lambda *arguments: built.append(1) or make(*arguments))
    monkeypatch.setattr(PassRunner, "backward", short_of_memory)
    monkeypatch.setattr("truetune.training.rollouts.keep_sampler_between_steps", keep)
    with recorded_notices() as notices:
        truetune.train(**settings, output_dir=tmp_path / "kept")
    assert by_step == [2, 2, 2, 3]  # the check's, one for two steps, and one after it gave way
    codes = {each.code for each in notices}
    assert "sampler_rebuilt" in codes and "out_of_memory" not in codes
    assert rollouts(tmp_path / "kept") == rollouts(tmp_path / "plain")


def test_a_changed_global_pattern_is_named_on_resume(policy, tmp_path):
    source = "import re\nVOWEL = re.compile('[aeiou]')\n"
    source += "def vowels(completions): return [len(VOWEL.findall(each)) for each in completions]"
    file = tmp_path / "mine.py"
    settings = SMALL | {
        "model": policy,
        "data": PROMPTS,
        "output_dir": tmp_path / "run",
        "reward_funcs": f"{file}:vowels",
    }
    for steps, text in enumerate([source, f"# A comment.\n{source}", source.replace("aeiou", "xyz")], 1):
        file.write_text(text)
        with recorded_notices() as notices:
            truetune.train(**settings | {"max_steps": steps})
        assert ("code_values_changed" in {each.code for each in notices}) == (steps == 3)


def test_other_code_does_not_pass_for_the_same_run(policy, tmp_path):
    settings = SMALL | {"model": policy, "data": PROMPTS, "output_dir": tmp_path, "optim": "adamw", "save_steps": 1}
    truetune.train(**settings, reward_funcs=lambda prompts: [1] * len(prompts))  # a checkpoint before any update
    with pytest.raises(truetune.InputError, match="the code of lambda has changed"):
        truetune.train(**settings, reward_funcs=lambda prompts: [2] * len(prompts))


def test_another_closed_over_number_is_named(policy, tmp_path):
    def reward(most):
        return lambda completion_ids: [min(len(ids), most) for ids in completion_ids]

    settings = SMALL | {"model": policy, "data": PROMPTS, "output_dir": tmp_path}
    truetune.train(**settings | {"max_steps": 1}, reward_funcs=reward(3))
    assert truetune.train(**settings | {"max_steps": 2}, reward_funcs=reward(4)).steps == 2
    assert "A value that lambda reads from outside its code has changed" in (tmp_path / "state.json").read_text()


def test_a_folder_opens_without_running_the_code_that_it_names(policy, tmp_path):
    file, run = tmp_path / "mine.py", tmp_path / "run"
    file.write_text("def length(completion_ids): return list(map(len, completion_ids))")
    settings = SMALL | {"model": policy, "data": PROMPTS, "output_dir": run, "save_steps": 1, "temperature": 2}
    truetune.train(**settings, reward_funcs=f"{file}:length")
    file.write_text("raise AssertionError")
    with pytest.raises(truetune.InputError, match="not run unasked"):
        truetune.evaluate(run)
    found = truetune.evaluate(run / "checkpoints/step-1", reward_funcs=divisible)
    expected = truetune.evaluate(model=run, data=PROMPTS, reward_funcs=divisible, max_completion_length=12)
    assert found == {name.replace("eval_", "train_"): value for name, value in expected.items()}  # it held none out


def test_fresh_prompts_replace_groups_with_equal_rewards(policy, tmp_path):
    def some(completion_ids, modulus):
        return [sum(ids) * (by == 2) for ids, by in zip(completion_ids, modulus, strict=True)]

    truetune.train(model=policy, data=PROMPTS, output_dir=tmp_path, reward_funcs=some, max_resample_times=9, **SMALL)
    logged, (line,) = rollouts(tmp_path), step_lines(tmp_path)
    trained = [each for each in logged if each["advantage"]]
    assert len({each["row"] for each in trained}) == 3 and len({each["row"] for each in logged}) == len(logged) / 4
    assert line["trained_tokens"] == sum(len(each["completion_ids"]) for each in trained)
    assert line["resampled_groups"] == len(logged) / 4 - 3 and line["zero_variance_groups"] == pytest.approx(2 / 3)
    assert line["reward"] == pytest.approx(sum(each["reward"] for each in logged if each["row"] <= 3) / 12)


def test_the_log_keeps_its_size_in_whole_steps(tmp_path):
    log = RolloutLog(tmp_path)
    for step in range(1, 30):
        log.append([{"step": step, "completion": "a" * 100}] * 3, megabytes=0.002)
        steps = [line["step"] for line in rollouts(tmp_path)]
        assert log.path.stat().st_size <= 2000 and steps == sorted([*range(steps[0], step + 1)] * 3)
    with log.path.open("a") as file:
        file.write('{"step": 30, "compl')  # as a kill leaves it
    assert [line["step"] for line in log.latest()] == [29] * 3
    log.rewind(28)
    assert rollouts(tmp_path)[-1]["step"] == 28


def test_the_report_charts_rewards_and_shows_rollouts(whole):
    page = (whole.output_dir / "report.html").read_text()
    assert page.index("<figcaption>Reward<") < page.index("Reward: patchy") < page.index("<figcaption>Loss")
    rewards = [line["reward"] for line in rollouts(whole.output_dir) if line["step"] == 3]
    assert (
        f"Best of step 3: reward {max(rewards):.4g}" in page and f"Worst of step 3: reward {min(rewards):.4g}" in page
    )
