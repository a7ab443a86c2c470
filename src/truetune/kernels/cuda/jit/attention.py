# mypy: ignore-errors
"""Attention over a packed tree, a block of queries by a block of keys, with a running softmax.

Tensors are `[tokens, heads, size]`. The tables of `indexing.BlockPlan`, `log_sums`, `mean_grads` and `offsets` are
padded to whole blocks. `pool` and `offsets` are those of `AttentionDropout`, or None.
"""

import triton
import triton.language as tl

from truetune.kernels.cuda.jit.pointwise import tanh


@triton.jit
def _tile(tensor, tokens, head, count, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    places = tensor + (tokens[:, None].to(tl.int64) * HEADS + head) * SIZE + columns
    return places, (tokens[:, None] < count) & (columns < SIZE)


@triton.jit
def _load(tensor, tokens, head, count, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    places, inside = _tile(tensor, tokens, head, count, HEADS, SIZE, PADDED)
    return tl.load(places, inside, 0.0)


@triton.jit
def _logits(products, at, to, until, positions, scale, window, chunk, CAP: tl.constexpr):
    """The logits of queries `at` and keys `to`, and their derivative by the products. Either may be the rows."""
    logits = products * scale
    derivative = scale
    if CAP is not None:
        bent = tanh(logits / CAP)
        logits, derivative = CAP * bent, scale * (1.0 - bent * bent)
    own, other = tl.load(positions + at), tl.load(positions + to)
    earliest = tl.maximum(own - window + 1, own // chunk * chunk)
    seen = (to <= at) & (at < tl.load(until + to)) & (other >= earliest)
    return tl.where(seen, logits, float("-inf")), derivative


@triton.jit
def _kept(pool, offsets, at, to, positions, kept_scale):
    return tl.where(tl.load(pool + tl.load(offsets + at) + tl.load(positions + to)) != 0, kept_scale, 0.0)


@triton.jit(do_not_specialize=["count", "window", "chunk"])
def attend(
    out, log_sums, query, key, value, sinks, counts, blocks, until, positions, pool, offsets,
    count, scale, kept_scale, window, chunk,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, PADDED: tl.constexpr,
    CAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block, head, all_blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    key_head, line = head // (HEADS // KEY_HEADS), head * all_blocks * BLOCK
    rows = block * BLOCK + tl.arange(0, BLOCK)
    q = _load(query, rows, head, count, HEADS, SIZE, PADDED)
    most = tl.full((BLOCK,), -1e30, tl.float32)  # finite, since a query may see nothing in its first block
    total = tl.zeros((BLOCK,), tl.float32)
    if sinks is not None:
        most = total + tl.load(sinks + head)
        total += 1.0
    result = tl.zeros((BLOCK, PADDED), tl.float32)
    for step in range(tl.load(counts + block)):
        keys = tl.load(blocks + block * all_blocks + step) * BLOCK + tl.arange(0, BLOCK)
        at, to = rows[:, None], keys[None, :]
        k = _load(key, keys, key_head, count, KEY_HEADS, SIZE, PADDED)
        products = tl.dot(q, tl.trans(k), input_precision="ieee")
        logits, _derivative = _logits(products, at, to, until, positions, scale, window, chunk, CAP)
        higher = tl.maximum(most, tl.max(logits, 1))
        weights, shrink = tl.exp(logits - higher[:, None]), tl.exp(most - higher)
        most, total = higher, total * shrink + tl.sum(weights, 1)
        if pool is not None:
            weights *= _kept(pool, offsets + line, at, to, positions, kept_scale)
        v = _load(value, keys, key_head, count, KEY_HEADS, VALUE_SIZE, PADDED)
        result = tl.dot(weights.to(v.dtype), v, result * shrink[:, None], input_precision="ieee")
    places, inside = _tile(out, rows, head, count, HEADS, VALUE_SIZE, PADDED)
    tl.store(places, result / total[:, None], inside)
    tl.store(log_sums + line + rows, most + tl.log(total))


@triton.jit(do_not_specialize=["count", "window", "chunk"])
def query_gradients(
    grad_query, mean_grads, grad_out, out, log_sums, query, key, value, counts, blocks, until, positions, pool, offsets,
    count, scale, kept_scale, window, chunk,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, PADDED: tl.constexpr,
    CAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Also writes `mean_grads`: for each query, the mean of its weights' gradients under those weights."""
    block, head, all_blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    key_head, line = head // (HEADS // KEY_HEADS), head * all_blocks * BLOCK
    rows = block * BLOCK + tl.arange(0, BLOCK)
    q = _load(query, rows, head, count, HEADS, SIZE, PADDED)
    grad = _load(grad_out, rows, head, count, HEADS, VALUE_SIZE, PADDED)
    mean = tl.sum(grad.to(tl.float32) * _load(out, rows, head, count, HEADS, VALUE_SIZE, PADDED).to(tl.float32), 1)
    tl.store(mean_grads + line + rows, mean)
    log_sum = tl.load(log_sums + line + rows)
    result = tl.zeros((BLOCK, PADDED), tl.float32)
    for step in range(tl.load(counts + block)):
        keys = tl.load(blocks + block * all_blocks + step) * BLOCK + tl.arange(0, BLOCK)
        at, to = rows[:, None], keys[None, :]
        k = _load(key, keys, key_head, count, KEY_HEADS, SIZE, PADDED)
        v = _load(value, keys, key_head, count, KEY_HEADS, VALUE_SIZE, PADDED)
        products = tl.dot(q, tl.trans(k), input_precision="ieee")
        logits, derivative = _logits(products, at, to, until, positions, scale, window, chunk, CAP)
        grad_weights = tl.dot(grad, tl.trans(v), input_precision="ieee")
        if pool is not None:
            grad_weights *= _kept(pool, offsets + line, at, to, positions, kept_scale)
        grad_products = tl.exp(logits - log_sum[:, None]) * (grad_weights - mean[:, None]) * derivative
        result = tl.dot(grad_products.to(k.dtype), k, result, input_precision="ieee")
    places, inside = _tile(grad_query, rows, head, count, HEADS, SIZE, PADDED)
    tl.store(places, result, inside)


@triton.jit(do_not_specialize=["count", "window", "chunk"])
def key_gradients(
    grad_key, grad_value, mean_grads, grad_out, log_sums, query, key, value, counts, blocks, until, positions, pool,
    offsets, count, scale, kept_scale, window, chunk,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, PADDED: tl.constexpr,
    CAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program sums over every query and head that sees its keys, so a shared key needs no copy and no atomics."""
    block, key_head, all_blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    keys = block * BLOCK + tl.arange(0, BLOCK)
    k = _load(key, keys, key_head, count, KEY_HEADS, SIZE, PADDED)
    v = _load(value, keys, key_head, count, KEY_HEADS, VALUE_SIZE, PADDED)
    by_key = tl.zeros((BLOCK, PADDED), tl.float32)
    by_value = tl.zeros((BLOCK, PADDED), tl.float32)
    group: tl.constexpr = HEADS // KEY_HEADS
    for step in range(tl.load(counts + block) * group):
        rows = tl.load(blocks + block * all_blocks + step // group) * BLOCK + tl.arange(0, BLOCK)
        head = key_head * group + step % group
        at, to, line = rows[None, :], keys[:, None], head * all_blocks * BLOCK
        q = _load(query, rows, head, count, HEADS, SIZE, PADDED)
        grad = _load(grad_out, rows, head, count, HEADS, VALUE_SIZE, PADDED)
        products = tl.dot(k, tl.trans(q), input_precision="ieee")
        logits, derivative = _logits(products, at, to, until, positions, scale, window, chunk, CAP)
        weights = tl.exp(logits - tl.load(log_sums + line + at))
        used, grad_weights = weights, tl.dot(v, tl.trans(grad), input_precision="ieee")
        if pool is not None:
            kept = _kept(pool, offsets + line, at, to, positions, kept_scale)
            used, grad_weights = used * kept, grad_weights * kept
        by_value = tl.dot(used.to(v.dtype), grad, by_value, input_precision="ieee")
        grad_products = weights * (grad_weights - tl.load(mean_grads + line + at)) * derivative
        by_key = tl.dot(grad_products.to(k.dtype), q, by_key, input_precision="ieee")
    places, inside = _tile(grad_key, keys, key_head, count, KEY_HEADS, SIZE, PADDED)
    tl.store(places, by_key, inside)
    places, inside = _tile(grad_value, keys, key_head, count, KEY_HEADS, VALUE_SIZE, PADDED)
    tl.store(places, by_value, inside)
