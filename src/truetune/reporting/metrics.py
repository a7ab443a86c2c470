"""What the report, the model card and the page read from the lines of metrics.jsonl."""

import re
from collections.abc import Sequence

from truetune.objectives.objective import BestMetric
from truetune.runs.folder import Line, saved_evaluation

Points = Sequence[tuple[float, float]]  # steps, each with its value

NOTHING_LEARNED = "No step made an update, so the model is as it was before the run."
_SIZE_OF_NAMED_SET = re.compile(r"eval_(.+)_(?:examples|prompts)")
_RESULT_ENDINGS = ("loss", "perplexity", "accuracy", "eval_reward")


def training_steps(metrics: Sequence[Line]) -> list[Line]:
    """Return the lines of training steps, without those of evaluations."""
    return [line for line in metrics if "loss" in line]


def points(metrics: Sequence[Line], key: str) -> Points:
    """Return the step and value of each line that has this metric."""
    return [(line["step"], line[key]) for line in metrics if isinstance(line.get(key), int | float)]


def leading_metric(metrics: Sequence[Line]) -> str:
    """Return "reward" for a run that learns from rewards, whose loss stays near 0 whatever it learns. Else "loss"."""
    if any("reward" in line for line in training_steps(metrics)):
        return "reward"
    return "loss"


def learned_nothing(metrics: Sequence[Line]) -> bool:
    """Return whether there were steps, and none of them could move the weights."""
    steps = training_steps(metrics)
    return bool(steps) and not any(_made_update(step) for step in steps)


def _made_update(step: Line) -> bool:
    if step.get("zero_variance_groups") == 1:  # all that is left of the gradient is the KL term's rounding
        return False
    return step.get("grad_norm") != 0 and step.get("learning_rate") != 0


def named_sets(metrics: Sequence[Line]) -> list[str]:
    """Return the names of the evaluation sets. A set's metric is logged as `eval_NAME_METRIC`."""
    keys = dict.fromkeys(key for line in metrics if "loss" not in line for key in line)
    sizes = [_SIZE_OF_NAMED_SET.fullmatch(key) for key in keys]
    return list(dict.fromkeys(size[1] for size in sizes if size))


def final_metrics(metrics: list[Line], best: BestMetric | None = None) -> dict[str, float]:
    """Return the totals, the last step's loss or reward, and the last evaluation or the best, each by its label."""
    final: dict[str, float] = {}
    steps = training_steps(metrics)
    if steps:
        leading = leading_metric(metrics)
        final["steps"] = steps[-1]["step"]
        if leading in steps[-1]:
            final[f"last {leading}"] = steps[-1][leading]
        final["trained tokens"] = sum(line.get("trained_tokens", 0) for line in steps)
    which = "best" if best else "last"
    for key, value in (saved_evaluation(metrics, best) or {}).items():
        if key.endswith(_RESULT_ENDINGS):
            final[f"{which} {key.replace('_', ' ')}"] = value
    return final


def format_value(value: object) -> str:
    """Format a metric or a setting: four digits of a small number, and separators in a large one."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and abs(value) < 10_000:
        return f"{value:.4g}"
    if isinstance(value, int | float):
        return f"{value:,.0f}"
    return str(value)
