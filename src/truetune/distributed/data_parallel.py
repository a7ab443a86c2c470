"""Gradients summed over the data ranks by PyTorch's DistributedDataParallel.

DDP is given the trained parameters and not the model. Its output is a scalar that depends on them all, and a backward
pass that includes this scalar is the one that reduces. So the same object serves a whole model, a tensor rank's part
and a pipeline stage, and a rank with no example takes part without running the model.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed import GradBucket, ProcessGroup
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel


class GradientReducer:
    """Sums gradients bucket by bucket, while the backward pass goes on. Every rank of the group makes one."""

    def __init__(self, parameters: Sequence[nn.Parameter], group: ProcessGroup | None) -> None:
        self._buckets = _Buckets(parameters, group)
        self._ddp = DistributedDataParallel(
            _Parameters(parameters),
            process_group=group,
            init_sync=False,  # every rank has loaded or drawn the same values
            find_unused_parameters=True,  # one that no rank used keeps no gradient, as on one process
            gradient_as_bucket_view=True,
        )
        self._ddp.register_comm_hook(self._buckets, _Buckets.sum)
        self.reduce()  # shows where each gradient belongs

    def reduce(self, loss: Tensor | None = None) -> None:
        """Sum the gradients over the ranks: during the backward pass of `loss`, or else as they stand."""
        self._buckets.restore_discarded()
        with torch.enable_grad():
            anchor = self._ddp()
        self._buckets.waiting = {parameter for parameter in self._ddp.module.values if parameter.requires_grad}
        torch.autograd.backward([anchor] if loss is None else [anchor, loss])
        assert not self._buckets.waiting, "a parameter was moved or cast after training began"
        self._buckets.used.clear()

    def recover(self) -> None:
        """Finish a reduction whose backward pass failed, since the other ranks wait in it. Its sums are worthless."""
        waiting = self._buckets.waiting
        if not waiting:
            return
        self._buckets.restore_discarded()
        _Anchor.apply(*waiting).backward()
        self._buckets.used.clear()
        self._ddp.zero_grad()


class _Buckets:
    """Keeps each gradient in DDP's bucket from the first micro-batch on. Left alone, DDP would hold both."""

    def __init__(self, parameters: Sequence[nn.Parameter], group: ProcessGroup | None) -> None:
        self.waiting: set[Tensor] = set()  # that the reduction in hand has not reached
        self.used: set[Tensor] = set()  # that have had a gradient since the last reduction
        self._group = group
        self._places: dict[Tensor, Tensor] = {}
        self._accumulators = [get_gradient_edge(parameter).node for parameter in parameters]
        for parameter, accumulator in zip(parameters, self._accumulators, strict=True):
            accumulator.register_hook(partial(self._accumulated, parameter))

    def sum(self, bucket: GradBucket) -> Future[Tensor]:
        """Serve as DDP's hook. Its own would average, and a step has its own denominator."""
        parameters = bucket.parameters()
        if parameters[0] not in self._places:
            for parameter, place in zip(parameters, bucket.gradients(), strict=True):
                self._places[parameter] = place.as_strided(parameter.shape, parameter.stride())
        work = distributed.all_reduce(bucket.buffer(), group=self._group, async_op=True)
        assert work is not None
        return work.get_future().then(lambda done: done.value()[0])

    def restore_discarded(self) -> None:
        """DDP remembers which parameters have had a gradient, and insists on one for each."""
        for parameter in self.used:
            if parameter.grad is None:
                parameter.grad = self._places[parameter].zero_()

    def _accumulated(self, parameter: nn.Parameter, *_: object) -> None:
        self.waiting.discard(parameter)
        gradient = parameter.grad
        if gradient is None:
            return
        self.used.add(parameter)
        place = self._places.get(parameter)
        if place is not None and gradient.data_ptr() != place.data_ptr():
            parameter.grad = place.copy_(gradient)


class _Parameters(nn.Module):
    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.values = nn.ParameterList(parameters)
        # DDP prints a warning on every rank unless it finds one parameter that is not used.
        self.spare = nn.ParameterList([parameters[-1].new_zeros(1)])

    def forward(self) -> Tensor:
        return _Anchor.apply(*self.values)


class _Anchor(torch.autograd.Function):
    """A scalar whose backward pass reaches every parameter, and adds nothing to its gradient."""

    @staticmethod
    def forward(ctx: object, *parameters: Tensor) -> Tensor:
        return parameters[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
