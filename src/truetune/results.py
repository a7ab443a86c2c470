"""What `truetune.train` returns."""

from dataclasses import dataclass, field
from pathlib import Path

from truetune.config.paths import with_urls
from truetune.runs.folder import Line, RunFolder, best_metric_of, saved_evaluation
from truetune.runs.verdicts import Verdict, verdict_of
from truetune.settings import Settings


@dataclass(frozen=True)
class TrainResult:
    """A finished run.

    Attributes:
        output_dir: The run's folder, which holds the model or the adapter. For a URL, its local copy.
        steps: The number of steps that were trained.
        loss: The last step's loss, or None if the run only evaluated.
        eval: The evaluation of the saved model, or None if there was no data to evaluate on.
        metrics: The lines of metrics.jsonl: one a step, and one an evaluation.
        settings: The run's settings, with their defaults filled in.
        hub_url: Where the result was pushed to, with `push_to_hub`.
        verdict: The result beside the model that it started from, if rows were held out. See `truetune.compare`.

    Examples:
        >>> result = truetune.train("run.yaml", eval_fraction=0.05)
        >>> result.steps, result.eval["eval_loss"]
        (120, 1.31)
    """

    output_dir: Path
    steps: int
    loss: float | None
    eval: Line | None
    metrics: list[Line] = field(repr=False)
    settings: Settings = field(repr=False)
    hub_url: str | None = None
    verdict: Verdict | None = field(default=None, repr=False)

    @classmethod
    def read(cls, folder: RunFolder) -> "TrainResult":
        """Read the result of the finished run in `folder`."""
        config = folder.config()
        metrics = folder.metrics()
        step_lines = [line for line in metrics if "loss" in line]
        last: Line = step_lines[-1] if step_lines else {"step": 0, "loss": None}
        return cls(
            output_dir=folder.path,
            steps=last["step"],
            loss=last["loss"],
            eval=saved_evaluation(metrics, best_metric_of(config)),
            metrics=metrics,
            settings=Settings.from_config(with_urls(config)),
            verdict=verdict_of(folder),
        )
