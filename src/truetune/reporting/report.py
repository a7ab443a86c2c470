"""report.html: a run's curves, data summary, sample answers and settings in one file that loads nothing else."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files as package_files
from pathlib import Path

from truetune import console, files, urls
from truetune.config import RunConfig
from truetune.notices import Notice, as_yaml
from truetune.objectives.objective import BestMetric
from truetune.reporting.charts import line_chart
from truetune.reporting.metrics import (
    NOTHING_LEARNED,
    Line,
    final_metrics,
    format_value,
    leading_metric,
    learned_nothing,
    named_sets,
    training_steps,
)
from truetune.reporting.verdict import NO_VERDICT, examples, label_table, tone, verdict_lines
from truetune.runs.folder import RunFolder, best_metric_of
from truetune.runs.rollout_log import RolloutLog, best_and_worst, trajectory
from truetune.runs.verdicts import Verdict, verdict_of
from truetune.version import __version__

_NOT_CHARTED = {"step", "epoch", "seconds", "tokens", "trained_tokens", "examples", "rows", "prompts"}
_TITLES = {
    "grad_norm": "Gradient norm",
    "kl": "KL",
    "truncated": "Share of completions cut",
    "zero_variance_groups": "Share of groups with equal rewards",
}
_MOST_EARLIER_SAMPLES = 50

_Curve = dict[str, list[tuple[float, float]]]  # one metric's series, by name


def write_report(folder: RunFolder) -> None:
    """Write report.html from what the run's folder holds now."""
    config = folder.config()
    name = config.output.run_name or folder.path.resolve().name
    write_page(folder.path / "report.html", name, _body(folder, config, _text(name)))


def write_page(file: Path, title: str, body_html: str) -> None:
    """Write a page in the report's style, which loads nothing else."""
    style = (package_files("truetune.reporting") / "report.css").read_text(encoding="utf-8")
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">\n"""
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_text(title)} · truetune</title>\n<style>\n{style}</style></head>\n"
        f"<body>\n{body_html}\n</body></html>\n"
    )
    files.write_text(file, urls.with_urls(page))


def _body(folder: RunFolder, config: RunConfig, name_html: str) -> str:
    state = folder.state()
    metrics = folder.metrics()
    status = _text(state.status)
    parts = [
        f'<header><h1>{name_html}<span class="status {status}">{status}</span></h1>',
        f"<p>{_text(config.objective.objective)} · {_text(config.model.model)}</p></header>",
    ]
    if state.error:
        parts.append(f'<div class="card error">{_worded(state.error)}</div>')
    if learned_nothing(metrics):
        parts.append(f'<div class="card error">Nothing was learned. {NOTHING_LEARNED}</div>')
    parts.append(_metric_cards(metrics, state.total_steps, best_metric_of(config)))
    if state.status == "finished" and state.total_steps:
        parts.append(_section("Verdict", _verdict(verdict_of(folder), metrics)))
    parts += [
        _section("Curves", _charts(metrics)),
        _section("Notices", _notices(state.notices)),
        _section("Data and plan", _summary(state.summary)),
        _section("Rollouts", _rollouts(RolloutLog(folder.path).latest())),
        _section("Sample answers", _samples(folder.samples())),
        _section("Settings", _settings(config)),
        f"<footer>Written by truetune {__version__}</footer>",
    ]
    return "\n".join(part for part in parts if part)


def _metric_cards(metrics: list[Line], total_steps: int, best: BestMetric | None) -> str:
    values = {label: format_value(value) for label, value in final_metrics(metrics, best).items()}
    if "steps" in values:
        if total_steps:
            values["steps"] += f" of {total_steps:,}"
        values["training time"] = console.duration(sum(line.get("seconds", 0) for line in training_steps(metrics)))
    cards = "".join(f'<div class="card">{_text(label)}<b>{_text(value)}</b></div>' for label, value in values.items())
    return f'<div class="metrics">{cards}</div>'


def _verdict(verdict: Verdict | None, metrics: list[Line]) -> str:
    if verdict is None:
        was_evaluated = len(training_steps(metrics)) < len(metrics)
        if was_evaluated:
            return ""
        return f'<div class="card">{_worded(NO_VERDICT)}</div>'
    headline, *findings = verdict_lines(verdict)
    items = "".join(f"<li>{_text(finding)}</li>" for finding in findings)
    cards = [f'<div class="card verdict {tone(verdict)}"><h3>{_text(headline)}</h3><ul>{items}</ul></div>']
    cards.append(grid_card(label_table(verdict)))
    for example in examples(verdict):
        cards.append(f'<div class="card sample"><h3>{_text(example.title)}</h3>{_table(example.fields)}</div>')
    return "".join(cards)


def grid_card(table: Sequence[Sequence[str]]) -> str:
    """Return a table whose first line is its heading, or nothing for no lines."""
    if not table:
        return ""
    heading = "".join(f"<th>{_text(cell)}</th>" for cell in table[0])
    lines = ["".join(f"<td>{_text(cell)}</td>" for cell in line) for line in table[1:]]
    rows = "".join(f"<tr>{cells}</tr>" for cells in [heading, *lines])
    return f'<div class="card columns"><table>{rows}</table></div>'


