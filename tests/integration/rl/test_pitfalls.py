"""Faults that have been reported against other trainers. Those of tools and servers are beside their own tests."""

import math
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import truetune
from tests.helpers.oracle import assert_step_matches, load, log_prob
from tests.helpers.rollouts import PROMPTS, SMALL, divisible, rollouts, scripted, sequence, weights
from tests.helpers.tiny import save_model, step_lines, write_jsonl
from truetune.data.prompts import PromptRow
from truetune.data.schemas.rows import Document
from truetune.inference.sampling import Drawn
from truetune.model.scorer import Scorer
from truetune.rl.rewards.functions import RewardFunction
from truetune.rl.rewards.scoring import Answer, Rewards
from truetune.runs.folder import RunFolder

pytest_plugins = ["tests.helpers.rollouts"]


def given(*rewards):
    return lambda completions, **_: list(rewards)


def train(model, run, reward, **settings):
    return truetune.train(
        **{"model": model, "data": PROMPTS, "output_dir": run, "reward_funcs": reward} | SMALL | settings
    )


def notices(run):
    return " ".join(map(str, RunFolder(run).state().notices))


def test_a_loss_of_zero_has_a_gradient_and_progress_shows_the_reward(tiny_llama, tmp_path, capsys):
    train(tiny_llama, tmp_path, given(1, 0), batch_size=1, num_generations=2, max_completion_length=3)
    (line,) = step_lines(tmp_path)
    assert [len(each["completion_ids"]) for each in rollouts(tmp_path)] == [3, 3]
    assert line["loss"] == pytest.approx(0, abs=1e-7) and line["grad_norm"] > 0.1
    assert "step 1/1  reward 0.5" in capsys.readouterr().err


def test_equal_rewards_cost_no_pass_and_the_run_says_so(policy, tmp_path, monkeypatch):
    forward, passes = Scorer.forward, []
    monkeypatch.setattr(
        Scorer,
        "forward",
        lambda self, batch, *a, **k: passes.append(batch.request.step) or forward(self, batch, *a, **k),
    )
    train(policy, tmp_path, given(3, 3, 5, 5), batch_size=2, num_generations=2, optim="adamw", weight_decay=0.1)
    (line,) = step_lines(tmp_path)
    assert (line["grad_norm"], line["trained_tokens"], line["zero_variance_groups"], line["reward"]) == (0, 0, 1, 4)
    assert passes and not any(passes)  # the start-up check's alone
    torch.testing.assert_close(weights(tmp_path), weights(policy), rtol=0, atol=0)
    assert "no spread" in notices(tmp_path) and "no training pass" in notices(tmp_path)


def test_none_is_no_part_of_the_baseline(policy, tmp_path):
    train(policy, tmp_path, given(1, None, 0), batch_size=1, num_generations=3, scale_rewards="none")
    assert [(line["reward"], line["advantage"]) for line in rollouts(tmp_path)] == [(1, 0.5), (None, 0), (0, -0.5)]
    assert step_lines(tmp_path)[0]["reward"] == 0.5


def _raises():
    raise KeyError("gone")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: [math.nan], r"judge returned nan, .* on \S*rows.jsonl line 5\.$"),
        (lambda: [], r"judge returned 8 rewards for 12 completions on \S*rows.jsonl line 4; \S*rows.jsonl line 5"),
        (_raises, r"judge raised KeyError: 'gone' \(test_pitfalls.py line \d+\) on \S*rows.jsonl line 5\.$"),
        (lambda: time.sleep(60), "judge took more than reward_timeout, 0.3 seconds, on "),
    ],
)
def test_a_faulty_reward_is_named_with_its_row_and_the_checkpoint_stands(policy, tmp_path, fault, message):
    def judge(completion_ids, id, **_):
        return [
            value
            for ids, row in zip(completion_ids, id, strict=True)
            for value in (fault() if row == 5 else [len(ids)])
        ]

    data = write_jsonl(tmp_path / "rows.jsonl", [row | {"id": at} for at, row in enumerate(PROMPTS, 1)])
    run, settings = tmp_path / "run", {"data": data, "max_steps": 2, "save_steps": 1}
    with pytest.raises(truetune.RunError, match=message):
        train(policy, run, judge, reward_timeout=0.3, **settings)
    assert (run / "checkpoints/step-1").is_dir()

    def judge(completion_ids, **_):  # mended
        return list(map(len, completion_ids))

    assert train(policy, run, judge, **settings).steps == 2
    assert "code of judge has changed" in notices(run)


