"""NEFTune (Jain et al., 2023): uniform noise on the embeddings. As with dropout, a token's noise follows its text."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from truetune.model.layers.balance import token_weights
from truetune.model.layers.dropout import POOL_OFFSETS

if TYPE_CHECKING:
    from truetune.model.scorer import Scorer


def add_embedding_noise(scorer: "Scorer", alpha: float, over_ranks: Callable[[Tensor], Tensor] | None = None) -> None:
    """Its size is `alpha / sqrt(tokens x width)`, by each example's own length, so examples share no tokens.

    `over_ranks` sums over the ranks that hold the rest of a batch's tokens.
    """
    assert not scorer.packing.minimal
    draws = torch.rand(POOL_OFFSETS + (1 << 16), generator=torch.Generator().manual_seed(scorer.dropout.seed))
    pool = (2 * draws - 1).to(scorer.device)

    def noisy(embedding: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        if (batch := scorer.batch) is None or not scorer.drops or output.shape[:-1] != batch.input_ids.shape:
            return output
        owners, weights, width = batch.token_example.flatten().clamp(min=0), token_weights(batch), output.shape[-1]
        lengths = weights.new_zeros(len(batch.target_counts)).index_add_(0, owners, weights)
        lengths = (over_ranks(lengths) if over_ranks else lengths)[owners]
        noise = pool.unfold(0, width, 1).index_select(0, scorer.dropout.offsets(embedding)[0])
        return output + (noise * (alpha * (lengths * width).rsqrt())[:, None]).view(output.shape).to(output.dtype)

    scorer.base.get_input_embeddings().register_forward_hook(noisy)
