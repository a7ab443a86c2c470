"""A step's examples through the model, with gradients or without."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from truetune.core.batch import Batch, Request, to_device
from truetune.core.head import Head
from truetune.core.step import StepBatch
from truetune.core.tree import BRANCHES
from truetune.distributed.engines.engine import Engine
from truetune.errors import is_out_of_memory
from truetune.model.scorer import Scores
from truetune.objectives import Loss, Objective
from truetune.training.micro_batches import MicroBatch, MicroBatcher


@dataclass
class LossCall:
    """A step's examples with their objective. It holds all that is needed to compute them again.

    Once a call has returned to the user, its loss is not asked again, since what a function refers to may have changed
    by then. A repeat uses `gradients` instead.
    """

    step: StepBatch
    objective: Objective
    prepared: dict[str, Tensor]
    head: Head | None
    sums: dict[str, Tensor] = field(default_factory=dict)  # of the loss and the metrics, on this rank
    gradients: dict[int, Tensor] | None = None  # for each example, that of the loss by its values; None keeps none
    returned: bool = False

    @property
    def count(self) -> int:
        return sum(self.objective.count(tree) for tree in self.step.trees if tree.paths)


class PassRunner:
    """Runs one model's micro-batches. Every rank makes each call."""

    def __init__(self, engine: Engine, micro_batches: MicroBatcher) -> None:
        self.engine = engine
        self.world = engine.world
        self.micro_batches = micro_batches
        self._metric_names = ["loss"]  # those that any rank has had so far, in the same order on all

    def backward(self, call: LossCall, number: int, weight: float, last: bool) -> None:
        """Add the gradients of `weight` times the loss. `number` is the step's, and `last` says that it ends here."""
        equal_weights = call.objective.equal_weights and not self.engine.scorer.packing.fixed  # padding weighs nothing
        batches = self._requested(call.step, Request(number, equal_weights, call.head))
        loss_of = _BatchLoss(call, batches, self.micro_batches.loss_device, weight)
        self.engine.accumulate(list(batches), loss_of, call.objective.dropout, last)

    def measure(self, call: LossCall) -> dict[int, dict[str, float]]:
        """Return each example's sums of the loss and the objective's metrics, by its place, on every rank."""
        own: dict[int, dict[str, float]] = {}

        def attempt() -> None:
            batches = self._requested(call.step, Request(head=call.head))
            loss_of = _BatchLoss(call, batches, self.micro_batches.loss_device)
            self.engine.score(list(batches), lambda batch, scores: own.update(loss_of.by_example(batch, scores)))

        self._within_memory(call.step, attempt)
        found: dict[int, dict[str, float]] = {}
        for theirs in self.world.gather_results(own):
            found |= theirs
        return dict(sorted(found.items()))

    def sums(self, calls: list[LossCall]) -> dict[str, float]:
        """Return the loss and the metrics of calls that have run, summed over them and over all ranks."""
        ours: dict[str, float] = defaultdict(float, loss=0.0)
        for call in calls:
            if not call.sums:
                continue
            values = torch.stack(list(call.sums.values())).tolist()  # one wait for the device
            for name, value in zip(call.sums, values, strict=True):
                ours[name] += value
        if self.world.size == 1:
            return dict(ours)
        return self._over_ranks(ours)

    def _over_ranks(self, ours: dict[str, float]) -> dict[str, float]:
        """Add up the ranks' sums in one reduction. A rank with no example, or a user's loss, can lack a metric."""
        names = self._metric_names
        has_new_name = not ours.keys() <= set(names)
        rows = [[ours.get(name, 0.0), name in ours] for name in names]
        rows.append([0.0, has_new_name])
        *totals, (_, ranks_with_new_name) = self.world.all_reduce_sum(torch.tensor(rows, dtype=torch.float64)).tolist()
        if ranks_with_new_name:
            self._metric_names = list(dict.fromkeys(chain(names, *self.world.distinct(list(ours)))))
            return self._over_ranks(ours)
        return {name: total for name, (total, ranks) in zip(names, totals, strict=True) if ranks}

    def token_values(self, step: StepBatch, head: Head | None = None) -> list[Tensor]:
        """Return each example's targets' log-probs, or what `head` gives for them. On the host, on every rank."""
        own = {place: values.to("cpu", copy=True) for place, values in self.own_values(step, head).items()}
        found: dict[int, Tensor] = {}
        for theirs in self.world.gather_results(own):
            found |= theirs
        return [found.get(place, torch.zeros(0)) for place in range(len(step.trees))]

    def own_values(self, step: StepBatch, head: Head | None) -> dict[int, Tensor]:
        """Return the same for this rank's examples alone, by their places, on the device."""
        found: dict[int, Tensor] = {}

        def keep(micro: MicroBatch, values: Tensor) -> None:
            found.update(_by_example(step, micro.batch.examples, values))

        self._score(step, keep, head)
        return found

    def sequence_log_probs(self, step: StepBatch) -> Tensor:
        """Return `[examples, branches]`, on the host, on every rank."""
        sums = torch.zeros(len(step.trees), BRANCHES, device=self.micro_batches.loss_device)

        def keep(micro: MicroBatch, log_probs: Tensor) -> None:
            sums.index_copy_(0, micro.places, micro.inputs.sums(log_probs))

        self._score(step, keep)
        return self.world.all_reduce_sum(sums).cpu()

    def _score(self, step: StepBatch, keep: Callable[[MicroBatch, Tensor], None], head: Head | None = None) -> None:
        def attempt() -> None:
            batches = self._requested(step, Request(head=head))

            def receive(batch: Batch, scores: Scores) -> None:
                micro = batches[batch]
                keep(micro, _without_padding(micro, scores, self.micro_batches.loss_device))

            self.engine.score(list(batches), receive)

        self._within_memory(step, attempt)

    def _requested(self, step: StepBatch, request: Request) -> dict[Batch, MicroBatch]:
        request = replace(request, real=True)
        return {replace(micro.batch, request=request): micro for micro in self.micro_batches(step)}

    def _within_memory(self, step: StepBatch, attempt: Callable[[], None]) -> None:
        while not fits_in_memory(attempt):
            self.micro_batches.use_less_memory(step)


