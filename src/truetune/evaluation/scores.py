"""What an evaluation gives: its metrics, and each row's scores, from which two models are compared."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from truetune.core.tree import TokenPath


@dataclass
class RowScores:
    """One row's scores. A metric over many rows is the sum of their `sums` over the sum of their `weights`.

    Attributes:
        group: Rows with the same group count as one in an interval, since they share a prompt.
        sums: Each metric's value times its weight. A metric that the row has no score for is left out.
        weights: What the row weighs in each metric, such as its number of trained tokens.
        prompt: The question, as it is shown to the user.
        answer: What the model wrote or chose, if it did.
        reference: The row's own answer, if it has one.
    """

    group: str
    sums: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    prompt: str = ""
    answer: str | None = None
    reference: str | None = None

    def add(self, values: Mapping[str, float | None], weight: float = 1.0) -> None:
        """Add scores, which are averaged with any that the row has. None is no score, and never 0."""
        for metric, value in values.items():
            if value is not None:
                self.sums[metric] = self.sums.get(metric, 0.0) + value * weight
                self.weights[metric] = self.weights.get(metric, 0.0) + weight

    def mean(self, metric: str) -> float:
        return self.sums[metric] / self.weights[metric]


@dataclass
class Evaluation:
    """What was measured of a model at one moment. It is the same on every rank, and JSON can hold all of it.

    Attributes:
        metrics: The line of metrics.jsonl, by full names such as `eval_loss`.
        rows: The held-out rows' scores, by their origins. Their metrics have short names, such as `loss`.
        benchmark_rows: The same for rows that are not the run's own, such as a benchmark's.
        parts: Entries that a comparison takes over as they are from its candidate, such as `labels`.
        leading: The metric of the rows that decides a comparison.

    Examples:
        >>> evaluation = Evaluation({"eval_accuracy": 1.0}, leading="accuracy")
        >>> row = evaluation.row("tickets.csv line 2", prompt_group(path))
        >>> row.add({"accuracy": 1.0})
        >>> row.answer = "billing"
    """

    metrics: dict[str, float] = field(default_factory=dict)
    rows: dict[str, RowScores] = field(default_factory=dict)
    benchmark_rows: dict[str, RowScores] = field(default_factory=dict)
    parts: dict[str, object] = field(default_factory=dict)
    leading: str | None = None

    def row(self, origin: str, group: str) -> RowScores:
        """Return the scores of a held-out row, which start empty."""
        return self.rows.setdefault(origin, RowScores(group))

    def update(self, other: "Evaluation") -> None:
        """Take in what another evaluator has measured. Its leading metric wins, if it has one."""
        self.metrics |= other.metrics
        self.benchmark_rows |= other.benchmark_rows
        self.parts |= other.parts
        self.leading = other.leading or self.leading
        for origin, theirs in other.rows.items():
            ours = self.row(origin, theirs.group)
            ours.sums |= theirs.sums
            ours.weights |= theirs.weights
            ours.prompt = theirs.prompt or ours.prompt
            if theirs.answer is not None:
                ours.answer = theirs.answer
            if theirs.reference is not None:
                ours.reference = theirs.reference


class Evaluator(Protocol):
    """Measures the model as it is now. Every rank makes the call."""

    def __call__(self) -> Evaluation: ...


def lower_is_better(metric: str) -> bool:
    """Tell a metric's direction from the end of its name. A reward is better higher, whatever the user calls it."""
    if "rewards/" in metric:
        return False
    return metric.endswith(("loss", "cross_entropy", "perplexity", "bits_per_byte", "agent_failures"))


def answer_start(path: TokenPath) -> int:
    """Return where a path's last answer starts. Plain text and a prompt alone have none, and give their length."""
    if not len(path.targets):
        return len(path)
    start = int(np.flatnonzero(~path.trained[: path.targets[-1]])[-1]) + 1
    if start == 1:
        return len(path)
    return start


def prompt_group(path: TokenPath) -> str:
    """Return a digest of all that comes before a path's last answer."""
    return hashlib.blake2b(path.keys[: answer_start(path)].tobytes(), digest_size=8).hexdigest()
