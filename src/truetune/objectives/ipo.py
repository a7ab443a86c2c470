"""IPO: Azar et al., 2023, on log-ratios averaged over each answer's tokens."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetune.objectives.interfaces import Inputs, Loss
from truetune.objectives.pairwise import PairwiseWithSFT, WithReference, margin

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class IPO(WithReference, PairwiseWithSFT):
    """The squared distance of a pair's margin from 1 / (2 * beta)."""

    name = "ipo"
    title = "IPO"

    def loss(self, log_probs: "Tensor", inputs: Inputs) -> Loss:
        sums = inputs.sums(log_probs)
        ratios = self.log_ratios(sums, inputs)
        losses = (margin(ratios / inputs.lengths) - 1 / (2 * self.beta)).square()
        return self.paired(losses, self.beta * ratios, sums, inputs, self.sft_weight)
