"""The difference between two models' scores on the same rows, and how sure one can be of it."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from truetune.evaluation.scores import RowScores, lower_is_better
from truetune.runs.verdicts import MetricComparison, Outcome

Pair = tuple[RowScores, RowScores]  # the baseline's scores for a row, and the candidate's

_CONFIDENCE = 0.95
_FEWEST_DIFFERING = 6  # five coins fall alike more than once in twenty times
_ROUNDING = 1e-6  # a smaller difference is that of two orders of adding
_SETTLING_ERRORS = 2.8  # standard errors at which a true difference is found four times in five


def scored_by_both(pairs: Sequence[Pair], metric: str) -> list[Pair]:
    """Return the pairs in which both models have a finite score."""
    return [pair for pair in pairs if all(math.isfinite(row.sums.get(metric, math.nan)) for row in pair)]


def compare_metric(pairs: Sequence[Pair], metric: str) -> MetricComparison:
    """Compare two models in one metric, with a paired 95% interval.

    The interval is Student's, on the jackknife's standard error over groups of rows. With equal weights and no shared
    prompts, that is the paired t-test's. It is widened in two cases where that test is too sure of itself: for
    scores that are right, wrong or tied, and where only a few groups differ at all.

    Args:
        pairs: At least one pair. Both rows of each have the metric.
        metric: Its name, which tells whether lower is better.

    Examples:
        >>> compare_metric(scored_by_both(pairs, "reward"), "reward")["interval"]
        [0.33, 0.67]
    """
    from scipy.special import stdtrit  # slow to import, and scipy.stats is slower still

    sums, weights = _by_group(pairs, metric)
    baseline, candidate = (sums.sum(0) / weights.sum(0)).tolist()
    difference = candidate - baseline
    compared = MetricComparison(baseline=baseline, candidate=candidate, difference=difference)
    groups = len(sums)
    differing = int((np.abs(np.diff(sums / weights)) > _ROUNDING).sum())
    if groups == 1:
        compared["verdict"] = "unclear"
        return compared

    variance = _jackknife_variance(sums, weights)
    if _are_right_or_wrong(pairs, metric):
        variance += 1 / (groups * (groups - 1))  # one more disagreement, as in Agresti and Min, 2005
    error = math.sqrt(variance)
    reach = float(stdtrit(_degrees_of_freedom(weights[:, 0]), (1 + _CONFIDENCE) / 2)) * error
    low = difference - reach
    high = difference + reach
    if differing < _FEWEST_DIFFERING:
        low = min(low, 0.0)
        high = max(high, 0.0)
    compared["interval"] = [low, high]
    compared["verdict"] = _outcome(low, high, metric)

    if compared["verdict"] == "unclear" and differing and abs(difference) > _ROUNDING:
        growth = max((_SETTLING_ERRORS * error / difference) ** 2, _FEWEST_DIFFERING / differing, 2)
        compared["rows_needed"] = _rounded_up(len(pairs) * growth)
    return compared


def _by_group(pairs: Sequence[Pair], metric: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the sums and the weights, each as `[groups, models]`."""
    _, group_of = np.unique([baseline.group for baseline, _ in pairs], return_inverse=True)
    sums = np.zeros((group_of.max() + 1, 2))
    weights = np.zeros_like(sums)
    np.add.at(sums, group_of, [[row.sums[metric] for row in pair] for pair in pairs])
    np.add.at(weights, group_of, [[row.weights[metric] for row in pair] for pair in pairs])
    return sums, weights


def _jackknife_variance(sums: NDArray[np.float64], weights: NDArray[np.float64]) -> float:
    without_each = (sums.sum(0) - sums) / (weights.sum(0) - weights)
    return float(np.diff(without_each).var() * (len(sums) - 1))


def _degrees_of_freedom(weights: NDArray[np.float64]) -> float:
    """Count the groups as Kish does: where a few carry most of the weight, the others tell little."""
    return max(float(weights.sum() ** 2 / np.square(weights).sum()) - 1, 1.0)


def _are_right_or_wrong(pairs: Sequence[Pair], metric: str) -> bool:
    return all(row.mean(metric) in (0, 0.5, 1) for pair in pairs for row in pair)


def _outcome(low: float, high: float, metric: str) -> Outcome:
    if low <= 0 <= high:
        return "unclear"
    if (high < 0) == lower_is_better(metric):
        return "better"
    return "worse"


def _rounded_up(count: float) -> int:
    """Keep two digits, since it is an estimate."""
    unit = 10 ** max(math.floor(math.log10(count)) - 1, 0)
    return int(math.ceil(count / unit) * unit)
