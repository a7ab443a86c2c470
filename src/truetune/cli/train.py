"""truetune train"""

import shlex

from truetune import api, console
from truetune.cli.options import SettingsParser
from truetune.errors import InputError


def main(arguments: list[str]) -> int:
    options = SettingsParser("train", "Train; the same command again resumes.").parse(arguments)
    if functions := sorted({"loss", "callbacks"} & options.settings.keys()):
        raise InputError(f"Unknown setting {functions[0]!r}. It is an argument of truetune.train, in Python.")
    result = api.train(options.file, **options.settings)
    figures = [f"last loss {result.loss:.4f}"] if result.loss is not None else []
    if rewards := [line["reward"] for line in result.metrics if "reward" in line]:
        figures = [f"last reward {rewards[-1]:.4f}"]
    figures += [
        f"{name} {value:.4f}" for name, value in (result.eval or {}).items() if name in ("eval_loss", "eval_reward")
    ]
    folder = shlex.quote(str(result.output_dir))
    console.result(f"Trained {result.steps:,} steps; {', '.join(figures)}.")
    lines = [("result", str(result.output_dir)), ("report", str(result.output_dir / "report.html"))]
    lines += [("on the Hub", result.hub_url)] if result.hub_url else []
    console.result(console.table([*lines, ("try next", f"truetune chat {folder}")]))
    return 0
