"""A verdict in words, for the terminal, the report, the model card and the page."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal, NamedTuple

from truetune.notices import Notice
from truetune.reporting.metrics import format_value
from truetune.runs.verdicts import Collapse, GeneralComparison, LabelScores, MetricComparison, RowComparison, Verdict

STARTING_MODEL = "the starting model"
NO_VERDICT = Notice(
    "no_verdict",
    "No rows were held out, so there is no verdict.",
    remedy="For one, train with `eval_fraction=0.1` or `eval_data`, or give other rows to truetune compare.",
)

_OUTCOMES = {"better": "Better than", "worse": "Worse than", "unclear": "Unclear whether it differs from"}
_COLLAPSES: dict[Collapse, str] = {
    "empty": "empty",
    "cut": "cut short",
    "repeating": "repeating",
    "no_stop": "without a stop token",
    "wrong": "no longer right",
}
_FORGETTING = {True: "Signs of forgetting", False: "Forgetting is not flagged", None: "Forgetting is not settled"}
_MOST_COLUMNS = 100  # of a confusion matrix; verdict.json has a larger one
_MOST_ROWS_WORTH_NAMING = 1_000_000


class Example(NamedTuple):
    """A row or a general prompt, with both models' answers. All of it is the user's text, or a model's."""

    title: str
    fields: list[tuple[str, str]]


def headline(verdict: Verdict, baseline: str = STARTING_MODEL) -> str:
    """Return the verdict in one sentence."""
    kind = "held-out"
    if verdict["metric"].startswith("tasks/"):
        kind = "benchmark"
    elif verdict.get("on_training_rows"):
        kind = "training"
    rows = f"{verdict['rows']:,} {kind} {'row' if verdict['rows'] == 1 else 'rows'}"
    sentence = f"{_OUTCOMES[verdict['verdict']]} {baseline} in {_name(verdict['metric'])}, on {rows}"
    if forgot(verdict):
        return f"{sentence}. It shows signs of forgetting."
    return f"{sentence}."


def forgot(verdict: Verdict) -> bool:
    """Return whether the general prompts flag the candidate."""
    return "general" in verdict and verdict["general"].get("forgot", False)


def tone(verdict: Verdict) -> Literal["good", "note", "warn", "bad"]:
    """Return how a verdict is coloured."""
    if verdict["verdict"] == "worse":
        return "bad"
    if forgot(verdict):
        return "warn"
    if verdict["verdict"] == "better":
        return "good"
    return "note"


def verdict_lines(verdict: Verdict, baseline: str = STARTING_MODEL) -> list[str]:
    """Return the headline, and then a sentence for each finding. None quotes a row or names a path."""
    metrics = verdict["metrics"]
    leading_first = sorted(metrics, key=lambda name: name != verdict["metric"])
    return [
        headline(verdict, baseline),
        *(f"{_name(name)}: {_change(metrics[name])}" for name in leading_first),
        *_cautions(verdict),
        *_weakest_label(verdict.get("labels", {})),
        *_near_copies(verdict),
        *_general(verdict.get("general")),
    ]


def verdict_text(verdict: Verdict, baseline: str = STARTING_MODEL) -> str:
    """Lay out `verdict_lines` for a terminal."""
    first, *others = verdict_lines(verdict, baseline)
    return "\n".join([f"Verdict: {first[0].lower()}{first[1:]}", *(f"  {line}" for line in others)])


def examples(verdict: Verdict) -> list[Example]:
    """Return the rows that improved most, those that got worse, and the general answers that collapsed."""
    among = ""
    if "shown_from" in verdict:
        among = f", of {verdict['shown_from']:,} rows with both answers"
    found = [_example(f"Improved{among}", row, verdict["metric"]) for row in verdict.get("improved", [])]
    found += [_example(f"Got worse{among}", row, verdict["metric"]) for row in verdict.get("worsened", [])]
    if "general" in verdict:
        for answer in verdict["general"].get("collapsed", []):
            fields = [
                ("prompt", answer["prompt"]),
                ("before", answer["baseline_answer"]),
                ("after", answer["candidate_answer"]),
            ]
            found.append(Example(f"A general answer is {_COLLAPSES[answer['kind']]}", fields))
    return found


def label_table(verdict: Verdict) -> list[list[str]]:
    """Return a heading, and a line for each label: its rows, precision and recall, and what it was taken for."""
    labels = verdict.get("labels", {})
    confusion = verdict.get("confusion", {})
    if not labels:
        return []
    predicted = []
    if confusion and len(labels) <= _MOST_COLUMNS:
        predicted = list(labels)
    table = [["label", "rows", "precision", "recall", *(f"taken for {label}" for label in predicted)]]
    for label, scores in labels.items():
        shares = [_share(scores.get("precision")), _share(scores.get("recall"))]
        counts = [f"{confusion.get(label, {}).get(other, 0):,}" for other in predicted]
        table.append([label, f"{scores['rows']:,}", *shares, *counts])
    return table


