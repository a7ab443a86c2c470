// What attention's two passes share. Scores exist for one block of queries and keys at a time, so memory is linear.
#pragma once
#include "tiles.h"

#define QUERIES GROUP
#define KEYS (8 * GROUP)  // a multiple of PANEL

// `_Problem` in attention.py. Tensors are [tokens, heads * size]; what there is for each query is [heads, tokens].
typedef struct {
    Matrix query, key, value, out;
    long heads, key_heads;
    long segments;
    const int64_t *query_starts, *key_starts, *key_index;
    long longest;        // the most keys that a segment has
    long window, chunk;  // 0 for none
    double scale, softcap, kept_scale;
    const uint8_t *kept;          // dropout's pool, or null
    const int64_t *kept_offsets;  // where each query reads the pool
    const float *sinks;           // a logit for each head, or null
    float *log_sums;
    long shares;  // each key head's blocks of queries are dealt out to so many tasks
    float *space;
    long space_step, threads;
} Problem;

// Queries of one head and one segment. Keys are numbered by their position in the segment.
typedef struct {
    long head, token, position, count;
} Queries;

// Hands out a thread's working memory. With a null start it only measures.
typedef struct {
    float *start;
    long used;
} Arena;

INLINE float *take(Arena *arena, long count) {
    float *taken = arena->start ? arena->start + arena->used : 0;
    arena->used += round_up(count, PANEL);
    return taken;
}

INLINE long key_size(const Problem *p) { return p->key.columns / p->key_heads; }
INLINE long value_size(const Problem *p) { return p->value.columns / p->key_heads; }
INLINE long padded(long size) { return round_up(size, PANEL); }
INLINE bool uses_pairs(const Problem *p) { return HAS_PAIRS && p->query.bf16; }

INLINE Matrix head_rows(Matrix m, long size, Queries q) { return part(m, q.token, q.count, q.head * size, size); }

INLINE Matrix segment_rows(const Problem *p, Matrix m, long size, long segment, long key_head) {
    m.index = p->key_index;
    return part(m, p->key_starts[segment], p->key_starts[segment + 1] - p->key_starts[segment], key_head * size, size);
}

INLINE long block_count(const Problem *p, long segment) {
    return ceil_div(p->query_starts[segment + 1] - p->query_starts[segment], QUERIES);
}

// The first block of this segment that falls to `share`, when `dealt` blocks went before.
INLINE long first_block(const Problem *p, long share, long dealt) {
    return (share + p->shares - dealt % p->shares) % p->shares;
}

INLINE Queries query_block(const Problem *p, long segment, long block, long head) {
    long token = p->query_starts[segment] + block * QUERIES, left = p->query_starts[segment + 1] - token;
    return (Queries){head, token, p->key_starts[segment + 1] - p->key_starts[segment] - left, min(left, QUERIES)};
}

// The queries that a task takes up after `q`, if the segment goes on.
INLINE Queries following(const Problem *p, Queries q) {
    long group = p->heads / p->key_heads;
    if (++q.head % group) return q;
    q.head -= group, q.token += p->shares * QUERIES, q.count = min(QUERIES, p->query.rows - q.token);
    return q;
}

INLINE long first_visible(const Problem *p, long position) {
    return max(p->window ? position - p->window + 1 : 0, p->chunk ? position - position % p->chunk : 0);
}

// Blocks of keys start at fixed positions, so that a query's result does not depend on its neighbours.
#define EACH_KEY_BLOCK(first, p, q) \
    for (long first = first_visible(p, (q).position) / KEYS * KEYS; first < (q).position + (q).count; first += KEYS)

// Scaled and capped scores of the keys from `column`; minus infinity outside [from, to].
INLINE vec logits(vec scores, float scale, float softcap, long column, long from, long to) {
    scores *= scale;
    if (softcap) scores = softcap * (2.0f * sigmoid(scores * (2.0f / softcap)) - 1.0f);
    if (column >= from && column + LANES - 1 <= to) return scores;
    ivec keys = lane_numbers() + (int32_t)column;
    return where((keys >= (int32_t)from) & (keys <= (int32_t)to), scores, splat(-INFINITY));
}

INLINE const uint8_t *kept_row(const Problem *p, Queries q, long row, long first_key) {
    return p->kept ? p->kept + p->kept_offsets[q.head * p->query.rows + q.token + row] + first_key : 0;
}
