"""One job's supervisor: `python -m truetune.web.supervisor JOB_FOLDER RECORD`, started in the workspace."""

import json
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from truetune.runs.folder import RunFolder
from truetune.web.jobs import PYTHON, Queue, QueuedRun, Record

_SECONDS_BETWEEN_LOOKS = 0.5


def supervise(job: QueuedRun, record: Record) -> None:
    signal.signal(signal.SIGTERM, lambda *_: job.stop_file.touch())  # at shutdown, the run saves first
    with FileLock(job.lock_file, timeout=10):
        job.write(record)
        print("in line", flush=True)
        queue = Queue(job.path.parent, Path.cwd())
        while not job.stop_file.exists() and (queue.ahead_of(record.ticket) or _device_in_use(queue)):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        job.update(exit_status=1 if job.stop_file.exists() else _train(job))


def _device_in_use(queue: Queue) -> bool:
    """By a run that has no supervisor: one started from a terminal, or one whose supervisor was killed."""
    folders = {*queue.workspace.glob("runs/*"), *(queue.workspace / record.output_dir for _, record in queue.records())}
    for folder in folders:
        with suppress(OSError):
            if RunFolder(folder).is_active():
                return True
    return False


def _train(job: QueuedRun) -> int:
    job.update(started=True)
    with subprocess.Popen([*PYTHON, "truetune", "train", str(job.settings_file)], stdout=sys.stderr) as training:
        while training.poll() is None and not job.stop_file.exists():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        training.terminate()  # it finishes the step, and saves
    return training.returncode


if __name__ == "__main__":
    supervise(QueuedRun(Path(sys.argv[1])), Record(**json.loads(sys.argv[2])))
