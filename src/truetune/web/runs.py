"""The workspace's runs: starting, stopping and resuming them, and what state each is in."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from truetune import files
from truetune.errors import InputError
from truetune.runs.folder import METRICS, RunFolder, RunState
from truetune.settings import Settings, build_settings, dump_settings
from truetune.web.confine import confine, job_environment
from truetune.web.folders import Folders
from truetune.web.jobs import Queue, QueuedRun

Status = Literal["waiting", "starting", "training", "stopping", "stopped", "failed", "finished"]
_RECENT_STEPS = 20
_KILLED = "The run was ended from outside, as happens when memory runs out or the computer restarts."
_parsed: dict[Path, tuple[tuple[int, int], list[dict[str, Any]]]] = {}


@dataclass(frozen=True)
class Run:
    id: str  # its folder, relative to the workspace
    folder: RunFolder
    job: QueuedRun
    status: Status
    state: RunState
    cause: str | None = None
    ahead: int = 0

    @property
    def name(self) -> str:
        return self.id.removeprefix("runs/")

    @property
    def is_busy(self) -> bool:
        return self.status in ("waiting", "starting", "training", "stopping")

    @property
    def can_resume(self) -> bool:
        return self.status in ("stopped", "failed")

    @property
    def can_forget(self) -> bool:
        """It never got as far as making its folder, so nothing is lost."""
        return self.can_resume and not self.folder.exists()

    def metrics(self) -> list[dict[str, Any]]:
        try:
            stat = (self.folder.path / METRICS).stat()
        except OSError:
            return []
        return _metrics(self.folder.path, (stat.st_mtime_ns, stat.st_size))

    def step(self) -> int:
        return int(next((line["step"] for line in reversed(self.metrics()) if "loss" in line), 0))

    def seconds_left(self) -> float | None:
        recent = [line["seconds"] for line in self.metrics()[-_RECENT_STEPS:] if "loss" in line and "seconds" in line]
        return fmean(recent) * (self.state.total_steps - self.step()) if recent and self.status == "training" else None


class Runs:
    def __init__(self, folders: Folders) -> None:
        self.folders = folders
        self.queue = Queue(folders.private / "jobs", folders.workspace, job_environment(folders))

    def all(self) -> list[Run]:
        """The newest first. Runs that were started from a terminal, into runs/, are among them."""
        began = {record.output_dir: record.ticket for _, record in self.queue.records()}
        for file in self.folders.runs.glob("[!.]*/run.yaml"):
            if not file.parent.is_symlink() and file.is_file():
                began.setdefault(self._id(file.parent), file.stat().st_mtime_ns)
        runs = (self._look(id) for id in sorted(began, key=began.__getitem__, reverse=True))
        return [run for run in runs if run is not None]

    def get(self, id: str | None) -> Run:
        for run in self.all():
            if id in (run.id, run.name):
                return run
        raise InputError(f"There is no run named {id}." if id else "Choose a run first.")

    def finished(self, id: str | None) -> Run:
        if (run := self.get(id)).status != "finished":
            raise InputError(f"{run.name} has not finished: it is {run.status}.")
        return run

    def start(self, settings: Settings) -> str:
        settings = confine(settings, self.folders)
        folder = RunFolder(str(settings.output_dir))
        if folder.exists():
            raise InputError(
                f"The run {self._id(folder.path)} exists already. Give this one another name, or resume that one."
            )
        return self._submit(settings)

    def resume(self, id: str | None) -> str:
        if not (run := self.get(id)).can_resume:
            raise InputError(f"{run.name} is {run.status}, so there is nothing to resume.")
        settings = run.folder.settings() if run.folder.exists() else build_settings(run.job.settings_file)
        return self._submit(confine(replace(settings, output_dir=run.id), self.folders))

    def stop(self, id: str | None) -> None:
        if (run := self.get(id)).job.is_alive():
            run.job.stop_file.touch()
        elif run.is_busy:
            raise InputError(f"{run.name} was not started from this page. Stop it where it was started.")

    def forget(self, id: str | None) -> None:
        if not (run := self.get(id)).can_forget:
            raise InputError(f"{run.name} has results. To remove it, delete its folder.")
        files.remove(run.job.path)

    def _submit(self, settings: Settings) -> str:
        id = self._id(Path(str(settings.output_dir)))
        self.queue.submit(id, dump_settings(settings, only_changed=True))
        return id

    def _id(self, path: Path) -> str:
        return path.relative_to(self.folders.workspace).as_posix()

    def _look(self, id: str) -> Run | None:
        folder, job = RunFolder(self.folders.workspace / id), self.queue.job(id)
        try:
            self.folders.place("run", id)
        except InputError:
            return None
        try:
            # Liveness first: a process writes its last state before it lets go of its lock.
            alive, active = job.is_alive(), folder.is_active()
            state = folder.state() if folder.exists() else None
            if state is None and (not job.exists() or job.record().exit_status == 0):
                return None  # its folder was deleted
            status, cause = (_live_status(job, state, active), None) if alive else _status(job, folder, state, active)
            ahead = self.queue.ahead_of(job.record().ticket) if status == "waiting" else 0
        except (InputError, OSError) as error:
            return Run(id, folder, job, "failed", RunState(), str(error))
        return Run(id, folder, job, status, state or RunState(), cause, ahead)


def _live_status(job: QueuedRun, state: RunState | None, active: bool) -> Status:
    if job.stop_file.exists():
        return "stopping"
    if not job.record().started:
        return "waiting"
    return (
        "training" if state and (state.status == "finished" or (active and state.status == "running")) else "starting"
    )


def _status(job: QueuedRun, folder: RunFolder, state: RunState | None, active: bool) -> tuple[Status, str | None]:
    """Of a run that has no supervisor, or none any more."""
    if state and state.status == "running" and active:
        return "training", None
    record = job.record() if job.exists() else None
    if record and state and record.exit_status is not None and _is_newer(folder.path / "state.json", job.record_file):
        record = None  # the run has been taken up from a terminal since
    asked_to_stop = record is not None and job.stop_file.exists()
    _, failed, message = f"\n{job.log()}".rpartition("\nerror: ")
    cause = message.strip() if record and record.exit_status and failed and not asked_to_stop else None
    if state and state.status == "finished":
        return "finished", cause  # a push can fail after the model is saved
    if cause or (state and state.status == "failed"):
        return "failed", cause or (state and state.error) or None
    if (state and state.status == "stopped") or asked_to_stop or (record and not record.started):
        return "stopped", None
    crashed = record and (record.exit_status or 0) > 0  # a signal gives a status below 0
    return "failed", job.log().strip().rpartition("\n")[2] if crashed else _KILLED


def _is_newer(file: Path, other: Path) -> bool:
    return file.stat().st_mtime_ns > other.stat().st_mtime_ns


def _metrics(path: Path, version: tuple[int, int]) -> list[dict[str, Any]]:
    """The page looks every two seconds, so a log is parsed again only when it has changed."""
    if path not in _parsed or _parsed[path][0] != version:
        _parsed[path] = (
            version,
            [line for line in RunFolder(path).metrics() if isinstance(line, dict) and "step" in line],
        )
    return _parsed[path][1]
