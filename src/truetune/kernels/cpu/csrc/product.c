// A sum of matrix products on all threads. Operands are converted block by block, so no weight is ever copied whole.
//
// A task is a block of the result. It goes along the summed axis in passes, and in each pass across its columns in
// slabs, so that a slab of the right operand stays in the second-level cache while all the rows stream past.
#include "tiles.h"

#define TASK_ROWS (24 * GROUP)
#define TASK_COLUMNS 768
#define PASS_WORDS 832
#define PASS_PIECES 4
#define SLAB_WORDS (PASS_WORDS * 128)  // 416 kB

static __thread struct {
    float sums[TASK_ROWS * TASK_COLUMNS], left[TASK_ROWS * PASS_WORDS], right[SLAB_WORDS];
} thread_space __attribute__((aligned(64)));

typedef struct {
    Matrix out, start;
    float scale;
    bool pairs;
} Result;

// Stretches of the terms, of PASS_WORDS at most in all.
typedef struct {
    Matrix a[PASS_PIECES], b[PASS_PIECES];
    long pieces, words;
    bool first, last;
} Pass;

INLINE Matrix operand_part(Matrix m, long row, long rows, long column, long columns) {
    return m.transposed ? part(m, column, columns, row, rows) : part(m, row, rows, column, columns);
}

INLINE long depth_of(Matrix a) { return a.transposed ? a.rows : a.columns; }
INLINE long padded_words(long depth, bool pairs) { return round_up(ceil_div(depth, per_word(pairs)), LANES); }

INLINE void write_rows(Result result, long row, long rows, long column, long columns, const float *sums) {
    Matrix out = part(result.out, row, rows, column, columns);
    Matrix start = result.start.data ? part(result.start, row, rows, column, columns) : result.start;
    for (long r = 0; r < rows; r++)
        EACH_VECTOR(c, out) {
            vec sum = *at(sums + r * TASK_COLUMNS + c) * result.scale;
            store(out, r, c, start.data ? sum + load(start, r, c) : sum);
        }
}

static void run_pass(Result result, const Pass *pass) {
    long height = result.out.rows, width = result.out.columns;
    long slab = round_up(ceil_div(width, ceil_div(width, SLAB_WORDS / pass->words / PANEL * PANEL)), PANEL);
    Left left[PASS_PIECES];
    Right right[PASS_PIECES];
    float *space = thread_space.left, *all_sums = thread_space.sums;
    for (long i = 0; i < pass->pieces; i++) {
        left[i] = left_operand(pass->a[i], pass->a[i].transposed, result.pairs, space);
        space += round_up(height, GROUP) * round_up(left[i].words, LANES);
    }

    for (long column = 0; column < width; column += slab) {
        long columns = min(slab, width - column);
        space = thread_space.right;
        for (long i = 0; i < pass->pieces; i++) {
            Matrix b = operand_part(pass->b[i], 0, depth_of(pass->a[i]), column, columns);
            right[i] = right_operand(b, b.transposed, result.pairs, space);
            space += slab * round_up(left[i].words, LANES);
        }
        for (long row = 0; row < height; row += tile_rows(columns)) {
            long rows = min(tile_rows(columns), height - row);
            float *sums = pass->first && pass->last ? all_sums : all_sums + row * TASK_COLUMNS + column;
            for (long i = 0; i < pass->pieces; i++)
                multiply(sums, TASK_COLUMNS, i || !pass->first, left_part(left[i], row, rows), right[i], result.pairs);
            if (pass->last) write_rows(result, row, rows, column, columns, sums);
        }
    }
}

static void run_task(Result result, const Matrix *operands, long terms, long row, long column) {
    Pass pass = {.first = true};
    for (const Matrix *term = operands; term < operands + 2 * terms; term += 2) {
        long depth = depth_of(term[0]), stretches = ceil_div(depth, PASS_WORDS * per_word(result.pairs));
        long step = round_up(ceil_div(depth, stretches), LANES * per_word(result.pairs));
        for (long k = 0; k < depth; k += step) {
            long count = min(step, depth - k), words = padded_words(count, result.pairs);
            if (pass.pieces == PASS_PIECES || pass.words + words > PASS_WORDS) {
                run_pass(result, &pass);
                pass = (Pass){0};
            }
            pass.a[pass.pieces] = operand_part(term[0], row, result.out.rows, k, count);
            pass.b[pass.pieces] = operand_part(term[1], k, count, column, result.out.columns);
            pass.pieces++, pass.words += words;
        }
    }
    pass.last = true;
    run_pass(result, &pass);
}

// The task size with which the last thread ends soonest. Laying out an operand costs about 48 rows or columns.
static void choose_task(long rows, long columns, long threads, long *height, long *width) {
    double least = INFINITY;
    for (long more_down = 0; more_down < threads; more_down++)
        for (long more_across = 0; (more_down + 1) * (more_across + 1) <= 2 * threads; more_across++) {
            long h = round_up(ceil_div(rows, ceil_div(rows, TASK_ROWS) + more_down), TILE_ROWS);
            long w = round_up(ceil_div(columns, ceil_div(columns, TASK_COLUMNS) + more_across), PANEL);
            double cost = (double)ceil_div(ceil_div(rows, h) * ceil_div(columns, w), threads) * (h + 48) * (w + 48);
            if (cost < least) least = cost, *height = h, *width = w;
        }
}

// out = start + scale * (operands[0] operands[1] + operands[2] operands[3] + ...), summed in fp32. No size is zero.
// With `bf16`, operands may be rounded to it. `start` may be left out, be `out`, or repeat one row with stride 0.
void product(Matrix out, const Matrix *operands, long terms, Matrix start, float scale, long bf16) {
    long height = 0, width = 0;
    choose_task(out.rows, out.columns, omp_get_max_threads(), &height, &width);
    long across = ceil_div(out.columns, width), tasks = ceil_div(out.rows, height) * across;
#pragma omp parallel for schedule(dynamic) if (tasks > 1)
    for (long task = 0; task < tasks; task++) {
        long row = task / across * height, rows = min(height, out.rows - row);
        long column = task % across * width, columns = min(width, out.columns - column);
        Matrix first = start.data ? part(start, row, rows, column, columns) : start;
        Result result = {part(out, row, rows, column, columns), first, scale, HAS_PAIRS && bf16};
        run_task(result, operands, terms, row, column);
    }
}
