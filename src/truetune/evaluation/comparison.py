"""Two models' assessments, made into a verdict."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from truetune.evaluation.assessment import Assessment, FoundCopies
from truetune.evaluation.general import GeneralResults, compare_general
from truetune.evaluation.paired import Pair, compare_metric, scored_by_both
from truetune.evaluation.scores import RowScores, lower_is_better
from truetune.objectives.objective import FAILURE_REWARD
from truetune.runs.folder import TASK_METRICS, RunFolder
from truetune.runs.verdicts import FORMAT_VERSION, RESULT_SCORES, MetricComparison, NearCopies, RowComparison, Verdict

_ROWS_SHOWN = 3  # of those that improved, and of those that got worse
_LONGEST_TEXT = 2000  # characters of a prompt or an answer
_LEAST_CHANGE = 1e-6
_ORIGINS_LISTED = 100
_FAILURES = "agent_failures"
_WITHOUT_ROWS = ("macro_f1",)  # metrics of a whole set


class Extremes(NamedTuple):
    """The origins of the rows that changed most, and the number of rows that they were picked from."""

    improved: list[str]
    worsened: list[str]
    among: int


def compare_assessments(baseline: Assessment, candidate: Assessment) -> Verdict | None:
    """Compare two models on the rows that both were scored on. None if they have no row and metric in common."""
    pairs = _pairs(baseline, candidate)
    metrics = _metrics(list(pairs.values()), _incomparable(baseline, candidate))
    benchmarks = _paired(baseline.evaluation.benchmark_rows, candidate.evaluation.benchmark_rows)
    benchmark_metrics = _metrics(list(benchmarks.values()))
    every = metrics | benchmark_metrics
    if not every:
        return None
    leading = _leading(candidate, every)
    verdict = Verdict(
        format_version=FORMAT_VERSION,
        baseline=baseline.name,
        candidate=candidate.name,
        rows=len(pairs) or every[leading]["rows"],
        verdict=every[leading]["verdict"],
        metric=leading,
        metrics=metrics | _whole_set_metrics(baseline, candidate) | benchmark_metrics,
    )
    general = compare_general(baseline.general, candidate.general)
    if general:
        verdict["general"] = general
    if leading in metrics:
        _describe_rows(verdict, baseline, candidate, pairs)
    return cast(Verdict, {**verdict, **candidate.evaluation.parts})


def compare_results(baseline: RunFolder, candidate: RunFolder, same_files: bool = False) -> Verdict | None:
    """Compare two runs' results from the scores that they keep. None unless they held out the same rows.

    With `same_files`, the caller knows that the files have not changed, so the rows may have been prompted otherwise.
    """
    first = Assessment.read(baseline.path / RESULT_SCORES)
    second = Assessment.read(candidate.path / RESULT_SCORES)
    if first is None or second is None or first.evaluation.rows.keys() != second.evaluation.rows.keys():
        return None
    pairs = _paired(first.evaluation.rows, second.evaluation.rows).values()
    if not same_files and any(before.group != after.group for before, after in pairs):
        return None
    # Each one's KL is from its own start, and its answers are to the rows that changed most from there.
    rows = [row for pair in pairs for row in pair]
    if any(row.answer is None for row in rows):
        for row in rows:
            row.answer = None
    return compare_assessments(first, replace(second, general=GeneralResults(), near_copies=None))


def extremes(baseline: Assessment, candidate: Assessment) -> Extremes:
    """Pick the rows that improved most and that got worse most. Where the baseline answered some, among those."""
    pairs = _pairs(baseline, candidate)
    names = _metric_names(pairs.values(), _incomparable(baseline, candidate))
    if not names:
        return Extremes([], [], 0)
    metric = _leading(candidate, names)
    answered = {origin: pair for origin, pair in pairs.items() if pair[0].answer is not None}
    pool = answered or pairs
    sign = -1 if lower_is_better(metric) else 1
    gains = {}
    for origin, (before, after) in pool.items():
        if scored_by_both([(before, after)], metric):
            gains[origin] = sign * (after.mean(metric) - before.mean(metric))
    improved = sorted((origin for origin in gains if gains[origin] > _LEAST_CHANGE), key=lambda at: -gains[at])
    worsened = sorted((origin for origin in gains if gains[origin] < -_LEAST_CHANGE), key=lambda at: gains[at])
    return Extremes(improved[:_ROWS_SHOWN], worsened[:_ROWS_SHOWN], len(pool))


def _describe_rows(verdict: Verdict, baseline: Assessment, candidate: Assessment, pairs: Mapping[str, Pair]) -> None:
    prompts = len({before.group for before, _ in pairs.values()})
    if prompts < len(pairs):
        verdict["prompts"] = prompts
    unpaired = len(baseline.evaluation.rows.keys() ^ candidate.evaluation.rows.keys())
    if unpaired:
        verdict["unpaired_rows"] = unpaired
    if any(row.sums.get(_FAILURES) for pair in pairs.values() for row in pair):
        verdict["failure_reward"] = _failure_reward(baseline, candidate)
    if "loss" in verdict["metrics"] and baseline.tokenizer != candidate.tokenizer:
        verdict["loss_in_baseline_tokens"] = True
    if candidate.near_copies:
        verdict["near_copies"] = _near_copies(candidate.near_copies, pairs, _incomparable(baseline, candidate))
    changed = extremes(baseline, candidate)
    verdict["improved"] = [_row(origin, pairs[origin], verdict["metric"]) for origin in changed.improved]
    verdict["worsened"] = [_row(origin, pairs[origin], verdict["metric"]) for origin in changed.worsened]
    if changed.among < len(pairs):
        verdict["shown_from"] = changed.among


def _paired(baseline: Mapping[str, RowScores], candidate: Mapping[str, RowScores]) -> dict[str, Pair]:
    return {origin: (baseline[origin], row) for origin, row in candidate.items() if origin in baseline}


def _pairs(baseline: Assessment, candidate: Assessment) -> dict[str, Pair]:
    lowest = _failure_reward(baseline, candidate)
    pairs = _paired(_with_failures_at(lowest, baseline), _with_failures_at(lowest, candidate))
    if baseline.tokenizer == candidate.tokenizer:
        return pairs
    return {origin: (before, _in_tokens_of(before, after)) for origin, (before, after) in pairs.items()}


def _failure_reward(*assessments: Assessment) -> float:
    """Return what a rollout whose agent failed counts as: the worst of any of these models."""
    return min(each.evaluation.metrics.get(FAILURE_REWARD, 0.0) for each in assessments)


def _with_failures_at(reward: float, assessment: Assessment) -> dict[str, RowScores]:
    change = reward - _failure_reward(assessment)
    rows = dict(assessment.evaluation.rows)
    for origin, row in rows.items():
        if row.sums.get(_FAILURES) and "reward" in row.sums:
            total = row.sums["reward"] + row.sums[_FAILURES] * change
            rows[origin] = replace(row, sums=row.sums | {"reward": total})
    return rows


def _in_tokens_of(baseline: RowScores, candidate: RowScores) -> RowScores:
    """A tokenizer that cuts text finer has a lower loss a token, so both are divided by the baseline's count."""
    counts = {metric: weight for metric, weight in baseline.weights.items() if lower_is_better(metric)}
    return replace(candidate, weights=candidate.weights | counts)


