"""Runs as HTML: the list, and one run in full."""

from collections.abc import Sequence

from truetune import console
from truetune.reporting.metrics import NOTHING_LEARNED, format_value, leading_metric, learned_nothing, points
from truetune.runs.rollout_log import RolloutLog, best_and_worst, trajectory
from truetune.web.folders import Folders
from truetune.web.run import Run
from truetune.web.views import curves, markup, verdicts
from truetune.web.views.markup import text
from truetune.web.views.wording import facts, for_page

DETAILS = ("Sample answers", "More curves", "Summary", "Log")
_CARDS = {
    "loss": "loss",
    "eval_loss": "loss on held-back data",
    "accuracy": "accuracy",
    "reward": "reward",
    "eval_reward": "reward on held-back data",
}
_PASSING_STATES = {
    "starting": ("Getting ready", "Loading the model and reading the data. A first download can be slow."),
    "stopping": ("Stopping", "It finishes the current step and saves, so that nothing is lost."),
    "stopped": ("Stopped", "Resume goes on from where it was."),
}
_LOG_LINES = 30


def run_list(runs: Sequence[Run], chosen_name: str) -> str:
    """Return a button for each run, with the chosen one pressed."""
    rows = "".join(
        f'<button class="run" data-run="{text(run.name)}" aria-pressed="{str(run.name == chosen_name).lower()}">'
        f"<b>{text(run.name)}</b>{_badge(run)}<small>{_progress(run)}</small></button>"
        for run in runs
    )
    return f'<div class="runs">{rows}</div>'


def headline(run: Run, folders: Folders) -> str:
    """Show a run's name, how it stands, and its latest figures."""
    title = f'<h2 class="title">{text(run.name)}{_badge(run)}</h2>'
    parts = [title, verdicts.of_run(run, folders), _state(run, folders)]
    if run.step():
        parts.append(f'<progress max="{int(run.state.total_steps)}" value="{run.step()}"></progress>')
    parts.append(markup.metric_cards(_latest_metrics(run)))
    return "".join(parts)


def notices(run: Run, folders: Folders) -> str:
    """Return a run's notices in one box, or nothing if it has none."""
    if not run.state.notices:
        return ""
    return markup.message("warn", "Worth a look", *for_page(run.state.notices, folders))


def limits(run: Run | None, name: str | None, of_a_reward_model: str) -> str:
    """Say why Chat or Share cannot offer all that it has for the run of this name, if that is so."""
    if name is None:
        return markup.message("note", "No runs yet", "Set one up and press Train.")
    if run is None:
        return markup.message("bad", f"There is no run named “{name}”", "Choose one from the list.")
    if run.status != "finished":
        return markup.message("note", f"{run.name} has not finished", "Watch shows how it stands.")
    if run.is_reward_model:
        reason = f"It gives scores and not text, so {of_a_reward_model}."
        return markup.message("note", f"{run.name} is a reward model", reason)
    return ""


def details(run: Run, folders: Folders) -> list[str]:
    """Return the content of each of `DETAILS`."""
    log = "\n".join(run.job.log().splitlines()[-_LOG_LINES:])
    parts = (
        _rollouts(run) + _samples(run),
        curves.detailed(run),
        markup.table(facts(run.state.summary, folders)),
        markup.tokens(folders.short(log)),
    )
    return [part or markup.hint("Nothing yet.") for part in parts]


def _samples(run: Run) -> str:
    samples = run.folder.samples()
    latest = [sample for sample in samples if sample["step"] == samples[-1]["step"]]
    return "".join(markup.tokens(sample["prompt"], sample["answer"]) for sample in latest)


def _rollouts(run: Run) -> str:
    parts = []
    for kind, lines in best_and_worst(RolloutLog(run.folder.path).latest()).items():
        for line in lines:
            outcome = f"reward {format_value(line['reward'])}"
            if line.get("failure"):
                outcome = f"the agent {line['failure']}"
            parts.append(f"<h4>{kind} of step {text(line['step'])}: {text(outcome)}</h4>")
            turns = [(prompt, completion) for _, prompt, completion in trajectory(line)]
            parts += [markup.tokens(*turn) for turn in turns or [(f"{line['prompt']}\n", line["completion"])]]
    return "".join(parts)


def _state(run: Run, folders: Folders) -> str:
    cause = for_page([run.cause], folders) if run.cause else []
    if run.status in _PASSING_STATES:
        return markup.message("note", *_PASSING_STATES[run.status])
    if run.status == "waiting":
        turn = "Another run is using the device."
        if run.ahead:
            turn = f"{run.ahead} ahead of it in the queue."
        return markup.message(
            "note", "Waiting for its turn", f"{turn} It starts by itself, even if you close this page."
        )
    if run.status == "training":
        return markup.hint("You can close this page. The run goes on, and will be here when you come back.")
    if run.status == "failed":
        return markup.message("bad", "This run failed", *cause)
    if learned_nothing(run.metrics()) or not run.state.total_steps:
        return markup.message("bad", "Nothing was learned", NOTHING_LEARNED, _why_no_update(run), *cause)
    if cause:
        return markup.message("warn", "Trained, but the last part failed", *cause)
    ready = markup.message(verdicts.tone_of(run), "Ready to try")
    return limits(run, run.name, "it cannot chat, and has no GGUF") or ready


def _why_no_update(run: Run) -> str:
    if leading_metric(run.metrics()) != "reward":
        return ""
    return (
        "It learns from answers that score better than others to the same prompt, and there were none. "
        "“Sample answers” shows what it wrote, and how that was scored."
    )


def _latest_metrics(run: Run) -> list[tuple[str, str]]:
    metrics = run.metrics()
    if not metrics:
        return []
    values = [("step", f"{run.step():,} of {run.state.total_steps:,}")]
    for key, label in _CARDS.items():
        found = points(metrics, key)
        if found and (key != "loss" or leading_metric(metrics) == "loss"):
            values.append((label, format_value(found[-1][1])))
    values.append(("time spent", console.duration(sum(seconds for _, seconds in points(metrics, "seconds")))))
    seconds_left = run.seconds_left()
    if seconds_left is not None:
        values.append(("time left", console.duration(seconds_left)))
    return values


def _badge(run: Run) -> str:
    return f'<span class="badge {run.status}">{run.status}</span>'


def _progress(run: Run) -> str:
    if not run.step():
        return "no steps yet"
    return f"step {run.step():,} of {run.state.total_steps:,}"
