"""Reading checkpoints, their checksums, and their rotation. `checkpoint_writer` writes them."""

import json
import re
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from truetune import files, storage
from truetune.distributed.engines.blocks import WEIGHT, Blocks
from truetune.distributed.engines.engine import Engine
from truetune.distributed.launch.failures import is_lost_contact
from truetune.distributed.world import World
from truetune.errors import InputError, RunError, TruetuneError, check_version, first_line
from truetune.notices import notice
from truetune.optim.loss_scaling import LossScale
from truetune.runs import migrations
from truetune.runs.folder import CHECKPOINT_MODEL, RunFolder

FORMAT_VERSION = 4
PROGRESS = "progress.json"
CHECKSUMS = "checksums.json"
_LARGEST_WEIGHT = torch.finfo(torch.float32).max ** 0.5  # past it, the next product or norm is not finite


@dataclass
class Progress:
    """Where a run stands. A data set's order, the learning rate and dropout all follow from `step`."""

    step: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    best_failures: dict[str, float] = field(default_factory=dict)  # with an agent, that evaluation's FAILURE_METRICS
    evaluations_since_best: int = 0
    loss_scale: LossScale = field(default_factory=LossScale)
    source: dict[str, Any] = field(default_factory=dict)  # the step source's state


class DamagedCheckpoint(InputError):
    """A checkpoint's files are not as they were written. `description` says so without the remedy."""

    def __init__(self, folder: RunFolder, step: int, cause: str) -> None:
        self.description = f"The checkpoint {folder.checkpoint(step)} cannot be read: {cause.rstrip('.')}."
        has_earlier = any(other < step for other in folder.checkpoint_steps())
        outcome = "go on without it"
        if has_earlier:
            outcome = "resume from the one before"
        super().__init__(self.description, remedy=f"Restore it from a backup, or remove it to {outcome}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError.from_notice, (self.notice,)


def check_finite(blocks: Blocks, world: World) -> None:
    """Raise on every rank if a weight is broken. A step's own check comes before its update, so it cannot see this."""
    broken = None
    for block, value in blocks.items():
        name, _, key = block.key.rpartition("/")
        if key == WEIGHT and value.numel() and not all(abs(float(end)) < _LARGEST_WEIGHT for end in value.aminmax()):
            broken = name
            break
    broken = world.agree(broken)
    if broken:
        raise RunError(
            f"The last update left weights that are not finite, or too large to compute with, such as {broken}. "
            "They are not saved, and earlier checkpoints stand. A lower learning_rate usually helps."
        )


def load_checkpoint(folder: RunFolder, engine: Engine, step: int) -> Progress:
    """Check a checkpoint's files, and load them into the engine."""
    progress = verify_checkpoint(folder, step, engine.world)
    _load(folder, engine, step)
    return progress


def load_latest(folder: RunFolder, engine: Engine) -> Progress:
    """Load the latest checkpoint that is whole. Later ones are set aside, since their steps will be saved again."""
    progress, damaged = latest_whole(folder, engine.world)
    assert progress is not None
    engine.world.barrier()
    if engine.world.is_main:
        for later, error in damaged.items():
            aside = folder.checkpoint(later).with_name(f"damaged-step-{later}-{uuid.uuid4().hex[:6]}")
            if folder.uploads:
                folder.uploads.set_aside(later, aside)
            else:
                folder.checkpoint(later).rename(aside)
            text = f"{error.description} It is set aside as {aside.name}, and step {progress.step:,}'s is used."
            notice("checkpoint_damaged", text)
    engine.world.barrier()
    _load(folder, engine, progress.step)
    return progress


def latest_whole(folder: RunFolder, world: World) -> tuple[Progress | None, dict[int, DamagedCheckpoint]]:
    """Return the progress of the latest whole checkpoint, or None if there is none, and the errors of later ones."""
    damaged: dict[int, DamagedCheckpoint] = {}
    for step in reversed(folder.checkpoint_steps()):
        try:
            return verify_checkpoint(folder, step, world), damaged
        except DamagedCheckpoint as error:
            damaged[step] = error
    if not damaged:
        return None, {}
    listed = " ".join(error.description for error in list(damaged.values())[:3])
    raise InputError(
        f"{listed} No earlier one is whole. "
        f"Restore one from a backup, or remove {folder.path / 'checkpoints'} to train from the first step."
    )


def rotate(folder: RunFolder, limit: int | None, best_step: int | None) -> None:
    """Keep the latest `limit` checkpoints, and the best."""
    if not limit:
        return
    kept = folder.kept_steps
    oldest = [kept[at] for at in range(len(kept) - limit)]
    for step in oldest:
        if step != best_step:
            discard(folder, step)


def discard(folder: RunFolder, step: int) -> None:
    """Remove a checkpoint, unless it was written as a model: another run may have that as its base."""
    if step in folder.kept_steps:
        folder.kept_steps.remove(step)
    if folder.uploads:
        folder.uploads.discard(step)
    elif not (folder.checkpoint(step) / CHECKPOINT_MODEL).is_dir():
        files.remove(folder.checkpoint(step))


def read_progress(folder: RunFolder, step: int) -> tuple[Progress, int]:
    """Return a checkpoint's progress, and the version of its format."""
    file = storage.fetch_file(folder.checkpoint(step) / PROGRESS)
    try:
        values = json.loads(file.read_text(encoding="utf-8"))
        version = values.pop("format_version")
        check_version(str(file), version, FORMAT_VERSION)
        if values["step"] != step:
            raise ValueError(f"it is of step {values['step']}")
        return Progress(**values | {"loss_scale": LossScale(**values["loss_scale"])}), version
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        if isinstance(error, KeyError):
            cause = f"it has no {error}"
        else:
            cause = first_line(error)
        raise DamagedCheckpoint(folder, step, f"{PROGRESS} is damaged: {cause}") from None


def verify_checkpoint(folder: RunFolder, step: int, world: World) -> Progress:
    """Compare a checkpoint's files with their checksums, and return its progress. The ranks share the reading."""
    checkpoint = folder.checkpoint(step)
    progress, version = read_progress(folder, step)
    if version < FORMAT_VERSION:
        storage.fetch_files(checkpoint)
    storage.fetch_file(checkpoint / CHECKSUMS)
    if not migrations.has_checksums(version) and not (checkpoint / CHECKSUMS).exists():
        return progress
    try:
        recorded = dict(json.loads((checkpoint / CHECKSUMS).read_bytes()))
        if PROGRESS not in recorded:
            raise ValueError("it is not complete")
    except (OSError, ValueError, TypeError) as error:
        raise DamagedCheckpoint(folder, step, f"{CHECKSUMS} is damaged: {first_line(error)}") from None
    for name, found in _checksums(checkpoint, list(recorded), world).items():
        if found is None:
            raise DamagedCheckpoint(folder, step, f"{name} is missing")
        if found != recorded[name]:
            raise DamagedCheckpoint(folder, step, f"{name} does not match its checksum")
    return progress


def _load(folder: RunFolder, engine: Engine, step: int) -> None:
    checkpoint = folder.checkpoint(step)
    _, version = read_progress(folder, step)
    try:
        engine.load(checkpoint, migrations.state_reader(checkpoint, version))
    except (OSError, RuntimeError) as error:
        if is_lost_contact(error) or isinstance(error, TruetuneError):
            raise
        raise DamagedCheckpoint(folder, step, first_line(error)) from None
    migrations.upgrade_weights(engine.scorer.model, version)


def _checksums(checkpoint: Path, names: list[str], world: World) -> dict[str, str | None]:
    """Compute each file's checksum on one of the ranks. None stands for a file that cannot be read."""
    ours: dict[str, str | None] = {}
    for place, name in enumerate(names):
        of_a_rank = re.fullmatch(r"rank-(\d+)\.tensors", name)  # that rank is the likeliest to need it
        if (int(of_a_rank[1]) if of_a_rank else place) % world.size != world.rank:
            continue
        try:
            ours[name] = files.checksum(storage.fetch_file(checkpoint / name))
        except (OSError, ValueError):
            ours[name] = None
    return dict(sorted(item for share in world.gather(ours) for item in share.items()))
