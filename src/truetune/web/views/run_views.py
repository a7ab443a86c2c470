"""Runs as HTML: the list, one run in full, and several runs' curves together."""

import math
import re
from collections.abc import Mapping, Sequence

from truetune import console
from truetune.reporting.charts import line_chart
from truetune.reporting.metrics import Points, format_value
from truetune.runs.rollout_log import RolloutLog, best_and_worst
from truetune.web.folders import Folders
from truetune.web.runs import Run
from truetune.web.views import markup
from truetune.web.views.markup import text
from truetune.web.views.wording import facts, for_page

DETAILS = "Sample answers", "More curves", "Summary", "Log"
MOST_COMPARED = 4  # the charts have that many colours
_CHARTS = {
    "Cross-entropy (lower is better)": {"training": "cross_entropy", "held-back data": "eval_cross_entropy"},
    "Loss (lower is better)": {"training": "loss", "held-back data": "eval_loss"},
    "Reward (higher is better)": {"training": "reward", "held-back data": "eval_reward"},
    "Length of an answer, in tokens": {"training": "completion_length", "held-back data": "eval_completion_length"},
    "Rewards": {"chosen": "reward_chosen", "rejected": "reward_rejected"},
    "Reward margin (higher is better)": {"training": "reward_margin", "held-back data": "eval_reward_margin"},
    "Accuracy": {"training": "accuracy", "held-back data": "eval_accuracy"},
}
_DETAILED_CHARTS = {"Learning rate": {"rate": "learning_rate"}, "Gradient norm": {"norm": "grad_norm"}}
_COMPARED = {
    "Training loss": "loss",
    "Loss on held-back data": "eval_loss",
    "Reward": "reward",
    "Reward on held-back data": "eval_reward",
    "Reward margin": "reward_margin",
    "Accuracy": "accuracy",
}
_WIDE, _WIDEST, _NARROW = (860, 260), (1180, 280), (320, 190)
_LOG_LINES = 30


def run_list(runs: Sequence[Run], selected: str | None) -> str:
    rows = (
        f'<button class="run" data-run="{text(run.id)}" aria-pressed="{str(run.id == selected).lower()}">'
        f"<b>{text(run.name)}</b>{_badge(run)}<small>{_steps(run)}</small></button>"
        for run in runs
    )
    return "".join(rows)


def headline(run: Run, folders: Folders) -> str:
    bar = f'<progress max="{int(run.state.total_steps)}" value="{run.step()}"></progress>' if run.step() else ""
    title = f'<h2 class="title">{text(run.name)}{_badge(run)}</h2>'
    return title + _state(run, folders) + bar + markup.metric_cards(_latest_metrics(run))


def curves(run: Run, folders: Folders) -> str:
    """And the run's notices, which are never folded away."""
    leading = "reward" if _points(run, "reward") else "loss"  # GRPO's loss stays near 0, whatever it learns
    title = next(title for title, keys in _CHARTS.items() if leading in keys.values())
    first = _wide_chart(title, _series(run, _CHARTS[title]), _WIDE)
    others = _charts(run, {other: keys for other, keys in _CHARTS.items() if other != title})
    notices = [for_page(notice, folders) for notice in run.state.notices]
    return first + _grid(others) + (markup.message("warn", "Worth a look", *notices) if notices else "")


def limits(run: Run | None, of_a_reward_model: str) -> str:
    """Why Chat or Share cannot offer all that it has for this run, if that is so."""
    if run is None:
        return markup.message("note", "No runs yet", "Set one up and press Train.")
    if run.status != "finished":
        return markup.message(
            "note", f"{run.name} has not finished", "Watch shows how it stands. Or choose another run."
        )
    reason = f"It gives scores and not text, so {of_a_reward_model}."
    return markup.message("note", f"{run.name} is a reward model", reason) if run.is_reward_model else ""


def details(run: Run, folders: Folders) -> list[str]:
    """One for each of `DETAILS`."""
    samples = run.folder.samples()
    latest = [sample for sample in samples if sample["step"] == samples[-1]["step"]]
    answers = (f'<div class="tokens">{text(one["prompt"])}<mark>{text(one["answer"])}</mark></div>' for one in latest)
    log = folders.short("\n".join(run.job.log().splitlines()[-_LOG_LINES:]))
    parts = (
        _rollouts(run) + "".join(answers),
        _grid(_charts(run, _DETAILED_CHARTS)),
        markup.table(facts(run.state.summary, folders)),
        log and f'<div class="tokens">{text(log)}</div>',
    )
    return [part or markup.hint("Nothing yet.") for part in parts]


