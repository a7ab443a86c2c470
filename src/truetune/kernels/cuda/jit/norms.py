# mypy: ignore-errors
"""RMS norm and layer norm over tiles of whole rows. An argument that is None is left out at compile time."""

import triton
import triton.language as tl


@triton.jit
def _normalised(x, inside, epsilon, WIDTH: tl.constexpr, CENTRED: tl.constexpr):
    if CENTRED:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    factor = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]
    return x * factor, factor


@triton.jit(do_not_specialize=["count"])
def norm_forward(
    out, total, x, update, weight, bias, count, epsilon,
    WIDTH: tl.constexpr, CENTRED: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    places, inside = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    if update is not None:
        rounded = (values + tl.load(update + places, inside, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + places, rounded, inside)
        values = rounded.to(tl.float32)  # as the backward pass will read it
    values, _ = _normalised(values, inside, epsilon, WIDTH, CENTRED)
    values *= tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + OFFSET
    if bias is not None:
        values += tl.load(bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + places, values, inside)


@triton.jit(do_not_specialize=["count"])
def norm_backward(
    grad_x, weight_sums, bias_sums, grad_out, grad_total, x, weight, count, epsilon,
    WIDTH: tl.constexpr, CENTRED: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each program has its own row of the sums, so no order of atomic adds changes the result."""
    columns = tl.arange(0, COLUMNS)[None, :]
    gain = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + OFFSET
    by_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    by_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        places, inside = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
        values = tl.load(x + places, inside, 0.0).to(tl.float32)
        values, factor = _normalised(values, inside, epsilon, WIDTH, CENTRED)
        grad = tl.load(grad_out + places, inside, 0.0).to(tl.float32)
        if weight_sums is not None:
            by_weight += grad * values
        if bias_sums is not None:
            by_bias += grad
        grad *= gain
        result = grad - values * (tl.sum(grad * values, 1)[:, None] / WIDTH)
        if CENTRED:
            result -= tl.sum(grad, 1)[:, None] / WIDTH
        result *= factor
        if grad_total is not None:
            result += tl.load(grad_total + places, inside, 0.0).to(tl.float32)
        tl.store(grad_x + places, result, inside)
    own = tl.program_id(0) * WIDTH + columns
    if weight_sums is not None:
        tl.store(weight_sums + own, tl.sum(by_weight, 0)[None, :], columns < WIDTH)
    if bias_sums is not None:
        tl.store(bias_sums + own, tl.sum(by_bias, 0)[None, :], columns < WIDTH)
