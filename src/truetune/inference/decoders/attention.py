"""Attention of one new token a row to the cache."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from truetune.inference.decoders.kv_cache import KVCache
from truetune.model.layers.attention import AttentionCall

_GATHERED = 1 << 26  # numbers that the portable kernel copies out of the cache at a time


class Rows:
    """A step's `Place`s as a tensor, and what the layers share of them. No row has more than `width` keys."""

    def __init__(self, places: Tensor, width: int) -> None:
        self.places = places
        self.width = width
        self.token, self.position, self.prompt_start, self.prompt_length, self.own_start = places.unbind(1)
        self.plans: dict[tuple[object, ...], Any] = {}  # what a kernel works out once for all the layers

    @cached_property
    def slot(self) -> Tensor:
        return self.own_start + self.position - self.prompt_length

    def first(self, call: AttentionCall) -> Tensor:
        """Return the earliest position that each row sees."""
        first = torch.zeros_like(self.position)
        if call.chunk:
            first = self.position // call.chunk * call.chunk
        if call.window:
            first = torch.maximum(first, self.position - call.window + 1)
        return first


# (query [1, heads, rows, size], key, value, the cache, the layer's number, rows, call) -> [1, rows, heads, value size].
# It stores the keys and values too.
DecodeKernel = Callable[[Tensor, Tensor, Tensor, KVCache, int, Rows, AttentionCall], Tensor]


def gathered_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: KVCache, layer: int, rows: Rows, call: AttentionCall
) -> Tensor:
    """Attend to the cache in plain code. This is the reference for the other kernels."""
    cache.store(layer, rows.slot, key, value)
    plan = ("gathered", call.window, call.chunk)
    if plan not in rows.plans:
        width = min(rows.width, call.window or call.chunk or rows.width)
        wanted = rows.first(call)[:, None] + torch.arange(width, device=query.device)
        position = rows.position[:, None]
        length = rows.prompt_length[:, None]
        at = torch.minimum(wanted, position)  # slots that were never written may hold anything
        slots = at + torch.where(at < length, rows.prompt_start[:, None], rows.own_start[:, None] - length)
        rows.plans[plan] = slots, wanted > position
    slots, unseen = rows.plans[plan]
    keys = cache.keys[layer]
    values = cache.values[layer]
    grouped = query[0].unflatten(0, (len(keys), -1)).transpose(1, 2).to(keys.dtype)  # [key heads, rows, group, size]
    size = max(_GATHERED // (slots.shape[1] * keys[:, 0].numel()), 1)
    outputs = []
    for queries, index, hidden in zip(grouped.split(size, 1), slots.split(size), unseen.split(size), strict=True):
        logits = (queries @ keys[:, index].transpose(2, 3)).float() * call.scale
        if call.softcap:
            logits = call.softcap * torch.tanh(logits / call.softcap)
        logits = logits.masked_fill(hidden[:, None], -torch.inf)
        if call.sinks is not None:
            sinks = call.sinks.float().view(len(keys), 1, -1, 1).expand(*logits.shape[:3], 1)
            logits = torch.cat([logits, sinks], dim=3)
        outputs.append(logits.softmax(3)[..., : index.shape[1]].to(values.dtype) @ values[:, index])
    return _by_row(torch.cat(outputs, dim=1).transpose(0, 1)).to(query.dtype)


class FlashDecoding:
    """PyTorch's variable-length kernel reads the cache in place: the prompts' keys, and then the rows' own."""

    def __init__(self, kernel: Callable[..., Any] | None = None) -> None:
        from torch.nn.attention.varlen import AuxRequest, varlen_attn

        self._kernel = kernel or varlen_attn
        self._with_log_sums = AuxRequest(lse=True)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, cache: KVCache, layer: int, rows: Rows, call: AttentionCall
    ) -> Tensor:
        size = query.shape[3]
        key_heads, count = key.shape[1:3]
        if call.softcap or call.sinks is not None or size != value.shape[3] or size % 8 or size > 256:
            return gathered_attention(query, key, value, cache, layer, rows, call)
        cache.store(layer, rows.slot, key, value)
        group = query.shape[1] // key_heads
        plan = ("flash", call.window, call.chunk, group)
        if plan not in rows.plans:
            rows.plans[plan] = _ranges(rows, call, group)
        starts, ranges, has_prompt = rows.plans[plan]
        # The heads that share a key go as the queries of one sequence.
        queries = query[0].unflatten(0, (key_heads, group)).permute(2, 1, 0, 3).reshape(-1, key_heads, size)
        tensors = queries.contiguous(), cache.keys[layer].transpose(0, 1), cache.values[layer].transpose(0, 1)
        options: dict[str, Any] = {"scale": call.scale, "return_aux": self._with_log_sums}
        (of_prompt, prompt_sums), (own, own_sums) = (
            self._kernel(*tensors, starts, first, max(group, 2), rows.width, seqused_k=used, **options)
            for first, used in ranges
        )
        share = (torch.sigmoid(prompt_sums - own_sums) * has_prompt).T[..., None]
        return _by_row(
            torch.lerp(own, of_prompt, share.to(own.dtype)).view(count, group, key_heads, -1).transpose(1, 2)
        )


def _ranges(rows: Rows, call: AttentionCall, group: int) -> tuple[Tensor, list[tuple[Tensor, Tensor]], Tensor]:
    """A row whose window has left its prompt reads the key of its own token in its place, and weighs that 0."""
    first = rows.first(call)
    length = rows.prompt_length
    has_prompt = first < length
    own_first = torch.maximum(first, length)
    prompt = torch.where(has_prompt, rows.prompt_start + first, rows.slot), (length - first).clamp(min=1)
    own = rows.own_start + own_first - length, rows.position + 1 - own_first
    ranges = [(torch.cat([start, start[-1:] + used[-1:]]).int(), used.int()) for start, used in (prompt, own)]
    starts = torch.arange(len(first) + 1, dtype=torch.int32, device=first.device) * group
    return starts, ranges, has_prompt[:, None].expand(-1, group).flatten()


def _by_row(out: Tensor) -> Tensor:
    """Turn `[rows, key heads, group, size]` into `[1, rows, heads, size]`."""
    return out.flatten(1, 2)[None].contiguous()
