"""KTO: Ethayarajh et al., 2024, on unpaired rows."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from truetune.core.fields import NonNegativeFloat, setting
from truetune.objectives.interfaces import Inputs, Loss, Passes, Totals
from truetune.objectives.pairwise import Preference, WithReference

if TYPE_CHECKING:
    from torch import Tensor

    from truetune.core.step import StepBatch
    from truetune.core.tree import Examples, Tree


@dataclass(frozen=True, kw_only=True)
class KTO(WithReference, Preference):
    """Its baseline estimates how far the model is from the reference, on prompts with other rows' answers."""

    desirable_weight: NonNegativeFloat = setting(1.0, "KTO: weight of a desirable row.")
    undesirable_weight: NonNegativeFloat = setting(1.0, "KTO: weight of an undesirable row.")
    max_length: int

    name = "kto"
    title = "KTO"
    lesson = "The model will learn to give more answers like the good ones, and fewer like the bad."
    rows = ("labelled answers",)
    default_for = ("labelled answers",)
    needs_totals = True

    def frozen_steps(self, step: "StepBatch") -> list["StepBatch"]:
        return [step, self._mismatched(step)]

    def totals(self, step: "StepBatch", passes: Passes) -> dict[str, float]:
        mismatched = self._mismatched(step)
        rows = sum(bool(tree.paths) for tree in step.trees)
        reference = passes.frozen_model(self.frozen).sequence_log_probs(mismatched)
        if reference is None:
            return {"log_ratio": 0.0, "rows": rows}
        ratios = passes.sequence_log_probs(mismatched) - reference
        return {"log_ratio": float(ratios[:, 0].sum()), "rows": rows}

    def prepare(self, step: "StepBatch", passes: Passes, totals: Totals) -> dict[str, "Tensor"]:
        baseline = max(totals["log_ratio"] / max(totals["rows"], 1), 0.0)
        return super().prepare(step, passes, totals) | {
            "baseline": step.each(baseline),
            "sign": step.each(lambda tree: 1.0 if tree.desirable else -1.0),
            "weight": step.each(lambda tree: self.desirable_weight if tree.desirable else self.undesirable_weight),
        }

    def loss(self, log_probs: "Tensor", inputs: Inputs) -> Loss:
        baseline = inputs.examples["baseline"]
        sign = inputs.examples["sign"]
        ratios = self.log_ratios(inputs.sums(log_probs), inputs)[:, 0]
        losses = inputs.examples["weight"] * (-sign * self.beta * (ratios - baseline)).sigmoid()
        margins = sign * self.beta * ratios
        metrics = {"reward_margin": margins.sum(), "accuracy": (margins > 0).sum(), "kl": baseline.sum()}
        return Loss(losses.sum(), metrics)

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

        own = self.rows[index]
        if not own.paths:  # a dropped row
            return own
        distant = self.rows[(index + len(self) // 2) % len(self)]
        asked = own.paths[-1]
        answered = (distant.paths or own.paths)[-1]
        prompt = asked.cut(asked.targets[0])
        answer = slice(answered.targets[0], None)
        tokens = [*prompt.tokens, *answered.tokens[answer]]
        trained = [*prompt.trained, *answered.trained[answer]]
        path = replace(TokenPath.of(tokens, trained), images=prompt.images)
        return Tree((path.cut(self.max_length),))

    def origin(self, index: int) -> str:
        return self.rows.origin(index)
