"""Fast paths for single rows of the embedding and head that train beside an adapter.

peft copies the whole table in each pass, and forms a gradient of the whole table's size. These touch the rows alone.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.fast_path import FastPath, Undo
from truetune.model.execution import ExecutionPlan
from truetune.model.layers.distributions import DistributionLoss, distribution_head
from truetune.model.layers.heads import HeadCall
from truetune.model.scorer import Scorer


def fast_paths(scorer: Scorer) -> list[FastPath]:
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


def _token_ids(layer: Any, device: torch.device) -> Tensor:
    return torch.tensor(layer.token_indices["default"]).to(device)


def _install(scorer: Scorer) -> Undo:
    embedding = scorer.base.get_input_embeddings().token_adapter
    head = scorer.base.get_output_embeddings().token_adapter
    ids = _token_ids(embedding, scorer.device)
    slots = torch.full((len(embedding.base_layer.weight),), -1, device=scorer.device)
    slots[ids] = torch.arange(len(ids), device=scorer.device)
    embedding.forward = partial(_embed, embedding, slots)
    head.forward = partial(_logits, head, _token_ids(head, scorer.device))

    def undo() -> None:
        del embedding.forward, head.forward

    return undo


def _embed(layer: Any, slots: Tensor, tokens: Tensor) -> Tensor:
    frozen, slot = layer.base_layer(tokens), slots[tokens]
    rows = nn.functional.embedding(slot.clamp(min=0), layer.trainable_tokens_delta["default"]).to(frozen.dtype)
    if (scale := getattr(layer.base_layer, "embed_scale", None)) is not None:
        rows = rows * torch.as_tensor(scale).to(rows)
    return torch.where(slot[..., None] >= 0, rows, frozen)


def _logits(layer: Any, ids: Tensor, hidden: Tensor) -> Tensor:
    """For the sampler, and for a teacher."""
    frozen, bias = layer.base_layer(hidden), layer.base_layer.bias
    rows = layer.trainable_tokens_delta["default"].to(layer.base_layer.weight.dtype)
    own = nn.functional.linear(hidden, rows, None if bias is None else bias[ids])
    return frozen.index_copy(-1, ids, own.to(frozen.dtype))


def _head(scorer: Scorer, layer: Any, ids: Tensor, hidden: Tensor, call: HeadCall) -> Tensor:
    """The frozen head, with the rows' values written into it, gives all but the rows' own gradient."""
    weight, bias, rows = layer.base_layer.weight, layer.base_layer.bias, layer.trainable_tokens_delta["default"]
    weight.data[ids] = rows.detach().to(weight.dtype)
    log_probs = scorer.plan.head_kernel(hidden, weight, bias, call)
    if not torch.is_grad_enabled():
        return log_probs
    with torch.autocast(hidden.device.type, enabled=False):
        inputs = hidden.detach().to(scorer.dtype).float()
        logits, targets = inputs @ rows.to(scorer.dtype).float().T, (inputs * weight[call.targets]).sum(1)
        if bias is not None:
            logits, targets = logits + bias[ids], targets + bias[call.targets]
        logits, targets = (call.transform(raw.to(scorer.dtype).float()) for raw in (logits, targets))
        probabilities = (logits.detach() - (targets - log_probs.detach())[:, None]).exp().clamp(max=1)
        surrogate = ((call.targets[:, None] == ids).float() - probabilities) * logits
    return log_probs + (surrogate - surrogate.detach()).sum(1)


def _distribution(layer: Any, ids: Tensor, hidden: Tensor, loss: DistributionLoss, call: HeadCall) -> Tensor:
    """Likewise. The loss's gradient by the rows' own logits is noted as each chunk passes."""
    frozen, rows, columns = layer.base_layer, layer.trainable_tokens_delta["default"], []
    frozen.weight.data[ids] = rows.detach().to(frozen.weight.dtype)

    def noting(logits: Tensor, places: Tensor, wants_gradient: bool) -> tuple[Tensor, Tensor | None]:
        values, gradient = loss(logits, places, wants_gradient)
        if gradient is not None:
            columns.append(gradient[:, ids])
        return values, gradient

    values = distribution_head(frozen, frozen, len(frozen.weight), hidden, noting, call)
    if not columns:
        return values
    with torch.autocast(hidden.device.type, enabled=False):
        logits = hidden.detach().float() @ rows.float().T + (0 if frozen.bias is None else frozen.bias[ids])
        surrogate = (call.transform(logits) * torch.cat(columns)).sum(1)
    return values + (surrogate - surrogate.detach())
