// One token of each of a few sequences. Too few rows share a weight to repay laying it out, so it is read in place, as
// dot products, while the next block of it is fetched. A result has the same bits whatever the other rows are.
#include "vectors.h"

#define HEIGHT (LANES == 16 ? 6 : 2)  // rows of a register tile
#define WIDTH 4                       // its columns: dot products, or vectors of values
#define BLOCK_ROWS 72
#define BLOCK_COLUMNS 32
#define BLOCK_BYTES (128 << 10)  // of the weight; two blocks and the input stay in the second-level cache
#define DEPTH 640                // a tile's rows stay in the first-level cache
#define KEYS 128
#define LARGEST_HEAD 512

#define EVEN(lane) 2 * lane
#define ODD(lane) 2 * lane + 1
typedef float quad __attribute__((vector_size(4 * WIDTH), aligned(4)));

// out += x w' + narrow up'. x and narrow are fp32, and rows of out have room for a whole number of tiles.
typedef struct {
    Matrix out, x, w, narrow, up;
    const char *ahead;  // what to fetch, `pace` bytes for each vector of depth
    long pace;
} Strip;

INLINE void add_ragged(vec *sums, Matrix x, Matrix w, long first, long column, int height) {
    for (; column < x.columns; column += LANES) {
        vec ws[WIDTH];
        UNROLLED for (int j = 0; j < WIDTH; j++) ws[j] = load(w, min(first + j, w.rows - 1), column);
        UNROLLED for (int r = 0; r < height; r++) {
            vec one = load(floats((float *)x.data, x.rows, x.columns, x.stride), r, column);
            UNROLLED for (int j = 0; j < WIDTH; j++) sums[r * WIDTH + j] += one * ws[j];
        }
    }
}

INLINE void dots(Strip *s, int height, bool bf16) {
    const long whole = s->x.columns / LANES * LANES, step = s->x.stride, pace = s->pace;
    const float *x = (float *)s->x.data;
    const char *ahead = s->ahead;
    for (long first = 0; first < s->w.rows; first += WIDTH) {
        vec sums[HEIGHT * WIDTH];
        const char *w[WIDTH];
        UNROLLED for (int i = 0; i < HEIGHT * WIDTH; i++) sums[i] = splat(0);
        UNROLLED for (int j = 0; j < WIDTH; j++)
            w[j] = s->w.data + min(first + j, s->w.rows - 1) * s->w.stride * (bf16 ? 2 : 4);
        for (long c = 0; c < whole; c += LANES, ahead += pace) {
            vec ws[WIDTH];
            __builtin_prefetch(ahead, 0, 2);
            for (long line = 64; line < pace; line += 64) __builtin_prefetch(ahead + line, 0, 2);
            UNROLLED for (int j = 0; j < WIDTH; j++) ws[j] = bf16 ? widen(*(halves *)(w[j] + 2 * c)) : *at(w[j] + 4 * c);
            UNROLLED for (int r = 0; r < height; r++) {
                vec one = *at(x + r * step + c);
#if LANES == 16
                __asm__("" : "+v"(one));  // or it is loaded again for each product
#endif
                UNROLLED for (int j = 0; j < WIDTH; j++) sums[r * WIDTH + j] += one * ws[j];
            }
        }
        if (whole < s->x.columns) add_ragged(sums, s->x, s->w, first, whole, height);
        if (s->up.data) add_ragged(sums, s->narrow, s->up, first, 0, height);
        // Adding neighbours halves the vectors, until each lane holds the total of one of them.
        UNROLLED for (int round = 1; round <= __builtin_ctz(LANES); round++)
            UNROLLED for (int i = 0; i < HEIGHT * WIDTH / 2; i++)
                if (i << round < height * WIDTH)
                    sums[i] = SHUFFLE(sums[2 * i], sums[2 * i + 1], EVEN) + SHUFFLE(sums[2 * i], sums[2 * i + 1], ODD);
        UNROLLED for (int r = 0; r < height; r++) {
            const vec totals = sums[r * WIDTH / LANES];
            const int lane = r * WIDTH % LANES;
            *(quad *)((float *)s->out.data + r * s->out.stride + first) +=
                (quad){totals[lane], totals[lane + 1], totals[lane + 2], totals[lane + 3]};
        }
    }
    s->ahead = ahead;
}

