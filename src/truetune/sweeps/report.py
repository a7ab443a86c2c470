"""What a sweep found, in words and as report.html."""

from collections import Counter
from html import escape
from pathlib import Path

from truetune import console, storage
from truetune.reporting.charts import Dot, line_chart, scatter_chart
from truetune.reporting.metrics import format_value
from truetune.reporting.report import grid_card, write_page
from truetune.reporting.verdict import headline
from truetune.runs.folder import RunFolder
from truetune.runs.verdicts import verdict_of
from truetune.sweeps.record import SweepRecord, Trial
from truetune.sweeps.space import Dimension

_CURVES_SHOWN = 8


def described(trial: Trial) -> str:
    """Return a trial's settings as they would be typed."""
    return " ".join(f"{name}={_shown(value)}" for name, value in trial.settings.items())


def conclusion(record: SweepRecord, folder: Path) -> list[str]:
    """Name the best run, and say whether the runner-up is really worse. At least one trial has a value."""
    best, *others = record.ranked()
    counts = ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in record.trials).items())
    lines = [f"The best is {best.name}, with {record.metric} {format_value(best.value)}: {described(best)}."]
    if others:
        second = others[0]
        pruned = ", pruned" if second.status == "pruned" else ""
        lines.append(f"The runner-up is {second.name}{pruned}, with {format_value(second.value)}: {described(second)}.")
        if (second.status, second.value) == (best.status, best.value) and second.loss > best.loss:
            lines.append("The lower eval_loss decided between them.")
        lines.append(_is_it_worse(record, RunFolder(folder / second.name), RunFolder(folder / best.name)))
        lines.append("The best was chosen on these same rows, which flatters it a little.")
    verdict = verdict_of(RunFolder(folder / best.name))
    if verdict:
        lines.append(f"{best.name}: {headline(verdict)}")
    return [*lines, f"Trials: {counts}."]


def write_sweep_report(record: SweepRecord, folder: Path, lines: list[str]) -> None:
    """Write the conclusion, the metric against each setting, and a table of the trials."""
    first, *others = map(_text, lines)
    items = "".join(f"<li>{line}</li>" for line in others)
    charts = "".join(_against(record, dimension) for dimension in record.space)
    curves = {trial.name: list(enumerate(trial.curve, 1)) for trial in record.ranked()[:_CURVES_SHOWN]}
    body = [
        f"<header><h1>{_text(folder.name)}</h1><p>a sweep of {len(record.trials)} trials</p></header>",
        f'<h2>Result</h2><div class="card verdict"><h3>{first}</h3><ul>{items}</ul></div>',
        f'<h2>{_text(str(record.metric))} against each setting</h2><div class="grid">{charts}</div>',
        f"<h2>Trials</h2>{grid_card(_table(record))}",
        f"<h2>Curves</h2>{line_chart(f'{record.metric} at each evaluation', curves, width=1000, height=300)}",
    ]
    write_page(folder / "report.html", folder.name, "\n".join(body))
    storage.publish(folder / "report.html")


def _is_it_worse(record: SweepRecord, second: RunFolder, best: RunFolder) -> str:
    from truetune.evaluation.comparison import compare_results

    verdict = compare_results(second, best, same_files=True)
    compared = None
    if verdict:
        compared = verdict["metrics"].get(str(record.metric).removeprefix("eval_"))
    if compared is None:
        return "Whether it is really worse is unclear: the two have no scores of one kind on the same rows."
    if "interval" not in compared:
        return f"Whether it is really worse is unclear: {record.metric} has no interval on these rows."
    low, high = compared["interval"]
    measured = f"the best differs by {compared['difference']:+.3g}, with a 95% interval of {low:+.3g} to {high:+.3g}"
    if compared["verdict"] == "better":
        return f"It is really worse: {measured}."
    if compared["verdict"] == "worse":
        return f"It was better when it was pruned: {measured}."
    if "rows_needed" in compared:
        measured += f". About {compared['rows_needed']:,} held-out rows would settle it"
    return f"Whether it is really worse is unclear: {measured}."


def _against(record: SweepRecord, dimension: Dimension) -> str:
    dots: list[Dot] = []
    for trial in record.ranked():
        value = trial.settings[dimension.name]
        position = value if dimension.is_range else dimension.values.index(value)
        assert isinstance(position, int | float) and trial.value is not None
        series = trial.status if dots else "best"
        dots.append(Dot(position, trial.value, series, f"{trial.name}: {described(trial)}"))
    choices = () if dimension.is_range else [_shown(value) for value in dimension.values]
    return scatter_chart(dimension.name, dots, choices, is_log=dimension.is_log)


def _table(record: SweepRecord) -> list[list[str]]:
    table = [["run", *(dimension.name for dimension in record.space), str(record.metric), "status"]]
    for trial in [*record.ranked(), *(trial for trial in record.trials if trial.value is None)]:
        value = "" if trial.value is None else format_value(trial.value)
        if trial.error:
            status = f"{trial.status}: {trial.error}"
        else:
            status = trial.status
        table.append([trial.name, *map(_shown, trial.settings.values()), value, status])
    return table


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _text(text: str) -> str:
    return escape(console.printable(text))
