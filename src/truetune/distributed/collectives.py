"""Collectives inside a forward pass, each with the one that its gradient takes back."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from truetune.distributed.world import Axis

Operation = Callable[[Tensor, Axis], Tensor]


def differentiable(values: Tensor, operation: Operation, adjoint: Operation, axis: Axis) -> Tensor:
    """Apply `operation` in the forward pass, and `adjoint` to the gradient."""
    return _Collective.apply(values, operation, adjoint, axis)


def all_to_all(rows: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
    """Trade rows: rank r gets the next `sent[r]` rows, and gives `received[r]`."""
    return differentiable(rows, partial(_all_to_all, sent, received), partial(_all_to_all, received, sent), axis)


def identity(values: Tensor, _: Axis) -> Tensor:
    """Return the values as they are, with no exchange."""
    return values.view_as(values)


def all_reduce(values: Tensor, axis: Axis) -> Tensor:
    """Return the sum of the values over the axis's ranks."""
    total = values.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total, group=axis.group)
    return total


def own_columns(values: Tensor, axis: Axis) -> Tensor:
    """Return this rank's share of the last dimension."""
    return values.chunk(axis.size, -1)[axis.rank].contiguous()


def all_gather_columns(values: Tensor, axis: Axis) -> Tensor:
    """Join the ranks' values along the last dimension."""
    values = values.contiguous()
    parts = [torch.empty_like(values) for _ in axis.members]
    distributed.all_gather(parts, values, axis.group)
    return torch.cat(parts, -1)


def _all_to_all(sent: list[int], received: list[int], rows: Tensor, axis: Axis) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    distributed.all_to_all_single(result, rows.contiguous(), received, sent, axis.group)
    return result


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, operation: Operation, adjoint: Operation, axis: Axis) -> Tensor:
        ctx.adjoint = adjoint
        ctx.axis = axis
        return operation(values, axis)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.adjoint(gradient, ctx.axis), None, None, None
