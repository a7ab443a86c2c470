"""GRPO's loss, gradient and metrics against TRL's GRPOTrainer, on the same rollouts."""

import pytest
import torch

import truetune
from tests.helpers.rollouts import PROMPTS, SMALL, divisible, patchy, rollouts, train_with_trl, weights
from tests.helpers.tiny import step_lines

pytest_plugins = ["tests.helpers.rollouts"]

# Later iterations move the ratios far enough from 1 to be clipped.
AGAIN = {"num_iterations": 2, "max_steps": 4, "learning_rate": 0.3}
CASES = [
    AGAIN | {"epsilon": 0.1, "epsilon_high": 0.15, "mask_truncated_completions": True, "micro_batch_tokens": 40},
    AGAIN | {"loss_type": "grpo", "beta": 0.2, "temperature": 0.7, "mask_truncated_completions": True},
    AGAIN | {"loss_type": "cispo", "epsilon_high": 1.1, "scale_rewards": "batch"},
    AGAIN | {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.01, "micro_batch_tokens": 1},
    {"loss_type": "dr_grpo", "scale_rewards": False, "reward_funcs": [patchy], "max_steps": 2},
    {"reward_funcs": [divisible, patchy], "reward_weights": [2.0, -0.5], "max_steps": 2},
]
SAME = {"loss": "loss", "grad_norm": "grad_norm", "kl": "kl", "reward": "reward", "reward_std": "reward_std"}
SAME |= {"completion_length": "completions/mean_length", "truncated": "completions/clipped_ratio"}
SAME |= {"rewards/divisible": "rewards/divisible/mean", "rewards/patchy": "rewards/patchy/mean"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES, ids=lambda case: ",".join(name for name in case if name not in AGAIN))
def test_each_loss_equals_trls(policy, tmp_path, case):
    case, run = {"reward_funcs": [divisible]} | case, tmp_path / "ours"
    truetune.train(model=policy, data=PROMPTS, output_dir=run, **SMALL | case)
    model, theirs = train_with_trl(policy, run, tmp_path / "trl", **case)
    for ours, line in zip(step_lines(run), theirs, strict=True):
        compared = {name: other for name, other in SAME.items() if other in line}
        assert {name: ours[name] for name in compared} == pytest.approx(
            {name: line[other] for name, other in compared.items()}, rel=1e-3, abs=1e-5
        )
    if "num_iterations" in case:
        assert step_lines(run)[1]["clip_ratio"] > 0
    if not case.get("mask_truncated_completions"):  # TRL leaves masked tokens out
        assert step_lines(run)[0]["entropy"] == pytest.approx(theirs[0]["entropy"], rel=1e-4)
    assert {line["finished"] for line in rollouts(run)} == {True, False}
    for name, weight in weights(run).items():
        torch.testing.assert_close(weight, model.state_dict()[name], rtol=0, atol=5e-5)
