"""Attention over a packed batch, plugged into transformers' attention interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig

from truetune.core.batch import Segments, to_device
from truetune.model.layers.dropout import AttentionDropout, KeyedDropout

_MOST_SCORES = 1 << 26  # held at once by the portable kernel: 256 MiB in fp32
IMPLEMENTATION = "truetune_tree"


@dataclass(frozen=True)
class AttentionCall:
    """All that a kernel needs besides queries, keys and values."""

    segments: Segments
    scale: float
    window: int | None = None  # a query sees this many positions, its own included
    chunk: int | None = None  # a query sees the positions of its own chunk
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a logit that takes weight and gives no value
    dropout: AttentionDropout | None = None

    @property
    def plain_softmax(self) -> bool:
        """Whether a mask says it all, so that the scores need not be written out."""
        return self.softcap is None and self.sinks is None and self.dropout is None


# query [1, heads, tokens, size], key and value [1, key heads, tokens, size] -> [1, tokens, heads, value size]
Kernel = Callable[[Tensor, Tensor, Tensor, AttentionCall], Tensor]


@dataclass(frozen=True)
class TreeMask:
    """Travels through the model in place of a mask, so each layer gets the window that the model meant for it."""

    segments: Segments
    kernel: Kernel
    dropout: KeyedDropout
    window: int | None = None
    chunk: int | None = None


_active: ContextVar[TreeMask] = ContextVar("tree_mask")


@contextmanager
def attending(mask: TreeMask) -> Iterator[None]:
    """Make the masks that the model builds inside the block copies of this one."""
    token = _active.set(mask)
    try:
        yield
    finally:
        _active.reset(token)


def plain_attention(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    """Attend a segment at a time. This is the portable kernel, and the reference for every faster one."""
    segments = call.segments
    if segments.shares_keys:
        if "key_index" not in segments.plans:
            segments.plans["key_index"] = to_device(torch.from_numpy(segments.key_index), key.device)
        index = segments.plans["key_index"]
        key = key.index_select(2, index)
        value = value.index_select(2, index)
    query_sizes = np.diff(segments.query_starts).tolist()
    key_sizes = np.diff(segments.key_starts).tolist()
    pieces = zip(query.split(query_sizes, 2), key.split(key_sizes, 2), value.split(key_sizes, 2), strict=True)
    outputs = [_segment(*piece, int(start), call) for piece, start in zip(pieces, segments.query_starts, strict=False)]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def visible(query_positions: Tensor, key_positions: Tensor, call: AttentionCall) -> Tensor:
    """Return which keys on its own path each query sees."""
    seen = key_positions <= query_positions
    if call.window:
        seen = seen & (key_positions > query_positions - call.window)
    if call.chunk:
        seen = seen & (key_positions // call.chunk == query_positions // call.chunk)
    return seen


def _segment(query: Tensor, key: Tensor, value: Tensor, start: int, call: AttentionCall) -> Tensor:
    queries = query.shape[2]
    keys = key.shape[2]
    groups = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(groups, 1)
    value = value.repeat_interleave(groups, 1)
    if call.plain_softmax and queries == keys and keys <= (call.window or call.chunk or keys):
        return nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=call.scale)
    rows = max(_MOST_SCORES // (query.shape[1] * keys), 1)
    if queries <= rows:
        return _rows(query, key, value, keys - queries, start, call)
    blocks = (  # each is done again in the backward pass, so that the scores are never held whole
        checkpoint(_rows, block, key, value, keys - queries + at, start + at, call, use_reentrant=False)
        for at, block in zip(range(0, queries, rows), query.split(rows, 2), strict=True)
    )
    return torch.cat([*blocks], 2)


def attention_weights(query: Tensor, key: Tensor, seen: Tensor, call: AttentionCall) -> Tensor:
    """Return each query's weights over the keys that it has `seen`, in fp32, with the model's soft cap and sinks."""
    logits = (query @ key.transpose(2, 3)).float() * call.scale
    if call.softcap:
        logits = call.softcap * torch.tanh(logits / call.softcap)
    logits = logits.masked_fill(~seen, -torch.inf)
    if call.sinks is not None:
        logits = torch.cat([logits, call.sinks.float().view(1, -1, 1, 1).expand(1, -1, query.shape[2], 1)], dim=3)
    return logits.softmax(3)[..., : key.shape[2]]


def _rows(query: Tensor, key: Tensor, value: Tensor, position: int, start: int, call: AttentionCall) -> Tensor:
    """The first query is at `position` among the keys, and at `start` in the batch."""
    queries = query.shape[2]
    keys = key.shape[2]
    positions = torch.arange(keys, device=query.device)
    seen = visible(positions[position : position + queries, None], positions, call)
    if call.plain_softmax:
        return nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=seen, scale=call.scale)

    weights = attention_weights(query, key, seen, call)
    if call.dropout:
        probability, pool, offsets = call.dropout
        weights = weights * pool.unfold(0, keys, 1)[offsets[:, start : start + queries]] / (1 - probability)
    return weights.to(value.dtype) @ value


def _tree_mask(
    *_: object, config: PretrainedConfig | None = None, local_size: int | None = None, **__: object
) -> TreeMask:
    if local_size is not None and local_size == getattr(config, "attention_chunk_size", None):
        return replace(_active.get(), chunk=local_size)
    return replace(_active.get(), window=local_size)


def _tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    mask = attention_mask
    if not isinstance(mask, TreeMask):
        raise NotImplementedError("its attention layers build masks of their own")
    if torch.is_autocast_enabled(query.device.type):  # rotary embeddings can leave these in fp32
        dtype = torch.get_autocast_dtype(query.device.type)
        query = query.to(dtype)
        key = key.to(dtype)
        value = value.to(dtype)
    call = AttentionCall(
        segments=mask.segments,
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=mask.window,
        chunk=mask.chunk,
        softcap=softcap,
        sinks=s_aux,
        dropout=mask.dropout.for_attention(module, dropout, query) if dropout and module.training else None,
    )
    return mask.kernel(query, key, value, call), None


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
AttentionMaskInterface.register(IMPLEMENTATION, _tree_mask)
