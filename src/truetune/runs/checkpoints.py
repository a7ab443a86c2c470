"""Checkpoints that are complete or absent, their checksums, and their rotation."""

import json
import shutil
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truetune import files
from truetune.distributed.engines.engine import Engine
from truetune.distributed.launch.failures import is_lost_contact
from truetune.distributed.shards import local
from truetune.distributed.world import World
from truetune.errors import InputError, RunError, check_version, first_line
from truetune.notices import notice
from truetune.optim.loss_scaling import LossScale
from truetune.runs import migrations
from truetune.runs.folder import CHECKPOINT_MODEL, RunFolder

FORMAT_VERSION = 4
_PROGRESS = "progress.json"
_CHECKSUMS = "checksums.json"
_LARGEST_WEIGHT = torch.finfo(torch.float32).max ** 0.5  # past it, the next product or norm is not finite


@dataclass
class Progress:
    """Where a run stands. A data set's order, the learning rate and dropout all follow from `step`."""

    step: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    evaluations_since_best: int = 0
    loss_scale: LossScale = field(default_factory=LossScale)
    source: dict[str, Any] = field(default_factory=dict)  # the step source's state


class DamagedCheckpoint(InputError):
    """A checkpoint's files are not as they were written. `description` says so without the remedy."""

    def __init__(self, folder: RunFolder, step: int, cause: str) -> None:
        self.description = f"The checkpoint {folder.checkpoint(step)} cannot be read: {cause.rstrip('.')}."
        has_earlier = any(other < step for other in folder.checkpoint_steps())
        outcome = "resume from the one before" if has_earlier else "go on without it"
        super().__init__(self.description, remedy=f"Restore it from a backup, or remove it to {outcome}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError.from_notice, (self.notice,)


def save_checkpoint(folder: RunFolder, engine: Engine, progress: Progress) -> None:
    """Write the checkpoint of `progress.step`. Every rank calls this."""
    world = engine.world
    broken = world.agree(not_finite((held.name, local(held.parameter)) for held in engine.trained))
    if broken:
        raise RunError(broken)
    target = folder.checkpoint(progress.step)
    partial = target.with_name(f"{files.PARTIAL_PREFIX}{target.name}")  # the same name on every rank
    try:
        _write(folder, engine, progress, partial)
        if world.is_main:
            folder.flush()
            files.flush_to_disk(partial)
            kept = folder.kept_steps  # listed before the new one appears
            partial.rename(target)
            kept.append(progress.step)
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


def not_finite(weights: Iterable[tuple[str, Tensor]]) -> str | None:
    """Describe the first weight that is broken. A step's own check comes before its update, so it cannot see this."""
    for name, weight in weights:
        if weight.numel() and not all(abs(float(end)) < _LARGEST_WEIGHT for end in weight.detach().aminmax()):
            return (
                f"The last update left weights that are not finite, or too large to compute with, such as {name}. "
                "They are not saved, and earlier checkpoints stand. A lower learning_rate usually helps."
            )
    return None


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
    if not (folder.checkpoint(step) / CHECKPOINT_MODEL).is_dir():
        files.remove(folder.checkpoint(step))


def read_progress(folder: RunFolder, step: int) -> tuple[Progress, int]:
    """Return a checkpoint's progress, and the version of its format."""
    file = folder.checkpoint(step) / _PROGRESS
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
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise DamagedCheckpoint(folder, step, f"{_PROGRESS} is damaged: {cause}") from None


def verify_checkpoint(folder: RunFolder, step: int, world: World) -> Progress:
    """Compare a checkpoint's files with their checksums, and return its progress. The ranks share the reading."""
    checkpoint = folder.checkpoint(step)
    progress, version = read_progress(folder, step)
    if not migrations.has_checksums(version) and not (checkpoint / _CHECKSUMS).exists():
        return progress
    try:
        recorded = dict(json.loads((checkpoint / _CHECKSUMS).read_bytes()))
        if _PROGRESS not in recorded:
            raise ValueError("it is not complete")
    except (OSError, ValueError, TypeError) as error:
        raise DamagedCheckpoint(folder, step, f"{_CHECKSUMS} is damaged: {first_line(error)}") from None
    for name, found in _checksums(checkpoint, list(recorded), world).items():
        if found is None:
            raise DamagedCheckpoint(folder, step, f"{name} is missing")
        if found != recorded[name]:
            raise DamagedCheckpoint(folder, step, f"{name} does not match its checksum")
    return progress


def _write(folder: RunFolder, engine: Engine, progress: Progress, partial: Path) -> None:
    world = engine.world
    partial.mkdir(parents=True, exist_ok=True)
    engine.save(partial)
    world.barrier()
    names = []
    if world.is_main:
        values = {"format_version": FORMAT_VERSION} | asdict(progress)
        (partial / _PROGRESS).write_text(json.dumps(values), encoding="utf-8")
        if folder.exists():
            shutil.copyfile(folder.path / "state.json", partial / "state.json")  # in case that one is damaged
        names = files.names_in(partial)
    checksums = _checksums(partial, world.gather(names)[0], world)
    for name, checksum in checksums.items():
        if checksum is None:
            raise OSError(f"{name} cannot be read back")
    if world.is_main:
        (partial / _CHECKSUMS).write_text(json.dumps(checksums, indent=1), encoding="utf-8")


def _load(folder: RunFolder, engine: Engine, step: int) -> None:
    checkpoint = folder.checkpoint(step)
    _, version = read_progress(folder, step)
    try:
        engine.load(checkpoint, migrations.state_reader(checkpoint, version))
    except (OSError, RuntimeError) as error:
        if is_lost_contact(error):
            raise
        raise DamagedCheckpoint(folder, step, first_line(error)) from None
    migrations.upgrade_weights(engine.scorer.model, version)


def _checksums(checkpoint: Path, names: list[str], world: World) -> dict[str, str | None]:
    """Compute each file's checksum on one of the ranks. None stands for a file that cannot be read."""
    ours: dict[str, str | None] = {}
    for name in names[world.rank :: world.size]:
        try:
            ours[name] = files.checksum(checkpoint / name)
        except (OSError, ValueError):
            ours[name] = None
    return dict(sorted(item for share in world.gather(ours) for item in share.items()))