def _rollouts(run: Run) -> str:
    return "".join(
        f"<h4>{kind} of step {text(line['step'])}: reward {text(format_value(line['reward']))}</h4>"
        f'<div class="tokens">{text(line["prompt"])}\n<mark>{text(line["completion"])}</mark></div>'
        for kind, lines in best_and_worst(RolloutLog(run.folder.path).latest()).items()
        for line in lines
    )


def comparison(runs: Sequence[Run]) -> str:
    charts = (_compared(runs, title, key) for title, key in _COMPARED.items())
    return "".join(charts) or markup.empty("Nothing to compare yet", "Choose runs that have taken a step.")


def _compared(runs: Sequence[Run], title: str, key: str) -> str:
    """A run keeps its colour in every chart, whichever others have that figure."""
    having = {place: run for place, run in enumerate(runs) if any(math.isfinite(y) for _, y in _points(run, key))}
    series = {run.name: _points(run, key) for run in having.values()}
    chart = _wide_chart(f"{title}: {next(iter(series))}" if len(series) == 1 else title, series, _WIDEST)
    return re.sub(r'(?<=series-)\d(?=")', lambda number: str(list(having)[int(number[0])]), markup.inert(chart))


def _state(run: Run, folders: Folders) -> str:
    cause = for_page(run.cause or "", folders)
    turn = f"{run.ahead} ahead of it in the queue." if run.ahead else "Another run is using the device."
    messages: dict[str, tuple[markup.Tone, str, str]] = {
        "waiting": ("note", "Waiting for its turn", f"{turn} It starts by itself, even if you close this page."),
        "starting": ("note", "Getting ready", "Loading the model and reading the data. A first download can be slow."),
        "stopping": ("note", "Stopping", "It finishes the current step and saves, so that nothing is lost."),
        "stopped": ("note", "Stopped", "Resume goes on from where it was."),
        "failed": ("bad", "This run failed", cause),
        "finished": ("warn", "Trained, but the last part failed", cause) if cause else ("good", "Ready to try", ""),
    }
    if run.status == "finished" and not cause and run.is_reward_model:
        return limits(run, "it cannot chat, and has no GGUF")
    if run.status == "training":
        return '<p class="hint">You can close this page. The run goes on, and will be here when you come back.</p>'
    return markup.message(*messages[run.status])


def _latest_metrics(run: Run) -> list[tuple[str, str]]:
    if not run.metrics():
        return []
    values = [("step", f"{run.step():,} of {run.state.total_steps:,}")]
    shown = {"loss": "loss", "loss on held-back data": "eval_loss", "accuracy": "accuracy", "reward": "reward"}
    for label, key in (shown | {"reward on held-back data": "eval_reward"}).items():
        values += [(label, format_value(points[-1][1]))] if (points := _points(run, key)) else []
    values.append(("time spent", console.duration(sum(seconds for _, seconds in _points(run, "seconds")))))
    left = run.seconds_left()
    return values if left is None else [*values, ("time left", console.duration(left))]


def _points(run: Run, key: str) -> list[tuple[float, float]]:
    return [(line["step"], line[key]) for line in run.metrics() if isinstance(line.get(key), int | float)]


def _series(run: Run, keys: dict[str, str]) -> dict[str, Points]:
    return {name: _points(run, key) for name, key in keys.items()}


def _charts(run: Run, charts: dict[str, dict[str, str]]) -> list[str]:
    return [line_chart(title, _series(run, keys), *_NARROW) for title, keys in charts.items()]


def _wide_chart(title: str, series: Mapping[str, Points], size: tuple[int, int]) -> str:
    """Labels shrink with a drawing, so a narrow screen gets a drawing of its own."""
    wide, narrow = (line_chart(title, series, *each) for each in (size, _NARROW))
    return wide and f'<div class="wide">{wide}</div><div class="narrow">{narrow}</div>'


def _grid(charts: Sequence[str]) -> str:
    return f'<div class="charts">{"".join(charts)}</div>' if any(charts) else ""


def _badge(run: Run) -> str:
    return f'<span class="badge {run.status}">{run.status}</span>'


def _steps(run: Run) -> str:
    return f"step {run.step():,} of {run.state.total_steps:,}" if run.step() else "no steps yet"