class _BatchLoss:
    """Gives `weight` times each micro-batch's share of a call's loss, and adds its metrics to the call's sums."""

    def __init__(
        self, call: LossCall, batches: dict[Batch, MicroBatch], device: torch.device, weight: float = 1.0
    ) -> None:
        self._call = call
        self._batches = batches
        self._device = device
        self._weight = weight
        self._prepared = {name: to_device(values, device) for name, values in call.prepared.items()}
        self._counts = to_device(call.step.each(call.objective.count), device)
        if not call.returned:
            call.sums = {}

    def __call__(self, batch: Batch, scores: Scores) -> Tensor:
        call = self._call
        micro = self._batches[batch]
        loss = self._loss(micro, _without_padding(micro, scores, self._device))
        metrics = {"loss": loss.total} | loss.metrics
        if scores.balance is not None:
            by_example = scores.balance.to(self._device)[: len(batch.examples)]
            balance = (by_example * self._counts[micro.places]).sum()
            metrics |= {"loss": loss.total + balance, "balance_loss": balance}
        if not call.returned:
            for name, value in metrics.items():
                call.sums[name] = call.sums.get(name, 0.0) + value.detach().float()
        return metrics["loss"] * self._weight

    def by_example(self, batch: Batch, scores: Scores) -> dict[int, dict[str, float]]:
        """Return the loss and the metrics of each of a micro-batch's examples alone, by their places in the step."""
        micro = self._batches[batch]
        values = _without_padding(micro, scores, self._device)
        results = []
        start = 0
        for number, place in enumerate(batch.examples):
            tokens = slice(start, start + self._call.step.trees[place].target_count)
            start = tokens.stop
            inputs = micro.inputs.of_example(number, tokens)
            inputs.examples = {name: each[place : place + 1] for name, each in self._prepared.items()}
            loss = self._call.objective.loss(values[tokens], inputs)
            metrics = {"loss": loss.total} | loss.metrics
            if scores.balance is not None:
                balance = scores.balance[number].to(self._device) * self._counts[place]
                metrics |= {"loss": loss.total + balance, "balance_loss": balance}
            results.append(torch.stack([value.float() for value in metrics.values()]))
        rows = torch.stack(results).tolist()  # one wait for the device
        return {place: dict(zip(metrics, row, strict=True)) for place, row in zip(batch.examples, rows, strict=True)}

    def _loss(self, micro: MicroBatch, values: Tensor) -> Loss:
        call = self._call
        places = micro.batch.examples
        if call.gradients is not None and call.returned:
            return Loss((values * torch.cat([call.gradients[place] for place in places])).sum())
        if call.gradients is not None:
            values = values.clone()
            values.register_hook(partial(self._keep_gradient, places))
        micro.inputs.examples = {name: each[micro.places] for name, each in self._prepared.items()}
        return call.objective.loss(values, micro.inputs)

    def _keep_gradient(self, places: tuple[int, ...], gradient: Tensor) -> None:
        assert self._call.gradients is not None
        self._call.gradients.update(_by_example(self._call.step, places, gradient / self._weight))


def _by_example(step: StepBatch, places: tuple[int, ...], values: Tensor) -> dict[int, Tensor]:
    lengths = [step.trees[place].target_count for place in places]
    return dict(zip(places, values.split(lengths), strict=True))


def _without_padding(micro: MicroBatch, scores: Scores, device: torch.device) -> Tensor:
    values = scores.log_probs.to(device)
    if len(values) == micro.targets:
        return values
    return values[: micro.targets]


def fits_in_memory(attempt: Callable[[], None]) -> bool:
    """Run `attempt`. The error goes before this returns, and with it the tensors that its traceback holds."""
    try:
        attempt()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True
