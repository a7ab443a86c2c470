"""Attention over a tree in one Triton kernel, for what torch's lack: soft caps, sinks, chunks and keyed dropout."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from truetune.kernels.cuda.indexing import block_plan
from truetune.kernels.cuda.jit import attention as kernels
from truetune.kernels.cuda.jit.launch import launch, power_of_two
from truetune.kernels.fast_path import falls_back_to
from truetune.model.layers.attention import AttentionCall, plain_attention

_UNLIMITED = 1 << 30


@torch.compiler.disable
@falls_back_to(plain_attention, "tree attention")
def tree_attention(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    by_token = (part[0].transpose(0, 1).contiguous() for part in (query, key, value))
    return _Attention.apply(*by_token, None if call.sinks is None else call.sinks.float().contiguous(), call)[None]


def generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 8


class _Problem:
    """The arguments that the three kernels share."""

    def __init__(self, query: Tensor, value: Tensor, call: AttentionCall) -> None:
        (count, heads, size), (_, key_heads, value_size) = query.shape, value.shape
        padded = max(power_of_two(max(size, value_size)), 16)
        # Tiles must fit the smallest shared memory of their generation. Triton uses no tensor cores before Ampere.
        block = 64 if padded <= 128 else 32 if padded <= 256 else 16
        block = block if generation(query.device) >= 8 else 16
        name = "blocks", block, call.window or call.chunk
        if name not in call.segments.plans:
            call.segments.plans[name] = block_plan(call.segments, block, call.window or call.chunk, query.device)
        self.plan = plan = call.segments.plans[name]
        pool, offsets, kept_scale = None, None, 1.0
        if call.dropout is not None:
            pool, kept_scale = call.dropout.pool.view(torch.uint8), 1 / (1 - call.dropout.probability)
            offsets = torch.nn.functional.pad(call.dropout.offsets.int(), (0, len(plan.positions) - count)).contiguous()
        limits = call.window or _UNLIMITED, call.chunk or _UNLIMITED
        self.arguments = (
            plan.visible_until,
            plan.positions,
            pool,
            offsets,
            count,
            float(call.scale),
            kept_scale,
            *limits,
        )
        self.constants = {"HEADS": heads, "KEY_HEADS": key_heads, "SIZE": size, "VALUE_SIZE": value_size}
        self.constants |= {"PADDED": padded, "BLOCK": block, "num_warps": 4 if padded <= 64 else 8}
        self.constants |= {"num_stages": 2 if padded <= 64 else 1}
        self.cap = float(call.softcap) if call.softcap else None

    def run(self, kernel: Any, heads: int, *tensors: Tensor | None) -> None:
        launch(kernel, (len(self.plan.key_counts), heads), *tensors, *self.arguments, CAP=self.cap, **self.constants)


def _plain_gradients(grad: Tensor, saved: tuple[Any, ...], call: AttentionCall, _: _Problem) -> list[Tensor]:
    with torch.enable_grad():
        leaves = [part.detach().requires_grad_() for part in saved[2:] if part is not None]
        query, key, value = (part.transpose(0, 1)[None] for part in leaves[:3])
        out = plain_attention(query, key, value, replace(call, sinks=leaves[3] if leaves[3:] else None))
    return list(torch.autograd.grad(out, leaves, grad[None]))


@falls_back_to(_plain_gradients, "the gradients of tree attention")
def _gradients(grad: Tensor, saved: tuple[Any, ...], call: AttentionCall, problem: _Problem) -> list[Tensor]:
    out, log_sums, *inputs, sinks = saved
    grads, mean_grads, plan = [torch.empty_like(part) for part in inputs], torch.empty_like(log_sums), problem.plan
    by_query = grads[0], mean_grads, grad, out, log_sums, *inputs, plan.key_counts, plan.key_blocks
    problem.run(kernels.query_gradients, out.shape[1], *by_query)
    by_key = *grads[1:], mean_grads, grad, log_sums, *inputs, plan.query_counts, plan.query_blocks
    problem.run(kernels.key_gradients, inputs[1].shape[1], *by_key)
    return grads if sinks is None else [*grads, -((sinks[:, None] - log_sums).exp() * mean_grads).sum(1)]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, call: Any) -> Tensor:
        problem, heads = _Problem(query, value, call), query.shape[1]
        out = query.new_empty(len(query), heads, value.shape[2])
        log_sums = query.new_empty(heads, len(problem.plan.positions), dtype=torch.float32)
        tensors = out, log_sums, query, key, value, sinks
        problem.run(kernels.attend, heads, *tensors, problem.plan.key_counts, problem.plan.key_blocks)
        ctx.save_for_backward(*tensors)
        ctx.call, ctx.problem = call, problem
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = _gradients(grad.contiguous(), ctx.saved_tensors, ctx.call, ctx.problem)
        return *grads, *[None] * (5 - len(grads))
