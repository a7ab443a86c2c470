#include "tiles.h"

// LANES words from one row.
INLINE vec words_along(Matrix m, long row, long column, bool pairs) {
#if HAS_PAIRS
    if (pairs && !m.bf16) return (vec)_mm512_cvtne2ps_pbh(load(m, row, column + LANES), load(m, row, column));
    if (pairs) return load_bytes(address(m, row, column), 2 * min(m.columns - column, 2 * LANES));
#endif
    return load(m, row, column);
}

// One word from each of LANES columns, at the top of `m`.
INLINE vec words_across(Matrix m, long column, bool pairs) {
    vec first = load(m, 0, column);
    if (!pairs) return first;
    vec second = m.rows > 1 ? load(m, 1, column) : splat(0);
#if HAS_PAIRS
#define PAIR_UP(lane) lane | (lane + LANES) << 16
    if (!m.bf16)
        return (vec)_mm512_permutexvar_epi16((__m512i)(ivec){EACH_LANE(PAIR_UP)},
                                             (__m512i)_mm512_cvtne2ps_pbh(second, first));
#endif
    return (vec)((uvec)first >> 16 | (uvec)second);
}

#define ZIP_LOW(lane) lane / 2 + lane % 2 * LANES
#define ZIP_HIGH(lane) LANES / 2 + ZIP_LOW(lane)

INLINE void transpose(vec square[LANES]) {
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], ZIP_LOW);
            zipped[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], ZIP_HIGH);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
}

// A row and the next, if there is one, with the index looked up.
INLINE Matrix row_pair(Matrix m, long row) {
    long rows = min(2, m.rows - row), stride = (address(m, row + rows - 1, 0) - address(m, row, 0)) / element_size(m);
    return (Matrix){.data = address(m, row, 0), .rows = rows, .columns = m.columns, .stride = stride, .bf16 = m.bf16};
}

// Sum over the rows of `m`: its columns go into panels of `width`.
INLINE void pack_columns(Matrix m, bool pairs, long width, float *space) {
    long words = ceil_div(m.rows, per_word(pairs));
    for (long word = 0; word < words; word++) {
        long row = word * per_word(pairs), column = 0;
        prefetch_rows(m, row + 12, per_word(pairs));
        Matrix top = row_pair(m, row);
        float *target = space + word * width;
        for (; column + width <= m.columns; column += width, target += words * width)
            UNROLLED for (long c = 0; c < width; c += LANES)
                *at(target + c) = words_across(part(top, 0, top.rows, column, width), c, pairs);
        for (long c = 0; column + c < m.columns; c += LANES) *at(target + c) = words_across(top, column + c, pairs);
    }
}

// Sum over the columns of `m`: its rows go into panels.
INLINE void pack_rows(Matrix m, bool pairs, long words, float *space) {
    for (long row = 0; row < m.rows; row += LANES) {
        float *target = space + row / PANEL * words * PANEL + row % PANEL;
        for (long word = 0; word < words; word += LANES) {
            vec square[LANES];
            for (long i = 0; i < LANES; i++) {
                square[i] = row + i < m.rows ? words_along(m, row + i, word * per_word(pairs), pairs) : splat(0);
                if (row + i + LANES < m.rows) __builtin_prefetch(address(m, row + i + LANES, word * per_word(pairs)));
            }
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) *at(target + (word + i) * PANEL) = square[i];
        }
    }
}

INLINE Left pack_left(Matrix m, bool transposed, bool pairs, float *space) {
    long words = ceil_div(transposed ? m.rows : m.columns, per_word(pairs));
    if (transposed) {
        pack_columns(m, pairs, GROUP, space);
        return (Left){space, m.columns, words, GROUP * words, 1, GROUP};
    }
    bool ready = !m.index && (pairs ? m.bf16 && (m.columns | m.stride) % 2 == 0 : !m.bf16);
    long step = ready ? m.stride / per_word(pairs) : round_up(words, LANES);
    for (long row = 0; !ready && row < m.rows; row++) {
        Matrix top = row_pair(m, row);
        for (long word = 0; word < words; word += LANES)
            *at(space + row * step + word) = words_along(top, 0, word * per_word(pairs), pairs);
    }
    return (Left){ready ? (float *)m.data : space, m.rows, words, GROUP * step, step, 1};
}

