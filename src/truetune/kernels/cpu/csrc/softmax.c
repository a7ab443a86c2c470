// From a row of raw logits to its target's log-probability, and that value's derivative by the logits.
#include "vectors.h"

// Scaled and capped, and minus infinity past the end of the row.
INLINE vec shaped(Matrix row, long column, float scale, float cap) {
    vec x = load(row, 0, column) * scale;
    if (cap) x = cap * (2.0f * sigmoid(x * (2.0f / cap)) - 1.0f);
    return column + LANES <= row.columns ? x : where(inside(row, column), x, splat(-INFINITY));
}

// With `wants_grad`, the derivative replaces the logits.
void pick_targets(Matrix log_probs, Matrix logits, const int64_t *targets, float scale, float cap, long wants_grad) {
    EACH_ROW(r, logits) {
        Matrix row = part(logits, r, 1, 0, logits.columns);
        vec most = splat(-INFINITY), sum = {0};
        EACH_VECTOR(c, row) most = larger(shaped(row, c, scale, cap), most);
        float shift = max_lanes(most);
        EACH_VECTOR(c, row) sum += exponential(shaped(row, c, scale, cap) - shift);
        float log_total = logf(sum_lanes(sum)), inverse = 1.0f / sum_lanes(sum);
        long lane = targets[r] % LANES, place = targets[r] - lane;
        ((float *)log_probs.data)[r] = shaped(row, place, scale, cap)[lane] - shift - log_total;
        if (wants_grad) EACH_VECTOR(c, row) {
            vec x = shaped(row, c, scale, cap), logit_grad = exponential(x - shift) * -inverse;
            if (c == place) logit_grad += where(lane_numbers() == (int32_t)lane, splat(1), splat(0));
            if (cap) logit_grad *= 1.0f - x * x * (1.0f / (cap * cap));
            store(row, 0, c, logit_grad * scale);
        }
    }
}
