"""How often two equally good models are called "better" or "worse", by simulation.

python -m benchmarks.false_verdicts [TRIALS]
"""

import sys

import numpy as np

from truetune.evaluation.paired import compare_metric
from truetune.evaluation.scores import RowScores

KINDS = ("right or wrong", "seldom right", "skewed losses", "shared prompts")


def as_pairs(before, after, weights=None, groups=None, metric="loss"):
    """Return two models' scores as pairs of rows."""
    weights = [1.0] * len(before) if weights is None else np.asarray(weights).tolist()
    groups = range(len(before)) if groups is None else np.asarray(groups).tolist()
    scores = zip(np.asarray(before).tolist(), np.asarray(after).tolist(), strict=True)
    return [
        tuple(RowScores(str(group), {metric: value * weight}, {metric: weight}) for value in both)
        for both, weight, group in zip(scores, weights, groups, strict=True)
    ]


def equal_models(kind, rows, random):
    """Draw both models' scores from one distribution. Returns them with the rows' weights and prompts."""
    if kind == "right or wrong":
        return random.random((2, rows)) < random.beta(1, 1, rows), None, None
    if kind == "seldom right":
        return random.random((2, rows)) < 0.1, None, None
    lengths = np.ceil(random.lognormal(3, 1, rows))
    if kind == "skewed losses":
        return random.lognormal(0, 0.7, rows) * random.lognormal(0, 0.3, (2, rows)), lengths, None
    prompts = random.integers(rows // 3, size=rows)
    return 2 + random.normal(0, 0.3, (2, rows))[:, prompts] + random.normal(0, 0.1, (2, rows)), lengths, prompts


def false_share(kind, rows, trials, by_prompt=True):
    """Return the share of trials that end in a verdict."""
    random = np.random.default_rng([rows, KINDS.index(kind)])
    false = 0
    for _ in range(trials):
        (before, after), weights, prompts = equal_models(kind, rows, random)
        pairs = as_pairs(before, after, weights, prompts if by_prompt else None)
        false += compare_metric(pairs, "loss")["verdict"] != "unclear"
    return false / trials


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 4000
    for name in KINDS:
        print(
            name, *(f"{size} rows: {false_share(name, size, count):.1%}" for size in (30, 1000)), sep="\t", flush=True
        )
