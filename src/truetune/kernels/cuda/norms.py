"""Norms in one pass each way, with the residual's addition where a block is Llama's. Only the input is kept."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.cuda.jit import norms as kernels
from truetune.kernels.cuda.jit.launch import TILE, launch, power_of_two, takes, tiles
from truetune.kernels.fast_path import Undo, falls_back_to
from truetune.kernels.matching import Norm, can_bypass, has_cache, is_pre_norm_block, norms, read_norm, replace_forwards
from truetune.model.checkpointing import checkpointed_as_own
from truetune.model.precision import product_dtype

_WIDEST = 16384  # a row must fit in a program's registers
_MOST_SUMS = 512  # programs that each sum a share of the weight's gradient


def install(model: nn.Module) -> Undo:
    forwards = [(module, _norm_forward(norm, feeds)) for module, norm, feeds in norms(model)]
    forwards += [(block, _block_forward(block)) for block in model.modules() if is_pre_norm_block(block)]
    return replace_forwards(forwards)


def _fits(module: Any, x: Tensor) -> bool:
    return takes(x) and module.weight.shape == x.shape[-1:] and x.shape[-1] <= _WIDEST


def _norm_forward(norm: Norm, feeds_products: bool) -> Callable[..., Tensor]:
    def forward(module: nn.Module, x: Tensor) -> Tensor:
        if not _fits(module, x):
            return type(module).forward(module, x)
        return _normalise(module, norm, x, None, feeds_products)[0]

    return forward


def _block_forward(block: Any) -> Callable[..., Tensor]:
    """Return a Llama block's forward, in which the second norm adds attention's output to the residual."""
    first = read_norm(block.input_layernorm)
    second = read_norm(block.post_attention_layernorm)
    feeds_products = next(feeds for module, _, feeds in norms(block) if module is block.input_layernorm)

    def fused(hidden_states: Tensor, **kwargs: object) -> Tensor:
        assert first and second
        normed, residual = _normalise(block.input_layernorm, first, hidden_states, None, feeds_products)
        update, _ = block.self_attn(hidden_states=normed, **kwargs)
        normed, residual = _normalise(block.post_attention_layernorm, second, residual, update, feeds_products)
        return residual + block.mlp(normed)

    checkpointed = checkpointed_as_own(block, fused)

    def forward(block: Any, hidden_states: Tensor, *args: object, **kwargs: object) -> Tensor:
        modules = (block.input_layernorm, block.post_attention_layernorm)
        if args or has_cache(kwargs) or not all(_fits(part, hidden_states) and can_bypass(part) for part in modules):
            return type(block).forward(block, hidden_states, *args, **kwargs)
        return checkpointed(hidden_states, **kwargs)

    return forward


def _normalise(
    module: Any, norm: Norm, x: Tensor, update: Tensor | None, feeds_products: bool
) -> tuple[Tensor, Tensor]:
    """Return the norm of `x + update`, and that sum, whose gradient the backward kernel then adds in passing."""
    dtype = _sum_dtype(x, update)
    if torch.is_autocast_enabled(x.device.type) and feeds_products:  # rounded once here, not by each projection
        dtype = product_dtype(x)
    elif norm.centred and torch.is_autocast_enabled("cuda"):
        dtype = torch.float32
    elif not (norm.centred or norm.offset):
        dtype = torch.promote_types(dtype, module.weight.dtype)
    bias = module.bias if norm.centred else None
    return _Norm.apply(x, update, module.weight, bias, norm, dtype)


def _sum_dtype(x: Tensor, update: Tensor | None) -> torch.dtype:
    if update is None:
        return x.dtype
    return torch.promote_types(x.dtype, update.dtype)


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
    x = x.float()
    gain = weight.float() + norm.offset
    if norm.centred:
        return nn.functional.layer_norm(x, gain.shape, gain, None if bias is None else bias.float(), norm.epsilon)
    return x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * gain


def _plain_forward(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, norm: Norm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    total = x if update is None else x + update
    return _plain(total, weight, bias, norm).to(dtype), total


def _plain_backward(
    grad: Tensor, grad_total: Tensor | None, x: Tensor, weight: Tensor, norm: Norm, trained: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    with torch.enable_grad():
        values = x.detach().float().requires_grad_()
        gain = weight.detach().float().requires_grad_()
        grad_x, by_weight = torch.autograd.grad(_plain(values, gain, None, norm), (values, gain), grad.float())
    if grad_total is not None:
        grad_x = grad_x + grad_total
    return grad_x.to(x.dtype), by_weight, grad.float().flatten(0, -2).sum(0)


def _launch_constants(width: int, norm: Norm) -> dict[str, Any]:
    columns = power_of_two(width)
    return {
        "WIDTH": width,
        "ROWS": max(TILE // columns, 1),
        "COLUMNS": columns,
        "CENTRED": norm.centred,
        "OFFSET": norm.offset,
        "num_warps": 8 if columns <= TILE else 16,
    }


@falls_back_to(_plain_forward, "norms")
def norm_forward(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, norm: Norm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    count = x.numel() // x.shape[-1]
    constants = _launch_constants(x.shape[-1], norm)
    out = torch.empty_like(x, dtype=dtype)
    if update is None:
        total = x
    else:
        total = torch.empty_like(x, dtype=_sum_dtype(x, update))
    grid = (tiles(count, constants["ROWS"]),)
    launch(kernels.norm_forward, grid, out, total, x, update, weight, bias, count, norm.epsilon, **constants)
    return out, total


@falls_back_to(_plain_backward, "the gradients of norms")
def norm_backward(
    grad: Tensor, grad_total: Tensor | None, x: Tensor, weight: Tensor, norm: Norm, trained: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    count = x.numel() // x.shape[-1]
    constants = _launch_constants(x.shape[-1], norm)
    programs = tiles(count, constants["ROWS"])
    weight_sums = bias_sums = None
    if trained:
        programs = min(programs, _MOST_SUMS)
        weight_sums = x.new_empty(programs, len(weight), dtype=torch.float32)
        if norm.centred:
            bias_sums = torch.empty_like(weight_sums)
    grad_x = torch.empty_like(x)
    arguments = (grad_x, weight_sums, bias_sums, grad, grad_total, x, weight, count, norm.epsilon)
    launch(kernels.norm_backward, (programs,), *arguments, **constants)
    by_weight = None if weight_sums is None else weight_sums.sum(0)
    by_bias = None if bias_sums is None else bias_sums.sum(0)
    return grad_x, by_weight, by_bias


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, norm: Norm, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        if update is not None:
            update = update.expand_as(x).contiguous()
        out, total = norm_forward(x.contiguous(), update, weight, bias, norm, dtype)
        ctx.save_for_backward(total, weight)
        ctx.norm = norm
        ctx.set_materialize_grads(False)
        return out, total

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needed = ctx.needs_input_grad[:4]
        grad_x = grad_total
        by_weight = by_bias = None
        if grad is not None:
            if grad_total is not None:
                grad_total = grad_total.contiguous()
            trained = any(needed[2:])
            grad_x, by_weight, by_bias = norm_backward(grad.contiguous(), grad_total, x, weight, ctx.norm, trained)
        grads = (grad_x, grad_x, by_weight, by_bias)
        return *(part if wanted else None for part, wanted in zip(grads, needed, strict=True)), None, None
