"""The reference model. A run over a fixed data set scores it all before training, so no second model is ever held."""

import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from truetune import console, files
from truetune.config import Settings
from truetune.config.groups.layout import LayoutSettings
from truetune.core.step import StepBatch
from truetune.core.tree import BRANCHES
from truetune.data.tokenizers.loading import load_tokenizer
from truetune.distributed import expert_parallel
from truetune.distributed.engines.build import build_engine
from truetune.distributed.engines.engine import Engine
from truetune.distributed.shards import local
from truetune.distributed.world import World
from truetune.errors import InputError, check_version
from truetune.model.loading import skeleton
from truetune.model.spec import resolve_source
from truetune.runs.lineage import QUANTIZATION, as_trained
from truetune.runs.setup import RunSetup
from truetune.training.scoring.micro_batches import MicroBatcher
from truetune.training.scoring.passes import PassRunner

FORMAT_VERSION = 1
FILE_NAME = "reference.logprobs"
_PLAIN: dict[str, Any] = {"compile": False, "gradient_checkpointing": False, "offload_checkpoints": None}


class Reference:
    def __init__(self, setup: RunSetup, world: World) -> None:
        self._setup, self._world = setup, world
        self._tables: dict[str, Tensor] = {}  # [examples, branches], NaN where not known yet
        self._wanted: list[StepBatch] = []
        self._start: list[Tensor] | None = None
        self.seconds = 0.0  # that `compute` has taken
        self._frozen: PassRunner | None = None

    def want(self, steps: Sequence[StepBatch], size: int) -> None:
        """Ask for these steps of a set of `size` examples. They are grouped as in training, for the same bits."""
        for view in (view for step in steps for view in self._setup.objective.reference_views(step)):
            if view.name not in self._tables:
                self._tables[view.name] = torch.full((size, BRANCHES), torch.nan)
            self._wanted.append(view)

    def stored(self, step: StepBatch) -> Tensor | None:
        values = self._tables[step.name][list(step.indices)] if step.name in self._tables else None
        return None if values is None or values.isnan().any() else values

    def missing(self) -> list[StepBatch]:
        return [step for step in self._wanted if self.stored(step) is None]

    def compute(self, passes: PassRunner, should_stop: Callable[[], bool] = lambda: False) -> None:
        if not (missing := self.missing()):
            return
        with console.progress("reference log-probs", sum(len(step.indices) for step in missing)) as advance:
            for step in missing:  # a copy, so that its trees are not kept
                began = time.perf_counter()
                self._tables[step.name][list(step.indices)] = passes.sequence_log_probs(replace(step))
                self.seconds += time.perf_counter() - began
                advance(len(step.indices))
                if should_stop():
                    return

    def assume_none(self) -> None:
        for table in self._tables.values():
            table.zero_()

    def save(self, folder: Path) -> None:
        if self._tables:
            with files.staged(folder / FILE_NAME) as partial:
                crc32 = checksum_of(dict(sorted(self._tables.items())))
                save_file(self._tables, partial, {"format_version": str(FORMAT_VERSION), "crc32": crc32})

    def load(self, folder: Path) -> None:
        """What is missing or damaged is computed again."""
        file = folder / FILE_NAME
        with suppress(FileNotFoundError, SafetensorError), safe_open(file, "pt") as stored:
            check_version(str(file), int(stored.metadata()["format_version"]), FORMAT_VERSION)
            tables = {name: stored.get_tensor(name) for name in sorted(stored.keys())}
            if stored.metadata().get("crc32") not in (None, checksum_of(tables)):  # version 0.1.0 wrote none
                console.notice(f"{file} does not match its checksum, so it is computed again.")
                return
            for name in self._tables.keys() & tables.keys():
                values = tables[name][: len(self._tables[name])]
                self._tables[name][: len(values)] = values

    def remember_start(self, engine: Engine) -> None:
        """An adapter is small, so its first values are kept, and the model can stand in for its own reference."""
        settings = self._setup.settings
        if settings.lora_r and not settings.ref_model and not settings.deepspeed:
            self._start = [local(shard.parameter).to("cpu", copy=True) for shard in engine.trained]

    @contextmanager
    def model(self, own: PassRunner) -> Iterator[PassRunner]:
        """For examples that were not known beforehand."""
        if self._start is None:
            if self._frozen is None:
                console.notice("A frozen copy is loaded as the reference model. With LoRA, and no ref_model, none is.")
                self._frozen = self.load_frozen()
            yield self._frozen
            return
        weights = [local(shard.parameter) for shard in own.engine.trained]
        trained = [weight.clone() for weight in weights]
        try:
            _copy(weights, self._start)
            yield own
        finally:
            _copy(weights, trained)

    def load_frozen(self) -> PassRunner:
        setup, name = self._setup, self._setup.settings.ref_model
        if name:
            return load_frozen(setup, self._world, name, "ref_model")
        settings = replace(setup.settings, num_train_epochs=0, max_steps=None, lora_r=None, **_PLAIN)
        with console.quiet_libraries(), self._world.own_random_state():
            engine = build_engine(replace(setup.spec, loaded=None), settings, self._world, len(setup.tokenizer))
        return PassRunner(engine, MicroBatcher(engine, setup))


def load_frozen(setup: RunSetup, world: World, model: str, setting: str, **changes: Any) -> PassRunner:
    """Another model with the same vocabulary, in the run's layout. `setting` is the one that names it."""
    kept = ("objective", "precision", "seed", "trust_remote_code", "max_length", "batch_size")
    values = {name: getattr(setup.settings, name) for name in (*kept, *QUANTIZATION, *vars(LayoutSettings()))}
    settings = as_trained(Settings(model=model, num_train_epochs=0, **values | _PLAIN | changes))
    spec, ours = resolve_source(settings), setup.tokenizer.get_vocab()
    for token, index in load_tokenizer(settings, spec.tokenizer_source).get_vocab().items():
        if ours.get(token) != index:
            raise InputError(
                f"{setting}: {model} has another vocabulary than {setup.settings.model} "
                f"(its token {index} is {token!r}), so their log-probs cannot be compared."
            )
    if (size := settings.expert_parallel_size) > 1 and expert_parallel.why_not(skeleton(spec, settings), size):
        settings = replace(settings, expert_parallel_size=1)  # a dense model, say; FSDP2 still shards it
    with console.quiet_libraries(), world.own_random_state():
        engine = build_engine(replace(spec, images=setup.spec.images), settings, world, len(setup.tokenizer))
    return PassRunner(engine, MicroBatcher(engine, setup))


def _copy(weights: list[Tensor], values: list[Tensor]) -> None:
    for weight, value in zip(weights, values, strict=True):
        weight.copy_(value)


def checksum_of(tensors: dict[str, Tensor]) -> str:
    return str(reduce(lambda total, each: zlib.crc32(each.numpy().tobytes(), total), tensors.values(), 0))
