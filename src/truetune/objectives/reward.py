"""A reward model: one score for a whole chat, trained with the Bradley-Terry loss."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetune.core.fields import NonNegativeFloat, setting
from truetune.objectives.interfaces import Inputs, Loss
from truetune.objectives.objective import Objective
from truetune.objectives.pairwise import logsigmoid, margin, reward_metrics

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Reward(Objective):
    """The logistic loss on the margin between a pair's two scores."""

    center_rewards_coefficient: NonNegativeFloat = setting(
        0.0, "Reward models: weight of a term that centres the scores on 0."
    )

    name = "reward"
    title = "reward modelling"
    lesson = "The model will learn to score the chosen answers above the rejected ones."
    goal = "To score answers (a reward model)"
    legend = "It reads each chat, and gives its score at the highlighted token."
    rows = ("preference pairs",)
    learning_rates = (1e-5, 1e-4)
    compares = True
    classifier = True

    def loss(self, log_probs: "Tensor", inputs: Inputs) -> Loss:
        scores = inputs.sums(log_probs)  # a classifier gives one value for each side of a pair
        wanted_margin = inputs.sums(inputs["margin"])[:, 0]
        losses = -logsigmoid(margin(scores) - wanted_margin)
        off_centre = scores.sum(1).square()
        return Loss((losses + self.center_rewards_coefficient * off_centre).sum(), reward_metrics(scores))
