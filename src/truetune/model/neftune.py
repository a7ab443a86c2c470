"""NEFTune (Jain et al., 2023): uniform noise on the embeddings. As with dropout, a token's noise follows its text."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from truetune.model.layers.balance import token_weights
from truetune.model.layers.dropout import POOL_OFFSETS
from truetune.model.scorer import Scorer


def add_embedding_noise(scorer: Scorer, alpha: float, over_ranks: Callable[[Tensor], Tensor] | None = None) -> None:
    """Add noise in the scorer's training passes.

    Its size is `alpha / sqrt(tokens x width)`, by each example's own length, so examples share no tokens.
    `over_ranks` sums over the ranks that hold the rest of a batch's tokens.
    """
    assert not scorer.packing.minimal
    draws = torch.rand(POOL_OFFSETS + (1 << 16), generator=torch.Generator().manual_seed(scorer.dropout.seed))
    pool = (2 * draws - 1).to(scorer.device)

    def noisy(embedding: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        batch = scorer.batch
        if batch is None or not scorer.drops or output.shape[:-1] != batch.input_ids.shape:
            return output
        owners = batch.token_example.flatten().clamp(min=0)
        weights = token_weights(batch)
        width = output.shape[-1]
        lengths = weights.new_zeros(len(batch.target_counts)).index_add_(0, owners, weights)
        if over_ranks:
            lengths = over_ranks(lengths)
        sizes = alpha * (lengths[owners] * width).rsqrt()
        noise = pool.unfold(0, width, 1).index_select(0, scorer.dropout.offsets(embedding)[0])
        return output + (noise * sizes[:, None]).view(output.shape).to(output.dtype)

    scorer.add_hook(scorer.base.get_input_embeddings(), noisy)
