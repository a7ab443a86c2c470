// Vectors of the widest kind that this CPU has, and matrices of fp32 or bf16 to load them from.
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define EACH_LANE(f) \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(__AVX2__)
#define LANES 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define LANES 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define SHUFFLE(a, b, pick) __builtin_shuffle(a, b, (ivec){EACH_LANE(pick)})

typedef float vec __attribute__((vector_size(4 * LANES), aligned(2)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2)));

int omp_get_max_threads(void);
int omp_get_thread_num(void);

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }
INLINE long round_up(long a, long b) { return ceil_div(a, b) * b; }

#define SAME(lane) lane
INLINE ivec lane_numbers(void) { return (ivec){EACH_LANE(SAME)}; }
INLINE vec splat(float x) { return x - (vec){0}; }
#define at(address) ((vec *)(address))
INLINE vec where(ivec mask, vec yes, vec no) { return (vec)(((ivec)yes & mask) | ((ivec)no & ~mask)); }

// `b` where either is NaN.
INLINE vec larger(vec a, vec b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#else
    return where(a > b, a, b);
#endif
}

INLINE float sum_lanes(vec v) {
#if LANES == 16
    return _mm512_reduce_add_ps(v);
#else
    float sum = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) sum += v[lane];
    return sum;
#endif
}

INLINE float max_lanes(vec v) {
#if LANES == 16
    return _mm512_reduce_max_ps(v);
#else
    float most = v[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) most = v[lane] > most ? v[lane] : most;
    return most;
#endif
}

// For x up to 88. Right to about 2e-7, exactly 1 at 0, and exactly 0 below -87.7. NaN stays NaN.
INLINE vec exponential(vec x) {
    const float rounder = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the lowest bits
    x = larger(splat(-88.0f), x);
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = (((r * 8.2892906e-3f + 4.1897822e-2f) * r + 0.16667652f) * r + 0.49999151f) * r + 0.9999997f;
    return (series * r + 1.0f) * (vec)((uvec)shifted << 23);
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exponential(-larger(splat(-88.0f), x))); }

INLINE vec widen(halves h) {
#if LANES == 16
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)h), 16);
#else
    return (vec)(__builtin_convertvector(h, uvec) << 16);
#endif
}

// LANES bytes that are 0 or 1.
INLINE vec flags(const uint8_t *bytes) {
#if LANES == 16
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)bytes)));
#else
    typedef uint8_t narrowest __attribute__((vector_size(LANES), aligned(1)));
    return __builtin_convertvector(__builtin_convertvector(*(narrowest *)bytes, ivec), vec);
#endif
}

// To the nearest bf16, ties to even.
INLINE halves narrow(vec v) {
#if defined(__AVX512BF16__)
    return (halves)_mm512_cvtneps_pbh(v);
#else
    uvec bits = (uvec)v, rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    return __builtin_convertvector((uvec)where(v == v, (vec)rounded, splat(NAN)) >> 16, halves);
#endif
}

// Rows are contiguous, `stride` elements apart. `data` is null for an argument that was left out.
typedef struct {
    char *data;
    long rows, columns, stride;
    long bf16;
    long transposed;       // for products: the operand is the transpose of what is described here
    const int64_t *index;  // if not null, row r is stored at index[r]
} Matrix;

INLINE long element_size(Matrix m) { return m.bf16 ? 2 : 4; }

INLINE char *address(Matrix m, long row, long column) {
    return m.data + (m.index ? m.index[row] : row) * m.stride * element_size(m) + column * element_size(m);
}

INLINE Matrix floats(float *data, long rows, long columns, long stride) {
    return (Matrix){.data = (char *)data, .rows = rows, .columns = columns, .stride = stride};
}

INLINE Matrix part(Matrix m, long row, long rows, long column, long columns) {
    m.data += ((m.index ? 0 : row * m.stride) + column) * element_size(m);
    if (m.index) m.index += row;
    m.rows = rows, m.columns = columns;
    return m;
}

// Row r as a matrix of its own. A thread's copy stays in registers; a shared one is read again after every store.
INLINE Matrix row_of(Matrix m, long r) {
    char *data = m.data ? address(m, r, 0) : 0;
    return (Matrix){.data = data, .rows = 1, .columns = m.columns, .bf16 = m.bf16};
}

// The first `bytes` bytes at `source`, then zeros.
INLINE vec load_bytes(const char *source, long bytes) {
#if defined(__AVX512BW__)
    return (vec)_mm512_maskz_loadu_epi8(bytes > 0 ? ~0ull >> (64 - bytes) : 0, source);
#else
    vec v = {0};
    if (bytes > 0) memcpy(&v, source, bytes);
    return v;
#endif
}

INLINE void store_bytes(char *target, long bytes, vec v) {
#if defined(__AVX512BW__)
    _mm512_mask_storeu_epi8(target, ~0ull >> (64 - bytes), (__m512i)v);
#else
    memcpy(target, &v, bytes);
#endif
}

// Lanes past the end of the row are zero.
INLINE vec load(Matrix m, long row, long column) {
    const char *source = address(m, row, column);
    long count = m.columns - column;
    if (__builtin_expect(count >= LANES, 1)) return m.bf16 ? widen(*(halves *)source) : *(vec *)source;
    vec tail = load_bytes(source, count * element_size(m));
    return m.bf16 ? widen(*(halves *)&tail) : tail;
}

// Lanes past the end of the row are not written.
INLINE void store(Matrix m, long row, long column, vec v) {
    char *target = address(m, row, column);
    long count = m.columns - column;
    if (__builtin_expect(count < LANES, 0)) {
        vec tail = v;
        if (m.bf16) *(halves *)&tail = narrow(v);
        store_bytes(target, count * element_size(m), tail);
    } else if (m.bf16) {
        *(halves *)target = narrow(v);
    } else {
        *(vec *)target = v;
    }
}

INLINE ivec inside(Matrix m, long column) { return lane_numbers() < (int32_t)(m.columns - column); }

#define EACH_VECTOR(column, m) for (long column = 0; column < (m).columns; column += LANES)
#define EACH_ROW(row, m) \
    _Pragma("omp parallel for schedule(static)") for (long row = 0; row < (m).rows; row++)

// Blocks are read in short runs, which the hardware's own prefetcher finds too late.
INLINE void prefetch_rows(Matrix m, long first, long count) {
    for (long row = first; row < min(first + count, m.rows); row++)
        for (const char *line = address(m, row, 0), *end = address(m, row, m.columns); line < end; line += 64)
            __builtin_prefetch(line, 0, 2);
}
