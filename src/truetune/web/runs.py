"""The workspace's runs: listing, starting, stopping, resuming and removing them."""

import re
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from truetune import api, console, files
from truetune.config import RunConfig, build_config, dump_config
from truetune.errors import InputError
from truetune.notices import recorded_notices
from truetune.runs.folder import RunFolder
from truetune.sweeps.record import FILE as SWEEP_FILE
from truetune.web.confine import confine, images_inside, job_environment
from truetune.web.folders import Folders, strings
from truetune.web.jobs import Queue
from truetune.web.run import Run, look_at

if TYPE_CHECKING:
    from truetune.planning.planner import Plan


class Turns:
    """A lock that is given in the order of asking. A plain one would let a long answer keep it, word after word."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self.holder: str | None = None  # what is being done now, as in "an export"

    @contextmanager
    def take(self, work: str) -> Iterator[None]:
        place = object()
        with self._changed:
            self._waiting.append(place)
            self._changed.wait_for(lambda: self._waiting[0] is place)
            self.holder = work
        try:
            yield
        finally:
            with self._changed:
                self.holder = None
                self._waiting.popleft()
                self._changed.notify_all()


class Runs:
    """All that the page and its API can do with a workspace's runs."""

    def __init__(self, folders: Folders) -> None:
        self.folders = folders
        self.turns = Turns()
        self.queue = Queue(folders.private / "jobs", folders.workspace, job_environment(folders))

    def all(self) -> list[Run]:
        """Return the runs, newest first. Those that were started from a terminal, into runs/, are among them."""
        began = {record.output_dir: record.ticket for _, record in self.queue.records()}
        for folder in self.folders.run_folders():
            file = folder / "run.yaml"
            if not folder.is_symlink() and file.is_file():
                began.setdefault(self.folders.relative(folder), file.stat().st_mtime_ns)
        runs = [self._look_at(id) for id in sorted(began, key=began.__getitem__, reverse=True)]
        return [run for run in runs if run is not None]

    def named(self, name: str | None) -> Run | None:
        """Find a run by the name that the page shows, or else by its folder."""
        runs = self.all()
        found = [run for run in runs if run.name == name] + [run for run in runs if run.id == name]
        return next(iter(found), None)

    def get_named(self, name: str | None) -> Run:
        run = self.named(name)
        if run is None:
            raise InputError(f"There is no run named {name}." if name else "Choose a run first.")
        return run

    def get(self, id: str) -> Run:
        """Find a run by its folder, or else by its name."""
        return next((run for run in self.all() if run.id == id), None) or self.get_named(id)

    def device_is_wanted(self) -> bool:
        return any(run.is_busy for run in self.all())

    def for_new_run(self, config: RunConfig) -> RunConfig:
        """Return the settings held to the page's folders, or refuse them if their run's folder is taken."""
        config = confine(config, self.folders)
        folder = RunFolder(str(config.output.output_dir))
        id = self.folders.relative(folder.path)
        if self._is_taken(id):
            raise InputError(
                f"The run {id} exists already.", remedy="Change `output_dir`, or resume or remove that run."
            )
        if folder.path.exists():
            with folder.claimed():  # refuses a file, and a folder whose files the run would overwrite
                pass
        return config

    def will_fit(self, plan: "Plan") -> bool:
        """Return whether a run will fit when its turn comes, by which time the runs before it have ended."""
        return plan.fits or (self.device_is_wanted() and plan.peak <= plan.capacity)

    def start(self, config: RunConfig) -> str:
        """Queue a run, and return its id. Nothing is queued that would fail on its data, or not fit in memory."""
        config = self.for_new_run(config)
        with self.turns.take("a check"), images_inside(self.folders):
            plan = api.plan(config)  # the run reuses the tokens that this makes
        if not self.will_fit(plan):
            raise _too_large(plan)
        return self._submit(self.for_new_run(config))  # the name may have been taken meanwhile

    def name_for_retry(self, run: Run) -> str:
        """Return a free name like the run's. That is its own, if it left nothing that would be overwritten."""
        own = run.folder.path.name
        if run.left_nothing and not self._is_taken(f"runs/{own}"):
            return own
        stem = re.sub(r"-\d{1,3}$", "", own)
        names = (f"{stem}-{number}" for number in count(2))
        return next(name for name in names if not self._is_taken(f"runs/{name}"))

    def resume(self, id: str) -> str:
        run = self.get(id)
        if not run.can_resume:
            raise InputError(f"{run.name} is {run.status}, so there is nothing to resume.")
        config = run.folder.config() if run.folder.exists() else build_config(run.job.settings_file)
        config = confine(config.updated(output_dir=run.id), self.folders)
        self._check_can_resume(config, run.folder)
        return self._submit(config)

    def stop(self, id: str) -> None:
        run = self.get(id)
        if run.job.is_alive():
            run.job.stop_file.touch()
        elif run.is_busy:
            raise InputError(f"{run.name} was not started from this page. Stop it where it was started.")

    def remove(self, id: str) -> None:
        run = self.get(id)
        folder = self.folder_to_delete(run)
        if folder is not None:
            files.remove(folder)
        files.remove(run.job.path)

    def folder_to_delete(self, run: Run) -> Path | None:
        """Return what removing the run deletes. A folder that is not directly in runs/ may hold other work."""
        folder = run.folder.path
        if run.is_busy or run.folder.is_active():
            raise InputError(f"{run.name} is {run.status}. Stop it first.")
        if (folder.parent / SWEEP_FILE).is_file():
            sweep = self.folders.relative(folder.parent)
            raise InputError(f"{run.name} is a trial, which its sweep needs. To remove the sweep, delete {sweep}.")
        if not run.folder.exists() or folder.resolve().parent != self.folders.runs:
            return None
        for other in self.all():
            own_folder = None if other.id == run.id else other.id
            for keys, value in strings(other.stored_settings | {"output_dir": own_folder}):
                if (self.folders.workspace / value).is_relative_to(folder):
                    raise InputError(
                        f"The {keys[0]} of {other.name} is in {run.id}. Remove that run, or move it, first."
                    )
        return folder

    def _check_can_resume(self, config: RunConfig, folder: RunFolder) -> None:
        # The notices are dropped, since the run gives them again.
        with self.turns.take("a check"), console.quiet_libraries(), images_inside(self.folders), recorded_notices():
            from truetune.runs.resume import check_same_run
            from truetune.runs.setup import open_run

            setup = open_run(config)
            if folder.exists():
                check_same_run(setup, folder)

    def _is_taken(self, id: str) -> bool:
        return RunFolder(self.folders.workspace / id).exists() or self.queue.job(id).is_alive()

    def _submit(self, config: RunConfig) -> str:
        id = self.folders.relative(Path(str(config.output.output_dir)))
        self.queue.submit(id, dump_config(config, only_changed=True))
        return id

    def _look_at(self, id: str) -> Run | None:
        try:
            self.folders.place("run", id)
        except InputError:
            return None
        return look_at(id, RunFolder(self.folders.workspace / id), self.queue)


def _too_large(plan: "Plan") -> InputError:
    needed = f"It needs about {plan.peak / 2**30:,.1f} GiB, and {plan.device} has {plan.available / 2**30:,.1f} GiB."
    return InputError(f"This run will not fit in memory. {needed}", remedy="Check shows what would make it fit.")
