"""The gradients of one step. They are computed again when memory runs out, or when fp16 overflows."""

import math
from functools import partial
from typing import NamedTuple

import torch

from truetune.config import RunConfig
from truetune.errors import RunError, gpu_faults_explained
from truetune.model.experts.bias import BiasBalancer
from truetune.optim.loss_scaling import LossScale
from truetune.training.passes import LossCall, PassRunner, fits_in_memory

_ROWS_NAMED = 16


class Reduced(NamedTuple):
    """A step's result, once its gradients are summed over the ranks."""

    metrics: dict[str, float]  # the step's means and its `grad_norm`
    factor: float  # the gradients times this are means over the step


class StepGradients:
    """Adds up the gradients of the calls since the last update. Every rank makes each call."""

    def __init__(self, passes: PassRunner, config: RunConfig, balancer: BiasBalancer | None) -> None:
        self.loss_scale = LossScale()
        self.calls: list[LossCall] = []
        self._passes = passes
        self._engine = passes.engine
        self._balancer = balancer
        self._seed = config.training.seed
        self._scales_loss = config.training.precision == "fp16"
        self._can_repeat = not config.layout.deepspeed
        self._gradients_discarded = False  # those of `calls`

    @gpu_faults_explained()
    def add(self, call: LossCall, number: int, last: bool) -> None:
        """Compute a call of step `number`. `last` says that the update follows at once."""
        if not last:
            call.gradients = {}
        self.calls.append(call)
        try:
            self._compute(number, first=0 if self._gradients_discarded else len(self.calls) - 1, last=last)
        except BaseException:  # half of a call's gradients must not reach the next update
            self.calls.pop()
            self._gradients_discarded = True
            self._engine.discard_gradients()
            raise
        call.returned = not last

    @gpu_faults_explained()
    def reduce(self, number: int) -> Reduced:
        """Sum the gradients over all ranks, and forget the calls. Raises `RunError` if the step is not finite."""
        try:
            if self._gradients_discarded:
                self._compute(number, first=0, last=True)
            while True:
                reduced = self._exchange(number)
                if math.isfinite(reduced.metrics["loss"]) and math.isfinite(reduced.metrics["grad_norm"]):
                    break
                self._repeat_at_lower_scale(number, reduced.metrics)
            if self._scales_loss:
                self.loss_scale.succeeded()
            return reduced
        finally:
            self.calls = []

    def discard(self) -> None:
        self.calls = []
        self._engine.discard_gradients()

    @property
    def _weight(self) -> float:
        """What the gradients carry. The first call's count stands in for the step's, which is not known yet."""
        return self._scale / max(self.calls[0].count, 1)

    @property
    def _scale(self) -> float:
        return self.loss_scale.value if self._scales_loss else 1.0

    def _compute(self, number: int, first: int, last: bool) -> None:
        """Compute the calls from `first` on. If memory runs out, start them all again in smaller pieces."""
        if self._gradients_discarded and not self._can_repeat:
            raise RunError("A pass failed, and DeepSpeed cannot take back its gradients. Make a new Trainer.")
        self._gradients_discarded = False
        index = first
        while index < len(self.calls):
            if self._try_backward(index, number, last and index == len(self.calls) - 1):
                index += 1
                continue
            self._engine.discard_gradients()
            call = self.calls[index]
            self._passes.micro_batches.use_less_memory(call.step, training=call.objective)
            index = 0

    def _try_backward(self, index: int, number: int, last: bool) -> bool:
        world = self._engine.world
        with world.own_random_state(), torch.enable_grad():
            # For what keyed dropout does not reach. Ranks that share examples must draw alike.
            torch.manual_seed((hash((self._seed, number, world.data_rank)) + index) % 2**63)
            return fits_in_memory(partial(self._passes.backward, self.calls[index], number, self._weight, last))

    def _exchange(self, number: int) -> Reduced:
        count = max(sum(call.count for call in self.calls), 1)
        while not self._engine.exchange_gradients():  # a rank's pass failed while the sums were under way
            self._engine.discard_gradients()
            self._compute(number, first=0, last=True)
        if self._balancer:
            self._balancer.take_loads()
        norm = self._engine.gradient_norm()
        factor = max(self.calls[0].count, 1) / count / self._scale
        metrics = {name: total / count for name, total in self._passes.sums(self.calls).items()}
        metrics["grad_norm"] = float(norm) * factor
        return Reduced(metrics, factor)

    def _repeat_at_lower_scale(self, number: int, metrics: dict[str, float]) -> None:
        self._engine.discard_gradients()
        if self._scale <= 1 or not math.isfinite(metrics["loss"]):
            raise self._not_finite(number, metrics)
        self.loss_scale.overflowed()
        self._compute(number, first=0, last=True)

    def _not_finite(self, number: int, metrics: dict[str, float]) -> RunError:
        places = [(call.step, index) for call in self.calls for index in sorted(call.step.indices)]
        rows = "; ".join(step.examples.origin(index) for step, index in places[:_ROWS_NAMED])
        if len(places) > _ROWS_NAMED:
            rows += f" and {len(places) - _ROWS_NAMED} more"
        remedy = "A lower `learning_rate`, or a wider `precision`, usually helps."
        if self._scales_loss:
            remedy = (
                "The model may overflow in fp16: train in a new folder with `precision=fp32`, or bf16 if the device "
                "has it. A lower `learning_rate` can help too."
            )
        return RunError(
            f"Step {number} is not finite: loss {metrics['loss']:.4g}, gradient norm {metrics['grad_norm']:.4g}. "
            f"No update was made, and the last checkpoint stands. The step's rows: {rows}.",
            remedy=remedy,
        )
