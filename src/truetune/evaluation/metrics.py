"""An objective's loss and metrics over whole sets of examples. They do not depend on how a set is cut into steps."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from truetune import console
from truetune.core.step import StepBatch, StepSource
from truetune.evaluation.scores import Evaluation, prompt_group
from truetune.objectives import Objective
from truetune.objectives.interfaces import Passes, Totals

_ROW_METRICS = ("loss", "cross_entropy", "accuracy")  # the others say nothing of which model is better
_TIE = 1e-6


@dataclass(frozen=True)
class Measurement:
    """What one step adds to an evaluation."""

    examples: dict[int, dict[str, float]]  # by their places: the sums of the loss and of the objective's metrics
    count: int  # their denominator, over all the examples


class MeasuredModel(Passes, Protocol):
    """What an evaluation needs of the Trainer."""

    def measure(self, step: StepBatch, objective: Objective, totals: Totals) -> Measurement: ...


@dataclass(frozen=True)
class HeldOutSet:
    """One set of examples to evaluate on, as steps."""

    name: str  # the prefix of its metrics
    source: StepSource
    step_count: int
    size: int  # examples

    def steps(self) -> Iterator[StepBatch]:
        for number in range(1, self.step_count + 1):
            step = self.source.step(number)
            assert step is not None
            yield step


@dataclass(frozen=True)
class LossEvaluator:
    """Gives the metrics of all the sets together under `name`, and those of each set under its own."""

    model: MeasuredModel
    objective: Objective
    name: str
    sets: Sequence[HeldOutSet]

    def __call__(self) -> Evaluation:
        return self.measured_by(lambda _, step, totals: self.model.measure(step, self.objective, totals))

    def measured_by(self, measure: Callable[[HeldOutSet, StepBatch, Totals], Measurement]) -> Evaluation:
        """Evaluate with another source of each step's sums, such as a pass that is made anyway."""
        evaluation = Evaluation(leading=self.objective.best_metric.name.removeprefix("eval_"))
        pools: dict[str, _Pool] = {}
        with console.progress("evaluating", sum(held_out.size for held_out in self.sets)) as advance:
            for held_out in self.sets:
                totals = self._totals(held_out)
                for step in held_out.steps():
                    measured = measure(held_out, step, totals)
                    for name in dict.fromkeys([self.name, held_out.name]):
                        pools.setdefault(name, _Pool()).add(step, measured)
                    self._score_rows(evaluation, step, measured)
                    advance(len(step.trees))
        evaluation.metrics = {
            f"{name}_{metric}": value
            for name, pool in pools.items()
            for metric, value in pool.metrics(self.objective).items()
        }
        return evaluation

    def _score_rows(self, evaluation: Evaluation, step: StepBatch, measured: Measurement) -> None:
        for place, sums in measured.examples.items():
            tree = step.trees[place]
            count = self.objective.count(tree)
            values = {metric: sums[metric] / count for metric in _ROW_METRICS if metric in sums}
            # A model that is its own reference prefers neither answer, which is chance and not a miss.
            if "reward_margin" in sums and abs(sums["reward_margin"]) < _TIE:
                values["accuracy"] = 0.5
            evaluation.row(step.origin(place), prompt_group(tree.paths[0])).add(values, count)

    def _totals(self, held_out: HeldOutSet) -> Totals:
        totals: Counter[str] = Counter()
        if self.objective.needs_totals:
            for step in held_out.steps():
                totals.update(self.objective.totals(step, self.model))
        return totals


@dataclass
class _Pool:
    """Sums over steps, with one denominator."""

    sums: dict[str, float] = field(default_factory=lambda: {"loss": 0.0})
    count: int = 0
    examples: int = 0
    tokens: int = 0

    def add(self, step: StepBatch, measured: Measurement) -> None:
        for sums in measured.examples.values():
            for name, value in sums.items():
                self.sums[name] = self.sums.get(name, 0.0) + value
        self.count += measured.count
        self.examples += len(step.trees)
        self.tokens += sum(tree.target_count for tree in step.trees)

    def metrics(self, objective: Objective) -> dict[str, float]:
        means = {name: total / max(self.count, 1) for name, total in self.sums.items()}
        return objective.summarize(means) | {"examples": self.examples, "tokens": self.tokens}
