"""A second, frozen model, whose values for each target a head reads. It runs beside the trained one, or before it."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from truetune import console, files
from truetune.core.step import StepBatch
from truetune.distributed.world import World
from truetune.errors import InputError, check_version
from truetune.model.scorer import Scorer
from truetune.model.weights import fingerprints
from truetune.objectives.objective import Teacher
from truetune.runs.setup import RunSetup, frozen_source
from truetune.training.scoring.passes import PassRunner
from truetune.training.scoring.reference import checksum_of, load_frozen

FORMAT_VERSION = 1
FOLDER = "teacher"


class TeacherValues:
    def __init__(self, teacher: Teacher, setup: RunSetup, world: World) -> None:
        self.teacher, self._setup, self._world = teacher, setup, world
        self._passes: PassRunner | None = None
        self._files: dict[tuple[str, int], Path] = {}  # by an example's set and index

    def load(self) -> PassRunner:
        if self._passes is None:
            teacher = self.teacher
            quantization = {f"load_in_{bits}": teacher.quantization == bits for bits in ("4bit", "8bit")}
            self._passes = load_frozen(self._setup, self._world, teacher.model, teacher.setting, **quantization)
            check_logits_known(self._passes.engine.scorer, teacher.model)
        return self._passes

    def __call__(self, step: StepBatch, places: Sequence[int]) -> dict[int, Tensor]:
        """For the examples at these `places` of the step, which are this rank's."""
        if not self._files or not step.name:
            return self.load().own_values(step, self.teacher.head)
        return {place: self._read(step.name, step.indices[place]) for place in places}

    def store(self, steps: Sequence[StepBatch], folder: Path) -> None:
        """Score these steps into a file each, then let go of the model. A start that was stopped goes on from there."""
        paths = [folder / FOLDER / f"{step.name}-{step.indices[0]}.safetensors" for step in steps]
        held = (_holds(path, step, self._origin) for path, step in zip(paths, steps, strict=True))
        whole = self._world.gather(list(held) if self._world.is_main else [])[0]
        if missing := [at for at, found in enumerate(whole) if not found]:
            console.say(f"Scoring the data with {self.teacher.model}, into {folder / FOLDER}.")
            with console.progress("teacher's log-probs", len(missing)) as advance:
                for at in missing:  # a copy, so that its trees are not kept
                    self._write(paths[at], steps[at], self.load().token_values(replace(steps[at]), self.teacher.head))
                    advance()
            self._passes = None
            gc.collect()
            self._world.barrier()
        self._files = {
            (step.name, index): path for path, step in zip(paths, steps, strict=True) for index in step.indices
        }

    @cached_property
    def _origin(self) -> str:
        """All that the stored values follow from. They are written before the folder holds a run to compare with."""
        teacher, setup = self.teacher, self._setup
        weights = fingerprints.digest(frozen_source(setup, teacher.model, teacher.setting))
        rounding = [teacher.quantization, setup.settings.precision, setup.settings.bnb_4bit_quant_type]
        return fingerprints.digest_of([weights, rounding, repr(teacher.head), setup.data.fingerprint])

    def _write(self, path: Path, step: StepBatch, values: list[Tensor]) -> None:
        if self._world.is_main:
            with files.staged(path) as partial:
                tensors = {str(index): each for index, each in zip(step.indices, values, strict=True)}
                notes = {"format_version": str(FORMAT_VERSION), "crc32": checksum_of(tensors), "origin": self._origin}
                save_file(tensors, partial, notes)

    def _read(self, name: str, index: int) -> Tensor:
        with safe_open(self._files[name, index], "pt") as stored:
            return stored.get_tensor(str(index))


def check_logits_known(scorer: Scorer, name: str) -> None:
    """Distributions are formed from the last layer's output, so what the model does to that must be known."""
    if scorer.plan.transform is None:
        raise InputError(
            f"{name} cannot take part in distillation: it changes its logits in a way that cannot be repeated a chunk "
            "at a time. Let the teacher write answers with `truetune generate`, and train on those by SFT."
        )


def _holds(path: Path, step: StepBatch, origin: str) -> bool:
    """What is missing, damaged or of another origin is computed again."""
    try:
        with safe_open(path, "pt") as stored:
            check_version(str(path), int(stored.metadata()["format_version"]), FORMAT_VERSION)
            if stored.metadata()["origin"] != origin:
                return False
            return stored.metadata()["crc32"] == checksum_of(
                {str(at): stored.get_tensor(str(at)) for at in step.indices}
            )
    except (FileNotFoundError, SafetensorError, KeyError):
        return False
