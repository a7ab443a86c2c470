"""Tree attention on flex attention, for soft caps, sinks, chunks and dropout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from truetune import console
from truetune.kernels.compiled import compiled_or_plain
from truetune.kernels.cuda.indexing import BLOCK, block_plan
from truetune.model.attention import AttentionCall, Kernel, plain_attention

_SMALLEST_HEAD = 16
_TOLERANCE = 0.05


class FlexKernel:
    def __init__(self) -> None:
        flex = compiled_or_plain("flex attention", flex_attention, flex_attention, dynamic=False)
        self._kernel: Kernel = partial(flex_tree_attention, flex)
        self._dropout_checked = False

    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
        output = self._kernel(query, key, value, call)
        if call.dropout is None or self._dropout_checked:
            return output
        self._dropout_checked = True  # the start-up check runs without dropout, so its first use is checked here
        with torch.no_grad():
            expected = plain_attention(query, key, value, call).float()
            if (output - expected).norm() <= _TOLERANCE * expected.norm():
                return output
        console.notice(
            "Flex attention is off, and its slower reference implementation is used: with dropout, the two differ."
        )
        self._kernel = plain_attention
        return plain_attention(query, key, value, call)


def flex_tree_attention(
    flex: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, call: AttentionCall
) -> Tensor:
    mask, positions = _block_mask(call, query.device)
    tokens, value_size = value.shape[2:]
    padding = len(positions) - tokens
    query, key, value = (
        torch.nn.functional.pad(part, (0, max(_SMALLEST_HEAD - part.shape[-1], 0), 0, padding)).contiguous()
        for part in (query, key, value)
    )
    cap = call.softcap

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap) if cap else score

    def attend(change_score: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        options = {"scale": call.scale, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        output, aux = flex(query, key, value, change_score, mask, **options)
        return output[:, :, :tokens, :value_size], aux.lse[:, :, :tokens]

    output, log_kept = attend(lambda score, batch, head, at, to: capped(score))
    log_total = log_kept
    if call.sinks is not None:
        log_total = torch.logaddexp(log_total, call.sinks.float()[:, None])
    if call.dropout is not None:
        # Attend to the kept keys alone, then put back the share of the weight that they had among all keys.
        probability, pool, offsets = call.dropout
        offsets = torch.nn.functional.pad(offsets, (0, padding))

        def dropped(score: Tensor, batch: Tensor, head: Tensor, at: Tensor, to: Tensor) -> Tensor:
            return torch.where(pool[offsets[head, at] + positions[to]], capped(score), -torch.inf)

        output, log_kept = attend(dropped)
        output = output / (1 - probability)
    if log_kept is not log_total:
        output = (output * (log_kept - log_total).exp()[..., None]).to(value.dtype)
    return output.transpose(1, 2)


def _block_mask(call: AttentionCall, device: torch.device) -> tuple[BlockMask, Tensor]:
    window, chunk, plans = call.window, call.chunk, call.segments.plans
    if ("flex", window, chunk) not in plans:
        until, positions, counts, blocks = block_plan(call.segments, window or chunk, device)

        def sees(batch: Tensor, head: Tensor, at: Tensor, to: Tensor) -> Tensor:
            seen = (to <= at) & (at < until[to])
            if window:
                seen = seen & (positions[at] - positions[to] < window)
            if chunk:
                seen = seen & (positions[at] // chunk == positions[to] // chunk)
            return seen

        mask = BlockMask.from_kv_blocks(counts, blocks, BLOCK_SIZE=BLOCK, mask_mod=sees)
        plans["flex", window, chunk] = mask, positions
    return plans["flex", window, chunk]
