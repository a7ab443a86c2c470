# mypy: ignore-errors
"""Rotary embeddings, activations and 4-bit dequantisation."""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    return 2.0 / (1.0 + tl.exp(-2.0 * x)) - 1.0


@triton.jit(do_not_specialize=["count", "angle_rows"])
def rotate(
    out, x, cos, sin, count, angle_rows, token_stride, head_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token. Its first `ROTATED` values turn in pairs, and the rest are copied."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    source, target = x + rows // HEADS * token_stride + rows % HEADS * head_stride, out + rows * SIZE
    pairs = tl.arange(0, PAIRS)[None, :]
    inside = (rows < count) & (pairs < ROTATED // 2)
    angles = rows // HEADS % angle_rows * ROTATED + pairs
    cos_first = tl.load(cos + angles, inside, 0.0).to(tl.float32)
    sin_first = tl.load(sin + angles, inside, 0.0).to(tl.float32)
    if INTERLEAVED:
        first, second = 2 * pairs, 2 * pairs + 1
        cos_second, sin_second = cos_first, sin_first
    else:
        first, second = pairs, pairs + ROTATED // 2
        cos_second = tl.load(cos + angles + ROTATED // 2, inside, 0.0).to(tl.float32)
        sin_second = tl.load(sin + angles + ROTATED // 2, inside, 0.0).to(tl.float32)
    a = tl.load(source + first, inside, 0.0).to(tl.float32)
    b = tl.load(source + second, inside, 0.0).to(tl.float32)
    if BACKWARD:
        tl.store(target + first, a * cos_first + b * sin_second, inside)
        tl.store(target + second, b * cos_second - a * sin_first, inside)
    else:
        tl.store(target + first, a * cos_first - b * sin_first, inside)
        tl.store(target + second, b * cos_second + a * sin_second, inside)
    if ROTATED < SIZE:
        rest = ROTATED + tl.arange(0, REST)[None, :]
        copied = (rows < count) & (rest < SIZE)
        tl.store(target + rest, tl.load(source + rest, copied, 0.0), copied)


@triton.jit
def _activation(x, KIND: tl.constexpr):
    """Each is x times a curve that rises from 0 to 1. Returns its value and its derivative."""
    if KIND == "silu":
        curve = 1.0 / (1.0 + tl.exp(-x))
        rise = curve * (1.0 - curve)
    elif KIND == "gelu_tanh":
        curve = 1.0 / (1.0 + tl.exp(-1.5957691216057308 * x * (1.0 + 0.044715 * x * x)))  # 2 * sqrt(2 / pi)
        rise = curve * (1.0 - curve) * 1.5957691216057308 * (1.0 + 0.134145 * x * x)
    else:
        curve = 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
        rise = 0.3989422804014327 * tl.exp(-0.5 * x * x)  # the normal density
    return x * curve, curve + x * rise


@triton.jit(do_not_specialize=["count"])
def activate(
    hidden, grad_gate, grad_up, grad_hidden, gate, up, count,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`hidden = activation(gate) * up`, and given `grad_hidden` the gradients too. `hidden` may be that buffer."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, places, strided = (rows < count) & (columns < WIDTH), rows * WIDTH + columns, rows * STRIDE + columns
    value, derivative = _activation(tl.load(gate + strided, inside, 0.0).to(tl.float32), KIND)
    factor = 1.0
    if up is not None:
        factor = tl.load(up + strided, inside, 0.0).to(tl.float32)
    if grad_hidden is not None:
        grad = tl.load(grad_hidden + places, inside, 0.0).to(tl.float32)
        tl.store(grad_gate + strided, grad * factor * derivative, inside)
        if up is not None:
            tl.store(grad_up + strided, grad * value, inside)
        tl.debug_barrier()  # every thread has read the gradient
    if hidden is not None:
        tl.store(hidden + places, value * factor, inside)


@triton.jit(do_not_specialize=["count"])
def dequantize(
    out, codes, table, scales, scale_table, scale_scales, scale_offset, count,
    BLOCK: tl.constexpr, SCALE_BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A row is a block of weights with one scale. A byte holds two weights, the first in its high bits."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = rows < count
    scale = tl.load(scales + rows, inside, 0)
    if scale_table is not None:  # the scales are 8-bit codes themselves
        scale = tl.load(scale_table + scale.to(tl.int32)) * tl.load(scale_scales + rows // SCALE_BLOCK, inside, 0.0)
        scale += tl.load(scale_offset)
    pairs = tl.load(codes + rows * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :], inside, 0).to(tl.int32)
    values = tl.interleave(tl.load(table + (pairs >> 4)), tl.load(table + (pairs & 15)))
    tl.store(out + rows * BLOCK + tl.arange(0, BLOCK)[None, :], values * scale, inside)
