"""The model and its optimizer on one device. Other layouts change how these few steps are done."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from truetune.compat import add_all, fp32_norms
from truetune.core.batch import Batch, build_batch
from truetune.core.tree import TokenPath, Tree
from truetune.distributed.context_parallel import ContextParallel
from truetune.distributed.engines.blocks import Blocks, weight_blocks
from truetune.distributed.engines.checkpoint import StateReader, load_state, read_state, state_blocks
from truetune.distributed.shards import ShardedParameter, ShardSpec
from truetune.distributed.world import World
from truetune.errors import InputError
from truetune.model.loading import count_parameters
from truetune.model.scorer import Scorer, Scores
from truetune.model.wrappers import local
from truetune.optim.optimizers import OptimizerConfig, build_optimizer, scaled_step

ZERO_FOLDER = "deepspeed"  # within a checkpoint of an earlier release
_FEW_WEIGHTS = 0.01  # a share of the model whose gradients can be held twice
# A micro-batch's share of the step's loss. It is called once for each batch that holds real examples.
LossOf = Callable[[Batch, Scores], Tensor]
Result = TypeVar("Result")
Receive = Callable[[Batch, Scores], object]


class Engine:
    """Accumulates gradients, updates the weights, and saves and loads them."""

    fewest_batches = 1  # that a step should be cut into, to keep every rank busy
    lockstep = False  # each pass is a collective of the data ranks
    holds_own_state = True  # its parameters and optimizer hold all that training changes
    context: ContextParallel | None = None

    def __init__(self, scorer: Scorer, config: OptimizerConfig, world: World) -> None:
        self.scorer = scorer
        self.config = config
        self.world = world
        self.parameter_counts = count_parameters(scorer.model)  # of the whole model

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self.scorer.model, self.config, self.world.device)

    @cached_property
    def parameters(self) -> list[ShardedParameter]:
        return [ShardedParameter(name, p, ShardSpec.whole(p.shape)) for name, p in self.scorer.model.named_parameters()]

    @property
    def trained(self) -> list[ShardedParameter]:
        return [shard for shard in self.parameters if shard.parameter.requires_grad]

    def accumulate(self, batches: Sequence[Batch], loss_of: LossOf, dropout: bool, last: bool) -> None:
        """Add up the gradients of this rank's batches. It may have none. `last` says that no more come in this step."""
        self.scorer.train(dropout=dropout)

        def real_or_zero(batch: Batch, scores: Scores) -> Tensor:
            if batch in batches:
                return loss_of(batch, scores)
            return zero_loss(scores)

        passes, receive = self._passes(batches, real_or_zero)
        self._train(passes, receive, last)

    def score(self, batches: Sequence[Batch], receive: Receive) -> None:
        """Run the batches with no gradients and no dropout."""
        self.scorer.eval()

        def if_real(batch: Batch, scores: Scores) -> object:
            if batch in batches:
                return receive(batch, scores)
            return None

        with torch.no_grad():
            self._score(*self._passes(batches, if_real))

    def exchange_gradients(self) -> bool:
        """Finish summing the gradients over all ranks, once a step. False, on every rank, asks for the step again."""
        return True

    def gradient_norm(self) -> Tensor:
        return norm_of(gradients_of(self.trained)).to(self.world.device)

    def update(self, learning_rate: float, gradient_factor: float) -> None:
        """Take one optimizer step, on the gradients times `gradient_factor`."""
        self._set_learning_rate(learning_rate)
        scaled_step(self.optimizer, gradients_of(self.trained), gradient_factor)
        self.optimizer.zero_grad()  # the model's own walks every module, while a GPU has nothing to do

    def reshard(self) -> None:
        """Drop any weights that a pass has gathered."""

    def discard_gradients(self) -> None:
        self.scorer.zero_grad()

    def weight_blocks(self) -> Blocks:
        """Return this rank's parts of the trained weights."""
        return weight_blocks(self.trained)

    def state_blocks(self) -> Blocks:
        """Return this rank's parts of all that a checkpoint holds: the trained weights and the optimizer's state."""
        return state_blocks(self.trained, self.optimizer)

    def load(self, folder: Path, read: StateReader = read_state) -> None:
        """Take the trained weights and the optimizer's state from a checkpoint, whose tensors `read` lists."""
        if (folder / ZERO_FOLDER).exists():
            raise InputError(f"{folder} is in DeepSpeed's format. Resume with the same deepspeed config and nproc.")
        load_state(read(folder), self.trained, self.optimizer, self.world)

    @contextmanager
    def whole_model(self, ranks: tuple[int, ...]) -> Iterator[PreTrainedModel | None]:
        """Give these ranks a model that has all that is to be saved, and the others None. Every rank enters this."""
        yield self.scorer.model if self.world.rank in ranks else None

    def _train(self, batches: Sequence[Batch], loss_of: LossOf, last: bool) -> None:
        for batch in batches:
            with self._added_at_once():
                loss_of(batch, self.scorer(batch)).backward()

    @contextmanager
    def _added_at_once(self) -> Iterator[None]:
        """Add a pass's gradients to the earlier ones in one launch. Autograd takes one for each small matrix."""
        trained, total = self.parameter_counts
        is_alone = self.world.control is None  # the other layouts keep gradients in places of their own
        if not is_alone or self.world.device.type != "cuda" or trained > _FEW_WEIGHTS * total:
            yield
            return
        earlier = {shard.parameter: shard.parameter.grad for shard in self.trained if shard.parameter.grad is not None}
        for parameter in earlier:
            parameter.grad = None
        try:
            yield
        finally:
            new = {parameter: parameter.grad for parameter in earlier if parameter.grad is not None}
            add_all([earlier[parameter] for parameter in new], list(new.values()))
            for parameter, gradient in earlier.items():
                parameter.grad = gradient

    def _score(self, batches: Sequence[Batch], receive: Receive) -> None:
        for batch in batches:
            receive(batch, self.scorer(batch))

    def _set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group.get("lr_scale", 1)

    def _passes(
        self, batches: Sequence[Batch], receive: Callable[[Batch, Scores], Result]
    ) -> tuple[Sequence[Batch], Callable[[Batch, Scores], Result]]:
        """Return what this rank runs, and what takes the scores.

        Where passes are collectives, dummy batches bring every rank to as many as the busiest has.
        """
        if self.lockstep:
            missing = self.world.all_reduce_max(len(batches)) - len(batches)
            if missing:
                batches = [*batches, *[self._dummy_batch()] * missing]
        if self.context is None:
            return batches, receive
        return self.context.split(batches, receive)

    def _dummy_batch(self) -> Batch:
        return build_batch([Tree((TokenPath.of([0, 0, 0]),))], self.scorer.packing).to(self.world.device)


def zero_loss(scores: Scores) -> Tensor:
    """Return a dummy batch's loss. Its backward pass must meet the same modules in the same order as a real one's."""
    total = scores.log_probs.sum()
    if scores.balance is not None:
        total = total + scores.balance.sum()
    return total * 0


def norm_of(gradients: list[Tensor]) -> Tensor:
    """Return the norm of all the gradients together, in fp32, whatever they are kept in."""
    if not gradients:
        return torch.zeros(())
    norms = fp32_norms(gradients)
    return torch.stack([norm.to(norms[0].device) for norm in norms]).norm()


def gradients_of(trained: Sequence[ShardedParameter]) -> list[Tensor]:
    """Return this rank's part of each gradient that exists."""
    return [local(shard.parameter.grad) for shard in trained if shard.parameter.grad is not None]
