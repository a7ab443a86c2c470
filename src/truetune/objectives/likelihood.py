"""Pre-training and supervised fine-tuning."""

import math
from typing import TYPE_CHECKING

from truetune.objectives.objective import Inputs, Loss, Objective

if TYPE_CHECKING:
    from torch import Tensor

    from truetune.tree import Tree


class _Likelihood(Objective):
    equal_weights = dropout = True

    def count(self, tree: "Tree") -> int:
        return tree.target_count

    def loss(self, log_probs: "Tensor", inputs: Inputs) -> Loss:
        return Loss(-log_probs.sum())

    def summarize(self, metrics: dict[str, float]) -> dict[str, float]:
        return metrics | {"perplexity": math.exp(min(metrics["loss"], 700))}  # beyond that, a float overflows


class Pretrain(_Likelihood):
    title = "next-token prediction"
    rows = default_for = ("text", "tokens")
    learning_rates = (5e-5, 2e-4)


class SFT(_Likelihood):
    title = "supervised fine-tuning"
    rows, default_for = ("chats", "preference pairs", "labelled answers", "tokens", "text"), ("chats",)
    chosen_only = True
    learning_rates = (2e-5, 2e-4)
