"""Charts of one run, and of several together."""

import math
from collections.abc import Mapping, Sequence

from truetune.reporting.charts import line_chart
from truetune.reporting.metrics import Line, Points, leading_metric, named_sets, points
from truetune.web.run import Run
from truetune.web.views import markup

# These are drawn for training, for the held-back data, and for each named evaluation set.
_TITLES = {
    "cross_entropy": "Cross-entropy (lower is better)",
    "loss": "Loss (lower is better)",
    "reward": "Reward (higher is better)",
    "completion_length": "Length of an answer, in tokens",
    "reward_margin": "Reward margin (higher is better)",
    "accuracy": "Accuracy",
}
_DETAILED_TITLES = {"learning_rate": "Learning rate", "grad_norm": "Gradient norm"}
_COMPARED_TITLES = {
    "loss": "Training loss",
    "eval_loss": "Loss on held-back data",
    "reward": "Reward",
    "eval_reward": "Reward on held-back data",
    "reward_margin": "Reward margin",
    "accuracy": "Accuracy",
}
_WIDE = (860, 260)
_WIDEST = (1180, 280)
_NARROW = (320, 190)


def of_run(run: Run) -> str:
    """Draw the leading metric large, and the others small."""
    metrics = run.metrics()
    leading = leading_metric(metrics)
    small = [
        line_chart(title, _series(metrics, key), *_NARROW)
        for key, title in _TITLES.items()
        if key not in (leading, "loss")
    ]
    pair = {"chosen": points(metrics, "reward_chosen"), "rejected": points(metrics, "reward_rejected")}
    small.append(line_chart("Rewards", pair, *_NARROW))
    return markup.inert(_wide_chart(_TITLES[leading], _series(metrics, leading), _WIDE) + _grid(small))


def detailed(run: Run) -> str:
    """Return small charts of a run's other metrics."""
    metrics = run.metrics()
    return _grid(
        [line_chart(title, {title: points(metrics, key)}, *_NARROW) for key, title in _DETAILED_TITLES.items()]
    )


def comparison(runs: Sequence[Run]) -> str:
    """Draw a chart for each metric. A run keeps its colour in all of them."""
    titles = dict(_COMPARED_TITLES)
    for run in runs:
        for name in named_sets(run.metrics()):
            titles[f"eval_{name}_loss"] = f"Loss on {name}"
            titles[f"eval_{name}_reward"] = f"Reward on {name}"
    charts = []
    for key, title in titles.items():
        series = {run.name: points(run.metrics(), key) for run in runs}
        drawn = [name for name, found in series.items() if any(math.isfinite(value) for _, value in found)]
        if len(drawn) == 1:  # a single line has no legend
            title = f"{title}: {drawn[0]}"
        charts.append(_wide_chart(title, series, _WIDEST))
    return markup.inert("".join(charts)) or markup.empty(
        "Nothing to compare yet", "Choose runs that have taken a step."
    )


def _series(metrics: list[Line], key: str) -> dict[str, Points]:
    series = {"training": points(metrics, key), "held-back data": points(metrics, f"eval_{key}")}
    for name in named_sets(metrics):
        series[f"held back: {name}"] = points(metrics, f"eval_{name}_{key}")
    return series


def _wide_chart(title: str, series: Mapping[str, Points], size: tuple[int, int]) -> str:
    """Draw a chart twice. Labels shrink with a drawing, so a narrow screen gets one of its own."""
    wide = line_chart(title, series, *size)
    if not wide:
        return ""
    return f'<div class="wide">{wide}</div><div class="narrow">{line_chart(title, series, *_NARROW)}</div>'


def _grid(charts: Sequence[str]) -> str:
    if not any(charts):
        return ""
    return f'<div class="charts">{"".join(charts)}</div>'
