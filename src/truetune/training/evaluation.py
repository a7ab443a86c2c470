"""Loss and figures over a whole set of examples, with one denominator."""

import math
from collections import defaultdict

from truetune import console
from truetune.data.order import StepPlan
from truetune.training.steps import Split, Stepper


def evaluate(stepper: Stepper, split: Split, plan: StepPlan, prefix: str = "eval") -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    count = targets = 0
    with console.progress("evaluating", plan.size) as advance:
        for indices in plan.groups():
            work = stepper.gather(split, indices)
            for name, value in stepper.measure(work).items():
                sums[name] += value
            count += stepper.count(work)
            targets += sum(tree.target_count for tree in work.trees)
            advance(len(work.trees))
    figures = {name: total / max(count, 1) for name, total in sums.items()}
    if stepper.objective.per_token:
        figures["perplexity"] = math.exp(min(figures["loss"], 700))  # beyond that, a float overflows
    return {f"{prefix}_{name}": value for name, value in (figures | {"examples": plan.size, "tokens": targets}).items()}
