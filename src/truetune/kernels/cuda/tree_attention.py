"""Attention over a tree in one Triton kernel, for what torch's lack: soft caps, sinks, chunks and keyed dropout."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import JITFunction

from truetune.kernels.cuda.indexing import BlockPlan, block_plan
from truetune.kernels.cuda.jit import attention as kernels
from truetune.kernels.cuda.jit.launch import launch, power_of_two
from truetune.kernels.fast_path import falls_back_to
from truetune.model.layers.attention import AttentionCall, plain_attention

_UNLIMITED = 1 << 30


@torch.compiler.disable
@falls_back_to(plain_attention, "tree attention")
def tree_attention(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    by_token = [part.squeeze(0).transpose(0, 1).contiguous() for part in (query, key, value)]
    sinks = None if call.sinks is None else call.sinks.float().contiguous()
    return _Attention.apply(*by_token, sinks, call)[None]


def generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 8


def _block_size(head_size: int, device: torch.device) -> int:
    """Tiles must fit the smallest shared memory of their generation. Triton uses no tensor cores before Ampere."""
    if generation(device) < 8 or head_size > 256:
        return 16
    return 64 if head_size <= 128 else 32


class _Problem:
    """The arguments that the three kernels share."""

    def __init__(self, query: Tensor, value: Tensor, call: AttentionCall) -> None:
        count, heads, size = query.shape
        _, key_heads, value_size = value.shape
        padded = max(power_of_two(max(size, value_size)), 16)
        block = _block_size(padded, query.device)
        name = ("blocks", block, call.window or call.chunk)
        if name not in call.segments.plans:
            call.segments.plans[name] = block_plan(call.segments, block, call.window or call.chunk, query.device)
        self.plan: BlockPlan = call.segments.plans[name]

        pool = offsets = None
        kept_scale = 1.0
        if call.dropout is not None:
            pool = call.dropout.pool.view(torch.uint8)
            padding = (0, len(self.plan.positions) - count)
            offsets = torch.nn.functional.pad(call.dropout.offsets.int(), padding).contiguous()
            kept_scale = 1 / (1 - call.dropout.probability)
        self.arguments = (
            self.plan.visible_until,
            self.plan.positions,
            pool,
            offsets,
            count,
            float(call.scale),
            kept_scale,
            call.window or _UNLIMITED,
            call.chunk or _UNLIMITED,
        )
        self.constants = {
            "HEADS": heads,
            "KEY_HEADS": key_heads,
            "SIZE": size,
            "VALUE_SIZE": value_size,
            "PADDED": padded,
            "BLOCK": block,
            "CAP": float(call.softcap) if call.softcap else None,
            "num_warps": 4 if padded <= 64 else 8,
            "num_stages": 2 if padded <= 64 else 1,
        }

    def run(self, kernel: JITFunction, heads: int, *tensors: Tensor | None) -> None:
        launch(kernel, (len(self.plan.key_counts), heads), *tensors, *self.arguments, **self.constants)


class _Saved(NamedTuple):
    out: Tensor
    log_sums: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None


def _plain_gradients(grad: Tensor, saved: _Saved, call: AttentionCall, _: _Problem) -> list[Tensor]:
    with torch.enable_grad():
        leaves = [part.detach().requires_grad_() for part in (saved.query, saved.key, saved.value)]
        query, key, value = (part.transpose(0, 1)[None] for part in leaves)
        if saved.sinks is not None:
            leaves.append(saved.sinks.detach().requires_grad_())
            call = replace(call, sinks=leaves[-1])
        out = plain_attention(query, key, value, call)
    return list(torch.autograd.grad(out, leaves, grad[None]))


@falls_back_to(_plain_gradients, "the gradients of tree attention")
def _gradients(grad: Tensor, saved: _Saved, call: AttentionCall, problem: _Problem) -> list[Tensor]:
    plan = problem.plan
    inputs = (saved.query, saved.key, saved.value)
    grad_query, grad_key, grad_value = (torch.empty_like(part) for part in inputs)
    mean_grads = torch.empty_like(saved.log_sums)
    by_query = (grad_query, mean_grads, grad, saved.out, saved.log_sums, *inputs, plan.key_counts, plan.key_blocks)
    problem.run(kernels.query_gradients, saved.query.shape[1], *by_query)
    by_key = (grad_key, grad_value, mean_grads, grad, saved.log_sums, *inputs, plan.query_counts, plan.query_blocks)
    problem.run(kernels.key_gradients, saved.key.shape[1], *by_key)
    grads = [grad_query, grad_key, grad_value]
    if saved.sinks is not None:
        sink_weights = (saved.sinks[:, None] - saved.log_sums).exp()
        grads.append(-(sink_weights * mean_grads).sum(1))
    return grads


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, call: AttentionCall
    ) -> Tensor:
        problem = _Problem(query, value, call)
        tokens, heads, _ = query.shape
        out = query.new_empty(tokens, heads, value.shape[2])
        log_sums = query.new_empty(heads, len(problem.plan.positions), dtype=torch.float32)
        saved = _Saved(out, log_sums, query, key, value, sinks)
        problem.run(kernels.attend, heads, *saved, problem.plan.key_counts, problem.plan.key_blocks)
        ctx.save_for_backward(*saved)
        ctx.call = call
        ctx.problem = problem
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = _Saved(*ctx.saved_tensors)
        grads = _gradients(grad.contiguous(), saved, ctx.call, ctx.problem)
        if saved.sinks is None:
            return *grads, None, None
        return *grads, None
