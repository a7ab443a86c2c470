"""Loss and metrics over a whole set of examples, with one denominator."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from truetune import console
from truetune.training.sources import DatasetSteps
from truetune.training.trainer import Trainer


def evaluate(trainer: Trainer, name: str, sources: Sequence[DatasetSteps]) -> dict[str, float]:
    """The metrics of all the sources together under `name`, and of each that has a name of its own."""
    objective, sums = trainer.setup.objective, defaultdict[str, Counter[str]](Counter)
    with console.progress("evaluating", sum(source.plan.size for source in sources)) as advance:
        for source in sources:
            for step in map(source.step, range(1, source.plan.total_steps + 1)):
                totals, count = trainer.measure(step, objective)
                sizes = {"count": count, "examples": len(step.trees), "tokens": sum(t.target_count for t in step.trees)}
                for pool in dict.fromkeys([name, source.name]):
                    sums[pool].update(totals | sizes)
                advance(len(step.trees))
    found: dict[str, float] = {}
    for pool, total in sums.items():
        count, examples, tokens = map(total.pop, ("count", "examples", "tokens"))
        metrics = objective.summarize({key: value / max(count, 1) for key, value in total.items()})
        found |= {f"{pool}_{key}": value for key, value in (metrics | {"examples": examples, "tokens": tokens}).items()}
    return found
