"""A checkpoint as an ordinary model, so that it can be evaluated, talked to, exported or trained on.

Nothing here imports torch until a checkpoint has to be written as a model.
"""

from contextlib import suppress
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock

from truetune import console, files
from truetune.errors import InputError
from truetune.model.weights import checksums
from truetune.notices import notice
from truetune.runs import migrations
from truetune.runs.folder import CHECKPOINT_MODEL, RunFolder, is_checkpoint


def as_model(name: str, trust_remote_code: bool = False, moved_base: str | None = None) -> str:
    """Return `name` itself, unless it is a checkpoint: then a model folder inside that, written on first use."""
    checkpoint = Path(name).expanduser().absolute()
    if not is_checkpoint(checkpoint):
        _say_if_outdated(RunFolder(checkpoint))
        return name
    target = checkpoint / CHECKPOINT_MODEL
    if _is_whole(target):
        return str(target)
    with _locked(checkpoint), console.quiet_libraries():
        for leftover in list(checkpoint.glob(f"{files.PARTIAL_PREFIX}*")):
            files.remove(leftover)
        if _is_whole(target):  # another process was first
            return str(target)
        if target.is_dir():
            notice("checkpoint_model_damaged", f"{target} does not match its checksums, so it is written again.")
        console.say(f"Writing the checkpoint as a model, in {target}")
        from truetune.runs.checkpoint_weights import write_as_model

        with files.staged(target) as partial:
            write_as_model(checkpoint, partial, trust_remote_code, moved_base)
    return str(target)


def _locked(checkpoint: Path) -> AcquireReturnProxy:
    try:
        return FileLock(checkpoint / ".lock").acquire()
    except OSError as error:
        raise InputError(
            f"A checkpoint is made a model in its own folder, and {checkpoint} cannot be written: {error.strerror}.",
            remedy="Copy the run's folder, and name the copy's checkpoint.",
        ) from None


def _say_if_outdated(run: RunFolder) -> None:
    with suppress(InputError):
        if not run.exists() or not run.has_result():
            return
        step = run.state().outdated_step
        if step:
            notice(
                "extension_unfinished",
                f"{run.path} holds the result of step {step:,}. Its extension has not finished: resume it, "
                "or name one of its checkpoints.",
            )


def _is_whole(target: Path) -> bool:
    if not target.is_dir():
        return False
    if not (target / checksums.FILE).exists():
        return migrations.checkpoint_model_is_whole(target)
    try:
        checksums.verify(target)
    except InputError:
        return False
    return True
