"""A step's examples through the model, with gradients or without."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from truetune.core.batch import Batch, Request, to_device
from truetune.core.step import StepBatch
from truetune.core.tree import BRANCHES
from truetune.distributed.engines.engine import Engine
from truetune.errors import is_out_of_memory
from truetune.model.scorer import Scores
from truetune.objectives import Loss, Objective
from truetune.training.scoring.micro_batches import MicroBatch, MicroBatcher


@dataclass
class LossCall:
    """A step's examples with their objective. It holds all that is needed to compute them again."""

    step: StepBatch
    objective: Objective
    prepared: dict[str, Tensor]
    sums: dict[str, Tensor] = field(default_factory=dict)  # of the loss and the metrics, on this rank
    # Once a call is over, its loss is not asked again, since what a function refers to may have changed by then.
    # A repeat uses these instead: for each example, the gradient of the loss by its values.
    gradients: dict[int, Tensor] | None = None
    over: bool = False

    @property
    def count(self) -> int:
        return sum(self.objective.count(tree) for tree in self.step.trees if tree.paths)


class PassRunner:
    def __init__(self, engine: Engine, micro_batches: MicroBatcher) -> None:
        self.engine, self.world, self.micro_batches = engine, engine.world, micro_batches

    def backward(self, call: LossCall, number: int, weight: float, last: bool) -> None:
        """Add the gradients of `weight` times the loss. `number` is the step's, and `last` says that it ends here."""
        objective = call.objective
        equal = objective.equal_weights and not self.engine.scorer.packing.fixed  # filler targets weigh nothing
        batches, loss_of = self._losses(call, Request(number, equal, objective.head(call.step)), weight)
        self.engine.accumulate(batches, lambda *scored: loss_of(*scored) * weight, objective.dropout, last)

    def measure(self, call: LossCall) -> dict[str, float]:
        """The loss and the objective's metrics, summed over all ranks."""
        request = Request(head=call.objective.head(call.step))
        self._within_memory(call.step, lambda: self.engine.score(*self._losses(call, request)))
        return self.totals([call])

    def totals(self, calls: list[LossCall]) -> dict[str, float]:
        ours: dict[str, float] = defaultdict(float, loss=0.0)
        for sums in (call.sums for call in calls if call.sums):
            for name, value in zip(sums, torch.stack(list(sums.values())).tolist(), strict=True):
                ours[name] += value
        theirs = self.world.gather_results(dict(ours))
        return {name: sum(each.get(name, 0.0) for each in theirs) for rank in theirs for name in rank}

    def token_values(self, step: StepBatch, head: Callable[..., Tensor] | None = None) -> list[Tensor]:
        """For each example, its targets' log-probs, or what `head` gives for them. On the host, on every rank."""
        own = {at: values.to("cpu", copy=True) for at, values in self.own_values(step, head).items()}
        found = {at: values for rank in self.world.gather_results(own) for at, values in rank.items()}
        return [found.get(at, torch.zeros(0)) for at in range(len(step.trees))]

    def own_values(self, step: StepBatch, head: Callable[..., Tensor] | None) -> dict[int, Tensor]:
        """The same for this rank's examples alone, by their places, on the device."""
        found: dict[int, Tensor] = {}

        def keep(micro: MicroBatch, values: Tensor) -> None:
            lengths = [step.trees[at].target_count for at in micro.batch.examples]
            found.update(zip(micro.batch.examples, values.split(lengths), strict=True))

        self._score(step, keep, head)
        return found

    def sequence_log_probs(self, step: StepBatch) -> Tensor:
        """`[examples, branches]`, on the host, on every rank."""
        sums = torch.zeros(len(step.trees), BRANCHES, device=self.micro_batches.loss_device)
        self._score(step, lambda micro, log_probs: sums.index_copy_(0, micro.places, micro.inputs.sums(log_probs)))
        return self.world.all_reduce_sum(sums).cpu()

    def _score(
        self, step: StepBatch, keep: Callable[[MicroBatch, Tensor], object], head: Callable[..., Tensor] | None = None
    ) -> None:
        def attempt() -> None:
            asked = self._asked(step, Request(head=head))
            self.engine.score(list(asked), lambda batch, scores: keep(asked[batch], self._real(asked[batch], scores)))

        self._within_memory(step, attempt)

    def _losses(
        self, call: LossCall, request: Request, weight: float = 1.0
    ) -> tuple[list[Batch], Callable[[Batch, Scores], Tensor]]:
        asked, device = self._asked(call.step, request), self.micro_batches.loss_device
        prepared = {name: to_device(values, device) for name, values in call.prepared.items()}
        kept = {} if call.gradients is None else call.gradients
        counts = to_device(call.step.each(call.objective.count), device)
        call.sums = call.sums if call.over else {}

        def keep(places: tuple[int, ...], gradient: Tensor) -> None:
            lengths = [call.step.trees[place].target_count for place in places]
            kept.update(zip(places, (gradient / weight).split(lengths), strict=True))

        def loss_of(batch: Batch, scores: Scores) -> Tensor:
            micro = asked[batch]
            micro.inputs.examples = {name: values[micro.places] for name, values in prepared.items()}
            values = self._real(micro, scores)
            if call.over:
                loss = Loss((values * torch.cat([kept[place] for place in batch.examples])).sum())
            else:
                if call.gradients is not None:
                    (values := values.clone()).register_hook(partial(keep, batch.examples))
                loss = call.objective.loss(values, micro.inputs)
            metrics = {"loss": loss.total} | loss.metrics
            if scores.balance is not None:
                balance = (scores.balance.to(device)[: len(batch.examples)] * counts[micro.places]).sum()
                metrics |= {"loss": loss.total + balance, "balance_loss": balance}
            for name, value in () if call.over else metrics.items():
                call.sums[name] = call.sums.get(name, 0.0) + value.detach().float()
            return metrics["loss"]

        return list(asked), loss_of

    def _asked(self, step: StepBatch, request: Request) -> dict[Batch, MicroBatch]:
        return {replace(micro.batch, request=replace(request, real=True)): micro for micro in self.micro_batches(step)}

    def _real(self, micro: MicroBatch, scores: Scores) -> Tensor:
        """Without the targets of filler."""
        values = scores.log_probs.to(self.micro_batches.loss_device)
        return values if len(values) == micro.targets else values[: micro.targets]

    def _within_memory(self, step: StepBatch, attempt: Callable[[], None]) -> None:
        while not fits_in_memory(attempt):
            self.micro_batches.use_less_memory(step)


def fits_in_memory(attempt: Callable[[], None]) -> bool:
    """Run it. The error goes before this returns, and with it the tensors that its traceback holds."""
    try:
        attempt()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True
