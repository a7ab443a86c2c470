"""KTO: Ethayarajh et al., 2024, on unpaired rows."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from truetune.core.fields import NonNegativeFloat, setting
from truetune.objectives.objective import Inputs, Loss, Passes
from truetune.objectives.pairwise import Preference, WithReference

if TYPE_CHECKING:
    from torch import Tensor

    from truetune.core.step import StepBatch
    from truetune.core.tree import Examples, Tree


@dataclass(frozen=True, kw_only=True)
class KTO(WithReference, Preference):
    desirable_weight: NonNegativeFloat = setting(1.0, "KTO: weight of a desirable row.")
    undesirable_weight: NonNegativeFloat = setting(1.0, "KTO: weight of an undesirable row.")
    max_length: int
    name = "kto"
    title = "KTO"
    lesson = "The model will learn to give more answers like the good ones, and fewer like the bad."
    rows = default_for = ("labelled answers",)

    def reference_views(self, step: "StepBatch") -> list["StepBatch"]:
        return [step, self._mismatched(step)]

    def prepare(self, step: "StepBatch", passes: Passes) -> dict[str, "Tensor"]:
        """The baseline estimates, over the whole step, how far the model is from the reference."""
        crossed, baseline = self._mismatched(step), 0.0
        if (reference := passes.reference_log_probs(crossed)) is not None:
            ratios = (passes.sequence_log_probs(crossed) - reference)[:, 0]
            baseline = max(float(ratios[step.each(lambda tree: len(tree.paths)) > 0].mean()), 0.0)
        return super().prepare(step, passes) | {
            "baseline": step.each(baseline),
            "sign": step.each(lambda tree: 1.0 if tree.desirable else -1.0),
            "weight": step.each(lambda tree: self.desirable_weight if tree.desirable else self.undesirable_weight),
        }

    def loss(self, log_probs: "Tensor", inputs: Inputs) -> Loss:
        baseline, sign, weight = (inputs.examples[name] for name in ("baseline", "sign", "weight"))
        ratios = self.log_ratios(inputs.sums(log_probs), inputs)[:, 0]
        losses, margins = weight * (-sign * self.beta * (ratios - baseline)).sigmoid(), sign * self.beta * ratios
        return Loss(
            losses.sum(), {"reward_margin": margins.sum(), "accuracy": (margins > 0).sum(), "kl": baseline.sum()}
        )

    def _mismatched(self, step: "StepBatch") -> "StepBatch":
        return step.view("mismatched", _Mismatched(step.examples, self.max_length))


@dataclass(frozen=True)
class _Mismatched:
    """Each row's prompt with the answer of a distant row."""

    rows: "Examples"
    max_length: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> "Tree":
        from truetune.core.tree import TokenPath, Tree

        if not (own := self.rows[index]).paths:  # a dropped row
            return own
        asked, answered = own.paths[-1], (self.rows[(index + len(self) // 2) % len(self)].paths or own.paths)[-1]
        prompt, answer = asked.tokens[: asked.targets[0]], slice(answered.targets[0], None)
        path = TokenPath.of([*prompt, *answered.tokens[answer]], [*[False] * len(prompt), *answered.trained[answer]])
        images = asked.cut(len(prompt)).images
        return Tree((replace(path, images=images).cut(self.max_length),))

    def origin(self, index: int) -> str:
        return self.rows.origin(index)
