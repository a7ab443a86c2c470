// One thread's matrix product: lay the operands out as words, then multiply them a register tile at a time.
//
// A word is 32 bits along the summed axis: two bf16 numbers when `pairs` is set, else one fp32 number. Each element
// of a result is summed in order, so it has the same bits wherever it lies in whatever matrix.
#pragma once
#include "vectors.h"

#define TILE_ROWS 6
#define TILE_VECTORS (LANES == 8 ? 2 : 4)  // AVX2 has half the registers of the others
#define PANEL (TILE_VECTORS * LANES)       // columns of the right operand that are stored together
#define GROUP 48                           // rows of the left operand that are stored together

#if defined(__AVX512BF16__)
#define HAS_PAIRS true
#else
#define HAS_PAIRS false
#endif

// Word w of row r is at data[r / GROUP * group_step + r % GROUP * row_step + w * word_step].
typedef struct {
    const float *data;
    long rows, words, group_step, row_step, word_step;
} Left;

// Word w of column c is at data[c / PANEL * panel_step + w * PANEL + c % PANEL].
typedef struct {
    const float *data;
    long columns, panel_step;
} Right;

INLINE long per_word(bool pairs) { return pairs ? 2 : 1; }

// A result one vector wide, such as an adapter's, needs more rows at once to keep the multipliers busy.
INLINE long tile_rows(long columns) { return columns <= LANES ? 2 * TILE_ROWS : TILE_ROWS; }

// `space` takes round_up(rows, GROUP) * round_up(words, LANES) words for a left operand,
// and round_up(columns, PANEL) * round_up(words, LANES) for a right one.
Left left_operand(Matrix m, bool transposed, bool pairs, float *space);
Right right_operand(Matrix m, bool transposed, bool pairs, float *space);

// out = left right, or out += left right. Rows of `out` are written up to a whole number of vectors.
void multiply(float *out, long stride, bool add, Left left, Right right, bool pairs);

// `column` is a multiple of PANEL, and `word` is where the sum starts.
INLINE Right right_part(Right right, long word, long column, long columns) {
    return (Right){right.data + column / PANEL * right.panel_step + word * PANEL, columns, right.panel_step};
}

// One tile's rows. `row` is a multiple of their number.
INLINE Left left_part(Left left, long row, long rows) {
    left.data += row / GROUP * left.group_step + row % GROUP * left.row_step;
    left.rows = rows;
    return left;
}
