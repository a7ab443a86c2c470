"""Attention whose every tensor has a shape that follows from the batch's width, for ahead-of-time compilers."""

import numpy as np
import torch
from torch import Tensor, nn

from truetune.core.batch import Segments
from truetune.model.layers.attention import AttentionCall, attention_weights, visible


def dense_attention(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    """Attend over the whole packed batch at once, under a mask of all its tokens by all its tokens."""
    positions, visible_until = _tables(call.segments, query.device)
    tokens = len(positions)
    places = torch.arange(tokens, device=query.device)
    on_path = (places <= places[:, None]) & (places[:, None] < visible_until)
    seen = on_path & visible(positions[:, None], positions, call)
    groups = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(groups, 1)
    value = value.repeat_interleave(groups, 1)
    if call.plain_softmax:
        return nn.functional.scaled_dot_product_attention(query, key, value, seen, scale=call.scale).transpose(1, 2)

    weights = attention_weights(query, key, seen, call)
    if call.dropout:
        probability, pool, offsets = call.dropout
        weights = weights * pool[offsets[:, :, None] + positions] / (1 - probability)
    return (weights.to(value.dtype) @ value).transpose(1, 2)


def _tables(segments: Segments, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each token's position on its path, and the end of the tokens that see it."""
    if "dense tables" not in segments.plans:
        shifts = np.diff(segments.key_starts) - segments.query_starts[1:]  # from a place in the batch to a position
        positions = np.arange(segments.query_starts[-1]) + np.repeat(shifts, np.diff(segments.query_starts))
        tables = (positions, segments.visible_until)
        segments.plans["dense tables"] = tuple(torch.from_numpy(table).to(device) for table in tables)
    return segments.plans["dense tables"]
