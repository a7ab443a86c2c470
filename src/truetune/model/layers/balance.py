"""The load-balancing loss of a mixture of experts, for each example alone.

transformers takes it over a whole forward pass, so it would change with the micro-batch. Here an example's value is
what the model computes when it sees that example and no other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from truetune.core.batch import Batch


@dataclass(frozen=True)
class Balance:
    """The loss, with the model's coefficient and its number of experts for each token."""

    coefficient: float
    top_k: int
    over_ranks: Callable[[Tensor], Tensor] = lambda sums: sums  # adds those of a batch's other tokens, if it is split

    def __call__(self, router_logits: Sequence[Tensor], batch: Batch) -> Tensor:
        """`[examples]`, from each layer's `[tokens, experts]`."""
        experts = router_logits[0].shape[-1]
        chosen = torch.zeros(batch.tokens, experts, device=batch.input_ids.device)
        probability = torch.zeros_like(chosen)
        for logits in router_logits:
            routing = logits.reshape(batch.tokens, experts).softmax(1)
            picks = routing.topk(self.top_k).indices
            chosen.scatter_add_(1, picks, torch.ones_like(picks, dtype=chosen.dtype))
            probability = probability + routing.float()
        with torch.autocast(chosen.device.type, enabled=False):
            weights = _by_example(batch)
            count = self.over_ranks(weights.sum(1, keepdim=True)).clamp(min=1) * len(router_logits)
            chosen = self.over_ranks(weights @ chosen) / count
            probability = self.over_ranks(weights @ probability) / count
            return self.coefficient * experts * (chosen * probability).sum(1)


def token_weights(batch: Batch) -> Tensor:
    """Return a weight for each token: 0 for padding. Padded rows that repeat their example's beginning divide it."""
    owners = batch.token_example
    weights = (owners >= 0).flatten().float()
    if batch.segments is None:
        same = (batch.input_ids[:, None] == batch.input_ids) & (owners[:, None] == owners)
        weights /= same.cumprod(2).sum(1).flatten()
    return weights


def _by_example(batch: Batch) -> Tensor:
    """`[examples, tokens]`: how much each token counts for its example."""
    examples = torch.arange(len(batch.target_counts), device=batch.token_example.device)
    return (batch.token_example.flatten() == examples[:, None]) * token_weights(batch)
