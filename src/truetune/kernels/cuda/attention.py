"""Chooses the attention kernel for each call, and runs those that are PyTorch's own."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from truetune.compat import efficient_attention_operator
from truetune.core.batch import Segments
from truetune.kernels.cuda.indexing import DensePlan, VarlenPlan, dense_plan, varlen_plan
from truetune.kernels.fast_path import FastPath, falls_back_to
from truetune.model.execution import ExecutionPlan
from truetune.model.layers.attention import AttentionCall, Kernel, plain_attention
from truetune.model.scorer import Scorer
from truetune.notices import notice

_LARGEST_HEAD = 256
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_DENSE_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_CAUSAL_FROM_BOTTOM_RIGHT = 2


@dataclass(frozen=True)
class FusedAttention:
    """Each kernel is a fast path of its own, so that one which fails the start-up check leaves the others on."""

    packed: bool = True  # a variable-length kernel: FlashAttention with `flash`, else the memory-efficient one
    flash: bool = True
    flash_kernel: Kernel | None = None  # a later FlashAttention, in place of PyTorch's
    dense: bool = False
    tree: Kernel | None = None

    traceable = True  # by torch.compile

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
        if _is_stock(query, value, call):
            plans = self.prepare(call.segments, query.device)
            if self.dense and _takes_dense(plans["dense"], query, value, call):
                return dense_attention(query, key, value, call)
            if self.packed and self.flash:
                return (self.flash_kernel or varlen_attention)(query, key, value, call)
            if self.packed and (call.window is None or plans["varlen"].most_keys <= call.window):
                return efficient_attention(query, key, value, call)  # its backward pass takes no window
        if self.tree is not None:
            return self.tree(query, key, value, call)
        return _one_at_a_time(query, key, value, call)

    def prepare(self, segments: Segments, device: torch.device) -> dict[Any, Any]:
        """Build the index tensors that these kernels need, once for a batch, and return all that it has."""
        if "varlen" not in segments.plans:
            segments.plans["varlen"] = varlen_plan(segments, device)
        if self.dense and "dense" not in segments.plans:
            segments.plans["dense"] = dense_plan(segments, device)
        return segments.plans


def _is_stock(query: Tensor, value: Tensor, call: AttentionCall) -> bool:
    """Whether PyTorch's own kernels can take the call."""
    return call.plain_softmax and call.chunk is None and max(query.shape[-1], value.shape[-1]) <= _LARGEST_HEAD


def _takes_dense(plan: DensePlan | None, query: Tensor, value: Tensor, call: AttentionCall) -> bool:
    if plan is None or query.shape[-1] != value.shape[-1] or query.shape[-1] % 8:
        return False
    return call.window is None or plan.length <= call.window


def fast_path(name: str, **kernels: Any) -> FastPath:
    """Return the path that sets these fields of the plan's `FusedAttention`."""

    def with_kernels(plan: ExecutionPlan) -> ExecutionPlan:
        if isinstance(plan.attention, FusedAttention):
            fused = plan.attention
        else:
            fused = FusedAttention(packed=False)
        return replace(plan, attention=replace(fused, **kernels))

    return FastPath(name, lambda scorer: scorer.register_forward_pre_hook(_prepare).remove, with_kernels)


def _prepare(scorer: Scorer, arguments: tuple[object, ...]) -> None:
    """Build a batch's index tensors before the model runs, and so outside any compiled block."""
    segments = getattr(arguments[0], "segments", None)
    if segments is not None and isinstance(scorer.plan.attention, FusedAttention):
        scorer.plan.attention.prepare(segments, scorer.device)


@torch.compiler.disable
def _one_at_a_time(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    if query.dtype == torch.float32:  # in 16 bits, the start-up check says which kernel is off
        notice(
            "slow_attention", "Attention runs an example at a time: its fused kernel for this model needs bf16 or fp16."
        )
    return plain_attention(query, key, value, call)


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, call: AttentionCall, kernel: Callable[..., Any] = varlen_attn
) -> Tensor:
    """FlashAttention, with each segment and its ancestors' keys as one sequence."""
    # The kernel aligns its window at the bottom right, where a segment's own keys are.
    window = (call.window - 1 if call.window else -1, 0)
    plan = _varlen_plan(call, query.device)
    sequences = _sequences(query, key, value, plan)
    output = kernel(*sequences, *plan.bounds(), scale=call.scale, window_size=window, **_GROUPED)
    return _narrowed(output[None], value.shape[-1])


