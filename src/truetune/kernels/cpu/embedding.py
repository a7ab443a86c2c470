"""A trained embedding, whose gradient is added to the rows that were used and no others."""

from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.cpu import allocator, native
from truetune.kernels.cpu.patching import standing_gradient
from truetune.kernels.fast_path import Undo
from truetune.kernels.matching import replace_forwards


def install(model: nn.Module) -> Undo:
    """Replace the forward of each plain embedding, and return what undoes that."""
    return replace_forwards((module, _forward) for module in model.modules() if _is_plain_embedding(module))


def _is_plain_embedding(module: nn.Module) -> bool:
    return type(module) is nn.Embedding and not (module.max_norm or module.scale_grad_by_freq or module.sparse)


def _forward(module: nn.Embedding, ids: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not (module.weight.requires_grad and native.supports(module.weight)):
        return nn.Embedding.forward(module, ids)
    return _Embedding.apply(ids, module.weight, module.padding_idx)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight = weight
        ctx.padding = padding
        return nn.functional.embedding(ids, weight).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids,) = ctx.saved_tensors
        if ctx.padding is not None:
            grad = grad.masked_fill((ids == ctx.padding)[..., None], 0)
        standing = standing_gradient(ctx.weight)
        if standing is not None:
            standing.index_add_(0, ids.flatten(), native.rows(grad))
            return None, None, None
        gradient = allocator.empty_like(ctx.weight).zero_()
        return None, gradient.index_add_(0, ids.flatten(), native.rows(grad)), None
