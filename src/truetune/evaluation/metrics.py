"""An objective's loss and metrics over whole sets of examples. They do not depend on how a set is cut into steps."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from truetune import console
from truetune.core.step import StepBatch, StepSource
from truetune.objectives import Objective
from truetune.objectives.interfaces import Passes, Totals


class Evaluator(Protocol):
    """Measures the model as it is now. Every rank makes the call."""

    def __call__(self) -> dict[str, float]:
        """Return metrics by their full names, such as `eval_loss`."""


@dataclass(frozen=True)
class Measurement:
    """What one step adds to an evaluation."""

    sums: dict[str, float]  # of the loss and of the objective's metrics
    count: int  # their denominator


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

    def __call__(self) -> dict[str, float]:
        pools: dict[str, _Pool] = {}
        with console.progress("evaluating", sum(held_out.size for held_out in self.sets)) as advance:
            for held_out in self.sets:
                totals = self._totals(held_out)
                for step in held_out.steps():
                    measured = self.model.measure(step, self.objective, totals)
                    for name in dict.fromkeys([self.name, held_out.name]):
                        pools.setdefault(name, _Pool()).add(step, measured)
                    advance(len(step.trees))
        return {
            f"{name}_{metric}": value
            for name, pool in pools.items()
            for metric, value in pool.metrics(self.objective).items()
        }

    def _totals(self, held_out: HeldOutSet) -> Totals:
        totals: Counter[str] = Counter()
        if self.objective.needs_totals:
            for step in held_out.steps():
                totals.update(self.objective.totals(step, self.model))
        return totals


@dataclass
class _Pool:
    """Sums over steps, with one denominator."""

    sums: Counter[str] = field(default_factory=Counter)
    count: int = 0
    examples: int = 0
    tokens: int = 0

    def add(self, step: StepBatch, measured: Measurement) -> None:
        self.sums.update(measured.sums)
        self.count += measured.count
        self.examples += len(step.trees)
        self.tokens += sum(tree.target_count for tree in step.trees)

    def metrics(self, objective: Objective) -> dict[str, float]:
        means = {name: total / max(self.count, 1) for name, total in self.sums.items()}
        return objective.summarize(means) | {"examples": self.examples, "tokens": self.tokens}
