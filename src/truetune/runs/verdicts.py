"""verdict.json: a candidate model beside a baseline. `truetune compare` gives the same. Nothing here imports torch.

What was not measured is left out, and so most keys are optional.
"""

import json
from pathlib import Path
from typing import Literal, NotRequired, cast

from pydantic import TypeAdapter
from typing_extensions import TypedDict  # pydantic takes the standard one only from Python 3.12

from truetune import files, urls
from truetune.errors import InputError, check_version, first_line
from truetune.notices import notice
from truetune.runs.folder import RunFolder

VERDICT = "verdict.json"
START_SCORES = "scores/start.json"  # each row's, of the model that the run started from
RESULT_SCORES = "scores/result.json"
FORMAT_VERSION = 1
Outcome = Literal["better", "worse", "unclear"]
Collapse = Literal["empty", "cut", "repeating", "no_stop", "wrong"]


class MetricComparison(TypedDict):
    """One metric of both models. One that has no score for each row has no interval, and no verdict."""

    baseline: float
    candidate: float
    difference: float  # the candidate's less the baseline's
    interval: NotRequired[list[float]]  # paired, of 95%
    verdict: NotRequired[Outcome]
    rows: NotRequired[int]  # that both models have a score for
    rows_needed: NotRequired[int]  # in all, to settle a difference of this size


class RowComparison(TypedDict):
    """One held-out row, with both scores in the leading metric."""

    origin: str
    baseline: float
    candidate: float
    prompt: NotRequired[str]
    reference: NotRequired[str]
    baseline_answer: NotRequired[str]
    candidate_answer: NotRequired[str]


class CollapsedAnswer(TypedDict):
    """A general prompt that the baseline answered properly, and the candidate did not."""

    prompt: str
    kind: Collapse
    baseline_answer: str
    candidate_answer: str


class GeneralComparison(TypedDict):
    """What became of the model on the general prompts."""

    prompts: int
    forgot: NotRequired[bool]  # unless answers are missing that could change it
    baseline_missed_most: NotRequired[bool]  # so there was little to forget
    kl: NotRequired[float]  # from the baseline to the candidate, in nats a token
    answered: NotRequired[int]  # prompts that both models had the time to answer
    collapsed: NotRequired[list[CollapsedAnswer]]


class NearCopies(TypedDict):
    """The held-out rows that nearly copy a training row, and the metrics on them and on the others."""

    rows: int
    training_rows: int  # that were looked at
    complete: bool  # those are all that the run trained on
    origins: NotRequired[list[str]]  # of the first few
    metrics: NotRequired[dict[str, MetricComparison]]
    others: NotRequired[dict[str, MetricComparison]]


class LabelScores(TypedDict):
    """How well the candidate finds one label."""

    rows: int
    precision: NotRequired[float | None]
    recall: NotRequired[float | None]


class Verdict(TypedDict):
    """A whole comparison."""

    format_version: int
    baseline: str
    candidate: str
    rows: int
    verdict: Outcome
    metric: str  # that decides it
    metrics: dict[str, MetricComparison]
    prompts: NotRequired[int]  # where rows share them
    unpaired_rows: NotRequired[int]  # that only one of the models was scored on
    failure_reward: NotRequired[float]  # what a rollout counts as, where an agent failed
    on_training_rows: NotRequired[bool]  # one of the models trained on the rows that were named
    chosen_step: NotRequired[int]  # where these rows chose the checkpoint, or when to stop
    loss_in_baseline_tokens: NotRequired[bool]
    labels: NotRequired[dict[str, LabelScores]]
    confusion: NotRequired[dict[str, dict[str, int]]]  # counts, by the true label and then the predicted one
    general: NotRequired[GeneralComparison]
    near_copies: NotRequired[NearCopies]
    improved: NotRequired[list[RowComparison]]
    worsened: NotRequired[list[RowComparison]]
    shown_from: NotRequired[int]  # where those were picked among fewer rows: the ones that have both answers


def verdict_of(run: RunFolder) -> Verdict | None:
    """Return the verdict on the result that a run's folder holds. None if it has none, or a damaged one."""
    file = run.path / VERDICT
    if not file.is_file():
        return None
    try:
        return _read(file)
    except InputError as error:
        notice("verdict_damaged", f"{error} truetune compare gives it again.")
        return None


def write_verdict(run: RunFolder, verdict: Verdict) -> None:
    """Keep a verdict in a run's folder."""
    files.write_text(run.path / VERDICT, urls.with_urls(json.dumps(verdict, indent=1)) + "\n")


def _read(file: Path) -> Verdict:
    try:
        values = json.loads(file.read_bytes())
        check_version(str(file), values["format_version"], FORMAT_VERSION)
        TypeAdapter(Verdict).validate_python(values, strict=True)
        if values["metric"] not in values["metrics"]:
            raise ValueError("it lacks its leading metric")
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is not a verdict: {first_line(error)}.") from None
    return cast(Verdict, values)
