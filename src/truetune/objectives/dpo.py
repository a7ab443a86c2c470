"""Direct preference optimization: Rafailov et al., 2023. With label smoothing, conservative DPO."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetune.core.fields import Fraction, setting
from truetune.objectives.interfaces import Inputs, Loss
from truetune.objectives.pairwise import PairwiseWithSFT, WithReference, logsigmoid, margin

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class DPO(WithReference, PairwiseWithSFT):
    """The logistic loss on the margin between a pair's log-ratios to the reference."""

    label_smoothing: Fraction = setting(0.0, "DPO: the share of pairs taken to be labelled the wrong way round.")

    name = "dpo"
    title = "DPO"
    default_for = ("preference pairs",)

    def loss(self, log_probs: "Tensor", inputs: Inputs) -> Loss:
        sums = inputs.sums(log_probs)
        smoothing = self.label_smoothing
        rewards = self.beta * self.log_ratios(sums, inputs)
        losses = -(1 - smoothing) * logsigmoid(margin(rewards)) - smoothing * logsigmoid(-margin(rewards))
        return self.paired(losses, rewards, sums, inputs, self.sft_weight)
