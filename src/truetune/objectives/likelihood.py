"""Pre-training, supervised fine-tuning, and classification by fine-tuning."""

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

from truetune.core.fields import NonNegativeFloat, setting
from truetune.objectives.interfaces import Inputs, Loss, Passes
from truetune.objectives.objective import BestMetric, Objective

if TYPE_CHECKING:
    from torch import Tensor

    from truetune.core.head import Head
    from truetune.core.step import StepBatch
    from truetune.core.tree import Tree


@dataclass(frozen=True, kw_only=True)
class _Likelihood(Objective):
    loss_type: Literal["dft", "eaft"] | None = setting(
        None, "SFT: `dft` weighs a token by its probability, and `eaft` by its entropy.", shown="the plain loss"
    )
    eaft_alpha: NonNegativeFloat = setting(1.0, "EAFT: the power of a token's weight.")

    dropout = True

    @property
    def equal_weights(self) -> bool:
        return self.loss_type != "dft"  # EAFT's weights are inside its head

    @property
    def is_cross_entropy(self) -> bool:
        return self.loss_type is None

    @property
    def best_metric(self) -> BestMetric:
        """A weighted loss can rise as the model learns, so the plain one ranks."""
        return BestMetric("eval_cross_entropy" if self.loss_type else "eval_loss")

    def count(self, tree: "Tree") -> int:
        return tree.target_count

    def head(self, step: "StepBatch", passes: Passes) -> "Head | None":
        from truetune.objectives.entropy_weights import entropy_weighted

        if self.loss_type == "eaft":
            return partial(entropy_weighted, self.eaft_alpha)
        return None

    def loss(self, log_probs: "Tensor", inputs: Inputs) -> Loss:
        if self.loss_type == "eaft":
            weighted, plain = log_probs.sum(0)
            return Loss(weighted, {"cross_entropy": plain})
        if self.loss_type == "dft":
            return Loss(-(log_probs * log_probs.detach().exp()).sum(), {"cross_entropy": -log_probs.sum()})
        return Loss(-log_probs.sum())

    def summarize(self, metrics: dict[str, float]) -> dict[str, float]:
        plain = metrics.get("cross_entropy", metrics["loss"])
        return metrics | {"perplexity": math.exp(min(plain, 700))}  # beyond that, a float overflows


class Pretrain(_Likelihood):
    """Cross-entropy on documents."""

    name = "pretrain"
    title = "next-token prediction"
    lesson = "The model will learn to continue text like yours."
    goal = "To continue text (pre-training)"
    prefers = "text"
    continues_text = True
    rows = ("text", "tokens")
    default_for = ("text", "tokens")
    learning_rates = (5e-5, 2e-4)


class SFT(_Likelihood):
    """Cross-entropy on answers."""

    name = "sft"
    title = "supervised fine-tuning"
    lesson = "The model will learn to answer as your examples do."
    rows = ("chats", "preference pairs", "labelled answers", "tokens", "text")
    default_for = ("chats",)
    chosen_only = True
    learning_rates = (2e-5, 2e-4)


class Classify(_Likelihood):
    """Cross-entropy on a label, written as an answer. So the result is an ordinary chat model."""

    name = "classify"
    title = "fine-tuning to classify"
    lesson = "The model will learn to answer each text with its label."
    goal = "To pick a label (classification)"
    rows = ("texts with labels",)
    default_for = ("texts with labels",)
    has_labels = True
    learning_rates = (2e-5, 2e-4)
