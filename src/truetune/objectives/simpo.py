"""SimPO: Meng et al., 2024."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetune.core.fields import NonNegativeFloat, PositiveFloat, setting
from truetune.objectives.interfaces import Inputs, Loss
from truetune.objectives.pairwise import BETA, PairwiseWithSFT, logsigmoid, margin

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class SimPO(PairwiseWithSFT):
    """A margin loss on length-averaged log-probs, with no reference model."""

    beta: PositiveFloat = setting(2.0, BETA)
    simpo_gamma: NonNegativeFloat = setting(0.5, "SimPO's target margin.")

    name = "simpo"
    title = "SimPO"

    def loss(self, log_probs: "Tensor", inputs: Inputs) -> Loss:
        sums = inputs.sums(log_probs)
        rewards = self.beta * sums / inputs.lengths
        return self.paired(-logsigmoid(margin(rewards) - self.simpo_gamma), rewards, sums, inputs, self.sft_weight)
