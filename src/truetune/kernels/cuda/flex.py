"""Attention over a tree by FlexAttention, for what the stock kernels lack: soft caps, sinks, chunks and dropout."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from truetune.kernels.compiled import compile_function
from truetune.kernels.cuda.indexing import block_plan
from truetune.kernels.fast_path import falls_back_to
from truetune.model.layers.attention import AttentionCall, plain_attention

BLOCK = 128
_SMALLEST_SIZE = 4 * BLOCK
_SMALLEST_HEAD = 16

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class _Mask(NamedTuple):
    blocks: BlockMask
    positions: Tensor  # of the tokens and the padding


@cache
def compiled_kernel() -> Callable[..., Any]:
    return compile_function(flex_attention, dynamic=False)


def padded_size(tokens: int) -> int:
    """The kernel is compiled for each length, so there are two to an octave. Padding attends to itself alone."""
    power = max(1 << (tokens - 1).bit_length(), _SMALLEST_SIZE)
    between = power * 3 // 4
    if power > _SMALLEST_SIZE and tokens <= between:
        return between
    return power


@torch.compiler.disable
@falls_back_to(plain_attention, "tree attention")
def tree_attention(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    mask = _mask_of(call, query.shape[2], query.device)
    _, _, tokens, value_size = value.shape
    padding = len(mask.positions) - tokens
    parts = [_padded(part, padding) for part in (query, key, value)]

    def attend(score_mod: ScoreMod) -> tuple[Tensor, Tensor]:
        """Return the output, and the log of each query's sum of weights."""
        options = {"scale": call.scale, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        output, auxiliary = compiled_kernel()(*parts, score_mod, mask.blocks, **options)
        return output[:, :, :tokens, :value_size], auxiliary.lse[:, :, :tokens]

    capped = _capping(call.softcap)
    output, log_used = attend(capped)
    if call.sinks is None and call.dropout is None:
        return output.transpose(1, 2)

    log_total = log_used
    if call.sinks is not None:
        log_total = torch.logaddexp(log_total, call.sinks.float()[:, None])
    scale = 1.0
    if call.dropout is not None:  # attend again, to the kept keys alone
        offsets = pad(call.dropout.offsets, (0, padding)).contiguous()
        output, log_used = attend(_dropping(capped, call.dropout.pool, offsets, mask.positions))
        scale = 1 / (1 - call.dropout.probability)
    share = (log_used - log_total).exp() * scale  # of all the weight, that of the keys in `output`
    return (output * share[..., None]).to(value.dtype).transpose(1, 2)


def _padded(part: Tensor, tokens: int) -> Tensor:
    return pad(part, (0, max(_SMALLEST_HEAD - part.shape[-1], 0), 0, tokens)).contiguous()


def _capping(cap: float | None) -> ScoreMod:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if not cap:
            return score
        return cap * torch.tanh(score / cap)

    return capped


def _dropping(capped: ScoreMod, pool: Tensor, offsets: Tensor, positions: Tensor) -> ScoreMod:
    def dropped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_kept = pool[offsets[head, query] + positions[key]]
        return torch.where(is_kept, capped(score, batch, head, query, key), -torch.inf)

    return dropped


def _mask_of(call: AttentionCall, tokens: int, device: torch.device) -> _Mask:
    """Build it once for a batch and a kind of layer."""
    window = call.window
    chunk = call.chunk
    name = ("flex", window, chunk)
    if name in call.segments.plans:
        return call.segments.plans[name]
    until, positions, counts, blocks = block_plan(call.segments, padded_size(tokens), BLOCK, window or chunk, device)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = (key <= query) & (query < until[key])
        if window:
            seen = seen & (positions[query] - positions[key] < window)
        if chunk:
            seen = seen & (positions[query] // chunk == positions[key] // chunk)
        return seen

    block_mask = BlockMask.from_kv_blocks(counts[None, None], blocks[None, None], BLOCK_SIZE=BLOCK, mask_mod=sees)
    call.segments.plans[name] = _Mask(block_mask, positions)
    return call.segments.plans[name]
