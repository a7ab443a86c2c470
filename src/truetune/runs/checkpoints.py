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

from truetune import console, files
from truetune.distributed.engines.engine import Engine
from truetune.distributed.launch.faults import is_lost_contact
from truetune.distributed.shards import local
from truetune.distributed.world import World
from truetune.errors import InputError, RunError, check_version, first_line
from truetune.optim.loss_scaling import LossScale
from truetune.runs.folder import RunFolder
from truetune.runs.lineage import CHECKPOINT_MODEL

FORMAT_VERSION = 3  # 1 had no `source`, and 2 no checksums
_PROGRESS, _CHECKSUMS = "progress.json", "checksums.json"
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
    def __init__(self, folder: RunFolder, step: int, cause: str) -> None:
        self.fault = f"The checkpoint {folder.checkpoint(step)} cannot be read: {cause.rstrip('.')}."
        earlier = any(other < step for other in folder.checkpoint_steps())
        remedy = "resume from the one before" if earlier else "go on without it"
        super().__init__(f"{self.fault} Restore it from a backup, or remove it to {remedy}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, self.args


def save_checkpoint(folder: RunFolder, engine: Engine, progress: Progress) -> None:
    world, target = engine.world, folder.checkpoint(progress.step)
    partial = target.with_name(f"{files.PARTIAL_PREFIX}{target.name}")  # the same name on every rank
    if fault := world.agree(not_finite((held.name, local(held.parameter)) for held in engine.trained)):
        raise RunError(fault)
    try:
        partial.mkdir(parents=True, exist_ok=True)
        engine.save(partial)
        world.barrier()
        if world.is_main:
            values = {"format_version": FORMAT_VERSION} | asdict(progress)
            (partial / _PROGRESS).write_text(json.dumps(values), encoding="utf-8")
            if folder.exists():
                shutil.copyfile(folder.path / "state.json", partial / "state.json")  # in case that one is damaged
        listed = sorted(path for path in partial.rglob("*") if path.is_file()) if world.is_main else []
        checksums = _checksums(
            partial, world.gather([path.relative_to(partial).as_posix() for path in listed])[0], world
        )
        if unread := [name for name, value in checksums.items() if value is None]:
            raise OSError(f"{unread[0]} cannot be read back")
        if world.is_main:
            (partial / _CHECKSUMS).write_text(json.dumps(checksums, indent=1), encoding="utf-8")
            folder.flush()
            files.flush_to_disk(partial)
            kept = folder.kept_steps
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
    """A step's own check comes before its update, so the last update is checked when it is to be saved."""
    for name, weight in weights:
        if weight.numel() and not all(abs(float(end)) < _LARGEST_WEIGHT for end in weight.detach().aminmax()):
            return (
                f"The last update left weights that are not finite, or too large to compute with, such as {name}. "
                "They are not saved, and earlier checkpoints stand. A lower learning_rate usually helps."
            )
    return None


def load_checkpoint(folder: RunFolder, engine: Engine, step: int) -> Progress:
    return _load(folder, engine, _verified(folder, step, engine.world))


def load_latest(folder: RunFolder, engine: Engine) -> Progress:
    """The latest checkpoint that is whole. Later ones are set aside, since their steps will be saved again."""
    progress, damaged = latest_whole(folder, engine.world)
    assert progress is not None
    engine.world.barrier()
    for later, fault in damaged.items() if engine.world.is_main else ():
        aside = folder.checkpoint(later).with_name(f"damaged-step-{later}-{uuid.uuid4().hex[:6]}")
        folder.checkpoint(later).rename(aside)
        console.notice(f"{fault.fault} It is set aside as {aside.name}, and step {progress.step:,}'s is used.")
    engine.world.barrier()
    return _load(folder, engine, progress)


def latest_whole(folder: RunFolder, world: World) -> tuple[Progress | None, dict[int, DamagedCheckpoint]]:
    """With the faults of the later ones. None where there is no checkpoint at all."""
    damaged: dict[int, DamagedCheckpoint] = {}
    for step in reversed(folder.checkpoint_steps()):
        try:
            return _verified(folder, step, world), damaged
        except DamagedCheckpoint as error:
            damaged[step] = error
    if not damaged:
        return None, {}
    raise InputError(
        f"{' '.join(error.fault for error in list(damaged.values())[:3])} No earlier one is whole. "
        f"Restore one from a backup, or remove {folder.path / 'checkpoints'} to train from the first step."
    )


def rotate(folder: RunFolder, limit: int | None, best_step: int | None) -> None:
    """Keep the latest `limit` checkpoints, and the best."""
    kept = folder.kept_steps
    for step in [kept[at] for at in range(len(kept) - limit if limit else 0)]:
        if step != best_step:
            discard(folder, step)


def discard(folder: RunFolder, step: int) -> None:
    if step in folder.kept_steps:
        folder.kept_steps.remove(step)
    if not (folder.checkpoint(step) / CHECKPOINT_MODEL).is_dir():  # else another run may have it as its base model
        files.remove(folder.checkpoint(step))


def read_progress(folder: RunFolder, step: int) -> tuple[Progress, int]:
    file = folder.checkpoint(step) / _PROGRESS
    try:
        values = json.loads(file.read_text(encoding="utf-8"))
        check_version(str(file), version := values.pop("format_version"), FORMAT_VERSION)
        if values["step"] != step:
            raise ValueError(f"it is of step {values['step']}")
        return Progress(**values | {"loss_scale": LossScale(**values["loss_scale"])}), version
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise DamagedCheckpoint(folder, step, f"{_PROGRESS} is damaged: {cause}") from None


def _verified(folder: RunFolder, step: int, world: World) -> Progress:
    checkpoint, (progress, version) = folder.checkpoint(step), read_progress(folder, step)
    if version < 3 and not (checkpoint / _CHECKSUMS).exists():
        return progress
    try:
        recorded = dict(json.loads((checkpoint / _CHECKSUMS).read_bytes()))
        if _PROGRESS not in recorded:
            raise ValueError("it is not complete")
    except (OSError, ValueError, TypeError) as error:
        raise DamagedCheckpoint(folder, step, f"{_CHECKSUMS} is damaged: {first_line(error)}") from None
    for name, found in _checksums(checkpoint, list(recorded), world).items():
        if found != recorded[name]:
            raise DamagedCheckpoint(folder, step, f"{name} {'does not match its checksum' if found else 'is missing'}")
    return progress


def _load(folder: RunFolder, engine: Engine, progress: Progress) -> Progress:
    try:
        engine.load(folder.checkpoint(progress.step))
    except (OSError, RuntimeError) as error:
        if is_lost_contact(error):
            raise
        raise DamagedCheckpoint(folder, progress.step, first_line(error)) from None
    if hasattr(engine.scorer.model, "peft_config") and read_progress(folder, progress.step)[1] == 1:
        from truetune.model.lora.adapters import rescale_released  # peft is slow to import

        rescale_released(engine.scorer.model)
    return progress


def _checksums(checkpoint: Path, names: list[str], world: World) -> dict[str, str | None]:
    """The ranks share the reading. None stands for a file that cannot be read."""
    ours: dict[str, str | None] = {}
    for name in names[world.rank :: world.size]:
        try:
            ours[name] = files.checksum(checkpoint / name)
        except (OSError, ValueError):
            ours[name] = None
    return dict(sorted(item for share in world.gather(ours) for item in share.items()))
