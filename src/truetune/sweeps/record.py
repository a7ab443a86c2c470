"""sweep.json: what a sweep varies, and how each of its trials stands. A resumed search is rebuilt from it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from truetune import files, storage
from truetune.errors import InputError, check_version, first_line
from truetune.objectives.objective import BestMetric
from truetune.sweeps.space import Dimension, Value

FILE = "sweep.json"
FORMAT_VERSION = 1


@dataclass
class Trial:
    """One run of a sweep.

    Attributes:
        number: From 1, in the order in which the trials began.
        settings: Its values for the settings that vary.
        status: "running" is also what an interrupted sweep leaves.
        value: The sweep's metric, of the model that the run saved.
        loss: Its `eval_loss`, which decides between equal values, as accuracies often are.
        curve: That metric at each evaluation.
        error: Why it failed.
    """

    number: int
    settings: dict[str, Value]
    status: Literal["running", "finished", "pruned", "failed"] = "running"
    value: float | None = None
    curve: list[float] = field(default_factory=list)
    error: str = ""
    loss: float = 0.0

    @property
    def name(self) -> str:
        """The name of its run's folder, within the sweep's."""
        return f"trial-{self.number}"


@dataclass
class SweepRecord:
    """What sweep.json holds."""

    base: str  # a digest of the settings that all trials share
    space: list[Dimension]
    metric: str | None = None  # the first evaluation settles it, unless it was given
    trials: list[Trial] = field(default_factory=list)

    @property
    def ranking(self) -> BestMetric:
        from truetune.evaluation.scores import lower_is_better

        assert self.metric is not None, "no trial has been evaluated"
        return BestMetric(self.metric, higher_is_better=not lower_is_better(self.metric))

    def ranked(self) -> list[Trial]:
        """Return the trials that have a value, best first. Pruned ones follow those that ran to their ends."""
        valued = sorted((trial for trial in self.trials if trial.value is not None), key=lambda trial: trial.loss)
        return sorted(valued, key=lambda trial: (trial.status != "finished", self.as_loss(trial.value or 0.0)))

    def as_loss(self, value: float) -> float:
        return self.ranking.as_loss({self.ranking.name: value})

    def write(self, folder: Path) -> None:
        best = next((trial.name for trial in self.ranked()), None)  # for those who read the file
        values = {"format_version": FORMAT_VERSION, "best": best} | asdict(self)
        files.write_text(folder / FILE, json.dumps(values, indent=1) + "\n")
        storage.publish(folder / FILE)

    @classmethod
    def read(cls, folder: Path) -> "SweepRecord":
        file = folder / FILE
        try:
            values = json.loads(file.read_bytes())
            check_version(str(file), values["format_version"], FORMAT_VERSION)
            return TypeAdapter(cls).validate_python(values)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            text = f"{file} is not a sweep's record: {first_line(error)}. Its trials are whole, as ordinary runs."
            raise InputError(text, remedy="For a new sweep, choose another `output_dir`.") from None
