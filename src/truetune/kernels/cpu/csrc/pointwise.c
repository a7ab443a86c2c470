// Chains of elementwise operations, each in one pass over memory.
#include "vectors.h"

// SiLU and the tanh form of GELU are both x * sigmoid(x * (linear + cubic * x * x)). `up` may be left out.
void activate(Matrix out, Matrix gate, Matrix up, float linear, float cubic) {
    EACH_ROW(r, gate) EACH_VECTOR(c, gate) {
        vec x = load(gate, r, c), y = x * sigmoid(x * (linear + cubic * x * x));
        store(out, r, c, up.data ? y * load(up, r, c) : y);
    }
}

// `grad` becomes the gradient of `gate`. `out` is formed again, since that is cheaper than keeping it.
void activate_backward(Matrix grad, Matrix grad_up, Matrix out, Matrix gate, Matrix up, float linear, float cubic) {
    EACH_ROW(r, gate) EACH_VECTOR(c, gate) {
        vec x = load(gate, r, c), g = load(grad, r, c), s = sigmoid(x * (linear + cubic * x * x)), y = x * s;
        vec derivative = s + y * (1.0f - s) * (linear + 3 * cubic * x * x);
        vec factor = up.data ? load(up, r, c) : splat(1);
        store(grad, r, c, g * derivative * factor);
        if (up.data) store(grad_up, r, c, g * y);
        store(out, r, c, y * factor);
    }
}

// x * cos + rotate_half(x) * sin for each head, or with `backward` the transpose of that map.
void rotate(Matrix out, Matrix x, Matrix cos, Matrix sin, long backward) {
    long half = cos.columns / 2;
    EACH_ROW(r, x) for (long head = 0; head < x.columns; head += 2 * half) {
        Matrix low = part(x, r, 1, head, half), high = part(x, r, 1, head + half, half);
        Matrix low_out = part(out, r, 1, head, half), high_out = part(out, r, 1, head + half, half);
        EACH_VECTOR(c, low) {
            vec a = load(low, 0, c), b = load(high, 0, c), sin_a = load(sin, r, c), sin_b = load(sin, r, half + c);
            store(low_out, 0, c, a * load(cos, r, c) + b * (backward ? sin_b : -sin_a));
            store(high_out, 0, c, b * load(cos, r, half + c) + a * (backward ? -sin_a : sin_b));
        }
    }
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
