"""The workspace's runs: starting, stopping, resuming and removing them, and what state each is in."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from truetune import console, files
from truetune.config import Settings, build_settings, dump_settings
from truetune.config.yaml_file import read_yaml
from truetune.errors import InputError
from truetune.runs.folder import METRICS, RunFolder, RunState
from truetune.web.confine import confine, images_inside, job_environment
from truetune.web.folders import Folders, strings
from truetune.web.jobs import Queue, QueuedRun
from truetune.web.turns import Turns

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
        """No two runs share one: runs/first is "first", and first is "./first"."""
        return self.id.removeprefix("runs/") if self.id.startswith("runs/") else f"./{self.id}"

    @property
    def is_busy(self) -> bool:
        return self.status in ("waiting", "starting", "training", "stopping")

    @property
    def can_resume(self) -> bool:
        return self.status in ("stopped", "failed")

    @property
    def left_nothing(self) -> bool:
        """It never got as far as making its folder."""
        return self.can_resume and not self.folder.exists()

    @property
    def is_reward_model(self) -> bool:
        return self.stored_settings().get("objective") == "reward"

    @property
    def takes_images(self) -> bool:
        return any(self.folder.path.glob("*processor_config.json"))

    @property
    def result_key(self) -> tuple[str, int]:
        """Tells it from an earlier run in the same folder."""
        return self.id, (self.folder.path / "state.json").stat().st_mtime_ns if self.folder.exists() else 0

    def stored_settings(self) -> dict[str, Any]:
        """As they are written, unchecked. Nothing if they cannot be read."""
        with suppress(InputError):
            return read_yaml(self.folder.path / "run.yaml" if self.folder.exists() else self.job.settings_file)
        return {}

    def settings_as_given(self) -> Settings:
        """The job's leave open what was automatic. run.yaml has it filled in, and is for a run from a terminal."""
        state, job = self.folder.path / "state.json", self.job
        from_job = job.exists() and not (self.folder.exists() and _taken_up_since(job, state))
        return build_settings(job.settings_file) if from_job else self.folder.settings()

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
        self.folders, self.turns = folders, Turns()
        self.queue = Queue(folders.private / "jobs", folders.workspace, job_environment(folders))

    def all(self) -> list[Run]:
        """The newest first. Runs that were started from a terminal, into runs/, are among them."""
        began = {record.output_dir: record.ticket for _, record in self.queue.records()}
        for file in self.folders.runs.glob("[!.]*/run.yaml"):
            if not file.parent.is_symlink() and file.is_file():
                began.setdefault(self._id(file.parent), file.stat().st_mtime_ns)
        runs = (self._look(id) for id in sorted(began, key=began.__getitem__, reverse=True))
        return [run for run in runs if run is not None]

    def find(self, id: str | None) -> Run | None:
        """By its folder, or else by its name."""
        runs = self.all()
        return next(iter([run for run in runs if run.id == id] + [run for run in runs if run.name == id]), None)

    def get(self, id: str | None) -> Run:
        if (run := self.find(id)) is None:
            raise InputError(f"There is no run named {id}." if id else "Choose a run first.")
        return run

    def finished(self, name: str | None) -> Run:
        """By the name that the page shows."""
        run = next((run for run in self.all() if run.name == name), None) or self.get(name)
        if run.status != "finished":
            raise InputError(f"{run.name} has not finished: it is {run.status}.")
        return run

    def for_new_run(self, settings: Settings) -> Settings:
        """The settings, confined, if their run's name is free."""
        settings = confine(settings, self.folders)
        if self._is_taken(id := self._id(Path(str(settings.output_dir)))):
            raise InputError(f"The run {id} exists already. Change output_dir, or resume or remove that run.")
        if (folder := RunFolder(str(settings.output_dir))).path.exists():
            with folder.claimed():  # refuses a file, and a folder whose files the run would overwrite
                pass
        return settings

    def start(self, settings: Settings) -> str:
        settings = self.for_new_run(settings)
        self._check_data(settings)
        return self._submit(self.for_new_run(settings))  # the name may have been taken meanwhile

    def name_for_retry(self, run: Run) -> str:
        """Its own, if it left nothing that would be overwritten."""
        stem = re.sub(r"-\d{1,3}$", "", own := run.folder.path.name)
        names = (f"{stem}-{number}" if number > 1 else own for number in count(1 if run.left_nothing else 2))
        return next(name for name in names if not self._is_taken(f"runs/{name}"))

    def resume(self, id: str | None) -> str:
        if not (run := self.get(id)).can_resume:
            raise InputError(f"{run.name} is {run.status}, so there is nothing to resume.")
        settings = run.folder.settings() if run.folder.exists() else build_settings(run.job.settings_file)
        self._check_data(settings := confine(replace(settings, output_dir=run.id), self.folders))
        return self._submit(settings)

    def stop(self, id: str | None) -> None:
        if (run := self.get(id)).job.is_alive():
            run.job.stop_file.touch()
        elif run.is_busy:
            raise InputError(f"{run.name} was not started from this page. Stop it where it was started.")

    def remove(self, id: str | None) -> None:
        if folder := self.folder_to_delete(run := self.get(id)):
            files.remove(folder)
        files.remove(run.job.path)

    def folder_to_delete(self, run: Run) -> Path | None:
        """What removing it deletes. A folder that is not directly in runs/ may hold the user's other work."""
        folder = run.folder.path
        if run.is_busy or run.folder.is_active():
            raise InputError(f"{run.name} is {run.status}. Stop it first.")
        if not run.folder.exists() or folder.resolve().parent != self.folders.runs:
            return None
        for other in self.all():
            stored = other.stored_settings() | {"output_dir": None if other.id == run.id else other.id}
            for keys, value in strings(stored):
                if (self.folders.workspace / value).is_relative_to(folder):
                    raise InputError(
                        f"The {keys[0]} of {other.name} is in {run.id}. Remove that run, or move it, first."
                    )
        return folder

    def _check_data(self, settings: Settings) -> None:
        """Nothing is queued that would fail on its data. The run reuses the tokens that this check makes."""
        with self.turns.take("a check"), console.quiet_libraries(), images_inside(self.folders):
            from truetune.runs.resume import check_same_run
            from truetune.runs.setup import open_run

            with console.recorded_notices():  # the run gives them again
                setup = open_run(settings)
                if (folder := RunFolder(str(settings.output_dir))).exists():
                    check_same_run(setup, folder)

    def _is_taken(self, id: str) -> bool:
        return RunFolder(self.folders.workspace / id).exists() or self.queue.job(id).is_alive()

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
    if record and state and _taken_up_since(job, folder.path / "state.json"):
        record = None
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


def _taken_up_since(job: QueuedRun, state_file: Path) -> bool:
    """From a terminal, after the job ended."""
    return job.record().exit_status is not None and state_file.stat().st_mtime_ns > job.record_file.stat().st_mtime_ns


def _metrics(path: Path, version: tuple[int, int]) -> list[dict[str, Any]]:
    """The page looks every two seconds, so a log is parsed again only when it has changed."""
    if path not in _parsed or _parsed[path][0] != version:
        _parsed[path] = (
            version,
            [line for line in RunFolder(path).metrics() if isinstance(line, dict) and "step" in line],
        )
    return _parsed[path][1]
