#include "attention.h"

typedef struct {
    float *keys, *values, *queries, *scores, *weights, *sums;
} Space;

static Space lay_out(const Problem *p, Arena *arena) {
    long size = padded(max(key_size(p), value_size(p))), keys = padded(p->longest);
    Space s;
    s.keys = take(arena, keys * size), s.values = take(arena, keys * size);
    s.queries = take(arena, QUERIES * size), s.sums = take(arena, QUERIES * size);
    s.scores = take(arena, QUERIES * KEYS), s.weights = take(arena, QUERIES * KEYS);
    return s;
}

void attention_forward_space(const Problem *p, long *count) {
    Arena arena = {0};
    lay_out(p, &arena);
    *count = arena.used;
}

// Turn a row of scores into weights relative to the largest logit so far. Returns the factor for earlier weights.
INLINE float weigh(const Problem *p, float *scores, long count, long from, long to, const uint8_t *kept, float *largest,
                   float *total) {
    float scale = p->scale, softcap = p->softcap;
    vec most = splat(*largest), sum = {0};
    for (long c = 0; c < count; c += LANES) {
        vec logit = *at(scores + c) = logits(*at(scores + c), scale, softcap, c, from, to);
        most = larger(logit, most);
    }
    float shift = max_lanes(most), earlier = exponential(splat(*largest - shift))[0];
    for (long c = 0; c < count; c += LANES) {
        vec weight = exponential(*at(scores + c) - shift);
        sum += weight;
        *at(scores + c) = kept ? weight * flags(kept + c) : weight;
    }
    *largest = shift;
    *total = *total * earlier + sum_lanes(sum);
    return earlier;
}

static void attend(const Problem *p, Space s, Queries q, Right keys, Right values) {
    bool pairs = uses_pairs(p);
    long size = padded(value_size(p));
    float largest[QUERIES], total[QUERIES];
    for (long r = 0; r < q.count; r++) largest[r] = p->sinks ? p->sinks[q.head] : -1e30f, total[r] = p->sinks ? 1 : 0;
    memset(s.sums, 0, q.count * size * sizeof(float));
    Left queries = left_operand(head_rows(p->query, key_size(p), q), false, pairs, s.queries);
    Queries next = following(p, q);

    EACH_KEY_BLOCK(first, p, q) {
        long count = min(KEYS, q.position + q.count - first);
        bool last = first + KEYS >= q.position + q.count;
        multiply(s.scores, KEYS, false, queries, right_part(keys, 0, first, count), pairs);
        for (long r = 0; r < q.count; r++) {
            if (last) {
                prefetch_rows(head_rows(p->query, key_size(p), next), r, 1);
                prefetch_rows(head_rows(p->out, value_size(p), q), r, 1);
            }
            long from = first_visible(p, q.position + r) - first, to = q.position + r - first;
            const uint8_t *kept = kept_row(p, q, r, first);
            float earlier = weigh(p, s.scores + r * KEYS, count, from, to, kept, largest + r, total + r);
            for (long c = 0; c < size; c += LANES) *at(s.sums + r * size + c) *= earlier;
        }
        Left weights = left_operand(floats(s.scores, q.count, count, KEYS), false, pairs, s.weights);
        multiply(s.sums, size, true, weights, right_part(values, first / per_word(pairs), 0, value_size(p)), pairs);
    }

    Matrix out = head_rows(p->out, value_size(p), q);
    for (long r = 0; r < q.count; r++) {
        float factor = (float)p->kept_scale / total[r];
        EACH_VECTOR(c, out) store(out, r, c, *at(s.sums + r * size + c) * factor);
        p->log_sums[q.head * p->query.rows + q.token + r] = largest[r] + logf(total[r]);
    }
}

void attention_forward(const Problem *p) {
    long group = p->heads / p->key_heads;
#pragma omp parallel for schedule(dynamic) num_threads(p->threads)
    for (long task = 0; task < p->key_heads * p->shares; task++) {
        long key_head = task / p->shares;
        Space s = lay_out(p, &(Arena){p->space + omp_get_thread_num() * p->space_step});
        for (long segment = 0, dealt = 0; segment < p->segments; dealt += block_count(p, segment++)) {
            long block = first_block(p, task % p->shares, dealt);
            if (block >= block_count(p, segment)) continue;
            Matrix key_rows = segment_rows(p, p->key, key_size(p), segment, key_head);
            Matrix value_rows = segment_rows(p, p->value, value_size(p), segment, key_head);
            Right keys = right_operand(key_rows, true, uses_pairs(p), s.keys);
            Right values = right_operand(value_rows, false, uses_pairs(p), s.values);
            for (; block < block_count(p, segment); block += p->shares)
                for (long head = key_head * group; head < (key_head + 1) * group; head++)
                    attend(p, s, query_block(p, segment, block, head), keys, values);
        }
    }
}
