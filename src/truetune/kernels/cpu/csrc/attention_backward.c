// Scores are formed again from the saved log-sums. Each task sums its own key and value gradients, and those are
// added in a fixed order, so the result does not depend on which thread ran first.
#include "attention.h"

typedef struct {
    Matrix out, query, key, value;
    float *sinks;  // each query's share of its sink's gradient
    float *sums;   // [shares, tokens, key columns + value columns], zeroed
} Gradients;

typedef struct {
    float *keys_across, *keys_down, *values_across, *key_sums, *value_sums;  // for a segment
    float *queries_left, *queries_right, *grads_left, *grads_right, *query_sums;  // for a block of queries
    float *weights, *grads, *packed;  // for a block of queries and keys
} Space;

typedef struct {
    Right keys_across, keys_down, values_across;
} Keys;

static Space lay_out(const Problem *p, Arena *arena) {
    long size = padded(max(key_size(p), value_size(p))), keys = padded(p->longest) * size, queries = QUERIES * size;
    Space s;
    s.keys_across = take(arena, keys), s.keys_down = take(arena, keys), s.values_across = take(arena, keys);
    s.key_sums = take(arena, keys), s.value_sums = take(arena, keys);
    s.queries_left = take(arena, queries), s.queries_right = take(arena, queries), s.query_sums = take(arena, queries);
    s.grads_left = take(arena, queries), s.grads_right = take(arena, queries);
    s.weights = take(arena, QUERIES * KEYS), s.grads = take(arena, QUERIES * KEYS);
    s.packed = take(arena, QUERIES * KEYS);
    return s;
}

void attention_backward_space(const Problem *p, long *count) {
    Arena arena = {0};
    lay_out(p, &arena);
    *count = arena.used;
}

// In: a row of scores, and the gradients of its weights. Out: the weights, and the gradients of the scores.
INLINE void differentiate(const Problem *p, float *weights, float *grads, long count, long from, long to,
                          const uint8_t *kept, float log_sum, float mean_grad) {
    float scale = p->scale, softcap = p->softcap, kept_scale = p->kept_scale;
    for (long c = 0; c < count; c += LANES) {
        vec logit = logits(*at(weights + c), scale, softcap, c, from, to);
        vec weight = exponential(logit - log_sum), used = kept ? weight * flags(kept + c) * kept_scale : weight;
        vec grad = (used * *at(grads + c) - weight * mean_grad) * scale;
        if (softcap) {
            vec tanh = larger(splat(-1), logit * (1.0f / softcap));
            grad *= 1.0f - tanh * tanh;
        }
        *at(weights + c) = used, *at(grads + c) = grad;
    }
}

INLINE void prefetch_row(const Problem *p, const Gradients *g, Queries q, long row) {
    prefetch_rows(head_rows(p->query, key_size(p), q), row, 1);
    prefetch_rows(head_rows(g->query, key_size(p), q), row, 1);
    prefetch_rows(head_rows(p->out, value_size(p), q), row, 1);
    prefetch_rows(head_rows(g->out, value_size(p), q), row, 1);
}

