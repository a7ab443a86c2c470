"""Engines for several ranks: each with the whole model, or each with a part."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor, distributed, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from truetune.core.batch import Batch
from truetune.distributed.data_parallel import GradientReducer
from truetune.distributed.engines.blocks import weight_blocks
from truetune.distributed.engines.engine import Engine, LossOf, Receive, gradients_of, norm_of, zero_loss
from truetune.distributed.engines.lending import lent_model, saved_names
from truetune.distributed.mesh import Mesh
from truetune.distributed.parallelize import Parallelizer
from truetune.distributed.pipeline_parallel import Pipeline
from truetune.distributed.shards import ShardedParameter, ShardSpec
from truetune.model.scorer import Scorer
from truetune.model.wrappers import local
from truetune.optim.optimizers import OptimizerConfig, build_optimizer

_BATCHES_A_STAGE = 4  # then a pipeline idles for under a fifth of the step


class ReplicatedEngine(Engine):
    """Data parallel. Ranks work alone until their last backward pass, so each can have any number of batches."""

    world: Mesh

    def __init__(self, scorer: Scorer, config: OptimizerConfig, world: Mesh) -> None:
        super().__init__(scorer, config, world)
        self._reduction_started = False  # of this step
        self._reduction_spoiled = False  # by a pass of this rank that failed in it

    @cached_property
    def parameters(self) -> list[ShardedParameter]:
        parameters = self.scorer.model.named_parameters()
        return [ShardedParameter(name, p, ShardSpec.whole(p.shape), (self.world.data.group,)) for name, p in parameters]

    @cached_property
    def _counted(self) -> list[ShardedParameter]:
        """The trained parameters of which this rank is the first to hold its part."""
        if self.world.sharding.replica.rank > 0:
            return []
        return [shard for shard in self.trained if not any(map(distributed.get_rank, shard.reduce_groups))]

    @cached_property
    def _reducer(self) -> GradientReducer | None:
        """Sums what the data ranks hold alike, if there is any such parameter."""
        data = self.world.data
        parameters = [shard.parameter for shard in self.trained if data.group in shard.reduce_groups]
        if data.size == 1 or not parameters:
            return None
        return GradientReducer(parameters, data.group)

    def exchange_gradients(self) -> bool:
        if self._reducer is not None:
            self._reducer.recover()
            if not self._reduction_started:
                self._reducer.reduce()
        spoiled = self._reduction_spoiled
        self._reduction_started = False
        self._reduction_spoiled = False
        return not self.world.any(spoiled)

    def gradient_norm(self) -> Tensor:
        """Return the norm of the whole model's gradient.

        Each value counts once, and every rank gets the same bits, since all must clip and stop alike.
        """
        square = norm_of(gradients_of(self._counted)).cpu().double().square()
        distributed.all_reduce(square, group=self.world.control)
        return square.sqrt().float()

    def _train(self, batches: Sequence[Batch], loss_of: LossOf, last: bool) -> None:
        reducer = self._reducer
        if reducer is not None:
            reducer.recover()
        if reducer is None or not batches or not last or self._reduction_started:
            super()._train(batches, loss_of, last)
            return
        super()._train(batches[:-1], loss_of, last=False)
        loss = loss_of(batches[-1], self.scorer(batches[-1]))
        self._reduction_started = True
        try:
            reducer.reduce(loss)
        except BaseException:
            self._reduction_spoiled = True
            raise


class ShardedEngine(ReplicatedEngine):
    """FSDP2, tensor parallel and pipeline parallel, alone or together."""

    def __init__(self, scorer: Scorer, config: OptimizerConfig, world: Mesh, parallelizer: Parallelizer) -> None:
        super().__init__(scorer, config, world)
        self.parameters = parallelizer.connect(scorer)
        self._whole = parallelizer.whole
        self.lockstep = world.config.fsdp
        self._replicas_behind = False  # a failure has left gradients that FSDP2 holds back from the replicas
        self._pipeline: Pipeline | None = None
        if parallelizer.link is not None:
            self._pipeline = Pipeline(scorer, parallelizer.link, world.stage)
            self.fewest_batches = _BATCHES_A_STAGE * world.stage.size

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        in_parts = self.lockstep or self.world.tensor.size > 1
        shards = None
        if in_parts:
            shards = {shard.parameter: shard for shard in self.parameters}
        return build_optimizer(self.scorer.model, self.config, self.world.device, shards)

    def exchange_gradients(self) -> bool:
        if not super().exchange_gradients():
            return False
        mesh = self.world
        for group in dict.fromkeys(axis.group for axis in (mesh.tensor, mesh.stage, mesh.ends)):
            copies = [shard.parameter for shard in self.trained if group in shard.reduce_groups]
            if copies:
                _sum_copies(copies, group, mesh.device)
        for shard in self.trained:
            if shard.replicas > 1 and shard.parameter.grad is not None:
                local(shard.parameter.grad).div_(shard.replicas)
        return True

    def reshard(self) -> None:
        """FSDP2's root keeps its weights whole after a forward pass, for a backward pass that may not come."""
        if self.lockstep:
            self.scorer.reshard()  # type: ignore[operator]

    @contextmanager
    def whole_model(self, ranks: tuple[int, ...]) -> Iterator[PreTrainedModel | None]:
        names = set(saved_names(self._whole))
        held = weight_blocks(shard for shard in self.parameters if shard.name in names)
        with lent_model(self._whole, held, self.world, ranks) as model:
            yield model

    def _train(self, batches: Sequence[Batch], loss_of: LossOf, last: bool) -> None:
        if self._pipeline is None and not self.lockstep:
            super()._train(batches, loss_of, last)
            return
        # DDP's sums come after the passes here. During them, they would cross FSDP2's own on the same group, or
        # hold up the gradient that the stage before is waiting for.
        _ = self._reducer  # before the first gradient, so that it goes to its bucket
        if self._replicas_behind:
            self._run([self._dummy_batch()], lambda _, scores: zero_loss(scores))
            self.discard_gradients()
        self._run(batches, loss_of)

    def _run(self, batches: Sequence[Batch], loss_of: LossOf) -> None:
        """Run the passes. With hybrid sharding, the replicas sum their gradients in the last one alone."""
        self._sum_over_replicas(False)
        before_last = partial(self._sum_over_replicas, True)
        if self._pipeline is not None:
            self._pipeline.train(batches, loss_of, before_last)
        else:
            for number, batch in enumerate(batches, 1):
                if number == len(batches):
                    before_last()
                loss_of(batch, self.scorer(batch)).backward()
        self._replicas_behind = False

    def _sum_over_replicas(self, now: bool) -> None:
        if self.world.sharding.replica.size > 1:
            self._replicas_behind = True
            self.scorer.set_requires_all_reduce(now)  # type: ignore[operator]

    def _score(self, batches: Sequence[Batch], receive: Receive) -> None:
        if self._pipeline is None:
            super()._score(batches, receive)
        else:
            self._pipeline.score(batches, receive)
        self.reshard()


def _sum_copies(parameters: list[nn.Parameter], group: ProcessGroup | None, device: torch.device) -> None:
    """Sum the gradients of the few parameters that several tensor ranks or stages hold, in place.

    One that no rank used keeps no gradient, so that the optimizer leaves it alone, as on one process.
    """
    used = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.float32).to(device)
    distributed.all_reduce(used, group=group)
    for parameter, count in zip(parameters, used.tolist(), strict=True):
        if not count:
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        distributed.all_reduce(local(parameter.grad), group=group)
