"""What the losses on preference pairs share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetune.core.fields import NonNegativeFloat, PositiveFloat, setting
from truetune.objectives.objective import Inputs, Loss, Objective, Passes

if TYPE_CHECKING:
    from torch import Tensor

    from truetune.core.step import StepBatch

BETA = "Strength of a preference loss."


@dataclass(frozen=True, kw_only=True)
class Preference(Objective):
    beta: PositiveFloat = setting(0.1, BETA)
    compares = True


@dataclass(frozen=True, kw_only=True)
class WithReference(Objective):
    ref_model: str | None = setting(None, "The reference model.", shown="the model at the start")

    def reference_views(self, step: "StepBatch") -> list["StepBatch"]:
        return [step]

    def prepare(self, step: "StepBatch", passes: Passes) -> dict[str, "Tensor"]:
        reference = passes.reference_log_probs(step)
        return super().prepare(step, passes) | ({} if reference is None else {"reference": reference})

    def log_ratios(self, sums: "Tensor", inputs: Inputs) -> "Tensor":
        return sums - inputs.examples.get("reference", sums.detach())


class Pairwise(Preference):
    lesson = "The model will learn to prefer the chosen answers to the rejected ones."
    rows = ("preference pairs",)

    def prepare(self, step: "StepBatch", passes: Passes) -> dict[str, "Tensor"]:
        chosen = sum(len(path.targets) for tree in step.trees for path in tree.paths if not path.branch)
        mean = chosen / max(sum(bool(tree.paths) for tree in step.trees), 1)
        return super().prepare(step, passes) | {"chosen_length": step.each(mean or 1.0)}

    def paired(self, losses: "Tensor", rewards: "Tensor", sums: "Tensor", inputs: Inputs, sft_weight: float) -> Loss:
        # Dividing by the step's mean length makes the SFT term a mean over all the step's chosen tokens.
        sft = -(sums[:, 0] / inputs.examples["chosen_length"]).sum()
        return Loss(losses.sum() + sft_weight * sft, reward_metrics(rewards))


@dataclass(frozen=True, kw_only=True)
class PairwiseWithSFT(Pairwise):
    sft_weight: NonNegativeFloat = setting(0.0, "Weight of an SFT term on the chosen answer.", aliases=("rpo_alpha",))


def margin(values: "Tensor") -> "Tensor":
    """Chosen less rejected."""
    return values[:, 0] - values[:, 1]


def reward_metrics(rewards: "Tensor") -> dict[str, "Tensor"]:
    chosen, rejected = rewards.sum(0)
    lead = margin(rewards)
    return {
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "reward_margin": lead.sum(),
        "accuracy": (lead > 0).sum(),
    }


def logsigmoid(values: "Tensor") -> "Tensor":
    return -(-values).logaddexp(values.new_zeros(()))
