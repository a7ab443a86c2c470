"""The queue for the device. It is files and locks only, so it needs no server.

Each job has a supervisor: a detached process that waits its turn, runs `truetune train` and notes how that ended.
"""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from truetune import files
from truetune.errors import InputError, RunError, check_version, first_line
from truetune.notices import Notice

FORMAT_VERSION = 1
# -P: files in the workspace must not be imported in place of modules.
PYTHON = (sys.executable, "-P", "-m")
_DETACHED_ON_WINDOWS = 0x208  # DETACHED_PROCESS and CREATE_NEW_PROCESS_GROUP
_LOG_TAIL = 16_000


@dataclass(frozen=True)
class Record:
    """What is stored of a queued run."""

    output_dir: str  # relative to the workspace
    ticket: int  # jobs start in the order of their tickets
    started: bool = False
    exit_status: int | None = None

    def __post_init__(self) -> None:
        if type(self.ticket) is not int:  # one such record would keep all the jobs from being sorted
            raise TypeError(f"its ticket is {self.ticket!r}")


class QueuedRun:
    """The files of one job."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "job.json"
        self.settings_file = path / "settings.yaml"
        self.log_file = path / "log.txt"
        self.failure_file = path / "failure.json"
        self.lock_file = path / "keeper.lock"  # the supervisor holds it
        self.stop_file = path / "stop"  # asks the supervisor to stop the run

    def exists(self) -> bool:
        return self.record_file.is_file()

    def record(self) -> Record:
        file = self.record_file
        try:
            values = json.loads(file.read_bytes())
            check_version(str(file), values.pop("format_version", None), FORMAT_VERSION)
            return Record(**values)
        except (OSError, json.JSONDecodeError, UnicodeError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is not a job's record: {first_line(error)}") from None

    def write(self, record: Record) -> None:
        files.write_text(self.record_file, json.dumps({"format_version": FORMAT_VERSION} | asdict(record)))

    def failure(self) -> Notice | None:
        """Return the error that `truetune train` ended with, if it recorded one."""
        try:
            return Notice.from_json(json.loads(self.failure_file.read_bytes()))
        except (FileNotFoundError, ValueError, KeyError, TypeError):  # the log then has its last line
            return None

    def is_alive(self) -> bool:
        """Return whether the job has a supervisor, and so is waiting or running."""
        if not self.exists() or self.record().exit_status is not None:
            return False
        try:
            with FileLock(self.lock_file).acquire(timeout=0.02, poll_interval=0.005):  # another look holds it briefly
                return False
        except Timeout:
            return True

    def log(self) -> str:
        """Return the end of what the run has printed."""
        try:
            with self.log_file.open("rb") as file:
                file.seek(max(0, self.log_file.stat().st_size - _LOG_TAIL))
                return file.read().decode(errors="replace")
        except FileNotFoundError:
            return ""


class Queue:
    """A workspace's queued runs, each with a folder under `path`."""

    def __init__(self, path: Path, workspace: Path, environment: Mapping[str, str] | None = None) -> None:
        self.path = path
        self.workspace = workspace
        self._environment = dict(environment or {})

    def job(self, output_dir: str) -> QueuedRun:
        return QueuedRun(self.path / hashlib.sha256(output_dir.encode(errors="replace")).hexdigest()[:16])

    def records(self) -> list[tuple[QueuedRun, Record]]:
        """Return the jobs in the order of their turns. One whose record cannot be read holds nobody up."""
        found = []
        for file in self.path.glob("*/job.json"):
            job = QueuedRun(file.parent)
            try:
                found.append((job, job.record()))
            except InputError:
                continue
        return sorted(found, key=lambda entry: entry[1].ticket)

    def ahead_of(self, ticket: int) -> int:
        return sum(record.ticket < ticket and job.is_alive() for job, record in self.records())

    def submit(self, output_dir: str, settings_yaml: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / "queue.lock"):
            job = self.job(output_dir)
            if job.is_alive():
                raise InputError(f"{output_dir} is already training or waiting. Stop it first, or choose another name.")
            ticket = max([time.time_ns(), *(record.ticket + 1 for _, record in self.records())])
            files.write_text(job.settings_file, settings_yaml)
            job.stop_file.unlink(missing_ok=True)
            job.failure_file.unlink(missing_ok=True)
            self._start_supervisor(job, Record(output_dir, ticket))

    def _start_supervisor(self, job: QueuedRun, record: Record) -> None:
        command = [*PYTHON, "truetune.web.supervisor", str(job.path), json.dumps(asdict(record))]
        with job.log_file.open("wb") as log:
            supervisor = subprocess.Popen(
                command,
                cwd=self.workspace,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | self._environment,
                start_new_session=True,
                creationflags=_DETACHED_ON_WINDOWS if sys.platform == "win32" else 0,
            )
        assert supervisor.stdout is not None
        with supervisor.stdout:
            in_line = supervisor.stdout.readline()  # the next job must not look before this one holds its place
        threading.Thread(target=supervisor.wait, daemon=True).start()
        if not in_line:
            raise RunError(f"The run could not be started: {job.log().strip()[-300:]}")