@torch.compiler.disable
@falls_back_to(plain_attention, "packed attention")
def efficient_attention(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    """CUTLASS's kernel runs before Ampere, and in fp32. This call is how torch's nested tensors reach it."""
    plan = _varlen_plan(call, query.device)
    groups = query.shape[1] // key.shape[1]
    queries, keys, values = _sequences(query, key, value, plan)
    if groups > 1:
        keys = _repeated_heads(keys, groups)
        values = _repeated_heads(values, groups)
    arguments = (queries[None], keys[None], values[None], None, *plan.bounds(), 0.0, _CAUSAL_FROM_BOTTOM_RIGHT, True)
    output = efficient_attention_operator(*arguments, scale=call.scale)[0]
    return _narrowed(output, value.shape[-1])


def _repeated_heads(part: Tensor, groups: int) -> Tensor:
    return part[:, :, None].expand(-1, -1, groups, -1).flatten(1, 2).contiguous()


@torch.compiler.disable
@falls_back_to(plain_attention, "dense attention")
def dense_attention(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    """Paths of one length as the rows of an ordinary batch, which cuDNN can take."""
    plan: DensePlan = call.segments.plans["dense"]
    rows = []
    padding = []
    for part in map(_by_token, (query, key, value)):
        if plan.tokens < len(part):
            part, rest = part.split([plan.tokens, len(part) - plan.tokens])
            padding.append(rest[None])
        if plan.gather is not None:
            part = _Copies.apply(part, *plan.gather)
        rows.append(part.unflatten(0, (-1, plan.length)))
    with sdpa_kernel(_DENSE_BACKENDS, set_priority=True):
        output = _causal(rows, call.scale)
    if plan.own is not None:
        output = output.index_select(0, plan.own)
    if padding:  # its length varies, so cuDNN would build a kernel each time
        with sdpa_kernel(SDPBackend.MATH):
            output = torch.cat([output, _causal(padding, call.scale)])
    return output[None]


def _causal(rows: list[Tensor], scale: float) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in rows)
    grouped = query.shape[1] != key.shape[1]
    output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=grouped)
    return output.transpose(1, 2).flatten(0, 1)


def _by_token(part: Tensor) -> Tensor:
    """`[1, heads, tokens, size]` as `[tokens, heads, size]`. Indexing would make the backward pass fill and copy."""
    return part.squeeze(0).transpose(0, 1)


def _varlen_plan(call: AttentionCall, device: torch.device) -> VarlenPlan:
    return call.segments.plans.get("varlen") or varlen_plan(call.segments, device)


def _sequences(query: Tensor, key: Tensor, value: Tensor, plan: VarlenPlan) -> tuple[Tensor, Tensor, Tensor]:
    """Return queries, keys and values as a variable-length kernel takes them."""
    size = max(query.shape[-1], value.shape[-1])
    size += -size % 8  # one head size for all three, in whole 16-byte words
    query, key, value = (_widened(_by_token(part), size) for part in (query, key, value))
    if plan.keys is not None:
        key = _Copies.apply(key, *plan.keys)
        value = _Copies.apply(value, *plan.keys)
    return query, key, value


class _Copies(torch.autograd.Function):
    """The rows of a `Gather`. A shared token's gradients are summed in fp32, in a fixed order, by one kernel."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, tokens: Tensor, copies: Tensor, first_copy: Tensor) -> Tensor:
        ctx.save_for_backward(copies, first_copy)
        return part.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        copies, first_copy = ctx.saved_tensors
        sums = torch.nn.functional.embedding_bag(copies, grad.flatten(1), first_copy, mode="sum")
        return sums.unflatten(1, grad.shape[1:]), None, None, None


def _widened(part: Tensor, size: int) -> Tensor:
    if part.shape[-1] < size:
        return torch.nn.functional.pad(part, (0, size - part.shape[-1]))
    return part.contiguous()


def _narrowed(output: Tensor, size: int) -> Tensor:
    return output[..., :size] if size < output.shape[-1] else output
