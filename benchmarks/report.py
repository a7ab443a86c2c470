"""Turn measurements into a Markdown table."""

import math
from collections.abc import Iterable, Sequence

from benchmarks.workloads import Row

HEADER = (
    "workload",
    "contender",
    "wall s",
    "training s",
    "peak GB",
    "wall speed-up",
    "training speed-up",
    "memory",
    "held-out loss",
    "held-out accuracy",
    "share of matmul rate",
)
LEGEND = (
    "Ratios are against TRL at its best, or against Unsloth where that alone ran. "
    "Useful arithmetic counts products with weights only, for every token of "
    "every example and a pair's prompt once; a prefix shared between examples can take the share past 100%. "
    "DPO's training time includes the reference pass on both sides."
)
REUSED_LEGEND = "† Reused from an earlier run, at the time shown."
_DISTURBING_CORES = 0.1


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(cells) + " |" for cells in (header, ["---"] * len(header), *rows))


def gigabytes(count: int) -> str:
    return f"{count / 1e9:.2f}"


def language_loss(score: Row) -> float:
    """The negative log-likelihood of a scored token, on average."""
    return -sum(map(sum, score["log_probs"])) / score["tokens"]


def preference_metrics(score: Row, reference: Row, beta: float) -> tuple[float, float]:
    """The DPO loss, and the share of pairs whose chosen answer gained more on the reference than the rejected one."""
    pairs = zip(score["log_probs"], reference["log_probs"], strict=True)
    margins = [beta * ((new[0] - old[0]) - (new[1] - old[1])) for new, old in pairs]
    losses = [max(-margin, 0) + math.log1p(math.exp(-abs(margin))) for margin in margins]
    return sum(losses) / len(losses), sum(margin > 0 for margin in margins) / len(margins)


def disturbance(name: str, record: Row) -> list[str]:
    """A warning if other processes used the CPU during this run, which makes its times too long."""
    cores = record.get("others_cpu_seconds", 0) / record.get("wall_seconds", 1)
    return [f"**Disturbed:** other processes used {cores:.1f} cores during {name}."] * (cores > _DISTURBING_CORES)


def _quality(record: Row, untrained: Row | None) -> list[str]:
    score = record.get("score")
    if score is None:
        return ["", ""]
    if record["settings"]["objective"] != "dpo":
        return [f"{language_loss(score):.4f}", ""]
    if untrained is None:
        return ["", ""]
    loss, accuracy = preference_metrics(score, untrained["score"], record["settings"]["beta"])
    return [f"{loss:.4f}", "" if record is untrained else f"{accuracy:.0%}"]


def _cost(record: Row) -> list[str]:
    cells = [f"{record['wall_seconds']:.1f}", f"{record['training_seconds']:.1f}", gigabytes(record["peak_bytes"])]
    return [cell + "†" * record.get("reused", False) for cell in cells]


def _ratios(record: Row, best: Row | None) -> list[str]:
    if best is None or best is record or "error" in best:
        return ["", "", ""]
    cells = [f"{best[name] / record[name]:.2f}x" for name in ("wall_seconds", "training_seconds")]
    cells.append(f"{record['peak_bytes'] / best['peak_bytes']:.0%}")
    return [cell + "†" * best.get("reused", False) for cell in cells]


def _share(record: Row) -> str:
    if "useful_flops" not in record:
        return ""
    rate = record["matrix_product_rate"]
    return f"{record['useful_flops'] / record['training_seconds'] / rate:.0%} of {rate / 1e9:.0f} GFLOP/s"


def _label(contender: str, record: Row) -> str:
    peer = "Trainer" if record["settings"]["objective"] == "pretrain" else "TRL"
    names = {"default": f"{peer}, defaults", "best": f"{peer}, best", "unsloth": "Unsloth", "cold": "truetune, cold"}
    name = names.get(contender, contender)
    return f"{name} († {record['time']})" if record.get("reused") else name


def workload_rows(description: str, records: dict[str, Row]) -> list[list[str]]:
    """A row for each contender. The one named `untrained` has a score and no cost."""
    baseline = records.get("best") or records.get("unsloth")
    rows = []
    for contender, record in records.items():
        cells = [""] * (len(HEADER) - 2)
        if "error" in record:
            cells[0] = "failed"
        elif contender == "untrained":
            cells[6:8] = _quality(record, record)
        else:
            quality = _quality(record, records.get("untrained"))
            cells = [*_cost(record), *_ratios(record, baseline), *quality, _share(record)]
        rows.append(["" if rows else description, _label(contender, record), *cells])
    return rows


def comparison(by_workload: dict[str, dict[str, Row]]) -> str:
    rows = [row for description, records in by_workload.items() for row in workload_rows(description, records)]
    reused = any(record.get("reused") for records in by_workload.values() for record in records.values())
    notes = [LEGEND] + [REUSED_LEGEND] * reused
    for description, records in by_workload.items():
        for contender, record in records.items():
            notes += disturbance(f"{description}: {_label(contender, record)}", record)
    return "\n\n".join([markdown(HEADER, rows), *notes])
