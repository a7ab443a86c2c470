"""The experts' grouped products as one kernel each. But for sm_90 and sm_100, torch's own is a loop on the host."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from truetune.kernels.cuda.jit import grouped
from truetune.kernels.cuda.jit.launch import launch, power_of_two, tiles
from truetune.kernels.fast_path import Undo, falls_back_to
from truetune.model.experts.routed import is_experts, route_tokens
from truetune.model.scorer import Scorer

_ROWS = 64
_SMALLEST_TILE = 16  # that tensor cores take


def install(scorer: Scorer) -> Undo:
    undos = ExitStack()
    undos.callback(route_tokens(scorer.model))
    for experts in filter(is_experts, scorer.model.modules()):
        vars(experts)["grouped_kernel"] = grouped_product
        undos.callback(vars(experts).pop, "grouped_kernel")
    return undos.close


@torch.compiler.disable
def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each row of `x` by its expert's matrix of `[experts, inputs, outputs]`. `ends` bounds the groups."""
    return _GroupedProduct.apply(x.contiguous(), matrices, ends)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        needs_x, needs_matrices, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_matrices else None, matrices if needs_x else None, ends)
        return product(x, matrices, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, matrices, ends = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = None if matrices is None else product(grad, matrices.mT, ends)
        grad_matrices = None if x is None else weight_gradient(x, grad, ends)
        return grad_x, grad_matrices, None


def _split(rows: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    return rows.tensor_split(ends[:-1].tolist())


def _plain_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return torch.cat([rows @ matrix for rows, matrix in zip(_split(x, ends), matrices, strict=True)])


def _plain_weight_gradient(x: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    return torch.stack([rows.T @ grads for rows, grads in zip(_split(x, ends), _split(grad, ends), strict=True)])


@falls_back_to(_plain_product, "grouped experts")
def product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    experts, inputs, outputs = matrices.shape
    out = x.new_empty(len(x), outputs)
    columns = _tile(outputs, 128)
    row_tiles = len(x) // _ROWS + experts  # at most: each group may end in part of a tile
    launch(
        grouped.grouped_product,
        (row_tiles * tiles(outputs, columns),),
        *(out, x, matrices, ends, *matrices.stride()),
        EXPERTS=experts,
        SLOTS=power_of_two(experts),
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROWS=_ROWS,
        INNER=_tile(inputs, 64),
        COLUMNS=columns,
    )
    return out


@falls_back_to(_plain_weight_gradient, "the gradients of grouped experts")
def weight_gradient(x: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    inputs = x.shape[1]
    outputs = grad.shape[1]
    out = x.new_empty(len(ends), inputs, outputs)
    inner = _tile(inputs, 64)
    columns = _tile(outputs, 128)
    launch(
        grouped.grouped_weight_gradient,
        (tiles(inputs, inner), tiles(outputs, columns), len(ends)),
        *(out, x, grad, ends),
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROWS=_ROWS,
        INNER=inner,
        COLUMNS=columns,
    )
    return out


def _tile(size: int, largest: int) -> int:
    return max(min(power_of_two(size), largest), _SMALLEST_TILE)
