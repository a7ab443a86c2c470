# mypy: ignore-errors
"""The head's softmax: each target's log-prob, and in the logits' place their gradient."""

import triton
import triton.language as tl

from truetune.kernels.cuda.jit.pointwise import tanh


@triton.jit
def _shaped(logits, SCALE: tl.constexpr, CAP: tl.constexpr):
    values = logits.to(tl.float32) * SCALE
    if CAP is not None:
        values = CAP * tanh(values / CAP)
    return values


@triton.jit(do_not_specialize=["gradient"], do_not_specialize_on_alignment=["log_probs", "targets"])
def softmax(
    log_probs, logits, targets, gradient,
    VOCABULARY: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The columns from `VOCABULARY` to `WIDTH` are padding, and get no weight."""
    row = tl.program_id(0).to(tl.int64)
    values = logits + row * WIDTH
    target = tl.load(targets + row)
    picked = _shaped(tl.load(values + target, (target >= 0) & (target < VOCABULARY), float("nan")), SCALE, CAP)
    most = tl.full((), -1e30, tl.float32)
    total = tl.full((), 0.0, tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        shaped = _shaped(tl.load(values + columns, columns < WIDTH, 0.0), SCALE, CAP)
        shaped = tl.where(columns < VOCABULARY, shaped, float("-inf"))
        higher = tl.maximum(most, tl.max(shaped, 0))
        total = total * tl.exp(most - higher) + tl.sum(tl.exp(shaped - higher), 0)
        most = higher
    tl.store(log_probs + row, picked - most - tl.log(total))
    if gradient != 0:
        tl.debug_barrier()  # every thread has read the target's logit
        for first in range(0, WIDTH, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)
            shaped = _shaped(tl.load(values + columns, columns < WIDTH, 0.0), SCALE, CAP)
            grad = (tl.where(columns == target, 1.0, 0.0) - tl.exp(shaped - most) / total) * SCALE
            if CAP is not None:
                grad *= 1.0 - (shaped / CAP) * (shaped / CAP)
            tl.store(values + columns, tl.where(columns < VOCABULARY, grad, 0.0), columns < WIDTH)
