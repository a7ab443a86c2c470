"""What the preference losses share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetune.core.fields import NonNegativeFloat, PositiveFloat, setting
from truetune.objectives.interfaces import FrozenSpec, Inputs, Loss, Passes, Totals
from truetune.objectives.objective import Objective

if TYPE_CHECKING:
    from torch import Tensor

    from truetune.core.step import StepBatch

BETA = "Strength of a preference loss."


@dataclass(frozen=True, kw_only=True)
class Preference(Objective):
    """An objective that compares answers, with a strength `beta`."""

    beta: PositiveFloat = setting(0.1, BETA)

    compares = True


@dataclass(frozen=True, kw_only=True)
class WithReference(Objective):
    """Compares the model's log-probs with those of a reference model."""

    ref_model: str | None = setting(None, "The reference model.", shown="the model at the start")

    frozen_setting = "ref_model"

    @property
    def frozen(self) -> FrozenSpec:
        return FrozenSpec("reference", self.frozen_setting, self.ref_model, stored=True)

    def prepare(self, step: "StepBatch", passes: Passes, totals: Totals) -> dict[str, "Tensor"]:
        prepared = super().prepare(step, passes, totals)
        reference = passes.frozen_model(self.frozen).sequence_log_probs(step)
        if reference is not None:
            prepared["reference"] = reference
        return prepared

    def log_ratios(self, sums: "Tensor", inputs: Inputs) -> "Tensor":
        """Return each answer's log-prob less the reference's. Before its first update a model is its own."""
        return sums - inputs.examples.get("reference", sums.detach())


class Pairwise(Preference):
    """A loss on a chosen and a rejected answer to one prompt."""

    lesson = "The model will learn to prefer the chosen answers to the rejected ones."
    rows = ("preference pairs",)
    needs_totals = True

    def totals(self, step: "StepBatch", passes: Passes) -> dict[str, float]:
        chosen = [path for tree in step.trees for path in tree.paths if not path.branch]
        return {
            "chosen_tokens": sum(len(path.targets) for path in chosen),
            "pairs": sum(bool(tree.paths) for tree in step.trees),
        }

    def prepare(self, step: "StepBatch", passes: Passes, totals: Totals) -> dict[str, "Tensor"]:
        mean_length = totals["chosen_tokens"] / max(totals["pairs"], 1)
        return super().prepare(step, passes, totals) | {"chosen_length": step.each(mean_length or 1.0)}

    def paired(self, losses: "Tensor", rewards: "Tensor", sums: "Tensor", inputs: Inputs, sft_weight: float) -> Loss:
        """Add up each pair's loss, with `sft_weight` times the SFT loss of its chosen answer."""
        # Dividing by the mean length makes the SFT term a mean over all chosen tokens.
        sft = -(sums[:, 0] / inputs.examples["chosen_length"]).sum()
        return Loss(losses.sum() + sft_weight * sft, reward_metrics(rewards))


@dataclass(frozen=True, kw_only=True)
class PairwiseWithSFT(Pairwise):
    """A loss on pairs, to which `sft_weight` adds the chosen answer's cross-entropy."""

    sft_weight: NonNegativeFloat = setting(0.0, "Weight of an SFT term on the chosen answer.", aliases=("rpo_alpha",))


def margin(values: "Tensor") -> "Tensor":
    """Return each pair's chosen value less its rejected one."""
    return values[:, 0] - values[:, 1]


def reward_metrics(rewards: "Tensor") -> dict[str, "Tensor"]:
    """Return the metrics of `[examples, 2]` rewards, as sums over the examples."""
    chosen, rejected = rewards.sum(0)
    margins = margin(rewards)
    return {
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "reward_margin": margins.sum(),
        "accuracy": (margins > 0).sum(),
    }


def logsigmoid(values: "Tensor") -> "Tensor":
    """Compute torch's logsigmoid in tensor methods alone, since this package imports no torch."""
    return -(-values).logaddexp(values.new_zeros(()))
