"""The chunked head on native kernels: one buffer of logits, and no copy of the weight."""

import math

import torch
from torch import Tensor

from truetune.kernels.cpu import allocator, native
from truetune.kernels.cpu.product import product
from truetune.model.layers.heads import HeadCall, linear_head, swept_head
from truetune.model.precision import product_dtype

_CHUNK_BYTES = 64 << 20
_FEWEST_ROWS = 192  # each chunk reads the whole weight, so small ones wait for memory
_ROW_GAP = 32  # keeps rows whose length is a power of two from crowding the same cache sets


def native_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, call: HeadCall) -> Tensor:
    """Compute what `linear_head` does, on native kernels where they take the tensors."""
    tensors = [hidden, weight] if bias is None else [hidden, weight, bias]
    if not all(map(native.supports, tensors)) or product_dtype(hidden) not in native.DTYPES:
        return linear_head(hidden, weight, bias, call)
    if len(call.targets) != len(hidden) or ((call.targets < 0) | (call.targets >= len(weight))).any():
        raise IndexError(f"each row needs a target among the head's {len(weight)} tokens")
    return swept_head(hidden, weight, bias, call, _sweep)


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    call: HeadCall,
    for_hidden: bool,
    for_head: bool,
    upstream: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """Compute the log-probs a chunk of rows at a time, with the gradients by `hidden`, the weight and the bias."""
    dtype = hidden.dtype
    hidden = native.rows(hidden)
    targets = call.targets.long().contiguous()
    scale = float(call.transform.scale)
    cap = float(call.transform.cap or 0)
    log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
    by_hidden = allocator.empty_like(hidden) if for_hidden else None
    by_weight = by_bias = None
    buffer = _logit_buffer(len(hidden), len(weight), dtype)

    for start in range(0, len(hidden), len(buffer)):
        rows = slice(start, start + len(buffer))
        logits = product([(hidden[rows], weight.T)], dtype, start=bias, out=buffer[: len(hidden[rows])])
        # With gradients, the kernel leaves each log-prob's gradient in the place of its logits.
        native.call("pick_targets", log_probs[rows], logits, targets[rows], scale, cap, for_hidden)
        if by_hidden is not None:
            product([(logits, weight)], dtype, out=by_hidden[rows])
        if for_head:
            if upstream is None:
                weights = log_probs.new_ones(len(logits), 1)
            else:
                weights = upstream[rows, None]
            by_weight = _add_product(by_weight, logits.T, (hidden[rows] * weights).to(dtype))
            if bias is not None:
                by_bias = _add_product(by_bias, weights.T, logits)
    return log_probs, (by_hidden, by_weight, None if by_bias is None else by_bias[0])


def _logit_buffer(rows: int, vocabulary: int, dtype: torch.dtype) -> Tensor:
    """Return room for the logits of one of the equal chunks into which `rows` are divided."""
    rows = max(rows, 1)
    most_rows = max(_FEWEST_ROWS, _CHUNK_BYTES // (vocabulary * dtype.itemsize))
    chunks = math.ceil(rows / most_rows)
    gaps = (vocabulary // _ROW_GAP + 1) | 1  # an odd number
    return allocator.empty((math.ceil(rows / chunks), gaps * _ROW_GAP), dtype)[:, :vocabulary]


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    if total is None:
        out = allocator.empty((len(a), b.shape[1]), torch.float32)
    else:
        out = total
    return product([(a, b)], b.dtype, out=out, start=total)