// out += x w, with one weight in x for each row of w.
INLINE void blend(Strip *s, int height, bool bf16) {
    const float *x = (float *)s->x.data;
    for (long column = 0; column < s->w.columns; column += WIDTH * LANES) {
        Matrix w = part(s->w, 0, s->w.rows, column, s->w.columns - column);
        w.bf16 = bf16, w.index = 0;
        float *out = (float *)s->out.data + column;
        vec sums[HEIGHT * WIDTH];
        UNROLLED for (int i = 0; i < height * WIDTH; i++) sums[i] = *at(out + i / WIDTH * LARGEST_HEAD + i % WIDTH * LANES);
        for (long key = 0; key < w.rows; key++) {
            vec ws[WIDTH];
            UNROLLED for (int j = 0; j < WIDTH; j++) ws[j] = load(w, key, j * LANES);
            UNROLLED for (int i = 0; i < height * WIDTH; i++) sums[i] += x[i / WIDTH * KEYS + key] * ws[i % WIDTH];
        }
        UNROLLED for (int i = 0; i < height * WIDTH; i++) *at(out + i / WIDTH * LARGEST_HEAD + i % WIDTH * LANES) = sums[i];
    }
}

// A function for each format and height, so that the sums stay in registers.
typedef void Kernel(Strip *);
#define ONE(kernel, height, bf16) \
    static void kernel##height##bf16(Strip *s) { if (height <= HEIGHT) kernel(s, min(height, HEIGHT), bf16); }
#define SIX(make, kernel, bf16) \
    make(kernel, 1, bf16) make(kernel, 2, bf16) make(kernel, 3, bf16) \
    make(kernel, 4, bf16) make(kernel, 5, bf16) make(kernel, 6, bf16)
#define NAME(kernel, height, bf16) kernel##height##bf16,
#define KERNELS(kernel) \
    SIX(ONE, kernel, 0) SIX(ONE, kernel, 1) \
    static Kernel *const kernel##_of[2][6] = {{SIX(NAME, kernel, 0)}, {SIX(NAME, kernel, 1)}};
KERNELS(dots)
KERNELS(blend)

// out = (out, if `add`) + bias + scale * (x w' + narrow up'). x and narrow are fp32; bias and up may be left out.
void thin_product(Matrix out, Matrix x, Matrix w, Matrix bias, Matrix narrow, Matrix up, float scale, long add) {
    long width = min(BLOCK_COLUMNS, round_up(ceil_div(w.rows, omp_get_max_threads()), WIDTH));
    width = max(WIDTH, min(width, BLOCK_BYTES / (w.columns * element_size(w)) / WIDTH * WIDTH));
    long depth = round_up(ceil_div(w.columns, ceil_div(w.columns, DEPTH)), LANES);
    long height = ceil_div(x.rows, ceil_div(x.rows, BLOCK_ROWS));
#pragma omp parallel for schedule(static)
    for (long column = 0; column < w.rows; column += width) {
        float sums[BLOCK_ROWS * BLOCK_COLUMNS] __attribute__((aligned(64)));
        long columns = min(width, w.rows - column);
        Strip s = {.ahead = address(w, column + columns, 0)};
        s.pace = ceil_div(WIDTH * LANES * element_size(w), ceil_div(x.rows, HEIGHT));
        for (long top = 0; top < x.rows; top += height) {
            long rows = min(height, x.rows - top), tiles = ceil_div(rows, HEIGHT);
            memset(sums, 0, rows * BLOCK_COLUMNS * sizeof(float));
            for (long k = 0; k < w.columns; k += depth)
                for (long tile = 0; tile < tiles; tile++) {
                    long row = rows * tile / tiles, count = rows * (tile + 1) / tiles - row;
                    s.out = floats(sums + row * BLOCK_COLUMNS, count, columns, BLOCK_COLUMNS);
                    s.x = part(x, top + row, count, k, min(depth, w.columns - k));
                    s.w = part(w, column, columns, k, s.x.columns);
                    s.up = up.data && !k ? part(up, column, columns, 0, up.columns) : (Matrix){0};
                    if (s.up.data) s.narrow = part(narrow, top + row, count, 0, up.columns);
                    dots_of[w.bf16][count - 1](&s);
                }
            Matrix target = part(out, top, rows, column, columns);
            for (long r = 0; r < rows; r++)
                EACH_VECTOR(c, target) {
                    vec y = *at(sums + r * BLOCK_COLUMNS + c) * scale;
                    if (bias.data) y += load(part(bias, 0, 1, column, columns), 0, c);
                    store(target, r, c, add ? y + load(target, r, c) : y);
                }
        }
    }
}

// `Place` of inference/decoders/kv_cache.py.
typedef struct { int64_t token, position, prompt_start, prompt_length, own_start; } Place;

