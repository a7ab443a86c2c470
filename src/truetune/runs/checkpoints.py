"""Checkpoints that are complete or absent, and their rotation."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from truetune import files
from truetune.distributed.engines.engine import Engine
from truetune.distributed.launch.faults import is_lost_contact
from truetune.errors import InputError, RunError, check_version, first_line
from truetune.optim.loss_scaling import LossScale
from truetune.runs.folder import RunFolder
from truetune.runs.lineage import CHECKPOINT_MODEL

FORMAT_VERSION = 2  # 1 had no `source`
_PROGRESS = "progress.json"


@dataclass
class Progress:
    """Where a run stands. A data set's order, the learning rate and dropout all follow from `step`."""

    step: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    evaluations_since_best: int = 0
    loss_scale: LossScale = field(default_factory=LossScale)
    source: dict[str, Any] = field(default_factory=dict)  # the step source's state


def save_checkpoint(folder: RunFolder, engine: Engine, progress: Progress) -> None:
    world, target = engine.world, folder.checkpoint(progress.step)
    partial = target.with_name(f"{files.PARTIAL_PREFIX}{target.name}")  # the same name on every rank
    try:
        partial.mkdir(parents=True, exist_ok=True)
        engine.save(partial)
        world.barrier()
        if world.is_main:
            values = {"format_version": FORMAT_VERSION} | asdict(progress)
            (partial / _PROGRESS).write_text(json.dumps(values), encoding="utf-8")
            folder.flush()
            files.flush_to_disk(partial)
            partial.rename(target)
    except (OSError, RuntimeError) as error:
        if is_lost_contact(error):
            raise
        if world.is_main:
            files.remove(partial)
        raise RunError(
            f"Could not save {target}: {first_line(error)}. Is the disk full? "
            "Earlier checkpoints stand, and the same command resumes."
        ) from None
    world.barrier()


def read_progress(folder: RunFolder, step: int) -> Progress:
    file = folder.checkpoint(step) / _PROGRESS
    try:
        values = json.loads(file.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise _damaged(folder, step, error) from None
    check_version(str(file), values.pop("format_version", None), FORMAT_VERSION)
    return Progress(**values | {"loss_scale": LossScale(**values["loss_scale"])})


def load_checkpoint(folder: RunFolder, engine: Engine, step: int) -> Progress:
    progress = read_progress(folder, step)
    try:
        engine.load(folder.checkpoint(step))
    except (OSError, RuntimeError) as error:
        if is_lost_contact(error):
            raise
        raise _damaged(folder, step, error) from None
    return progress


def rotate(folder: RunFolder, limit: int | None, best_step: int | None) -> None:
    """Keep the latest `limit` checkpoints, and the best."""
    for step in folder.checkpoint_steps()[: -limit if limit else 0]:
        if step != best_step:
            discard(folder, step)


def discard(folder: RunFolder, step: int) -> None:
    if not (folder.checkpoint(step) / CHECKPOINT_MODEL).is_dir():  # else another run may have it as its base model
        files.remove(folder.checkpoint(step))


def _damaged(folder: RunFolder, step: int, error: Exception) -> InputError:
    return InputError(
        f"The checkpoint {folder.checkpoint(step)} cannot be read: {first_line(error)}. "
        "Remove it to resume from the one before."
    )