def _incomparable(baseline: Assessment, candidate: Assessment) -> set[str]:
    return {metric for metric, ours in baseline.definitions.items() if candidate.definitions.get(metric, ours) != ours}


def _metric_names(pairs: Iterable[Pair], left_out: Iterable[str]) -> list[str]:
    names = dict.fromkeys(metric for before, after in pairs for metric in after.sums if metric in before.sums)
    return [name for name in names if name not in left_out]


def _metrics(pairs: Sequence[Pair], left_out: Iterable[str] = ()) -> dict[str, MetricComparison]:
    compared = {}
    for metric in _metric_names(pairs, left_out):
        scored = scored_by_both(pairs, metric)
        if scored:
            compared[metric] = compare_metric(scored, metric)
            compared[metric]["rows"] = len(scored)
    return compared


def _whole_set_metrics(baseline: Assessment, candidate: Assessment) -> dict[str, MetricComparison]:
    compared = {}
    of_tasks = [name.removeprefix("eval_") for name in candidate.evaluation.metrics if name.startswith(TASK_METRICS)]
    for metric in (*_WITHOUT_ROWS, *of_tasks):
        before = baseline.evaluation.metrics.get(f"eval_{metric}", math.nan)
        after = candidate.evaluation.metrics.get(f"eval_{metric}", math.nan)
        if math.isfinite(after - before):
            compared[metric] = MetricComparison(baseline=before, candidate=after, difference=after - before)
    return compared


def _leading(candidate: Assessment, metrics: Iterable[str]) -> str:
    names = list(metrics)
    if candidate.evaluation.leading in names:
        return str(candidate.evaluation.leading)
    return names[0]


def _near_copies(found: FoundCopies, pairs: Mapping[str, Pair], left_out: set[str]) -> NearCopies:
    origins = set(found.origins)
    copies = [origin for origin in pairs if origin in origins]
    described = NearCopies(rows=len(copies), training_rows=found.training_rows, complete=found.complete)
    if copies:
        described["origins"] = copies[:_ORIGINS_LISTED]
        described["metrics"] = _metrics([pairs[origin] for origin in copies], left_out)
        described["others"] = _metrics([pair for origin, pair in pairs.items() if origin not in origins], left_out)
    return described


def _row(origin: str, pair: Pair, metric: str) -> RowComparison:
    before, after = pair
    row = RowComparison(origin=origin, baseline=before.mean(metric), candidate=after.mean(metric))
    if after.prompt:
        row["prompt"] = _shortened(after.prompt)
    if after.reference is not None:
        row["reference"] = _shortened(after.reference)
    if before.answer is not None:
        row["baseline_answer"] = _shortened(before.answer)
    if after.answer is not None:
        row["candidate_answer"] = _shortened(after.answer)
    return row


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[: _LONGEST_TEXT // 2]} … {text[-_LONGEST_TEXT // 2 :]}"
