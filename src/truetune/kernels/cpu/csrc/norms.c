// RMS norm, and with `centred` layer norm. `statistics` is [rows, 2]: the mean, and one over the deviation.
#include "vectors.h"

INLINE vec less_mean(Matrix x, long row, long column, float mean) {
    return where(inside(x, column), load(x, row, column) - mean, splat(0));
}

void norm(Matrix out, Matrix statistics, Matrix x, Matrix weight, Matrix bias, float epsilon, long centred) {
    EACH_ROW(r, x) {
        vec sum = {0}, squares = {0};
        if (centred) EACH_VECTOR(c, x) sum += load(x, r, c);
        float mean = sum_lanes(sum) / x.columns;
        EACH_VECTOR(c, x) squares += less_mean(x, r, c, mean) * less_mean(x, r, c, mean);
        float inverse = 1.0f / sqrtf(sum_lanes(squares) / x.columns + epsilon);
        EACH_VECTOR(c, x) {
            vec y = (load(x, r, c) - mean) * inverse * load(weight, 0, c);
            store(out, r, c, bias.data ? y + load(bias, 0, c) : y);
        }
        float *saved = (float *)address(statistics, r, 0);
        saved[0] = mean, saved[1] = inverse;
    }
}

// The rows are cut into `weight_sums.rows` runs. Each adds to its own zeroed row of `weight_sums` and `bias_sums`,
// unless those have no data.
void norm_backward(Matrix grad_x, Matrix weight_sums, Matrix bias_sums, Matrix grad, Matrix statistics, Matrix x,
                   Matrix weight, long centred, long runs) {
#pragma omp parallel for schedule(static)
    for (long run = 0; run < runs; run++)
        for (long r = x.rows * run / runs; r < x.rows * (run + 1) / runs; r++) {
            const float *saved = (float *)address(statistics, r, 0), mean = saved[0], inverse = saved[1];
            vec along = {0}, sum = {0};
            EACH_VECTOR(c, x) {
                vec unit = (load(x, r, c) - mean) * inverse, g = load(grad, r, c), weighted = g * load(weight, 0, c);
                along += weighted * unit, sum += weighted;
                if (weight_sums.data) store(weight_sums, run, c, load(weight_sums, run, c) + g * unit);
                if (bias_sums.data) store(bias_sums, run, c, load(bias_sums, run, c) + g);
            }
            float mean_along = sum_lanes(along) / x.columns, mean_grad = centred ? sum_lanes(sum) / x.columns : 0;
            EACH_VECTOR(c, x) {
                vec unit = (load(x, r, c) - mean) * inverse;
                store(grad_x, r, c, (load(grad, r, c) * load(weight, 0, c) - mean_grad - unit * mean_along) * inverse);
            }
        }
}
