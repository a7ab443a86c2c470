"""A run whose `output_dir` is a URL. It trains in the local copy, and a thread sends what it writes to the store.

The store holds the same files under the same names. It has no rename, so a checkpoint is committed by its last small
object, and a result by `state.json`. Nothing here imports torch.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from truetune import console, files
from truetune.errors import InputError, Interrupted, RunError
from truetune.passed import INPUTS
from truetune.runs.folder import CHECKPOINT_MODEL, OF_AN_EARLIER_SAVE, RunFolder
from truetune.storage import StorageError, copies, lease, objects, records
from truetune.storage.copies import COMMIT, STATE
from truetune.storage.waiting import Background, Patience

SECONDS_OF_OUTAGE = 3600.0  # that a run waits out once it has nothing else to do
SECONDS_AFTER_FAILURE = 5.0
Result = TypeVar("Result")


class Uploads:
    """One rank's writes to its run's store. Each is retried until it works, and none is made once the lease is lost.

    Attributes:
        jobs: The thread that does them, in order.
    """

    def __init__(self, folder: RunFolder, holder: lease.Holder) -> None:
        self.folder = folder
        self.holder = holder
        self.patience = Patience()
        self.jobs = Background()
        self._idle_since: float | None = None

    def close(self) -> None:
        self.patience.end_in(0)
        self.jobs.close()

    def send(self, names: Iterable[Path]) -> None:
        copies.send_all(names, lambda file: self.patience.retry(partial(self._send, file)))

    def send_run(self) -> None:
        """Send all but the checkpoints. The state goes first while it says "running", and else last."""
        run = self.folder.path
        if not self.folder.exists():
            return
        changed = [file for entry in sorted(run.iterdir()) for file in _to_send(entry)]
        earlier = [file for file in changed if file.relative_to(run).parts[0] in (INPUTS, "results")]
        self.send(earlier)
        if self.folder.state().status == "running":
            self.send([run / STATE])
        self.send([run / "run.yaml"])
        self.send(file for file in changed if file != run / STATE and file not in earlier)
        if self.folder.state().status == "finished":
            self._delete_replaced()
        self.send([run / STATE])

    def commit(self, step: int) -> None:
        """Send a checkpoint whose other machines have sent their parts, with the logs that it vouches for."""
        checkpoint = self.folder.checkpoint(step)
        self.send(file for file in checkpoint.iterdir() if file.suffix == ".json" and file.name != COMMIT)
        self.send_run()
        self.send([checkpoint / COMMIT])

    def discard(self, step: int) -> None:
        """Remove a checkpoint from the store and the copy, unless the store has it as a model."""
        checkpoint = self.folder.checkpoint(step)
        stored = self._call(objects.listing, checkpoint)
        if not any(file.parent.name == CHECKPOINT_MODEL for file in stored):
            self._delete(stored)
            files.remove(checkpoint)

    def set_aside(self, step: int, aside: Path) -> None:
        """Give a damaged checkpoint another name in the store."""
        checkpoint = self.folder.checkpoint(step)
        stored = self._call(objects.listing, checkpoint)
        for file in stored:
            self._call(partial(objects.copy, target=aside / file.relative_to(checkpoint)), file)
        self._delete(stored)
        files.remove(checkpoint)

    def free_disk(self, step: int) -> None:
        """Remove this machine's copies of earlier checkpoints' tensors, where the store has them."""
        for file in self.folder.path.glob("checkpoints/step-*/*.tensors"):
            if int(file.parent.name.removeprefix("step-")) < step and records.version_of(file):
                file.unlink(missing_ok=True)
                records.forget(file)

    def recover(self, stored: Iterable[Path]) -> None:
        """Send what the last start on this machine could not, and remove the checkpoints that it had only begun."""
        begun = {file.parent for file in stored if file.parent.parent == self.folder.checkpoint(0).parent}
        committed = {file.parent for file in stored if file.name == COMMIT}
        begun |= set(self.folder.path.glob("checkpoints/step-*"))
        for checkpoint in sorted(begun - committed):
            step = checkpoint.name.removeprefix("step-")
            if not step.isdecimal():
                continue
            if _is_whole(checkpoint):
                self.send(checkpoint.glob("*.tensors"))
                self.commit(int(step))
            else:
                self.discard(int(step))
        self.send_run()

    def watch(self) -> None:
        """Call this while waiting for the jobs: it limits the outage, and shows that the run is not stuck."""
        console.last_progress = time.monotonic()
        if self.patience.failing_since is None:
            self._idle_since = None
            return
        self._idle_since = self._idle_since or time.monotonic()
        if time.monotonic() - self._idle_since > SECONDS_OF_OUTAGE:
            self.patience.end_in(0)

    def finish(self, job: Callable[[], object]) -> None:
        """Do a job after all the others, and wait for it."""
        self.jobs.add(job)
        while self.jobs.pending:
            self.watch()
            time.sleep(0.01)
        if self.jobs.error:
            raise explained(self.jobs.error)

    def _delete_replaced(self) -> None:
        """Remove the files of an earlier result that the new one does not have."""
        stored = self._call(objects.listing, self.folder.path)
        own = [file for file in stored if file.parent == self.folder.path and records.is_known(file)]
        self._delete(file for file in own if OF_AN_EARLIER_SAVE.fullmatch(file.name) and not file.exists())

    def _delete(self, names: Iterable[Path]) -> None:
        for file in sorted(names, key=lambda file: file.name != COMMIT):
            self._call(objects.delete, file)
            records.forget(file)

    def _send(self, file: Path) -> None:
        try:
            copies.send(file, self._check_held)
        except StorageError:
            self._check_held()  # it is no outage if the store has refused a writer that was replaced
            raise

    def _check_held(self) -> None:
        lease.check_held(self.folder.path, self.holder)

    def _call(self, call: Callable[[Path], Result], path: Path) -> Result:
        def while_held() -> Result:
            self._check_held()
            return call(path)

        return self.patience.retry(while_held)


@contextmanager
def leased(folder: RunFolder) -> Iterator[Uploads]:
    """Take the run in its store, bring the copy up to date, and send it back at the end. For the main rank."""
    run = folder.path
    try:
        held = lease.Lease(run, dead_token=records.own_lease(run))  # this process has the copy's lock
    except StorageError as error:
        remedy = "Check that the bucket exists, and the store's address and credentials in the environment."
        raise StorageError(f"output_dir: cannot write to {error}", remedy=remedy, code="storage") from None
    try:
        with copies.being_written(run), closing(Uploads(folder, held.holder)) as uploads:
            records.note_own_lease(run, held.holder.token, held.holder.number)
            if held.previous:
                objects.cancel_uploads(run)
            stored = objects.listing(run)
            if run / STATE not in stored:
                folder.refuse_foreign_files([file.relative_to(run).parts[0] for file in stored])
            writer = held.previous.token if held.previous else None
            copies.pull(run, stored, lambda file: run / STATE in stored and copies.needed_at_once(run, file), writer)
            records.note_writer(run, held.holder.token)
            uploads.finish(partial(uploads.recover, stored))
            with _sent_at_the_end(uploads):
                folder.uploads = uploads
                yield uploads
    finally:
        held.release(leaves_trace=held.previous is not None or folder.exists())


@contextmanager
def followed(folder: RunFolder, holder: lease.Holder) -> Iterator[Uploads]:
    """Bring this machine's copy up to date with the run that the main rank has taken. For the other ranks."""
    run = folder.path

    def wanted(file: Path) -> bool:
        is_result = file.suffix == ".safetensors" and file.parent.name not in ("reference", "teacher")
        return run / STATE in stored and copies.needed_at_once(run, file) and not is_result

    stored = Patience(SECONDS_OF_OUTAGE).retry(partial(objects.listing, run))
    copies.pull(run, stored, wanted, holder.token)
    run.mkdir(parents=True, exist_ok=True)
    with copies.being_written(run), closing(Uploads(folder, holder)) as uploads:
        folder.uploads = uploads
        yield uploads


