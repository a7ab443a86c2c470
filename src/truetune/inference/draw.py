"""The next token of each row, from its logits and a seed of its own.

A draw is the Gumbel-max trick in two levels: a block of the vocabulary, and then a token of that block. That needs few
random numbers, and rounding in the logits almost never changes it, as it would a search of the cumulative sum.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from truetune.errors import RunError
from truetune.inference.sampling import Key, Rollout, Sampling

_BLOCK = 256
_FIRST_NUCLEUS = 128  # tokens looked at for top_p, before more are


def seed_of(key: Key, index: int) -> int:
    digest = hashlib.blake2b(repr([*map(int, key), int(index)]).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def draw(logits: Tensor, rollouts: Sequence[Rollout]) -> list[tuple[int, float]]:
    """For each row of `logits`, a token and its log-prob."""
    alike = defaultdict(list)
    for at, rollout in enumerate(rollouts):
        alike[rollout.sampling.temperature, rollout.sampling.top_p, rollout.sampling.top_k].append(at)
    drawn: dict[int, tuple[int, float]] = {}
    for rows in alike.values():
        tokens, log_probs = _draw(logits if len(alike) == 1 else logits[rows], [rollouts[at] for at in rows])
        if not log_probs.isfinite().all():
            raise RunError(
                "The model's logits are not finite. Its weights are damaged, or its precision is too narrow."
            )
        drawn.update(zip(rows, zip(tokens.tolist(), log_probs.tolist(), strict=True), strict=True))
    return [drawn[at] for at in range(len(rollouts))]


def _draw(logits: Tensor, rollouts: Sequence[Rollout]) -> tuple[Tensor, Tensor]:
    sampling, rows = rollouts[0].sampling, torch.arange(len(logits), device=logits.device)
    if not sampling.temperature:
        tokens = logits.argmax(1)
        return tokens, logits.log_softmax(1, dtype=torch.float32)[rows, tokens]
    weights = logits.float() - logits.amax(1, keepdim=True)
    weights = (weights if sampling.temperature == 1 else weights.div_(max(sampling.temperature, 1e-30))).exp_()
    if spare := -weights.shape[1] % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, spare))
    blocks = weights.view(len(weights), -1, _BLOCK)
    sums = blocks.sum(2)
    total = sums.sum(1)
    if sampling.top_k or sampling.top_p < 1:
        weights.masked_fill_(weights < _least_kept(weights, total, sampling), 0)
        sums = blocks.sum(2)
    noise = torch.from_numpy(_exponentials(rollouts, _BLOCK + sums.shape[1])).to(logits.device)
    block = (sums / noise[:, _BLOCK:]).argmax(1)
    tokens = block * _BLOCK + (blocks[rows, block] / noise[:, :_BLOCK]).argmax(1)
    return tokens, (weights[rows, tokens] / total).log()


def _least_kept(weights: Tensor, total: Tensor, sampling: Sampling) -> Tensor:
    """`[rows, 1]`: top_k, and then top_p of what that leaves, as in transformers."""
    count = sampling.top_k or _FIRST_NUCLEUS
    while True:
        top = weights.topk(min(count, weights.shape[1])).values
        if sampling.top_p == 1:
            return top[:, -1:]
        sums = top.cumsum(1)
        short = sums < sampling.top_p * (sums[:, -1:] if sampling.top_k else total[:, None])
        if count >= weights.shape[1] or not short[:, -1].any():
            return top.gather(1, short.sum(1, keepdim=True).clamp(max=top.shape[1] - 1))
        count *= 16


def _exponentials(rollouts: Sequence[Rollout], count: int) -> np.ndarray:
    """`[rows, count]` draws of SplitMix64, whose counter is the token's position and the column."""
    seeds = np.array([rollout.seed for rollout in rollouts], np.uint64)[:, None]
    positions = np.array([rollout.length for rollout in rollouts], np.uint64)[:, None]
    bits = seeds + ((positions << np.uint64(24)) + np.arange(count, dtype=np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return -np.log(((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52).astype(np.float32)
