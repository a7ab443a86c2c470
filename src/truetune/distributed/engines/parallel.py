"""Engines for several ranks: each with the whole model, or each with a part."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from truetune.core.batch import Batch
from truetune.distributed.engines.engine import Engine, LossOf, Receive, gradients_of, norm_of
from truetune.distributed.engines.exchange import fill_whole_model, first_owners, sum_gradients
from truetune.distributed.mesh import Mesh
from truetune.distributed.parallelize import Parallelizer
from truetune.distributed.pipeline_parallel import Pipeline
from truetune.distributed.sharded_loading import empty_copy
from truetune.distributed.shards import ShardedParameter, ShardSpec
from truetune.model.scorer import Scorer
from truetune.optim.optimizers import OptimizerConfig, build_optimizer

_BATCHES_A_STAGE = 4  # then a pipeline idles for under a fifth of the step


class ReplicatedEngine(Engine):
    """Data parallel. Ranks work alone through the step, so each can have any number of batches, or redo them."""

    world: Mesh

    @cached_property
    def parameters(self) -> list[ShardedParameter]:
        parameters = self.scorer.model.named_parameters()
        return [ShardedParameter(name, p, ShardSpec.whole(p.shape), (self.world.data.group,)) for name, p in parameters]

    @cached_property
    def _counted(self) -> list[ShardedParameter]:
        """The trained parameters of which this rank is the first to hold its part."""
        owners = first_owners(self.trained, self.world)
        return [shard for shard in self.trained if self.world.rank in owners[shard.name].values()]

    def exchange_gradients(self) -> None:
        sum_gradients(self.trained, self.world)

    def gradient_norm(self) -> Tensor:
        """Return the norm of the whole model's gradient.

        Each value counts once, and every rank gets the same bits, since all must clip and stop alike.
        """
        square = norm_of(gradients_of(self._counted)).cpu().double().square()
        torch.distributed.all_reduce(square, group=self.world.control)
        return square.sqrt().float()


class ShardedEngine(ReplicatedEngine):
    """FSDP2, tensor parallel and pipeline parallel, alone or together."""

    def __init__(self, scorer: Scorer, config: OptimizerConfig, world: Mesh, parallelizer: Parallelizer) -> None:
        super().__init__(scorer, config, world)
        self.parameters = parallelizer.connect(scorer)
        self._whole = parallelizer.whole
        self.lockstep = world.config.fsdp
        self._pipeline: Pipeline | None = None
        if parallelizer.link is not None:
            self._pipeline = Pipeline(scorer, parallelizer.link, world.stage)
            self.fewest_batches = _BATCHES_A_STAGE * world.stage.size

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        in_parts = self.lockstep or self.world.tensor.size > 1
        shards = {shard.parameter: shard for shard in self.parameters} if in_parts else None
        return build_optimizer(self.scorer.model, self.config, self.world.device, shards)

    def reshard(self) -> None:
        """FSDP2's root keeps its weights whole after a forward pass, for a backward pass that may not come."""
        if self.lockstep:
            self.scorer.reshard()  # type: ignore[operator]

    def whole_model(self, scratch: Path) -> PreTrainedModel | None:
        whole = None if self._whole is None else empty_copy(self._whole)
        fill_whole_model(whole, self.parameters, self.world, scratch)
        return whole

    def _train(self, batches: Sequence[Batch], loss_of: LossOf, last: bool) -> None:
        if self._pipeline is None:
            super()._train(batches, loss_of, last)
        else:
            self._pipeline.train(batches, loss_of)

    def _score(self, batches: Sequence[Batch], receive: Receive) -> None:
        if self._pipeline is None:
            super()._score(batches, receive)
        else:
            self._pipeline.score(batches, receive)
        self.reshard()
