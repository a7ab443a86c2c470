"""This rank's share of a step, cut into micro-batches. The update does not depend on the cuts."""

import heapq
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from truetune.core.batch import Batch, build_batch, split, to_device
from truetune.core.step import StepBatch
from truetune.core.tree import BRANCHES, Tree
from truetune.distributed.engines.engine import Engine
from truetune.errors import InputError, RunError
from truetune.kernels.startup_check import add_memory_savings
from truetune.model.checkpointing import CheckpointConfig
from truetune.notices import notice
from truetune.objectives import Inputs, Objective
from truetune.runs.setup import ModelSetup

_SMALLEST_PIPELINE_BATCH = 128  # tokens; below that, a pass costs more than the idle time that it saves


class MicroBatch(NamedTuple):
    """The examples of one pass, with what the loss reads of them."""

    batch: Batch
    inputs: Inputs
    places: Tensor  # of its examples, within the step
    targets: int  # real ones; with fixed shapes, padding follows


class _Cut(NamedTuple):
    budget: int
    micro_batches: list[MicroBatch]


class MicroBatcher:
    """Cuts steps into micro-batches within a budget of tokens."""

    def __init__(self, engine: Engine, setup: ModelSetup, free_caches: Callable[[], bool] | None = None) -> None:
        """`free_caches` gives up memory that only saves time, and returns whether there was any."""
        self._free_caches = free_caches
        layout = setup.config.layout
        self.budget = int(layout.micro_batch_tokens or 0)
        # The loss's tensors follow the number of examples, so with fixed shapes they are kept off the device.
        if layout.fixed_shapes:
            self.loss_device = torch.device("cpu")
        else:
            self.loss_device = engine.world.device
        self._engine = engine
        self._world = engine.world
        self._recomputes_every_layer = bool(layout.gradient_checkpointing) and not layout.checkpointed_layers
        self._offloads = bool(layout.offload_checkpoints)
        self._cuts: WeakKeyDictionary[StepBatch, _Cut] = WeakKeyDictionary()

    def __call__(self, step: StepBatch) -> list[MicroBatch]:
        """Return the step's micro-batches. They last as long as the step, so another thread can make them early."""
        budget = self.budget
        cut = self._cuts.get(step)
        if cut is None or cut.budget != budget:
            cut = _Cut(budget, self._cut(step, budget))
            self._cuts[step] = cut
        return cut.micro_batches

    def use_less_memory(self, step: StepBatch, training: Objective | None = None) -> None:
        """After `step` ran out of memory, halve the micro-batches, or else recompute activations, or else give up.

        `training` is the objective, if the passes formed gradients. Those must have been discarded.
        """
        if self._free_caches and self._free_caches():
            return
        scorer = self._engine.scorer
        # Other ranks are waiting inside a collective, or the shape is set.
        if scorer.sharded or self._engine.context or scorer.packing.fixed:
            smaller = max(self.budget // 2, 1)
            raise RunError(
                "Out of memory.",
                remedy=f"The same command resumes with `micro_batch_tokens={smaller}`, "
                "or with `gradient_checkpointing=true`.",
                code="out_of_memory",
            )
        divisible = [micro.batch.tokens for micro in self(step) if len(micro.batch.examples) > 1]
        if divisible:
            self.budget = max(min(self.budget, max(divisible)) // 2, 1)
            text = f"Out of memory: the step is done again with micro_batch_tokens {self.budget:,}."
            notice("out_of_memory", text, settings=["micro_batch_tokens"])
        elif training and not self._recomputes_every_layer and scorer.base.supports_gradient_checkpointing:
            self._recompute_every_layer(training)
        else:
            largest = max(range(len(step.trees)), key=lambda place: step.trees[place].size)
            raise RunError(
                f"Out of memory on {step.origin(largest)} alone ({step.trees[largest].size:,} tokens).",
                remedy="Lower `max_length`, or see truetune plan for what would fit.",
                code="out_of_memory",
            )
        if self._world.device.type == "cuda":
            torch.cuda.empty_cache()

    def _recompute_every_layer(self, objective: Objective) -> None:
        memory = CheckpointConfig(gradient_checkpointing=True, offload_checkpoints=self._offloads)
        mismatch = add_memory_savings(self._engine.scorer, memory, objective.dropout)
        if mismatch is not None:
            raise RunError(
                f"Out of memory, and with activation checkpointing the model gives other results: {mismatch}.",
                remedy="The same command resumes with `gradient_checkpointing=true`, which finds the cause.",
                code="out_of_memory",
            )
        self._recomputes_every_layer = True
        text = "Out of memory: the step is done again with activation checkpointing, which is slower."
        notice("out_of_memory", text, settings=["gradient_checkpointing"])

    def _cut(self, step: StepBatch, budget: int) -> list[MicroBatch]:
        packing = self._engine.scorer.packing
        trees = step.trees
        ranks = _balanced(trees, self._world.data_size) if step.ranks is None else step.ranks
        own = [place for place, tree in enumerate(trees) if ranks[place] == self._world.data_rank and tree.target_count]
        if self._engine.fewest_batches > 1:
            even_share = sum(trees[place].size for place in own) // self._engine.fewest_batches
            budget = min(budget, max(even_share, _SMALLEST_PIPELINE_BATCH))
        batches = [build_batch(trees, packing, group) for group in split(trees, packing, budget, own)]
        if packing.fixed and any(batch.input_ids.shape != packing.fixed[:2] for batch in batches):
            text = "An example outgrows the fixed shape, so a larger one is compiled too."
            notice("fixed_shape_outgrown", text, settings=["fixed_shapes"])
        for batch in batches:
            self._load_images(batch, step)
        columns = _shared_columns(trees)
        return [self._with_inputs(batch, step, columns) for batch in batches]

    def _load_images(self, batch: Batch, step: StepBatch) -> None:
        if batch.images is None:
            return
        vision = self._engine.scorer.plan.vision
        if vision is None:
            place = next(place for place in batch.examples if step.trees[place].images)
            raise InputError(f"{step.origin(place)} has an image, and this model or layout takes none.")
        vision.load_ahead(batch.images)

    def _with_inputs(self, batch: Batch, step: StepBatch, columns: list[str]) -> MicroBatch:
        lengths = batch.target_counts[: len(batch.examples)]
        slots = batch.target_slot[: int(lengths.sum())]
        labels = torch.tensor([step.label(place) for place in batch.examples])
        arrays = {}
        for name in columns:
            paths = (path for place in batch.examples for path in step.trees[place].paths)
            values = torch.from_numpy(np.concatenate([path.columns[name][path.targets] for path in paths]))
            arrays[name] = values.float() if values.is_floating_point() else values
        arrays = {"branch": slots % BRANCHES} | arrays | {"example": labels[slots // BRANCHES]}

        def sent(tensor: Tensor) -> Tensor:
            return to_device(tensor, self.loss_device)

        inputs = Inputs({name: sent(values) for name, values in arrays.items()}, sent(slots), sent(lengths))
        return MicroBatch(batch.to(self._world.device), inputs, sent(torch.tensor(batch.examples)), len(slots))


def _shared_columns(trees: list[Tree]) -> list[str]:
    """Return the names of the per-token columns that every path has."""
    paths = [path for tree in trees for path in tree.paths]
    if not paths:
        return []
    return [name for name in paths[0].columns if all(name in path.columns for path in paths)]


def _balanced(trees: list[Tree], size: int) -> list[int]:
    """Return each example's rank. The largest go first, each to the rank that has least."""
    loads = [(0, rank) for rank in range(min(size, len(trees)))]  # a heap
    ranks = [0] * len(trees)
    for place in sorted(range(len(trees)), key=lambda place: -trees[place].size):
        load, ranks[place] = loads[0]
        heapq.heapreplace(loads, (load + trees[place].size, ranks[place]))
    return ranks
