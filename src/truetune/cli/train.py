"""truetune train"""

import shlex

from truetune import api, console
from truetune.cli.options import SettingsParser
from truetune.errors import InputError
from truetune.reporting.verdict import headline
from truetune.results import TrainResult
from truetune.runs.verdicts import Verdict


def main(arguments: list[str]) -> int:
    options = SettingsParser("train", "Train; the same command again resumes.").parse(arguments)
    for name in ("callbacks", "loss"):
        if name in options.settings:
            raise InputError(f"Unknown setting {name!r}. It is an argument of truetune.train, in Python.")
    result = api.train(options.file, **options.settings)
    console.result(f"Trained {result.steps:,} steps; {', '.join(_last_figures(result))}.")
    lines = [
        ("verdict", _in_short(result.verdict)),
        ("result", str(result.output_dir)),
        ("report", str(result.output_dir / "report.html")),
    ]
    if result.hub_url:
        lines.append(("on the Hub", result.hub_url))
    lines.append(("try next", f"truetune chat {shlex.quote(str(result.output_dir))}"))
    console.result(console.table(lines))
    return 0


def _in_short(verdict: Verdict | None) -> str:
    if verdict is None:
        return "none; it needs held-out rows, from --eval_fraction or --eval_data"
    return headline(verdict)


def _last_figures(result: TrainResult) -> list[str]:
    figures = []
    rewards = [line["reward"] for line in result.metrics if "reward" in line]
    if rewards:
        figures.append(f"last reward {rewards[-1]:.4f}")
    elif result.loss is not None:
        figures.append(f"last loss {result.loss:.4f}")
    for name, value in (result.eval or {}).items():
        if name in ("eval_loss", "eval_reward"):
            figures.append(f"{name} {value:.4f}")
    return figures
