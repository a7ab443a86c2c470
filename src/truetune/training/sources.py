"""A data set as a source of steps."""

from dataclasses import dataclass
from typing import Any

from truetune.data.order import StepPlan
from truetune.step import StepBatch
from truetune.tree import Examples


@dataclass(frozen=True)
class DatasetSteps:
    """A step's examples follow from its number, so there is no state."""

    name: str
    examples: Examples
    plan: StepPlan
    prefetches = True

    def step(self, number: int) -> StepBatch:
        return StepBatch(self.examples, self.plan.examples(number), self.name)

    def distinct_steps(self) -> list[StepBatch]:
        """The steps, until their examples begin to repeat."""
        return [StepBatch(self.examples, indices, self.name) for indices in self.plan.groups()]

    def state(self, done: int) -> dict[str, Any]:
        return {}

    def restore(self, done: int, state: dict[str, Any]) -> None:
        """There is nothing to restore."""
