"""What `truetune.train` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truetune.config import Settings
from truetune.runs.folder import RunFolder, best_metric_of, saved_evaluation


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    steps: int
    loss: float | None  # of the last step
    eval: dict[str, Any] | None  # the evaluation of the saved model
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    settings: Settings = field(repr=False)
    hub_url: str | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> "TrainResult":
        metrics, settings = folder.metrics(), folder.settings()
        steps = [line for line in metrics if "loss" in line]
        evaluation = saved_evaluation(metrics, best_metric_of(folder.config()))
        last_loss = steps[-1]["loss"] if steps else None
        return cls(folder.path, steps[-1]["step"] if steps else 0, last_loss, evaluation, metrics, settings)
