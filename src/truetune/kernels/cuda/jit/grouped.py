# mypy: ignore-errors
"""Matrix products over rows that are sorted by expert. The groups' bounds are read on the device."""

import triton
import triton.language as tl


@triton.jit
def grouped_product(
    out, x, matrices, ends, expert_stride, input_stride, output_stride,
    EXPERTS: tl.constexpr, SLOTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, INNER: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each group is cut into tiles of rows. The grid has room for the most tiles there can be; the rest do nothing."""
    column_tiles = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) // column_tiles
    slots = tl.arange(0, SLOTS)
    group_ends = tl.load(ends + slots, slots < EXPERTS, 0)
    group_starts = tl.load(ends + slots - 1, (slots > 0) & (slots < EXPERTS), 0)
    tiles = (group_ends - group_starts + ROWS - 1) // ROWS
    tiles_before = tl.cumsum(tiles, 0) - tiles
    own = (tiles_before <= tile) & (tile < tiles_before + tiles)
    expert = tl.sum(tl.where(own, slots, 0), 0).to(tl.int64)
    first = tl.sum(tl.where(own, group_starts + (tile - tiles_before) * ROWS, 0), 0)
    end = tl.sum(tl.where(own, group_ends, 0), 0)
    if first < end:
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        columns = (tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        matrix = matrices + expert * expert_stride + columns * output_stride
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, INPUTS, INNER):
            inner = start + tl.arange(0, INNER)
            left = tl.load(x + rows * INPUTS + inner[None, :], (rows < end) & (inner[None, :] < INPUTS), 0.0)
            right = tl.load(
                matrix + inner[:, None] * input_stride, (inner[:, None] < INPUTS) & (columns < OUTPUTS), 0.0
            )
            total = tl.dot(left, right, total)
        tl.store(out + rows * OUTPUTS + columns, total.to(out.dtype.element_ty), (rows < end) & (columns < OUTPUTS))


@triton.jit
def grouped_weight_gradient(
    out, x, grad, ends,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, INNER: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program sums a tile of one expert's gradient over all its rows, so the order of the sum is fixed."""
    expert = tl.program_id(2)
    inputs = (tl.program_id(0) * INNER + tl.arange(0, INNER))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    first = tl.load(ends + expert - 1, expert > 0, 0)
    end = tl.load(ends + expert)
    total = tl.zeros((INNER, COLUMNS), tl.float32)
    while first < end:
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)
        left = tl.load(x + rows[None, :] * INPUTS + inputs, (rows[None, :] < end) & (inputs < INPUTS), 0.0)
        right = tl.load(grad + rows[:, None] * OUTPUTS + columns, (rows[:, None] < end) & (columns < OUTPUTS), 0.0)
        total = tl.dot(left, right, total)
        first += ROWS
    place = (expert.to(tl.int64) * INPUTS + inputs) * OUTPUTS + columns
    tl.store(out + place, total.to(out.dtype.element_ty), (inputs < INPUTS) & (columns < OUTPUTS))