INLINE Right pack_right(Matrix m, bool transposed, bool pairs, float *space) {
    if (!transposed) {
        pack_columns(m, pairs, PANEL, space);
        return (Right){space, m.columns, ceil_div(m.rows, per_word(pairs)) * PANEL};
    }
    long words = round_up(ceil_div(m.columns, per_word(pairs)), LANES);
    pack_rows(m, pairs, words, space);
    return (Right){space, m.rows, words * PANEL};
}

// A copy of `pack` for each pair of formats, so that its inner loops test neither.
#define BY_FORMAT(pack) \
    if (!(HAS_PAIRS && pairs)) return pack(m, transposed, false, space); \
    if (m.bf16) return m.bf16 = true, pack(m, transposed, true, space); \
    return m.bf16 = false, pack(m, transposed, true, space);

Left left_operand(Matrix m, bool transposed, bool pairs, float *space) { BY_FORMAT(pack_left) }
Right right_operand(Matrix m, bool transposed, bool pairs, float *space) { BY_FORMAT(pack_right) }

INLINE vec add_product(vec sum, vec a, vec b, bool pairs) {
#if HAS_PAIRS
    if (pairs) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
    return sum + a * b;
}

// `left` has at most `height` rows. The last three arguments are constants, so that the sums stay in registers.
INLINE void tile(float *out, long stride, bool add, Left left, const float *right, int height, int vectors,
                 bool pairs) {
    vec sums[TILE_ROWS * TILE_VECTORS];
    const float *rows[2 * TILE_ROWS];
    UNROLLED for (int r = 0; r < height; r++) {
        long row = min(r, left.rows - 1);
        rows[r] = left.data + row * left.row_step;
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[r * vectors + v] = add ? *at(out + row * stride + v * LANES) : splat(0);
    }
    for (long word = 0, end = left.words * left.word_step; word < end;) {
        if (left.word_step == 1)  // fetch the next tile down, a line of each row at a time
            UNROLLED for (int r = 0; r < height; r++)
                __builtin_prefetch(left.data + (height + r) * left.row_step + word, 0, 2);
        for (long stop = min(end, word + 16 * left.word_step); word < stop; word += left.word_step, right += PANEL)
            UNROLLED for (int r = 0; r < height; r++) {
                vec a = splat(rows[r][word]);
                UNROLLED for (int v = 0; v < vectors; v++)
                    sums[r * vectors + v] = add_product(sums[r * vectors + v], a, *at(right + v * LANES), pairs);
            }
    }
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < vectors; v++)
            if (r < left.rows) *at(out + r * stride + v * LANES) = sums[r * vectors + v];
}

// Each shape is a function of its own: merged into one, they leave the compiler short of registers.
typedef void Tile(float *out, long stride, bool add, const Left *left, const float *right);
#define TILE(name, ...) \
    static void name(float *out, long stride, bool add, const Left *left, const float *right) { \
        tile(out, stride, add, *left, right, __VA_ARGS__); \
    }
#define TILES(name, pairs) \
    TILE(name##1, 2 * TILE_ROWS, 1, pairs) \
    TILE(name##2, TILE_ROWS, 2, pairs) \
    TILE(name##3, TILE_ROWS, TILE_VECTORS - 1, pairs) \
    TILE(name##4, TILE_ROWS, TILE_VECTORS, pairs) \
    static Tile *const name[] = {name##1, name##2, name##3, name##4};
TILES(single_tiles, false)
TILES(paired_tiles, true)

void multiply(float *out, long stride, bool add, Left left, Right right, bool pairs) {
    Tile *const *tiles = HAS_PAIRS && pairs ? paired_tiles : single_tiles;
    long height = tile_rows(right.columns);
    for (long row = 0; row < left.rows; row += height) {
        Left strip = left_part(left, row, min(height, left.rows - row));
        for (long column = 0; column < right.columns; column += PANEL) {
            const float *panel = right.data + column / PANEL * right.panel_step;
            long vectors = min(TILE_VECTORS, ceil_div(right.columns - column, LANES));
            tiles[vectors - 1](out + row * stride + column, stride, add, &strip, panel);
        }
    }
}
