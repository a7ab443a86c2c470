"""Verdicts as HTML: a run's own, and that of two runs against each other."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from truetune.reporting.verdict import NO_VERDICT, STARTING_MODEL, examples, label_table, tone, verdict_lines
from truetune.runs.folder import RunFolder
from truetune.runs.verdicts import Verdict, verdict_of
from truetune.web.folders import Folders
from truetune.web.run import ResultKey, Run
from truetune.web.views import markup
from truetune.web.views.wording import for_page

_REMEMBERED = 64  # the page draws every two seconds


def of_run(run: Run, folders: Folders) -> str:
    """Show a finished run's verdict, or how to get one."""
    if run.status != "finished":
        return ""
    verdict = _stored(run.folder.path, run.result_key)
    if verdict:
        return _shown(verdict, STARTING_MODEL, "", folders)
    if any(name.startswith("eval_") for line in run.metrics() for name in line):
        return ""
    return markup.hint(" ".join(for_page([NO_VERDICT], folders)))


def tone_of(run: Run) -> markup.Tone:
    """A finished run is shown in green, unless its verdict says otherwise."""
    verdict = _stored(run.folder.path, run.result_key)
    if verdict and tone(verdict) != "good":
        return "note"
    return "good"


def of_runs(runs: Sequence[Run], folders: Folders) -> str:
    """Hold the first run against each of the others, and then each run against its own start."""
    finished = [run for run in runs if run.status == "finished"]
    parts = [_against(other, finished[0], folders) for other in finished[1:]]
    for run in finished:
        verdict = _stored(run.folder.path, run.result_key)
        if verdict:
            parts.append(_shown(verdict, STARTING_MODEL, run.name, folders))
    return "".join(parts)


def _against(baseline: Run, candidate: Run, folders: Folders) -> str:
    verdict = _between(baseline.folder.path, baseline.result_key, candidate.folder.path, candidate.result_key)
    if verdict:
        return _shown(verdict, baseline.name, candidate.name, folders)
    return markup.hint(
        f"{candidate.name} and {baseline.name} were not scored alike on the same held-back rows. "
        "In a terminal, truetune compare scores any two on rows that you name."
    )


def _shown(verdict: Verdict, baseline: str, candidate: str, folders: Folders) -> str:
    headline, *findings = verdict_lines(verdict, baseline)
    if candidate:
        headline = f"{candidate}: {headline}"
    rows = "".join(
        f"<h4>{markup.text(example.title)}</h4>"
        + markup.table((label, folders.short(text)) for label, text in example.fields)
        for example in examples(verdict)
    )
    box = markup.message(tone(verdict), headline, *findings)
    return box + markup.folded("Each label", _labels(verdict)) + markup.folded("What changed most", rows)


def _labels(verdict: Verdict) -> str:
    heading, *lines = label_table(verdict) or [[]]
    return markup.table(
        (line[0], ", ".join(f"{name} {cell}" for name, cell in zip(heading[1:], line[1:], strict=True) if cell != "0"))
        for line in lines
    )


@lru_cache(_REMEMBERED)
def _stored(folder: Path, _result: ResultKey) -> Verdict | None:
    return verdict_of(RunFolder(folder))


@lru_cache(_REMEMBERED)
def _between(baseline: Path, _first: ResultKey, candidate: Path, _second: ResultKey) -> Verdict | None:
    from truetune.evaluation.comparison import compare_results  # scipy is slow to import

    return compare_results(RunFolder(baseline), RunFolder(candidate))