@pytest.mark.parametrize("returned", [{0.0, 1.0}, b"ab", {0: 1, 1: 0}, [[1], [0]], ["1", "0"], 1.0])
def test_anything_but_a_number_for_each_completion_in_order_is_refused(returned):
    row = PromptRow(1, "row 1", [5], Document("cat"), None, {})
    rewards = Rewards([RewardFunction("mine", lambda: returned)], [row], 60)
    with pytest.raises(truetune.RunError, match="mine returned"):
        rewards.score([Answer(row, "cat", "", [], None, "")] * 2, None)


def test_a_cap_that_cuts_the_answers_is_named_before_the_first_update(tiny_llama, tmp_path, capsys):
    train(tiny_llama, tmp_path, divisible, max_completion_length=2)
    before = capsys.readouterr().err.partition("step 1/1")[0]
    assert "12 of the first 12 completions are cut at max_completion_length 2" in before
    assert "No completion reached a stop token (<|im_end|>)" in before


def test_the_templates_end_of_turn_finishes_a_completion(tmp_path, monkeypatch):
    model = save_model(tmp_path / "base", chat=False)  # its end token is <|endoftext|>
    monkeypatch.setattr("truetune.inference.sampler.draw", lambda logits, rows: [Drawn(2, -1.0, 1.0)] * len(rows))
    train(model, tmp_path / "run", given(1, 0), batch_size=1, num_generations=2, chat_template="chatml")
    assert [(line["completion_ids"], line["finished"]) for line in rollouts(tmp_path / "run")] == [([2], True)] * 2
    assert step_lines(tmp_path / "run")[0]["truncated"] == 0


def test_masked_tokens_are_not_in_the_denominator(policy, tmp_path, monkeypatch):
    scripted(monkeypatch, lambda prompt, index: [[7] * 9 + [2], [8] * 90][index])
    settings = {"batch_size": 1, "num_generations": 2, "max_completion_length": 90, "scale_rewards": "none"}
    train(policy, tmp_path, given(2, 0), mask_truncated_completions=True, **settings)
    model = load(policy)
    total = log_prob(model, sequence(rollouts(tmp_path)[0]))
    assert_step_matches(tmp_path, policy, -(10 + total - total.detach()) / 10, model)


@pytest.mark.parametrize("sampling", [{"temperature": 0.6}, {"top_p": 0.8}, {"top_k": 20, "temperature": 1.5}])
def test_the_same_weights_give_a_ratio_of_one(tmp_path, sampling):
    capped = save_model(tmp_path / "model", "gemma2", head_dim=8, final_logit_softcapping=1.0)
    train(capped, tmp_path / "run", divisible, num_iterations=2, max_steps=2, learning_rate=0, **sampling)
    for line in step_lines(tmp_path / "run"):
        assert line["grad_norm"] > 0 and line["clip_ratio"] == 0 and line["logprob_gap"] < 1e-5


def test_sampling_reads_the_new_weights_and_the_base_never_changes(policy, tmp_path):
    model, start = load(policy), load_file(f"{policy}/model.safetensors")
    train(model, tmp_path, divisible, lora_r=4, max_steps=3, beta=0.1, learning_rate=2)
    lines = step_lines(tmp_path)
    assert lines[0]["kl"] < 1e-8 and lines[-1]["kl"] > 1e-3  # so the old weights would show as a gap
    assert max(line["logprob_gap"] for line in lines) < 1e-5
    now = {name.replace(".base_layer", ""): weight for name, weight in model.state_dict().items()}
    assert all(torch.equal(now[name], weight) for name, weight in start.items())


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        made = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, made.numel() if isinstance(made, torch.Tensor) else 0)
        return made


@pytest.mark.parametrize("fast_paths", [True, False])
def test_no_tensor_holds_all_the_logits(tmp_path, monkeypatch, fast_paths):
    """At the real vocabulary, with fewer tokens: a chunk's size does not depend on their number."""
    model = save_model(tmp_path / "model", vocab_size=151_000, hidden_size=16, num_hidden_layers=1)
    scripted(monkeypatch, lambda prompt, index: [index + 5] * 199 + [2])
    step, largest = truetune.Trainer.train_step, Largest()

    def watched(*arguments):
        with largest:
            return step(*arguments)

    monkeypatch.setattr(truetune.Trainer, "train_step", watched)
    settings = {"batch_size": 1, "num_generations": 2, "max_completion_length": 200, "micro_batch_tokens": 4096}
    train(model, tmp_path / "run", given(1, 0), temperature=0.7, lora_r=2, fast_paths=fast_paths, **settings)
    assert step_lines(tmp_path / "run")[0]["trained_tokens"] == 400
    assert 0 < largest.elements < 200 * 151_000
