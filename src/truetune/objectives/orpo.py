"""ORPO: Hong et al., 2024. SFT on the chosen answer, plus `beta` times the odds-ratio loss."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetune.objectives.interfaces import Inputs, Loss
from truetune.objectives.pairwise import Pairwise, logsigmoid, margin

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class ORPO(Pairwise):
    """A preference loss that needs no reference model."""

    name = "orpo"
    title = "ORPO"
    learning_rates = (8e-6, 1e-4)

    def loss(self, log_probs: "Tensor", inputs: Inputs) -> Loss:
        sums = inputs.sums(log_probs)
        means = (sums / inputs.lengths).clamp(max=-1e-7)  # certainty has infinite odds
        log_odds = means - (-means.expm1()).log()
        return self.paired(-self.beta * logsigmoid(margin(log_odds)), self.beta * means, sums, inputs, sft_weight=1.0)
