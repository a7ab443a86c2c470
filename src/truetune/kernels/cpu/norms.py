"""RMS norm and layer norm in one pass each way, keeping only their input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.cpu import allocator, native
from truetune.kernels.cpu.patching import takes
from truetune.kernels.fast_path import Undo, product_dtype
from truetune.kernels.matching import norms, replace_forwards


def install(model: Any) -> Undo:
    taken = ((module, feeds) for module, norm, feeds in norms(model) if not norm.offset)
    return replace_forwards((module, partial(_forward, feeds_products=feeds)) for module, feeds in taken)


def _forward(module: Any, x: Tensor, *, feeds_products: bool) -> Tensor:
    weight = module.weight
    if not (
        takes(x) and native.supports(weight) and weight.shape == x.shape[-1:] and product_dtype(x) in native.DTYPES
    ):
        return type(module).forward(module, x)
    centred = type(module) is nn.LayerNorm
    dtype = x.dtype if centred else torch.promote_types(x.dtype, weight.dtype)
    if feeds_products and torch.is_autocast_enabled("cpu"):  # rounded once here, not once by each projection
        dtype = product_dtype(x)
    bias, epsilon = (module.bias, module.eps) if centred else (None, module.variance_epsilon)
    return _Norm.apply(x, weight, bias, float(epsilon), centred, dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, centred: bool, dtype: torch.dtype
    ) -> Tensor:
        out, x = allocator.empty(x.shape, dtype), native.rows(x)
        statistics = torch.empty(len(x), 2, dtype=torch.float32)
        native.call("norm", out.view(x.shape), statistics, x, weight, bias, epsilon, centred)
        ctx.save_for_backward(x, weight, statistics)
        ctx.centred = centred
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, statistics = ctx.saved_tensors
        runs = torch.get_num_threads()
        sums = [statistics.new_zeros(runs, len(weight)) if needed else None for needed in ctx.needs_input_grad[1:3]]
        grad_x = allocator.empty_like(x)
        native.call("norm_backward", grad_x, *sums, native.rows(grad), statistics, x, weight, ctx.centred, runs)
        return grad_x.view(grad.shape), *(None if part is None else part.sum(0) for part in sums), None, None, None
