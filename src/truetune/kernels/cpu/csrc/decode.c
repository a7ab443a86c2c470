// One token of each of a few sequences. Too few rows share a weight to repay laying it out, so it is read in place, as
// dot products, while the next block of it is fetched. A result has the same bits whatever the other rows are.
#include "vectors.h"

#define HEIGHT (LANES == 16 ? 6 : 3)  // rows of a register tile
#define WIDTH 4                       // its columns: dot products, or vectors of values
#define BLOCK_ROWS 72
#define BLOCK_COLUMNS 32
#define BLOCK_BYTES (128 << 10)  // of the weight; two blocks and the input stay in the second-level cache
#define DEPTH 640                // a tile's rows stay in the first-level cache
#define HEADS (LANES == 16 ? 4 : 2)  // queries that read a key together
#define KEYS 128
#define LARGEST_HEAD 512

#define EVEN(lane) 2 * lane
#define ODD(lane) 2 * lane + 1
typedef float quad __attribute__((vector_size(4 * WIDTH), aligned(4)));

// out += x w' + narrow up'. x and narrow are fp32, and rows of out have room for a whole number of tiles.
typedef struct {
    Matrix out;
    union { struct { Matrix x, w, narrow, up; }; Matrix terms[2][2]; };
    const char *ahead;  // what to fetch, `pace` bytes for each vector of depth
    long pace;
} Strip;

#define ADD_PRODUCTS(load_w, load_x) \
    do { \
        vec xs[HEIGHT]; \
        UNROLLED for (int r = 0; r < height; r++) xs[r] = in_register(load_x); \
        UNROLLED for (int j = 0; j < WIDTH; j++) { \
            vec one = in_register(load_w); \
            UNROLLED for (int r = 0; r < height; r++) sums[r * WIDTH + j] += xs[r] * one; \
        } \
    } while (0)

// Or the compiler loads it again for each product.
INLINE vec in_register(vec v) {
#if LANES >= 8
    __asm__("" : "+v"(v));
#endif
    return v;
}

INLINE const char *fetch(const char *ahead, long pace) {
    __builtin_prefetch(ahead, 0, 2);
    if (pace > 64) __builtin_prefetch(ahead + 64, 0, 2);
    if (pace > 128) __builtin_prefetch(ahead + 128, 0, 2), __builtin_prefetch(ahead + 192, 0, 2);
    return ahead + pace;
}

// Lanes past `count` are zero.
INLINE vec load_some(const char *source, long count, bool bf16) {
    vec v = load_bytes(source, min(count, LANES) * (bf16 ? 2 : 4));
    return bf16 ? widen(*(halves *)&v) : v;
}

INLINE void dots(Strip *s, int height) {
    const long pace = s->pace;
    const char *ahead = s->ahead;
    for (long first = 0; first < s->w.rows; first += WIDTH) {
        vec sums[HEIGHT * WIDTH];
        UNROLLED for (int i = 0; i < HEIGHT * WIDTH; i++) sums[i] = splat(0);
        for (int term = 0; term < 2 && s->terms[term][1].data; term++) {
            const Matrix *left = s->terms[term], *right = left + 1;
            const long depth = left->columns, whole = depth / LANES * LANES, step = left->stride, size = element_size(*right);
            const float *x = (float *)left->data;
            const char *w[WIDTH];
            UNROLLED for (int j = 0; j < WIDTH; j++) w[j] = right->data + min(first + j, right->rows - 1) * right->stride * size;
            if (right->bf16)
                for (long c = 0; c < whole; c += LANES, ahead = fetch(ahead, pace))
                    ADD_PRODUCTS(widen(*(halves *)(w[j] + 2 * c)), *at(x + r * step + c));
            else
                for (long c = 0; c < whole; c += LANES, ahead = fetch(ahead, pace))
                    ADD_PRODUCTS(*at(w[j] + 4 * c), *at(x + r * step + c));
            if (whole < depth)
                ADD_PRODUCTS(load_some(w[j] + whole * size, depth - whole, size == 2),
                             load_some((char *)(x + r * step + whole), depth - whole, false));
        }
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
INLINE void blend(Strip *s, int height) {
    const float *x = (float *)s->x.data;
    for (long column = 0; column < s->w.columns; column += WIDTH * LANES) {
        Matrix w = part(s->w, 0, s->w.rows, column, s->w.columns - column);
        w.index = 0;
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

// A function for each height, so that the sums stay in registers.
typedef void Kernel(Strip *);
#define OF_HEIGHT(kernel, height) static void kernel##height(Strip *s) { if (height <= HEIGHT) kernel(s, min(height, HEIGHT)); }
OF_HEIGHT(dots, 1) OF_HEIGHT(dots, 2) OF_HEIGHT(dots, 3) OF_HEIGHT(dots, 4) OF_HEIGHT(dots, 5) OF_HEIGHT(dots, 6)
OF_HEIGHT(blend, 1) OF_HEIGHT(blend, 2) OF_HEIGHT(blend, 3) OF_HEIGHT(blend, 4)
static Kernel *const dots_of[] = {dots1, dots2, dots3, dots4, dots5, dots6};
static Kernel *const blend_of[] = {blend1, blend2, blend3, blend4};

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
                    dots_of[count - 1](&s);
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
        Strip s = {.out = scores, .x = floats(m->queries, heads, keys.columns, LARGEST_HEAD)};
        s.w = part(keys, start, count, 0, keys.columns);
        s.ahead = address(values, start, 0), s.pace = WIDTH * LANES * element_size(values);
        dots_of[heads - 1](&s);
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
        blend_of[heads - 1](&s);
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
        for (long top = head * group; top < (head + 1) * group; top += HEADS) {
            long heads = min(HEADS, (head + 1) * group - top);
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
