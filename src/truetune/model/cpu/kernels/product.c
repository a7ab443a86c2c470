// A sum of matrix products on all threads. Operands are converted block by block, so no weight is ever copied whole.
#include "tiles.h"

// One block of the result, and the parts of the operands that it needs next, fit a 1 MB cache together.
#ifndef BLOCK_ROWS
#define BLOCK_ROWS (12 * GROUP)
#define BLOCK_COLUMNS 192
#define BLOCK_WORDS 384
#endif

typedef struct {
    float sums[BLOCK_ROWS * BLOCK_COLUMNS], left[GROUP * BLOCK_WORDS], right[BLOCK_WORDS * BLOCK_COLUMNS];
} Space;
static __thread Space thread_space __attribute__((aligned(64)));

INLINE Matrix operand_part(Matrix m, long row, long rows, long column, long columns) {
    return m.transposed ? part(m, column, columns, row, rows) : part(m, row, rows, column, columns);
}

// The block's sums so far, plus its share of a b.
static void add_term(Space *space, bool add, Matrix a, Matrix b, bool pairs, long row, long column, Matrix block) {
    long depth = a.transposed ? a.rows : a.columns;
    long step = round_up(ceil_div(depth, ceil_div(depth, BLOCK_WORDS * per_word(pairs))), 2 * LANES);
    for (long k = 0; k < depth; k += step, add = true) {
        long count = min(step, depth - k);
        Right right = right_operand(operand_part(b, k, count, column, block.columns), b.transposed, pairs, space->right);
        for (long r = 0; r < block.rows; r += GROUP) {
            Matrix rows = operand_part(a, row + r, min(GROUP, block.rows - r), k, count);
            Left left = left_operand(rows, a.transposed, pairs, space->left);
            multiply(space->sums + r * BLOCK_COLUMNS, BLOCK_COLUMNS, add, left, right, pairs);
        }
    }
}

static void write_block(Matrix block, const float *sums, float scale, Matrix start) {
    for (long r = 0; r < block.rows; r++)
        EACH_VECTOR(c, block) {
            vec sum = *at(sums + r * BLOCK_COLUMNS + c) * scale;
            store(block, r, c, start.data ? sum + load(start, r, c) : sum);
        }
}

// out = start + scale * (operands[0] operands[1] + operands[2] operands[3] + ...), summed in fp32. No size is zero.
// With `bf16`, operands may be rounded to it. `start` may be left out, be `out`, or repeat one row with stride 0.
void product(Matrix out, const Matrix *operands, long terms, Matrix start, float scale, long bf16) {
    long threads = omp_get_max_threads(), across = ceil_div(out.columns, BLOCK_COLUMNS);
    long down = ceil_div(out.rows, BLOCK_ROWS);
    while (down * across % threads && down * across < 8 * threads && out.rows >= (down + 1) * GROUP) down++;
    long height = round_up(ceil_div(out.rows, down), TILE_ROWS), width = round_up(ceil_div(out.columns, across), PANEL);
    down = ceil_div(out.rows, height), across = ceil_div(out.columns, width);
#pragma omp parallel for schedule(dynamic) if (down * across > 1)
    for (long task = 0; task < down * across; task++) {
        // Neighbouring tasks share the larger operand, which then comes from memory once.
        bool wide = out.columns > out.rows;
        long row = (wide ? task % down : task / across) * height, column = (wide ? task / down : task % across) * width;
        Matrix block = part(out, row, min(height, out.rows - row), column, min(width, out.columns - column));
        for (long term = 0; term < terms; term++)
            add_term(&thread_space, term, operands[2 * term], operands[2 * term + 1], HAS_PAIRS && bf16, row, column, block);
        Matrix first = start.data ? part(start, row, block.rows, column, block.columns) : start;
        write_block(block, thread_space.sums, scale, first);
    }
}
