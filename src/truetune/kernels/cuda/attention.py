"""Tree attention on PyTorch's variable-length kernel. What that kernel lacks goes to flex attention."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from truetune.kernels.cuda.flex import FlexKernel
from truetune.kernels.cuda.indexing import varlen_plan
from truetune.kernels.fast_path import Undo
from truetune.model.attention import AttentionCall

if TYPE_CHECKING:
    from truetune.model.scorer import Scorer

_LARGEST_HEAD = 256
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class FusedAttention:
    traceable = True  # by torch.compile

    def __init__(self) -> None:
        self.flex = torch.compiler.disable(FlexKernel().attend)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
        plain = call.softcap is None and call.sinks is None and call.dropout is None and call.chunk is None
        if plain and max(query.shape[-1], value.shape[-1]) <= _LARGEST_HEAD:
            return varlen_attention(query, key, value, call)
        return self.flex(query, key, value, call)


def install(scorer: "Scorer") -> Undo:
    def prepare(_module: Any, arguments: tuple[Any, ...]) -> None:
        segments = getattr(arguments[0], "segments", None)
        if segments is not None and "varlen" not in segments.plans:  # here, outside any compiled block
            segments.plans["varlen"] = varlen_plan(segments, scorer.device)

    hook, restore = scorer.register_forward_pre_hook(prepare), scorer.replan(attention=FusedAttention())

    def undo() -> None:
        hook.remove()
        restore()

    return undo


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, call: AttentionCall, kernel: Callable[..., Any] = varlen_attn
) -> Tensor:
    plan = call.segments.plans.get("varlen") or varlen_plan(call.segments, query.device)
    value_size = value.shape[-1]
    size = -(-max(query.shape[-1], value_size) // 8) * 8  # one head size for all three, in whole 16-byte words
    query, key, value = (_widened(part[0].transpose(0, 1), size) for part in (query, key, value))
    if plan.key_index is not None:
        # By way of fp32, in which the backward pass then sums the gradients of a shared key.
        key, value = (part.float().index_select(0, plan.key_index).to(part.dtype) for part in (key, value))
    # The kernel aligns its window at the bottom right, where a segment's own keys are.
    window = (call.window - 1 if call.window else -1, 0)
    starts = plan.query_starts, plan.key_starts, plan.most_queries, plan.most_keys
    return kernel(query, key, value, *starts, scale=call.scale, window_size=window, **_GROUPED)[None, ..., :value_size]


def _widened(part: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(part, (0, size - part.shape[-1])) if part.shape[-1] < size else part.contiguous()