def _charts(metrics: list[Line]) -> str:
    curves = _curves(metrics)
    leading = leading_metric(metrics)
    wide = line_chart(_title(leading), curves.pop(leading, {}), width=1000, height=300)
    names = sorted(curves, key=lambda name: not name.startswith(("rewards/", "completion_length")))
    others = "".join(line_chart(_title(name), curves[name]) for name in names)
    if not others:
        return wide
    return f'{wide}<div class="grid">{others}</div>'


def _curves(metrics: list[Line]) -> dict[str, _Curve]:
    """Gather each metric's values: those of training, of evaluation, and of each named evaluation set."""
    sets = sorted(named_sets(metrics), key=len, reverse=True)  # one name may start another
    curves: dict[str, _Curve] = defaultdict(lambda: defaultdict(list, training=[], evaluation=[]))
    for line in metrics:
        values = dict(line)
        if "loss" in line and line.get("seconds") and "tokens" in line:
            values["tokens_a_second"] = line["tokens"] / line["seconds"]
        for key, value in values.items():
            series, metric = _series_and_metric(line, key, sets)
            if isinstance(value, int | float) and metric not in _NOT_CHARTED:
                curves[metric][series].append((line["step"], value))
    return curves


def _series_and_metric(line: Line, key: str, sets: Sequence[str]) -> tuple[str, str]:
    if "loss" in line:
        return "training", key
    for name in sets:
        if key.startswith(f"eval_{name}_"):
            return f"evaluation: {console.printable(name)}", key.removeprefix(f"eval_{name}_")
    return "evaluation", key.removeprefix("eval_")


def _title(metric: str) -> str:
    kind, _, name = metric.partition("/")
    if kind == "rewards":
        return f"Reward: {console.printable(name)}"
    if kind == "logged":
        return console.printable(name)
    return _TITLES.get(metric, metric.replace("_", " ").capitalize())


def _notices(notices: Sequence[Notice]) -> str:
    if not notices:
        return ""
    items = "".join(f"<li>{_worded(notice)}</li>" for notice in notices)
    return f'<div class="card"><ul>{items}</ul></div>'


def _worded(notice: Notice) -> str:
    return _text(notice.worded(as_yaml))


def _summary(rows: Sequence[tuple[str, str]]) -> str:
    if not rows:
        return ""
    return f'<div class="card">{_table(rows)}</div>'


def _rollouts(lines: list[Line]) -> str:
    cards = []
    for kind, chosen in best_and_worst(lines).items():
        for line in chosen:
            if line["reward"] is None:
                outcome = "no reward"
            else:
                outcome = f"reward {format_value(line['reward'])}"
            title = f"{kind} of step {line['step']:,}: {outcome}, row {line['row']:,}"
            cards.append(f'<div class="card sample"><h3>{_text(title)}</h3>{_rollout(line)}</div>')
    return "".join(cards)


def _rollout(line: Line) -> str:
    """Show how a rollout ended, and below that each call of its agent."""
    rows = [("prompt", line["prompt"])]
    if line.get("failure"):
        rows.append(("the agent", line["failure"]))
    else:
        rows.append(("completion" if line["finished"] else "completion, cut", line["completion"]))
        rows.append(("rewards", ", ".join(f"{name} {format_value(value)}" for name, value in line["rewards"].items())))
    calls = [row for title, prompt, written in trajectory(line) for row in ((title, prompt), ("the model", written))]
    if not calls:
        return _table(rows)
    return _table(rows) + _folded("The whole trajectory", calls)


def _samples(samples: list[Line]) -> str:
    answers_by_prompt: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for sample in samples:
        answers_by_prompt[sample["prompt"]].append((f"step {sample['step']:,}", sample["answer"]))
    cards = []
    for prompt, (*earlier, last) in answers_by_prompt.items():
        shown = earlier[:: len(earlier) // _MOST_EARLIER_SAMPLES + 1]
        history = ""
        if shown:
            history = _folded(f"{len(shown)} of {len(earlier)} earlier answers", shown)
        cards.append(f'<div class="card sample"><h3>{_text(prompt)}</h3>{_table([last])}{history}</div>')
    return "".join(cards)


def _settings(config: RunConfig) -> str:
    changed = config.to_plain(only_changed=True)
    rest = [(name, value) for name, value in config.to_plain().items() if name not in changed]
    return f'<div class="card">{_table(changed.items())}{_folded("Settings at their defaults", rest)}</div>'


def _section(title: str, html: str) -> str:
    if not html:
        return ""
    return f"<h2>{title}</h2>{html}"


def _folded(title: str, rows: Iterable[tuple[str, object]]) -> str:
    return f"<details><summary>{title}</summary>{_table(rows)}</details>"


def _table(rows: Iterable[tuple[str, object]]) -> str:
    cells = "".join(f"<tr><th>{_text(label)}</th><td>{_text(value)}</td></tr>" for label, value in rows)
    return f"<table>{cells}</table>"


def _text(value: object) -> str:
    """Escape a value for HTML. One that is not a string is shown as JSON."""
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    return escape(console.printable(value))
