"""Loss and metrics over a whole set of examples, with one denominator."""

from collections import defaultdict

from truetune import console
from truetune.training.sources import DatasetSteps
from truetune.training.trainer import Trainer


def evaluate(trainer: Trainer, source: DatasetSteps) -> dict[str, float]:
    objective, sums = trainer.setup.objective, defaultdict[str, float](float)
    count = targets = 0
    with console.progress("evaluating", source.plan.size) as advance:
        for step in map(source.step, range(1, source.plan.total_steps + 1)):
            totals, counted = trainer.measure(step, objective)
            for name, value in totals.items():
                sums[name] += value
            count += counted
            targets += sum(tree.target_count for tree in step.trees)
            advance(len(step.trees))
    metrics = objective.summarize({name: total / max(count, 1) for name, total in sums.items()})
    metrics |= {"examples": source.plan.size, "tokens": targets}
    return {f"{source.name}_{name}": value for name, value in metrics.items()}