typedef struct {
    float queries[HEIGHT * LARGEST_HEAD], sums[HEIGHT * LARGEST_HEAD], scores[HEIGHT * KEYS], most[HEIGHT], total[HEIGHT];
} __attribute__((aligned(64))) Softmax;

static void attend_range(Softmax *m, long heads, Matrix keys, Matrix values, long start, long end, float softcap) {
    for (; start < end; start += KEYS) {
        long count = min(KEYS, end - start);
        Matrix scores = floats(m->scores, heads, count, KEYS);
        memset(m->scores, 0, heads * KEYS * sizeof(float));
        Strip s = {scores, floats(m->queries, heads, keys.columns, LARGEST_HEAD), part(keys, start, count, 0, keys.columns)};
        s.ahead = address(values, start, 0), s.pace = WIDTH * LANES * element_size(values);
        dots_of[keys.bf16][heads - 1](&s);
        for (long h = 0; h < heads; h++) {
            vec most = splat(m->most[h]), total = {0};
            EACH_VECTOR(c, scores) {
                vec *score = at(m->scores + h * KEYS + c);
                if (softcap) *score = softcap * (2 * sigmoid(*score * (2 / softcap)) - 1);
                most = larger(most, *score = where(inside(scores, c), *score, splat(-INFINITY)));
            }
            float peak = max_lanes(most), shrink = expf(m->most[h] - peak);
            EACH_VECTOR(c, scores) total += *at(m->scores + h * KEYS + c) = exponential(*at(m->scores + h * KEYS + c) - peak);
            EACH_VECTOR(c, values) *at(m->sums + h * LARGEST_HEAD + c) *= shrink;
            m->most[h] = peak, m->total[h] = m->total[h] * shrink + sum_lanes(total);
        }
        s.out.data = (char *)m->sums, s.x = scores, s.w = part(values, start, count, 0, values.columns);
        blend_of[values.bf16][heads - 1](&s);
    }
}

INLINE void copy_head(Matrix cache, long slot, Matrix x, long row, long head) {
    Matrix source = part(x, row, 1, head * cache.columns, cache.columns);
    EACH_VECTOR(c, source) store(cache, slot, c, load(source, 0, c));
}

// Stores each row's key and value, and attends to its prompt's and its own. The caches are [key heads * slots, size].
void decode_attention(Matrix out, Matrix query, Matrix key, Matrix value, Matrix keys, Matrix values, const Place *places,
                      Matrix sinks, float scale, float softcap, long window, long chunk) {
    long key_heads = key.columns / keys.columns, group = query.columns / key.columns, slots = keys.rows / key_heads;
    // Rows of one prompt are neighbours, so that a thread finds its keys in the cache.
#pragma omp parallel for schedule(dynamic, ceil_div(query.rows, 16))
    for (long task = 0; task < key_heads * query.rows; task++) {
        long head = task / query.rows, row = task % query.rows;
        Place p = places[row];
        long prompt = head * slots + p.prompt_start, own = head * slots + p.own_start - p.prompt_length;
        long first = max(window ? max(p.position - window + 1, 0) : 0, chunk ? p.position / chunk * chunk : 0);
        copy_head(keys, own + p.position, key, row, head);
        copy_head(values, own + p.position, value, row, head);
        for (long top = head * group; top < (head + 1) * group; top += HEIGHT) {
            long heads = min(HEIGHT, (head + 1) * group - top);
            Softmax m;
            for (long h = 0; h < heads; h++) {
                Matrix source = part(query, row, 1, (top + h) * keys.columns, keys.columns);
                EACH_VECTOR(c, source) *at(m.queries + h * LARGEST_HEAD + c) = load(source, 0, c) * scale;
                memset(m.sums + h * LARGEST_HEAD, 0, round_up(values.columns, WIDTH * LANES) * sizeof(float));
                m.most[h] = sinks.data ? load(sinks, 0, top + h)[0] : -INFINITY, m.total[h] = sinks.data != 0;
            }
            attend_range(&m, heads, keys, values, prompt + first, prompt + p.prompt_length, softcap);
            attend_range(&m, heads, keys, values, own + max(first, p.prompt_length), own + p.position + 1, softcap);
            for (long h = 0; h < heads; h++) {
                Matrix target = part(out, row, 1, (top + h) * values.columns, values.columns);
                EACH_VECTOR(c, target) store(target, 0, c, *at(m.sums + h * LARGEST_HEAD + c) / m.total[h]);
            }
        }
    }
}
