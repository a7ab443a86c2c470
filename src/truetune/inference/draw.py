"""The next token of each row, from its logits and a seed of its own; and the scores of tokens that are given.

A draw is the Gumbel-max trick in two levels: a block of the vocabulary, and then a token of that block. That needs few
random numbers, and rounding in the logits almost never changes it, as it would a search of the cumulative sum.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.errors import RunError
from truetune.inference.sampling import Drawn, Key, Rollout, Sampling, TokenScore

_BLOCK = 256
_FAR = 1e4  # a score this far below the best has no weight
_CACHED_LOGITS = 1 << 18  # a CPU takes this many at a time
_FIRST_NUCLEUS = 128  # tokens looked at for top_p, before more are
_LOGITS_AT_ONCE = 1 << 25


def seed_of(key: Key, index: int) -> int:
    """Return the seed of one completion of a prompt."""
    digest = hashlib.blake2b(repr([*map(int, key), int(index)]).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def draw(logits: Tensor, rollouts: Sequence[Rollout]) -> list[Drawn]:
    """Return a token for each row of `logits`."""
    drawn = _draw_rows(logits, rollouts)
    guides = {at: rollout.guide for at, rollout in enumerate(rollouts) if rollout.guide}
    if guides:
        bent = logits[list(guides)].float()
        guided = [rollouts[at] for at in guides]
        forced = [guide.bend(row) for guide, row in zip(guides.values(), bent, strict=True)]
        for at, chosen, is_forced in zip(guides, _draw_rows(bent, guided), forced, strict=True):
            # The token is the guide's. Its log-prob stays the model's own, as a training pass will see no guide.
            gap = float(logits[at, chosen.token]) - float(logits[at, drawn[at].token])
            log_prob = drawn[at].log_prob + gap / (rollouts[at].sampling.temperature or 1)
            drawn[at] = Drawn(chosen.token, log_prob, drawn[at].entropy, is_forced)
    counts = {at: each.sampling.alternatives for at, each in enumerate(rollouts)}
    for count in set(counts.values()):
        if count is not None:
            rows = [at for at in counts if counts[at] == count]
            scores = score_tokens(logits[rows], [drawn[at].token for at in rows], count)
            for at, score in zip(rows, scores, strict=True):
                drawn[at] = drawn[at]._replace(score=score)
    return drawn


def score_tokens(logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[TokenScore]:
    """Return the score of one token for each row of `logits`."""
    log_probs = logits.log_softmax(1, dtype=torch.float32)
    own = log_probs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    ranks = (log_probs > own).sum(1) + 1
    top = log_probs.topk(min(alternatives, log_probs.shape[1]))
    rows = zip(own[:, 0].tolist(), ranks.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
    return [TokenScore(value, rank, list(zip(ids, values, strict=True))) for value, rank, ids, values in rows]


@torch.no_grad()
def score_prompt(model: PreTrainedModel, ids: Sequence[int], alternatives: int) -> tuple[list[TokenScore], Tensor]:
    """Return the score of each token but the first, and the logits of the token after the last."""
    rows = max(_LOGITS_AT_ONCE // model.config.get_text_config(decoder=True).vocab_size, 1)
    chunks: list[Tensor] = []

    def next_chunk(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if not chunks:
            chunks.extend(inputs[0].split(rows, 1))
        return chunks.pop(0), *inputs[1:]

    scores: list[TokenScore] = []
    with model.get_output_embeddings().register_forward_pre_hook(next_chunk):
        for start in range(0, len(ids), rows):
            # A later chunk rides on a pass of one token, and so gets what the model does after its head: a cap, say.
            tokens = torch.tensor([ids[:1] if start else ids], device=model.device)
            logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits[0]
            if logits.isnan().any():
                raise RunError("Its logits are not finite. Its weights are broken, or it needs a wider precision.")
            targets = ids[start + 1 : start + 1 + rows]
            if targets:
                scores += score_tokens(logits[: len(targets)], targets, alternatives)
    return scores, logits[-1].clone()


def _draw_rows(logits: Tensor, rollouts: Sequence[Rollout]) -> list[Drawn]:
    alike = defaultdict(list)  # rows, by how they are drawn
    for at, rollout in enumerate(rollouts):
        sampling = rollout.sampling
        alike[sampling.temperature, sampling.top_p, sampling.top_k, sampling.entropies, sampling.vocabulary].append(at)
    drawn: dict[int, Drawn] = {}
    if logits.is_cpu:
        size = max(_CACHED_LOGITS // logits.shape[1], 1)
    else:
        size = len(logits)
    for group in alike.values():
        for rows in (group[start : start + size] for start in range(0, len(group), size)):
            if len(alike) == 1:
                part = logits[rows[0] : rows[-1] + 1]
            else:
                part = logits[rows]
            columns = [column.tolist() for column in _draw(part, [rollouts[at] for at in rows])]
            if not all(map(math.isfinite, columns[1])):
                raise RunError(
                    "The model's logits are not finite. Its weights are broken, or it needs a wider precision."
                )
            drawn.update(zip(rows, map(Drawn, *columns), strict=True))
    return [drawn[at] for at in range(len(rollouts))]


def _draw(logits: Tensor, rollouts: Sequence[Rollout]) -> list[Tensor]:
    sampling = rollouts[0].sampling
    rows = torch.arange(len(logits), device=logits.device)
    logits = logits[:, : sampling.vocabulary or None]
    scores = logits - logits.amax(1, keepdim=True).float()
    if sampling.temperature not in (0, 1):
        scores /= max(sampling.temperature, 1e-30)
    spare = -scores.shape[1] % _BLOCK
    if spare:
        scores = torch.nn.functional.pad(scores, (0, spare), value=-math.inf)
    weights = scores.exp()
    blocks = weights.view(len(weights), -1, _BLOCK)
    sums = blocks.sum(2)
    total = sums.sum(1)
    entropies = []
    if sampling.entropies:
        entropies.append(total.log() - scores.clamp(min=-_FAR).mul_(weights).sum(1) / total)
    if not sampling.temperature:
        by_block = scores.view(blocks.shape)
        block = by_block.amax(2).argmax(1)  # on a CPU, amax is far quicker than argmax
        return [block * _BLOCK + by_block[rows, block].argmax(1), -total.log(), *entropies]
    if sampling.top_k or sampling.top_p < 1:
        weights.masked_fill_(weights < _least_kept(weights, total, sampling), 0)
        sums = blocks.sum(2)
    noise = torch.from_numpy(_exponentials(rollouts, _BLOCK + sums.shape[1])).to(logits.device)
    block = (sums / noise[:, _BLOCK:]).argmax(1)
    tokens = block * _BLOCK + (blocks[rows, block] / noise[:, :_BLOCK]).argmax(1)
    return [tokens, scores[rows, tokens] - total.log(), *entropies]


def _least_kept(weights: Tensor, total: Tensor, sampling: Sampling) -> Tensor:
    """Return each row's smallest weight that is kept: by top_k, and then top_p of what that leaves."""
    count = sampling.top_k or _FIRST_NUCLEUS
    while True:
        top = weights.topk(min(count, weights.shape[1])).values
        if sampling.top_p == 1:
            return top[:, -1:]
        sums = top.cumsum(1)
        whole = sums[:, -1:] if sampling.top_k else total[:, None]
        short = sums < sampling.top_p * whole
        if count >= weights.shape[1] or not short[:, -1].any():
            return top.gather(1, short.sum(1, keepdim=True).clamp(max=top.shape[1] - 1))
        count *= 16


def _exponentials(rollouts: Sequence[Rollout], count: int) -> np.ndarray:
    """Return `[rows, count]` draws of SplitMix64, whose counter is the token's position and the column."""
    seeds = np.array([rollout.seed for rollout in rollouts], np.uint64)[:, None]
    positions = np.array([rollout.length for rollout in rollouts], np.uint64)[:, None]
    counters = (positions << np.uint64(24)) + np.arange(count, dtype=np.uint64)
    bits: np.ndarray = seeds + counters * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return -np.log(((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52).astype(np.float32)
