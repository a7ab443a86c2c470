"""report.html: a run's curves, data summary, sample answers and settings in one file that loads nothing else."""

import json
from collections import defaultdict
from collections.abc import Iterable
from html import escape
from importlib.resources import files as package_files
from typing import Any

from truetune import __version__, console, files
from truetune.config import Settings, to_plain
from truetune.reporting.card import final_metrics, format_value
from truetune.reporting.charts import line_chart
from truetune.runs.folder import RunFolder
from truetune.runs.rollout_log import RolloutLog, best_and_worst

_NOT_CHARTED = {"step", "epoch", "seconds", "tokens", "trained_tokens", "examples", "rows", "prompts"}
_TITLES = {
    "grad_norm": "Gradient norm",
    "kl": "KL",
    "truncated": "Share of completions cut",
    "zero_variance_groups": "Share of groups with equal rewards",
}
_MOST_EARLIER_SAMPLES = 50


def write_report(folder: RunFolder) -> None:
    files.write_text(folder.path / "report.html", _page(folder))


def _page(folder: RunFolder) -> str:
    settings, state, metrics = folder.settings(), folder.state(), folder.metrics()
    name, status = _text(settings.run_name or folder.path.resolve().name), _text(state.status)
    notices = "".join(f"<li>{_text(notice)}</li>" for notice in state.notices)
    body = [
        f'<header><h1>{name}<span class="status {status}">{status}</span></h1>',
        f"<p>{_text(settings.objective)} · {_text(settings.model)}</p></header>",
        f'<div class="card error">{_text(state.error)}</div>' if state.error else "",
        _metric_cards(metrics, state.total_steps, folder.settings().load_best_model_at_end),
        _section("Curves", _curves(metrics)),
        _section("Notices", notices and f'<div class="card"><ul>{notices}</ul></div>'),
        _section("Data and plan", f'<div class="card">{_table(state.summary)}</div>' if state.summary else ""),
        _section("Rollouts", _rollouts(RolloutLog(folder.path).latest())),
        _section("Sample answers", _samples(folder.samples())),
        _section("Settings", _settings(settings)),
        f"<footer>Written by truetune {__version__}</footer>",
    ]
    style = (package_files("truetune.reporting") / "report.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">\n"""
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{name} · truetune</title>\n<style>\n{style}</style></head>\n<body>\n"
        + "\n".join(filter(None, body))
        + "\n</body></html>\n"
    )


def _metric_cards(metrics: list[dict[str, Any]], total_steps: int | None, best: bool) -> str:
    values = {label: format_value(value) for label, value in final_metrics(metrics, best).items()}
    if "steps" in values:
        values["steps"] += f" of {total_steps:,}" if total_steps else ""
        values["training time"] = console.duration(sum(line.get("seconds", 0) for line in metrics if "loss" in line))
    cards = (f'<div class="card">{_text(label)}<b>{_text(value)}</b></div>' for label, value in values.items())
    return f'<div class="metrics">{"".join(cards)}</div>'


def _curves(metrics: list[dict[str, Any]]) -> str:
    """A chart for each metric in metrics.jsonl. Its training and evaluation values share that chart."""
    curves: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: {"training": [], "evaluation": []})
    for line in metrics:
        values = dict(line)
        if "loss" in line and line.get("seconds") and "tokens" in line:
            values["tokens_a_second"] = line["tokens"] / line["seconds"]
        for key, value in values.items():
            name = key.removeprefix("eval_")
            is_size = name != key and name.endswith(("_examples", "_tokens", "_prompts"))  # of a named set
            if isinstance(value, int | float) and name not in _NOT_CHARTED and not is_size:
                curves[name]["training" if "loss" in line else "evaluation"].append((line["step"], value))
    # Under GRPO the loss stays near 0, however much is learned.
    first = "reward" if any("reward" in line for line in metrics) else "loss"
    wide = line_chart(_title(first), curves.pop(first, {}), width=1000, height=300)
    names = sorted(curves, key=lambda name: not name.startswith(("rewards/", "completion_length")))
    others = "".join(line_chart(_title(name), curves[name]) for name in names)
    return wide + (others and f'<div class="grid">{others}</div>')


def _title(metric: str) -> str:
    kind, _, name = metric.partition("/")
    if kind in ("rewards", "logged"):
        return f"Reward: {console.printable(name)}" if kind == "rewards" else console.printable(name)
    return _TITLES.get(metric, metric.replace("_", " ").capitalize())


def _rollouts(lines: list[dict[str, Any]]) -> str:
    cards = []
    for kind, chosen in best_and_worst(lines).items():
        for line in chosen:
            title = f"{kind} of step {line['step']:,}: reward {format_value(line['reward'])}, row {line['row']:,}"
            rewards = ", ".join(f"{name} {format_value(value)}" for name, value in line["rewards"].items())
            answer = "completion" if line["finished"] else "completion, cut"
            rows = [("prompt", line["prompt"]), (answer, line["completion"]), ("rewards", rewards)]
            cards.append(f'<div class="card sample"><h3>{_text(title)}</h3>{_table(rows)}</div>')
    return "".join(cards)


def _samples(samples: list[dict[str, Any]]) -> str:
    by_prompt: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for sample in samples:
        by_prompt[sample["prompt"]].append((f"step {sample['step']:,}", sample["answer"]))
    cards = []
    for prompt, (*earlier, last) in by_prompt.items():
        shown = earlier[:: len(earlier) // _MOST_EARLIER_SAMPLES + 1]
        history = _folded(f"{len(shown)} of {len(earlier)} earlier answers", shown) if shown else ""
        cards.append(f'<div class="card sample"><h3>{_text(prompt)}</h3>{_table([last])}{history}</div>')
    return "".join(cards)


def _settings(settings: Settings) -> str:
    changed = to_plain(settings, only_changed=True)
    rest = [(name, value) for name, value in to_plain(settings).items() if name not in changed]
    return f'<div class="card">{_table(changed.items())}{_folded("Settings at their defaults", rest)}</div>'


def _section(title: str, content: str) -> str:
    return content and f"<h2>{title}</h2>{content}"


def _folded(title: str, rows: Iterable[tuple[str, Any]]) -> str:
    return f"<details><summary>{title}</summary>{_table(rows)}</details>"


def _table(rows: Iterable[tuple[str, Any]]) -> str:
    cells = "".join(f"<tr><th>{_text(label)}</th><td>{_text(value)}</td></tr>" for label, value in rows)
    return f"<table>{cells}</table>"


def _text(value: Any) -> str:
    return escape(console.printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))