def _name(metric: str) -> str:
    return metric.replace("macro_f1", "macro F1").replace("cross_entropy", "cross-entropy").replace("win_", "win ")


def _share(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:.2f}"


def _change(metric: MetricComparison) -> str:
    text = f"from {format_value(metric['baseline'])} to {format_value(metric['candidate'])}"
    if "interval" in metric:
        low, high = metric["interval"]
        text += f" ({metric['difference']:+.3g}; 95% interval {low:+.3g} to {high:+.3g})"
    if "verdict" in metric:
        text += f", {metric['verdict']}"
    return f"{text}."


def _cautions(verdict: Verdict) -> list[str]:
    leading = verdict["metrics"][verdict["metric"]]
    lines = []
    if verdict["verdict"] == "unclear":
        lines.append(_what_would_settle(leading, verdict["rows"]))
    if "prompts" in verdict:
        lines.append(f"Rows that share a prompt count as one, which leaves {verdict['prompts']:,}.")
    left_out = verdict["rows"] - leading.get("rows", verdict["rows"]) + verdict.get("unpaired_rows", 0)
    if left_out:
        lines.append(f"Rows that are left out, since a model has no score for them: {left_out:,}.")
    if "failure_reward" in verdict:
        lowest = format_value(verdict["failure_reward"])
        lines.append(f"Where the agent failed, the reward counts as {lowest}: the worst of both models, or 0.")
    if "chosen_step" in verdict:
        lines.append(
            f"The checkpoint of step {verdict['chosen_step']:,} was chosen on these same rows, which flatters it a "
            "little. Other rows would tell by how much."
        )
    if verdict.get("loss_in_baseline_tokens"):
        lines.append("The tokenizers differ, so both losses are per token of the baseline's.")
    return lines


def _what_would_settle(metric: MetricComparison, rows: int) -> str:
    if "interval" not in metric:
        return "One prompt can settle nothing. Hold out a few dozen rows with different prompts."
    if metric.get("rows_needed", _MOST_ROWS_WORTH_NAMING) >= _MOST_ROWS_WORTH_NAMING:
        return (
            f"The two score alike, so there may be nothing to settle. About {4 * rows:,} rows would halve the interval."
        )
    return f"About {metric['rows_needed']:,} rows would settle a difference of this size."


def _weakest_label(labels: Mapping[str, LabelScores]) -> list[str]:
    recalls = {label: scores.get("recall") or 0.0 for label, scores in labels.items() if scores["rows"]}
    if len(set(recalls.values())) < 2:
        return []
    label = min(recalls, key=recalls.__getitem__)
    return [f"The weakest label is {label}: recall {recalls[label]:.2f}, on {labels[label]['rows']:,} rows."]


def _near_copies(verdict: Verdict) -> list[str]:
    if "near_copies" not in verdict:
        return []
    copies = verdict["near_copies"]
    lines = []
    if copies["rows"]:
        lines.append(f"Near copies of training rows: {copies['rows']:,} of the {verdict['rows']:,} rows.")
    metric = verdict["metric"]
    for part, metrics in (("those", copies.get("metrics", {})), ("the others", copies.get("others", {}))):
        if metric in metrics:
            lines.append(f"{_name(metric)} on {part}: {_change(metrics[metric])}")
    if not copies["complete"]:
        lines.append(f"Only {copies['training_rows']:,} training rows were searched for near copies.")
    return lines


def _general(general: GeneralComparison | None) -> list[str]:
    if general is None:
        return []
    findings = []
    if "kl" in general:
        findings.append(f"KL {general['kl']:.3g} a token")
    answered = general.get("answered", 0)
    kinds = Counter(_COLLAPSES[answer["kind"]] for answer in general.get("collapsed", []))
    if kinds:
        listed = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        findings.append(f"{kinds.total()} of {answered} answers collapsed ({listed})")
    elif answered:
        findings.append(f"none of {answered} answers collapsed")
    opening = _FORGETTING[general.get("forgot")]
    lines = [f"{opening}, on {general['prompts']} general, model-written prompts: {'; '.join(findings)}."]
    if answered < general["prompts"]:
        lines.append(f"{general['prompts'] - answered} of them went unanswered here; truetune compare takes longer.")
    if general.get("baseline_missed_most"):
        lines.append("Most were missed before too, so they show little. A narrow system prompt can cause that.")
    return lines


def _example(title: str, row: RowComparison, metric: str) -> Example:
    texts = {
        "row": row["origin"],
        "prompt": row.get("prompt"),
        "reference": row.get("reference"),
        "before": row.get("baseline_answer"),
        "after": row.get("candidate_answer"),
    }
    change = f"{_name(metric)} from {format_value(row['baseline'])} to {format_value(row['candidate'])}"
    return Example(f"{title}: {change}", [(label, text) for label, text in texts.items() if text is not None])
