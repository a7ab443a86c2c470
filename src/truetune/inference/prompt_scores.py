"""What a model makes of each token of a prompt, in one pass, and with a chunk of logits at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.errors import RunError
from truetune.inference.draw import score_tokens
from truetune.inference.sampling import TokenScore

_LOGITS_AT_ONCE = 1 << 25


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
