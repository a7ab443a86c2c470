"""One job's supervisor: `python -m truetune.web.supervisor JOB_FOLDER RECORD`, started in the workspace."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from truetune.errors import FAILURE_FILE_VARIABLE
from truetune.runs.folder import RunFolder
from truetune.web.folders import Folders
from truetune.web.jobs import PYTHON, Queue, QueuedRun, Record

_SECONDS_BETWEEN_LOOKS = 0.5


def supervise(job: QueuedRun, record: Record) -> None:
    """Wait for the job's turn, train, and record how that ended."""
    signal.signal(signal.SIGTERM, lambda *_: job.stop_file.touch())  # at shutdown, the run saves first
    with FileLock(job.lock_file, timeout=10):
        job.write(record)
        print("in line", flush=True)
        queue = Queue(job.path.parent, Path.cwd())
        while not job.stop_file.exists() and (queue.ahead_of(record.ticket) or _device_in_use(queue)):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if job.stop_file.exists():
            job.write(replace(record, exit_status=1))
            return
        job.write(replace(record, started=True))
        job.write(replace(record, started=True, exit_status=_train(job)))


def _device_in_use(queue: Queue) -> bool:
    """Look for a run with no supervisor: one started from a terminal, or one whose supervisor was killed."""
    queued = [queue.workspace / record.output_dir for _, record in queue.records()]
    for folder in {*Folders(queue.workspace).run_folders(), *queued}:
        with suppress(OSError):
            if RunFolder(folder).is_active():
                return True
    return False


def _train(job: QueuedRun) -> int:
    command = [*PYTHON, "truetune", "train", str(job.settings_file)]
    environment = os.environ | {FAILURE_FILE_VARIABLE: str(job.failure_file)}
    with subprocess.Popen(command, stdout=sys.stderr, env=environment) as training:
        while training.poll() is None and not job.stop_file.exists():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        training.terminate()  # it finishes the step, and saves
    return training.returncode


if __name__ == "__main__":
    supervise(QueuedRun(Path(sys.argv[1])), Record(**json.loads(sys.argv[2])))
