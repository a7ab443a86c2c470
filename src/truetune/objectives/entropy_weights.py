"""EAFT's head: each token's cross-entropy, weighted by how unsure the model is there."""

import torch
from torch import Tensor

from truetune.core.batch import Batch
from truetune.core.head import LastLayer

_TOP_K = 20
_MOST_ENTROPY = 3.0  # ln 20, rounded as the authors do


def entropy_weighted(alpha: float, hidden: Tensor, layer: LastLayer, batch: Batch) -> Tensor:
    """Return the weighted loss and the plain one, as `[targets, 2]`. The weight and the plain loss have no gradient."""
    plain = hidden.new_empty(len(hidden), dtype=torch.float32)

    def loss(logits: Tensor, rows: Tensor, wants_gradient: bool) -> tuple[Tensor, Tensor | None]:
        top = logits.topk(min(_TOP_K, logits.shape[1])).values.softmax(1)
        weights = (torch.special.entr(top).sum(1, keepdim=True) / _MOST_ENTROPY) ** alpha
        log_probs = logits.log_softmax(1)
        targets = batch.target_tokens[rows, None]
        losses = -log_probs.gather(1, targets)[:, 0]
        plain[rows] = losses
        gradient = None
        if wants_gradient:
            gradient = log_probs.exp_().mul_(weights).scatter_add_(1, targets, -weights)
        return losses * weights[:, 0], gradient

    return torch.stack([layer.distribution_loss(hidden, loss), plain], 1)