def explained(error: BaseException) -> BaseException:
    """Say what becomes of a run's work when the wait for its store has ended."""
    if not isinstance(error, StorageError):
        return error
    return StorageError(
        f"Could not write {error} What the store lacks is kept under {files.cache_dir()}, and the same command on "
        "this machine sends it. On another, it resumes from the last checkpoint that arrived.",
        code="storage",
    )


@contextmanager
def _sent_at_the_end(uploads: Uploads) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        uploads.finish(uploads.send_run)
        raise
    except Exception:
        uploads.patience.end_in(SECONDS_AFTER_FAILURE)
        uploads.jobs.wait()
        with suppress(RunError, InputError, OSError):  # the first error is the one to report
            uploads.send_run()
        raise
    uploads.finish(uploads.send_run)


def _to_send(entry: Path) -> list[Path]:
    if entry.name == "wandb":  # the rest of its folder has gone to its own server
        return copies.unsent(entry / "run-id")
    if entry.name == "checkpoints" or entry.name.startswith("."):
        return []
    return copies.unsent(entry)


def _is_whole(checkpoint: Path) -> bool:
    """Return whether each file of a checkpoint that was not committed is in the copy.

    An object in the store proves nothing, since some stores keep what a dying machine had begun to send.
    """
    try:
        names = json.loads((checkpoint / "checksums.json").read_bytes())
    except (OSError, ValueError):
        return False
    return all((checkpoint / name).exists() for name in names)
