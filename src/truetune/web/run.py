"""One run as the page sees it: its folder, its place in the queue, and the status that follows from both."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from statistics import fmean
from typing import Literal

from truetune.config import RunConfig, build_config
from truetune.config.yaml_file import read_yaml
from truetune.errors import InputError
from truetune.notices import Notice
from truetune.objectives import OBJECTIVES
from truetune.reporting.metrics import Line, training_steps
from truetune.runs.folder import METRICS, RunFolder
from truetune.runs.state import RunState
from truetune.web.jobs import Queue, QueuedRun

Status = Literal["waiting", "starting", "training", "stopping", "stopped", "failed", "finished"]
ResultKey = tuple[str, int]

_RECENT_STEPS = 20
_KILLED = Notice("killed", "The run was ended from outside, as happens when memory runs out or the computer restarts.")


@dataclass(frozen=True)
class Run:
    """A run, as it was when the page looked at it."""

    id: str  # its folder, relative to the workspace
    folder: RunFolder
    job: QueuedRun
    status: Status
    state: RunState
    cause: Notice | None = None  # of its failure
    ahead: int = 0  # of it in the queue

    @property
    def name(self) -> str:
        """The name on the page. No two runs share one: runs/first is "first", and first is "./first"."""
        return self.name_of(self.id)

    @staticmethod
    def name_of(id: str) -> str:
        if id.startswith("runs/"):
            return id.removeprefix("runs/")
        return f"./{id}"

    @property
    def is_busy(self) -> bool:
        return self.status in ("waiting", "starting", "training", "stopping")

    @property
    def can_resume(self) -> bool:
        return self.status in ("stopped", "failed")

    @property
    def left_nothing(self) -> bool:
        """Whether it ended before it made its folder."""
        return self.can_resume and not self.folder.exists()

    @property
    def is_reward_model(self) -> bool:
        objective = OBJECTIVES.get(str(self.stored_settings.get("objective")))  # the file may hold anything
        return objective is not None and objective.classifier

    @property
    def takes_images(self) -> bool:
        return any(self.folder.path.glob("*processor_config.json"))

    @property
    def result_key(self) -> ResultKey:
        """Tells this result from that of an earlier run in the same folder."""
        if not self.folder.exists():
            return self.id, 0
        return self.id, (self.folder.path / "state.json").stat().st_mtime_ns

    @cached_property
    def stored_settings(self) -> dict[str, object]:
        """The settings as they are written, unchecked. Empty if they cannot be read."""
        if self.folder.exists():
            file = self.folder.path / "run.yaml"
        else:
            file = self.job.settings_file
        try:
            return read_yaml(file)
        except InputError:
            return {}

    def config_as_given(self) -> RunConfig:
        """Return the queued settings, which leave open what was automatic. A run from a terminal has only run.yaml."""
        if self.job.exists() and not _taken_up_since(self.job, self.folder):
            return build_config(self.job.settings_file)
        return self.folder.config()

    def metrics(self) -> list[Line]:
        return self._metrics

    def step(self) -> int:
        return int(next((line["step"] for line in reversed(self.metrics()) if "loss" in line), 0))

    def seconds_left(self) -> float | None:
        recent = [line["seconds"] for line in training_steps(self.metrics()[-_RECENT_STEPS:]) if "seconds" in line]
        if not recent or self.status != "training":
            return None
        return fmean(recent) * (self.state.total_steps - self.step())

    @cached_property
    def _metrics(self) -> list[Line]:
        """The page looks every two seconds, so a log is parsed again only when it has changed."""
        try:
            stat = (self.folder.path / METRICS).stat()
        except OSError:
            return []
        parsed = _parsed_log(self.folder.path)
        if parsed.version != (stat.st_mtime_ns, stat.st_size):
            parsed.lines = [line for line in self.folder.metrics() if isinstance(line, dict) and "step" in line]
            parsed.version = (stat.st_mtime_ns, stat.st_size)
        return parsed.lines


@dataclass
class _ParsedLog:
    lines: list[Line]
    version: tuple[int, int] | None = None


@lru_cache(maxsize=1024)
def _parsed_log(folder: Path) -> _ParsedLog:
    return _ParsedLog([])


def look_at(id: str, folder: RunFolder, queue: Queue) -> Run | None:
    """Return the run as it stands now, or None if its folder has been deleted."""
    job = queue.job(id)
    try:
        # Liveness first: a process writes its last state before it lets go of its lock.
        has_supervisor = job.is_alive()
        is_active = folder.is_active()
        state = folder.state() if folder.exists() else None
        if state is None and (not job.exists() or job.record().exit_status == 0):
            return None
        if has_supervisor:
            status = _supervised_status(job, state, is_active)
            ahead = 0
            if status == "waiting":
                ahead = queue.ahead_of(job.record().ticket)
            return Run(id, folder, job, status, state or RunState(), ahead=ahead)
        if state is not None and state.status == "running" and is_active:  # from a terminal
            return Run(id, folder, job, "training", state)
        status, cause = _ending(job, folder, state)
    except InputError as error:
        return Run(id, folder, job, "failed", RunState(), error.notice)
    except OSError as error:
        return Run(id, folder, job, "failed", RunState(), Notice("unreadable", str(error)))
    return Run(id, folder, job, status, state or RunState(), cause)


def _supervised_status(job: QueuedRun, state: RunState | None, is_active: bool) -> Status:
    if job.stop_file.exists():
        return "stopping"
    if not job.record().started:
        return "waiting"
    if state is None:
        return "starting"
    if state.status == "finished" or (state.status == "running" and is_active):
        return "training"
    return "starting"


def _ending(job: QueuedRun, folder: RunFolder, state: RunState | None) -> tuple[Status, Notice | None]:
    """Return how a run ended that no process is working on, and why if it failed."""
    record = None
    if job.exists() and not _taken_up_since(job, folder):
        record = job.record()
    was_stopped = record is not None and (job.stop_file.exists() or not record.started)
    exited_with_error = record is not None and not was_stopped and (record.exit_status or 0) > 0  # a signal is below 0
    failure = job.failure() if exited_with_error else None
    status = state.status if state else None
    if status == "finished":
        return "finished", failure  # a push can fail after the model is saved
    if failure is not None:
        return "failed", failure
    if state is not None and status == "failed":
        return "failed", state.error
    if status == "stopped" or was_stopped:
        return "stopped", None
    if exited_with_error:
        return "failed", Notice("crashed", job.log().strip().rpartition("\n")[2])
    return "failed", _KILLED


def _taken_up_since(job: QueuedRun, folder: RunFolder) -> bool:
    """Return whether the run was taken up from a terminal after its job ended."""
    if not folder.exists() or job.record().exit_status is None:
        return False
    return (folder.path / "state.json").stat().st_mtime_ns > job.record_file.stat().st_mtime_ns
