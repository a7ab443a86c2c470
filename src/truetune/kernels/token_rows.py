"""Fast paths for single rows of the embedding and head that train beside an adapter.

peft copies the whole table in each pass, and forms a gradient of the whole table's size. These touch the rows alone.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from truetune.kernels.fast_path import FastPath, Undo
from truetune.model.execution import ExecutionPlan
from truetune.model.layers.heads import DistributionLoss, HeadCall, distribution_head
from truetune.model.scorer import Scorer
from truetune.model.vocabulary import per_layer_embedding

if TYPE_CHECKING:  # peft is slow to import
    from peft.tuners.trainable_tokens import TrainableTokensLayer


def fast_paths(scorer: Scorer) -> list[FastPath]:
    """Return the paths that apply to this model: none, unless single rows of its tables train."""
    tables = (scorer.base.get_input_embeddings(), scorer.base.get_output_embeddings())
    if scorer.sharded or not all(hasattr(table, "token_adapter") for table in tables):
        return []
    head = tables[1].token_adapter
    ids = _token_ids(head, scorer.device)

    def with_rows(plan: ExecutionPlan) -> ExecutionPlan:
        return replace(
            plan, adapted_head=partial(_head, scorer, head, ids), adapted_distribution=partial(_distribution, head, ids)
        )

    return [FastPath("token rows", _install, with_rows)]


def _token_ids(layer: "TrainableTokensLayer", device: torch.device) -> Tensor:
    return torch.tensor(layer.token_indices["default"]).to(device)


def _install(scorer: Scorer) -> Undo:
    tables = (scorer.base.get_input_embeddings(), per_layer_embedding(scorer.base))
    wrapped = (getattr(table, "token_adapter", None) for table in tables)
    embeddings = [layer for layer in wrapped if layer is not None]
    for embedding in embeddings:
        ids = _token_ids(embedding, scorer.device)
        slots = torch.full((len(embedding.base_layer.weight),), -1, device=scorer.device)
        slots[ids] = torch.arange(len(ids), device=scorer.device)
        embedding.forward = partial(_embed, embedding, slots)
    head = scorer.base.get_output_embeddings().token_adapter
    head.forward = partial(_logits, head, _token_ids(head, scorer.device))

    def undo() -> None:
        for layer in (*embeddings, head):
            del layer.forward

    return undo


def _embed(layer: "TrainableTokensLayer", slots: Tensor, tokens: Tensor) -> Tensor:
    """`slots` has each token's place among the trained rows, or -1."""
    frozen = layer.base_layer(tokens)
    slot = slots[tokens]
    rows = nn.functional.embedding(slot.clamp(min=0), layer.trainable_tokens_delta["default"]).to(frozen.dtype)
    scale = getattr(layer.base_layer, "embed_scale", None)
    if scale is not None:
        rows = rows * torch.as_tensor(scale).to(rows)
    return torch.where(slot[..., None] >= 0, rows, frozen)


def _logits(layer: "TrainableTokensLayer", ids: Tensor, hidden: Tensor) -> Tensor:
    """Compute all the logits, for the sampler and for a teacher."""
    frozen = layer.base_layer(hidden)
    bias = layer.base_layer.bias
    rows = layer.trainable_tokens_delta["default"].to(layer.base_layer.weight.dtype)
    trained = nn.functional.linear(hidden, rows, None if bias is None else bias[ids])
    return frozen.index_copy(-1, ids, trained.to(frozen.dtype))


def _head(scorer: Scorer, layer: "TrainableTokensLayer", ids: Tensor, hidden: Tensor, call: HeadCall) -> Tensor:
    """Compute the targets' log-probs.

    The frozen head, with the rows' values written into it, gives all but the rows' own gradient. That comes from a
    term whose value is zero.
    """
    weight = layer.base_layer.weight
    bias = layer.base_layer.bias
    rows = layer.trainable_tokens_delta["default"]
    weight.data[ids] = rows.detach().to(weight.dtype)
    log_probs = scorer.plan.head_kernel(hidden, weight, bias, call)
    if not torch.is_grad_enabled():
        return log_probs

    def rounded(values: Tensor) -> Tensor:
        return values.to(scorer.dtype).float()

    with torch.autocast(hidden.device.type, enabled=False):
        inputs = rounded(hidden.detach())
        row_logits = inputs @ rounded(rows).T
        target_logits = (inputs * weight[call.targets]).sum(1)
        if bias is not None:
            row_logits = row_logits + bias[ids]
            target_logits = target_logits + bias[call.targets]
        row_logits = call.transform(rounded(row_logits))
        log_totals = call.transform(rounded(target_logits)) - log_probs.detach()
        probabilities = (row_logits.detach() - log_totals[:, None]).exp().clamp(max=1)
        surrogate = ((call.targets[:, None] == ids).float() - probabilities) * row_logits
    return log_probs + (surrogate - surrogate.detach()).sum(1)


def _distribution(
    layer: "TrainableTokensLayer", ids: Tensor, hidden: Tensor, loss: DistributionLoss, call: HeadCall
) -> Tensor:
    """Compute a loss over the whole distribution. Its gradient by the rows' logits is noted as each chunk passes."""
    frozen = layer.base_layer
    rows = layer.trainable_tokens_delta["default"]
    frozen.weight.data[ids] = rows.detach().to(frozen.weight.dtype)
    by_row_logits: list[Tensor] = []

    def noting(logits: Tensor, places: Tensor, wants_gradient: bool) -> tuple[Tensor, Tensor | None]:
        values, gradient = loss(logits, places, wants_gradient)
        if gradient is not None:
            by_row_logits.append(gradient[:, ids])
        return values, gradient

    values = distribution_head(frozen, frozen, len(frozen.weight), hidden, noting, call)
    if not by_row_logits:
        return values
    with torch.autocast(hidden.device.type, enabled=False):
        row_logits = hidden.detach().float() @ rows.float().T
        if frozen.bias is not None:
            row_logits = row_logits + frozen.bias[ids]
        surrogate = (call.transform(row_logits) * torch.cat(by_row_logits)).sum(1)
    return values + (surrogate - surrogate.detach())