static void attend_backward(const Problem *p, const Gradients *g, Space s, Queries q, Keys keys) {
    bool pairs = uses_pairs(p);
    long key_step = padded(key_size(p)), value_step = padded(value_size(p)), place = q.head * p->query.rows + q.token;
    Matrix query = head_rows(p->query, key_size(p), q), out = head_rows(p->out, value_size(p), q);
    Matrix grad = head_rows(g->out, value_size(p), q), grad_query = head_rows(g->query, key_size(p), q);
    Left queries_left = left_operand(query, false, pairs, s.queries_left);
    Left grads_left = left_operand(grad, false, pairs, s.grads_left);
    Right queries_right = right_operand(query, false, pairs, s.queries_right);
    Right grads_right = right_operand(grad, false, pairs, s.grads_right);
    float mean_grads[QUERIES];
    for (long r = 0; r < q.count; r++) {
        vec sum = {0};
        EACH_VECTOR(c, out) sum += load(out, r, c) * load(grad, r, c);
        mean_grads[r] = sum_lanes(sum);
        if (p->sinks) g->sinks[place + r] = -expf(p->sinks[q.head] - p->log_sums[place + r]) * mean_grads[r];
    }

    bool started = false;
    EACH_KEY_BLOCK(first, p, q) {
        long count = min(KEYS, q.position + q.count - first);
        multiply(s.weights, KEYS, false, queries_left, right_part(keys.keys_across, 0, first, count), pairs);
        multiply(s.grads, KEYS, false, grads_left, right_part(keys.values_across, 0, first, count), pairs);
        for (long r = 0; r < q.count; r++) {
            if (!started) prefetch_row(p, g, following(p, q), r);
            differentiate(p, s.weights + r * KEYS, s.grads + r * KEYS, count, first_visible(p, q.position + r) - first,
                          q.position + r - first, kept_row(p, q, r, first), p->log_sums[place + r], mean_grads[r]);
        }
        Matrix weights = floats(s.weights, q.count, count, KEYS), grads = floats(s.grads, q.count, count, KEYS);
        Right keys_down = right_part(keys.keys_down, first / per_word(pairs), 0, key_size(p));
        multiply(s.query_sums, key_step, started, left_operand(grads, false, pairs, s.packed), keys_down, pairs);
        float *key_sums = s.key_sums + first * key_step, *value_sums = s.value_sums + first * value_step;
        multiply(key_sums, key_step, true, left_operand(grads, true, pairs, s.packed), queries_right, pairs);
        multiply(value_sums, value_step, true, left_operand(weights, true, pairs, s.packed), grads_right, pairs);
        started = true;
    }
    for (long r = 0; r < q.count; r++)
        EACH_VECTOR(c, grad_query) store(grad_query, r, c, *at(s.query_sums + r * key_step + c));
}

INLINE Matrix share_sums(const Problem *p, const Gradients *g, long share, bool of_values) {
    long tokens = p->key.rows, width = p->key.columns + p->value.columns;
    float *sums = g->sums + share * tokens * width;
    if (of_values) return floats(sums + p->key.columns, tokens, p->value.columns, width);
    return floats(sums, tokens, p->key.columns, width);
}

static void add_rows(Matrix to, const float *from) {
    for (long r = 0; r < to.rows; r++)
        EACH_VECTOR(c, to) store(to, r, c, load(to, r, c) + *at(from + r * padded(to.columns) + c));
}

static void segment_backward(const Problem *p, const Gradients *g, Space s, long segment, long key_head, long share,
                             long block) {
    bool pairs = uses_pairs(p);
    long group = p->heads / p->key_heads;
    Matrix key = segment_rows(p, p->key, key_size(p), segment, key_head);
    Matrix value = segment_rows(p, p->value, value_size(p), segment, key_head);
    Keys keys = {right_operand(key, true, pairs, s.keys_across), right_operand(key, false, pairs, s.keys_down),
                 right_operand(value, true, pairs, s.values_across)};
    memset(s.key_sums, 0, key.rows * padded(key.columns) * sizeof(float));
    memset(s.value_sums, 0, value.rows * padded(value.columns) * sizeof(float));
    for (; block < block_count(p, segment); block += p->shares)
        for (long head = key_head * group; head < (key_head + 1) * group; head++)
            attend_backward(p, g, s, query_block(p, segment, block, head), keys);
    add_rows(segment_rows(p, share_sums(p, g, share, false), key_size(p), segment, key_head), s.key_sums);
    add_rows(segment_rows(p, share_sums(p, g, share, true), value_size(p), segment, key_head), s.value_sums);
}

static void add_shares(const Problem *p, const Gradients *g, Matrix to, long token, bool of_values) {
    EACH_VECTOR(c, to) {
        vec sum = {0};
        for (long share = 0; share < p->shares; share++) sum += load(share_sums(p, g, share, of_values), token, c);
        store(to, token, c, sum);
    }
}

void attention_backward(const Problem *p, const Gradients *g) {
#pragma omp parallel for schedule(dynamic) num_threads(p->threads)
    for (long task = 0; task < p->key_heads * p->shares; task++) {
        Space s = lay_out(p, &(Arena){p->space + omp_get_thread_num() * p->space_step});
        for (long segment = 0, dealt = 0; segment < p->segments; dealt += block_count(p, segment++)) {
            long share = task % p->shares, block = first_block(p, share, dealt);
            if (block < block_count(p, segment)) segment_backward(p, g, s, segment, task / p->shares, share, block);
        }
    }
#pragma omp parallel for
    for (long token = 0; token < p->key.rows; token++) {
        add_shares(p, g, g->key, token, false);
        add_shares(p, g, g->value, token, true);
    }
}
