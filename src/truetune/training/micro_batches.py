"""This rank's share of a step, cut into micro-batches. The update does not depend on the cuts."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from truetune import console
from truetune.core.batch import Batch, build_batch, split, to_device
from truetune.core.step import StepBatch
from truetune.core.tree import BRANCHES, Tree
from truetune.distributed.engines.engine import Engine
from truetune.errors import InputError, RunError
from truetune.model.checkpointing import CheckpointConfig, save_activation_memory
from truetune.objectives import Inputs
from truetune.runs.setup import ModelSetup

_SMALLEST_PIPELINE_BATCH = 128  # tokens; below that, a pass costs more than the idle time that it saves


class MicroBatch(NamedTuple):
    batch: Batch
    inputs: Inputs
    places: Tensor  # of its examples, within the step
    targets: int  # real ones; with fixed shapes, filler follows


class MicroBatcher:
    def __init__(self, engine: Engine, setup: ModelSetup) -> None:
        self._engine, self._world, settings = engine, engine.world, setup.settings
        self.budget = int(settings.micro_batch_tokens or 0)
        self._recomputes = bool(settings.gradient_checkpointing) and not settings.checkpointed_layers  # every layer
        self._offloads = bool(settings.offload_checkpoints)
        self._made: WeakKeyDictionary[StepBatch, tuple[int, list[MicroBatch]]] = WeakKeyDictionary()
        # The loss's tensors follow the number of examples, so with fixed shapes they are kept off the device.
        self.loss_device = torch.device("cpu") if settings.fixed_shapes else self._world.device

    def __call__(self, step: StepBatch) -> list[MicroBatch]:
        """Remembered for as long as the step lives, so another thread can call this ahead of time."""
        budget, made = self._made.get(step, (None, []))
        if budget != self.budget:
            budget = self.budget
            self._made[step] = budget, (made := self._cut(step, budget))
        return made

    def use_less_memory(self, step: StepBatch) -> None:
        """After `step` ran out of memory."""
        divisible = [micro.batch.tokens for micro in self(step) if len(micro.batch.examples) > 1]
        scorer = self._engine.scorer
        # Other ranks are waiting inside a collective, or the shape is set.
        if scorer.sharded or self._engine.context or scorer.packing.fixed:
            raise RunError(
                f"Out of memory. The same command resumes with --micro_batch_tokens {max(self.budget // 2, 1)}, "
                "or with --gradient_checkpointing."
            )
        if divisible:
            self.budget = max(min(self.budget, max(divisible)) // 2, 1)
            console.notice(f"Out of memory: the step is done again with micro_batch_tokens {self.budget:,}.")
        elif not self._recomputes and scorer.base.supports_gradient_checkpointing:
            self._recomputes = True
            save_activation_memory(scorer, CheckpointConfig(True, offload_checkpoints=self._offloads))
            console.notice("Out of memory: the step is done again with activation checkpointing, which is slower.")
        else:
            largest = max(range(len(step.trees)), key=lambda place: step.trees[place].size)
            raise RunError(
                f"Out of memory on {step.origin(largest)} alone ({step.trees[largest].size:,} tokens). "
                "Lower max_length, or see truetune plan for what would fit."
            )
        if self._world.device.type == "cuda":
            torch.cuda.empty_cache()

    def _cut(self, step: StepBatch, budget: int) -> list[MicroBatch]:
        packing, trees = self._engine.scorer.packing, step.trees
        ranks = _balanced(trees, self._world.data_size) if step.ranks is None else step.ranks
        mine = [at for at, tree in enumerate(trees) if ranks[at] == self._world.data_rank and tree.target_count]
        if (fewest := self._engine.fewest_batches) > 1:
            budget = min(budget, max(sum(trees[at].size for at in mine) // fewest, _SMALLEST_PIPELINE_BATCH))
        paths = [path for tree in trees for path in tree.paths]
        columns = [name for name in (paths[0].columns if paths else ()) if all(name in path.columns for path in paths)]
        batches = [build_batch(trees, packing, group) for group in split(trees, packing, budget, mine)]
        if packing.fixed and any(batch.input_ids.shape != packing.fixed[:2] for batch in batches):
            console.notice("An example outgrows the fixed shape, so a larger one is compiled too.")
        for batch in batches:
            if batch.images is not None:
                if (vision := self._engine.scorer.plan.vision) is None:
                    place = next(at for at in batch.examples if trees[at].images)
                    raise InputError(f"{step.origin(place)} has an image, and this model or layout takes none.")
                vision.load_ahead(batch.images)
        return [self._with_inputs(batch, step, columns) for batch in batches]

    def _with_inputs(self, batch: Batch, step: StepBatch, columns: list[str]) -> MicroBatch:
        lengths = batch.target_counts[: len(batch.examples)]
        slots = batch.target_slot[: int(lengths.sum())]
        labels = torch.tensor([step.label(at) for at in batch.examples])
        arrays = {}
        for name in columns:
            paths = (path for at in batch.examples for path in step.trees[at].paths)
            values = torch.from_numpy(np.concatenate([path.columns[name][path.targets] for path in paths]))
            arrays[name] = values.float() if values.is_floating_point() else values
        arrays = {"branch": slots % BRANCHES} | arrays | {"example": labels[slots // BRANCHES]}

        def sent(tensor: Tensor) -> Tensor:
            return to_device(tensor, self.loss_device)

        inputs = Inputs({name: sent(values) for name, values in arrays.items()}, sent(slots), sent(lengths))
        return MicroBatch(batch.to(self._world.device), inputs, sent(torch.tensor(batch.examples)), len(slots))


def _balanced(trees: list[Tree], size: int) -> list[int]:
    """Each example's rank. The largest go first, each to the rank that has least."""
    loads, ranks = [0] * size, [0] * len(trees)
    for at in sorted(range(len(trees)), key=lambda at: -trees[at].size):
        ranks[at] = loads.index(min(loads))
        loads[ranks[at]] += trees[at].size
    return ranks
