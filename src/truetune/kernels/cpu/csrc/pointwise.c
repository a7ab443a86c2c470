// Chains of elementwise operations, each in one pass over memory.
#include "vectors.h"

// SiLU and the tanh form of GELU are both x * sigmoid(x * (linear + cubic * x * x)). `up` may be left out.
INLINE void activate_row(Matrix out, Matrix gate, Matrix up, float linear, float cubic) {
    EACH_VECTOR(c, gate) {
        vec x = load(gate, 0, c), y = x * sigmoid(x * (linear + cubic * x * x));
        store(out, 0, c, up.data ? y * load(up, 0, c) : y);
    }
}

void activate(Matrix out, Matrix gate, Matrix up, float linear, float cubic) {
    EACH_ROW(r, gate) activate_row(row_of(out, r), row_of(gate, r), row_of(up, r), linear, cubic);
}

// `grad` becomes the gradient of `gate`. `out` is formed again, since that is cheaper than keeping it.
INLINE void activate_row_backward(Matrix grad, Matrix grad_up, Matrix out, Matrix gate, Matrix up, float linear,
                                  float cubic) {
    EACH_VECTOR(c, gate) {
        vec x = load(gate, 0, c), g = load(grad, 0, c), s = sigmoid(x * (linear + cubic * x * x)), y = x * s;
        vec derivative = s + y * (1.0f - s) * (linear + 3 * cubic * x * x);
        vec factor = up.data ? load(up, 0, c) : splat(1);
        store(grad, 0, c, g * derivative * factor);
        if (up.data) store(grad_up, 0, c, g * y);
        store(out, 0, c, y * factor);
    }
}

void activate_backward(Matrix grad, Matrix grad_up, Matrix out, Matrix gate, Matrix up, float linear, float cubic) {
    EACH_ROW(r, gate)
        activate_row_backward(row_of(grad, r), row_of(grad_up, r), row_of(out, r), row_of(gate, r), row_of(up, r),
                              linear, cubic);
}

// x * cos + rotate_half(x) * sin for each head, or with `backward` the transpose of that map.
INLINE void rotate_row(Matrix out, Matrix x, Matrix cos, Matrix sin, bool backward) {
    long half = cos.columns / 2;
    for (long head = 0; head < x.columns; head += 2 * half) {
        Matrix low = part(x, 0, 1, head, half), high = part(x, 0, 1, head + half, half);
        Matrix low_out = part(out, 0, 1, head, half), high_out = part(out, 0, 1, head + half, half);
        EACH_VECTOR(c, low) {
            vec a = load(low, 0, c), b = load(high, 0, c), sin_a = load(sin, 0, c), sin_b = load(sin, 0, half + c);
            store(low_out, 0, c, a * load(cos, 0, c) + b * (backward ? sin_b : -sin_a));
            store(high_out, 0, c, b * load(cos, 0, half + c) + a * (backward ? -sin_a : sin_b));
        }
    }
}

void rotate(Matrix out, Matrix x, Matrix cos, Matrix sin, long backward) {
    EACH_ROW(r, x) rotate_row(row_of(out, r), row_of(x, r), row_of(cos, r), row_of(sin, r), backward);
}

// Two 4-bit codes a byte, the high one first; a scale for each `block` elements. Rows hold whole blocks.
void dequantize(Matrix out, const uint8_t *codes, Matrix scales, Matrix levels, long block) {
    const float *level = (float *)levels.data, *scale = (float *)scales.data;
    EACH_ROW(r, out) for (long first = 0; first < out.columns; first += block) {
        long place = r * out.columns + first;
        float factor = scale[place / block];
        for (long c = 0; c < block; c += LANES) {
            const uint8_t *bytes = codes + (place + c) / 2;
            vec values;
#if LANES == 16
            __m128i eight = _mm_loadl_epi64((const __m128i *)bytes);
            ivec code = (ivec)_mm512_cvtepu8_epi32(_mm_unpacklo_epi8(eight, eight)) >> (~lane_numbers() & 1) * 4;
            values = _mm512_permutexvar_ps((__m512i)code, *at(level));
#else
            UNROLLED for (int i = 0; i < LANES; i++) values[i] = level[bytes[i / 2] >> (i % 2 ? 0 : 4) & 15];
#endif
            store(out, r, first + c, values * factor);
        }
    }
}

// Row r keeps the elements for which `kept`, read from offsets[r], is set. `kept` may be read past the row's end.
void drop(Matrix out, Matrix x, const uint8_t *kept, const int64_t *offsets, float scale) {
    EACH_ROW(r, x) EACH_VECTOR(c, x) store(out, r, c, load(x, r, c) * flags(kept + offsets[r] + c) * scale);
}
