"""RMS norm and layer norm in one pass each way, keeping only their input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.kernels.cpu import allocator, native
from truetune.kernels.cpu.patching import takes
from truetune.kernels.fast_path import Undo
from truetune.kernels.matching import norms, replace_forwards
from truetune.model.precision import product_dtype


def install(model: PreTrainedModel) -> Undo:
    """Replace the forward of each norm that fits, and return what undoes that."""
    return replace_forwards(
        (module, partial(_forward, feeds_products=feeds_products))
        for module, norm, feeds_products in norms(model)
        if not norm.offset
    )


def _forward(module: Any, x: Tensor, *, feeds_products: bool) -> Tensor:
    weight = module.weight
    fits = takes(x) and native.supports(weight) and weight.shape == x.shape[-1:]
    if not fits or product_dtype(x) not in native.DTYPES:
        return type(module).forward(module, x)
    centred = type(module) is nn.LayerNorm
    if feeds_products and torch.is_autocast_enabled("cpu"):  # rounded once here, not once by each projection
        dtype = product_dtype(x)
    elif centred:
        dtype = x.dtype
    else:
        dtype = torch.promote_types(x.dtype, weight.dtype)
    if centred:
        return _Norm.apply(x, weight, module.bias, float(module.eps), True, dtype)
    return _Norm.apply(x, weight, None, float(module.variance_epsilon), False, dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, centred: bool, dtype: torch.dtype
    ) -> Tensor:
        out = allocator.empty(x.shape, dtype)
        x = native.rows(x)
        statistics = torch.empty(len(x), 2, dtype=torch.float32)
        native.call("norm", out.view(x.shape), statistics, x, weight, bias, epsilon, centred)
        ctx.save_for_backward(x, weight, statistics)
        ctx.centred = centred
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, statistics = ctx.saved_tensors
        threads = torch.get_num_threads()
        # Each thread sums the weight's and the bias's gradient in a row of its own.
        sums = [statistics.new_zeros(threads, len(weight)) if needed else None for needed in ctx.needs_input_grad[1:3]]
        grad_x = allocator.empty_like(x)
        native.call("norm_backward", grad_x, *sums, native.rows(grad), statistics, x, weight, ctx.centred, threads)
        grad_weight, grad_bias = (None if rows is None else rows.sum(0) for rows in sums)
        return grad_x.view(grad.shape), grad_weight, grad_bias, None, None, None
