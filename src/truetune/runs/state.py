"""state.json: how a run stands, and what it must find unchanged to resume. Nothing here imports torch."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, get_args

from truetune.data.stamps import Stamp
from truetune.errors import Interrupted, TruetuneError, check_version
from truetune.notices import Notice
from truetune.runs import migrations

FORMAT_VERSION = 3
Status = Literal["running", "stopped", "failed", "finished"]


@dataclass
class RunState:
    """What state.json holds.

    Attributes:
        status: "running" is also what a run that was killed leaves.
        total_steps: The planned steps.
        error: Why the run failed.
        summary: The table that the run printed as it started.
        notices: Those of its latest start.
        data_fingerprint: Of the examples' tokens.
        data_stamps: Of the files that are read as the run goes, of which the fingerprint has only a part.
        model_fingerprint: Of the base, where a run is older than fingerprints.json.
        columns_fingerprint: Of the per-token columns that the loss reads.
        reference_seconds: The time of the frozen model's pass before the steps, in the latest start.
        loss: The identity of the user's own loss.
        last_step: The step of the result, once there is one.
        code: A digest of each reward function and tool.
        teacher_probe: A served teacher's log-probs of a fixed text, as the run began.
        step_size_per_device: The examples or tokens, where the settings gave a step's size for each device.
        ranks: The number of workers of its latest start. 0 where an earlier release made that.
        planned: The settings for memory that run.yaml has because the planner chose them, and not the user.
        trained_in_format: The version of this file that the release which last trained the run wrote.
    """

    status: Status = "running"
    total_steps: int = 0
    error: Notice | None = None
    summary: list[tuple[str, str]] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    data_fingerprint: str = ""
    data_stamps: list[list[Stamp]] = field(default_factory=list)
    model_fingerprint: str = ""
    columns_fingerprint: str = ""
    reference_seconds: float = 0.0
    loss: str = ""
    last_step: int | None = None
    code: dict[str, str] = field(default_factory=dict)
    teacher_probe: list[float] = field(default_factory=list)
    step_size_per_device: int = 0
    ranks: int = 0
    planned: list[str] = field(default_factory=list)
    trained_in_format: int = FORMAT_VERSION

    @property
    def outdated_step(self) -> int | None:
        """The result's step, while an extension of the run has not finished."""
        if self.status == "finished":
            return None
        return self.last_step

    def end_with(self, error: BaseException) -> None:
        """Note that the run was stopped, or why it failed."""
        if isinstance(error, Interrupted | KeyboardInterrupt):
            self.status = "stopped"
            return
        self.status = "failed"
        if isinstance(error, TruetuneError):
            self.error = error.notice
        else:
            self.error = Notice("error", str(error) or type(error).__name__)

    def to_json(self) -> dict[str, Any]:
        values = {"format_version": FORMAT_VERSION} | {each.name: getattr(self, each.name) for each in fields(self)}
        values["error"] = self.error.to_json() if self.error else None
        values["notices"] = [record.to_json() for record in self.notices]
        return values

    @classmethod
    def from_json(cls, values: dict[str, Any], file: str) -> Self:
        """Read the values of any release's `file`. Raises ValueError, KeyError or TypeError if they are no state."""
        check_version(file, values["format_version"], FORMAT_VERSION)
        values = migrations.upgrade_state(values)
        if values["status"] not in get_args(Status):
            raise ValueError(f"its status is {values['status']!r}")
        values["error"] = Notice.from_json(values["error"]) if values["error"] else None
        values["notices"] = [Notice.from_json(record) for record in values["notices"]]
        values["summary"] = [(label, value) for label, value in values["summary"]]
        del values["format_version"]
        return cls(**values)
