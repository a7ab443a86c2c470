"""Group relative policy optimization: Shao et al., 2024, with the losses of DAPO, Dr. GRPO, CISPO and GSPO."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

from truetune.core.fields import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, setting
from truetune.objectives.interfaces import FrozenSpec, Inputs, Loss, Passes, StepSources, Totals
from truetune.objectives.objective import BestMetric, Objective

if TYPE_CHECKING:
    from torch import Tensor

    from truetune.core.batch import Batch
    from truetune.core.head import Head, LastLayer
    from truetune.core.step import StepBatch, StepSource
    from truetune.core.tree import Tree

_STD_FLOOR = 1e-4
MOST_CORRECTION = 3.0  # of a token that another engine, or older weights, sampled


@dataclass(frozen=True, kw_only=True)
class GRPO(Objective):
    """An example is one rollout, with the columns `advantage`, `weight` and `sampled`, its sampler's log-probs.

    `old` has the log-probs before the batch's first update, and `reference` those of the reference model.
    """

    loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = setting(
        "dapo", "GRPO: the loss, as TRL names it. DPO's names, such as `sigmoid` and `ipo`, choose that objective."
    )
    epsilon: NonNegativeFloat = setting(0.2, "GRPO: how far below 1 a ratio is clipped.")
    epsilon_high: PositiveFloat | None = setting(
        None, "GRPO: how far above 1 a ratio is clipped. For `cispo`, the ratio's cap.", shown="`epsilon`"
    )
    beta: NonNegativeFloat = setting(0.0, "GRPO: weight of the KL term.")
    ref_model: str | None = setting(None, "The reference model.", shown="the model at the start")
    scale_rewards: Literal["group", "batch", "none"] = setting(
        "group", "GRPO: whose standard deviation divides an advantage."
    )
    importance_sampling_level: Literal["token", "sequence"] = setting(
        "token", "GRPO: a ratio for each token, or for each completion, as in GSPO."
    )
    num_iterations: PositiveInt = setting(1, "GRPO: steps on each batch of rollouts.")
    mask_truncated_completions: bool = setting(False, "GRPO: leave cut completions out of the loss.")
    max_resample_times: NonNegativeInt = setting(
        0, "GRPO: rounds of fresh prompts in place of groups with equal rewards."
    )
    max_staleness: NonNegativeInt | None = setting(
        None,
        "GRPO: how many updates old a rollout's weights may be. Above 0, later batches run while one trains.",
        shown="0; one batch with vLLM",
        free=True,
    )
    num_generations: int = 8
    max_completion_length: int = 512
    temperature: float = 1.0
    vllm_server_base_url: tuple[str, ...] = ()

    name = "grpo"
    title = "reinforcement learning (GRPO)"
    lesson = "The model will answer each prompt several times, and learn from its better answers."
    goal = "To earn rewards (GRPO)"
    legend = "These are the prompts. It learns from the answers that it writes to them."
    learns_from_rewards = True
    frozen_setting = "ref_model"
    rows = ("prompts",)
    learning_rates = (1e-6, 1e-5)

    @property
    def upper_clip(self) -> float:
        if self.epsilon_high is None:
            return self.epsilon
        return self.epsilon_high

    @property
    def tempered_head(self) -> "Head | None":
        """Gives log-probs at the temperature that the completions were sampled at."""
        if self.temperature == 1:
            return None
        return partial(_tempered, self.temperature)

    @property
    def frozen(self) -> FrozenSpec | None:
        if not self.beta:
            return None
        return FrozenSpec("reference", self.frozen_setting, self.ref_model, stored=False)

    @property
    def best_metric(self) -> BestMetric:
        return BestMetric("eval_reward", higher_is_better=True)

    def training_steps(self, sources: StepSources) -> "StepSource":
        return sources.rollouts()

    def evaluation_steps(self, sources: StepSources) -> None:
        """Prompts alone have no loss. The run's rewards evaluate them."""

    def advantages(self, groups: Sequence[Sequence[float | None]]) -> list[list[float]]:
        """Return each completion's. One with no reward is no part of its group's baseline, and has no advantage."""
        everything = [reward for group in groups for reward in group if reward is not None]
        batch_spread = statistics.stdev(everything) if len(everything) > 1 else 0.0
        return [self._group_advantages(group, batch_spread) for group in groups]

    def _group_advantages(self, group: Sequence[float | None], batch_spread: float) -> list[float]:
        if has_zero_variance(group):
            return [0.0] * len(group)
        scored = [reward for reward in group if reward is not None]
        mean = statistics.mean(scored)
        if self.scale_rewards == "group":
            scale = statistics.stdev(scored) + _STD_FLOOR
        elif self.scale_rewards == "batch":
            scale = batch_spread + _STD_FLOOR
        else:
            scale = 1.0
        return [0.0 if reward is None else (reward - mean) / scale for reward in group]

    def token_weights(self, lengths: Sequence[int]) -> list[float]:
        """Return what each of a step's completions' tokens weigh in the loss, given their unmasked lengths."""
        if self.loss_type == "grpo":
            return [1 / (len(lengths) * max(length, 1)) for length in lengths]
        if self.loss_type == "dr_grpo":
            total = len(lengths) * self.max_completion_length
        else:
            total = sum(lengths)
        return [1 / max(total, 1)] * len(lengths)

    def count(self, tree: "Tree") -> int:
        return tree.target_count

    def head(self, step: "StepBatch", passes: Passes) -> "Head | None":
        return self.tempered_head

    def prepare(self, step: "StepBatch", passes: Passes, totals: Totals) -> dict[str, "Tensor"]:
        """Return each completion's values for the loss.

        The Trainer divides by the tokens that get a pass, but the weights are shares of the loss already.
        """
        return {"count": step.each(sum(map(self.count, step.trees)))}

    def loss(self, log_probs: "Tensor", inputs: Inputs) -> Loss:
        old = inputs.get("old", log_probs.detach())
        log_ratio = log_probs - old
        if self.importance_sampling_level == "sequence":
            ratio = inputs.by_token(inputs.sums(log_ratio)[:, 0] / inputs.lengths[:, 0]).exp()
        else:
            ratio = log_ratio.exp()
        losses, clipped = self._clipped_losses(ratio, inputs["advantage"], log_probs)
        gap = old - inputs["sampled"]
        metrics = {"clip_ratio": clipped.sum(), "logprob_gap": gap.abs().sum()}
        if self.vllm_server_base_url or self.max_staleness:
            losses = losses * gap.exp().clamp(max=MOST_CORRECTION)
            metrics["capped_corrections"] = (gap.exp() > MOST_CORRECTION).sum()
        if self.beta:
            behind = inputs["reference"] - log_probs
            kl = (behind.exp() - behind - 1) * log_ratio.exp()  # the ratio makes its gradient unbiased
            losses = losses + self.beta * kl
            metrics["kl"] = kl.sum()
        return Loss((losses * inputs["weight"]).sum() * inputs.examples["count"][0], metrics)

    def _clipped_losses(self, ratio: "Tensor", advantage: "Tensor", log_probs: "Tensor") -> tuple["Tensor", "Tensor"]:
        """Return each token's loss, and whether its ratio was clipped."""
        if self.loss_type == "cispo":
            capped = ratio.detach().clamp(max=self.upper_clip)
            return -capped * advantage * log_probs, (ratio > capped) & (advantage > 0)
        free = ratio * advantage
        held = ratio.clamp(1 - self.epsilon, 1 + self.upper_clip) * advantage
        return -free.minimum(held), held < free


def has_zero_variance(rewards: Sequence[float | None]) -> bool:
    """Return whether a group's rewards are all equal, so that it teaches nothing."""
    return len({reward for reward in rewards if reward is not None}) < 2


def _tempered(temperature: float, hidden: "Tensor", layer: "LastLayer", batch: "Batch") -> "Tensor":
    return layer.target_log_probs(hidden, batch, temperature)
