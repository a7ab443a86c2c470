"""Attention over a packed batch in the native kernel."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truetune.kernels.cpu import allocator, native
from truetune.model.layers.attention import AttentionCall, plain_attention

_MOST_SHARES = 16  # each share of a key head's work has its own copy of the key and value gradients


def _fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Problem(ctypes.Structure):
    """`Problem` of csrc/attention.h."""

    _fields_ = [
        *_fields(native.Matrix, "query key value out"),
        *_fields(ctypes.c_int64, "heads key_heads segments query_starts key_starts key_index longest window chunk"),
        *_fields(ctypes.c_double, "scale softcap kept_scale"),
        *_fields(ctypes.c_int64, "kept kept_offsets sinks log_sums shares space space_step threads"),
    ]


class _Gradients(ctypes.Structure):
    """`Gradients` of csrc/attention_backward.c."""

    _fields_ = [*_fields(native.Matrix, "out query key value"), *_fields(ctypes.c_int64, "sinks sums")]


@torch.compiler.disable
def native_attention(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    """Stand in for `plain_attention`."""
    if not all(tensor is None or native.supports(tensor) for tensor in (query, key, value, call.sinks)):
        return plain_attention(query, key, value, call)
    if (
        len(query) != 1
        or key.shape[:3] != value.shape[:3]
        or query.shape[1] % key.shape[1]
        or query.shape[3] != key.shape[3]
    ):
        raise ValueError(f"cannot attend with shapes {[tuple(x.shape) for x in (query, key, value)]}")
    sinks = None if call.sinks is None else call.sinks.float().contiguous()
    by_token = [native.rows(x[0].transpose(0, 1).flatten(1)) for x in (query, key, value)]
    out = _Attention.apply(*by_token, sinks, call, query.shape[1], key.shape[1])
    return out.view(1, query.shape[2], query.shape[1], -1)


def _shares(key_heads: int) -> int:
    """Return the number of tasks for each key head that keeps all threads equally busy."""
    threads = torch.get_num_threads()
    return min(threads // math.gcd(threads, key_heads), _MOST_SHARES)


class _Tensors(NamedTuple):
    """What both passes read."""

    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor
    log_sums: Tensor  # [heads, tokens]
    sinks: Tensor | None


def _run(name: str, call: AttentionCall, key_heads: int, tensors: _Tensors, *more: object) -> None:
    """Describe the problem to the kernel `name`, give it working memory, and run it."""
    query, key, value, out, log_sums, sinks = tensors
    segments = call.segments
    if segments.query_starts[-1] != len(query) or segments.key_index.max(initial=-1) >= len(key):
        raise ValueError(f"the segments cover {segments.query_starts[-1]} tokens, not {len(query)} and {len(key)}")
    indices = [
        np.ascontiguousarray(x, np.int64) for x in (segments.query_starts, segments.key_starts, segments.key_index)
    ]
    problem = _Problem(
        *map(native.matrix, (query, key, value, out)),
        len(log_sums),
        key_heads,
        len(segments),
        *(array.ctypes.data for array in indices),
        longest=int(np.diff(segments.key_starts).max()),
        window=call.window or 0,
        chunk=call.chunk or 0,
        scale=call.scale,
        softcap=call.softcap or 0.0,
        kept_scale=1.0,
        sinks=0 if sinks is None else sinks.data_ptr(),
        log_sums=log_sums.data_ptr(),
        shares=_shares(key_heads),
    )
    if call.dropout:
        offsets = call.dropout.offsets.contiguous()
        native.check_pool(call.dropout.pool, offsets.view(log_sums.shape), problem.longest)
        problem.kept = call.dropout.pool.data_ptr()
        problem.kept_offsets = offsets.data_ptr()
        problem.kept_scale = 1 / (1 - call.dropout.probability)
    size = ctypes.c_int64()
    native.call(f"{name}_space", ctypes.byref(problem), ctypes.byref(size))
    space = allocator.empty((torch.get_num_threads(), size.value), torch.float32)
    problem.space = space.data_ptr()
    problem.space_step = size.value
    problem.threads = len(space)
    native.call(name, ctypes.byref(problem), *more)


class _Attention(torch.autograd.Function):
    """Tensors are `[tokens, heads * size]`."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        call: AttentionCall,
        heads: int,
        key_heads: int,
    ) -> Tensor:
        ctx.call = call
        ctx.key_heads = key_heads
        out = allocator.empty((len(query), value.shape[1] // key_heads * heads), query.dtype)
        log_sums = torch.empty(heads, len(query), dtype=torch.float32)
        tensors = _Tensors(query, key, value, out, log_sums, sinks)
        _run("attention_forward", call, key_heads, tensors)
        ctx.save_for_backward(*tensors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = _Tensors(*ctx.saved_tensors)
        grad = native.rows(grad)
        grads = [allocator.empty_like(x) for x in (tensors.query, tensors.key, tensors.value)]
        sink_shares = torch.empty_like(tensors.log_sums)
        width = tensors.key.shape[1] + tensors.value.shape[1]
        sums = allocator.empty((_shares(ctx.key_heads), len(tensors.key), width), torch.float32).zero_()
        gradients = _Gradients(*map(native.matrix, (grad, *grads)), sink_shares.data_ptr(), sums.data_ptr())
        _run("attention_backward", ctx.call, ctx.key_heads, tensors, ctypes.byref(gradients))
        grad_sinks = None if tensors.sinks is None else sink_shares.sum(1)
        return *grads, grad_sinks, None, None, None
