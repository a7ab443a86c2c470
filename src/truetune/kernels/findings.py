"""What the start-up check learns of a model by running it: what it does to its logits, and its balance loss."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel

from truetune.core.batch import Batch
from truetune.errors import InputError
from truetune.kernels.config import KernelConfig
from truetune.model.capabilities import has_experts
from truetune.model.layers.balance import Balance
from truetune.model.layers.heads import LogitTransform
from truetune.model.scorer import Scorer

_SMALL_LOGIT = 2.0**-10  # a soft cap leaves it as it is, so it shows the scale
_LARGE_LOGIT = 2.0**20  # it shows the cap


@dataclass(frozen=True)
class Findings:
    """What one model was found to do."""

    transform: LogitTransform | None  # None: the model does more to its logits than a transform can say
    balance: Balance | None = None  # the loss to add
    lacks_balance: bool = False  # it has experts, and transformers defines no such loss for them


def examine(scorer: Scorer, config: KernelConfig, sequence: Batch) -> Findings:
    """Run the model's own forward on one sequence."""
    if scorer.head.predicts_tokens:
        transform = find_transform(scorer, sequence)
    else:
        transform = LogitTransform()
    asked = config.router_aux_loss_coef
    routes = has_experts(scorer.base)
    if not config.trains or asked == 0 or (asked is None and not routes):
        return Findings(transform)

    with torch.no_grad():
        output = scorer(sequence, raw=True, routing=routes)
    if not torch.is_tensor(getattr(output, "aux_loss", None)):
        if asked:
            raise InputError(
                f"router_aux_loss_coef has no effect: {config.model} has no balance loss.",
                remedy="Leave `router_aux_loss_coef` out.",
            )
        return Findings(transform, lacks_balance=True)
    coefficient = asked or _model_setting(scorer.base, "router_aux_loss_coef", "aux_loss_coef")
    if not coefficient:
        return Findings(transform)

    balance = Balance(1.0, _model_setting(scorer.base, "num_experts_per_tok"))
    try:
        with scorer.autocast():
            same = torch.allclose(balance(output.router_logits, sequence)[0], output.aux_loss.float(), rtol=5e-3)
    except (RuntimeError, TypeError):  # routers of another shape
        same = False
    if not same:
        raise InputError(
            f"The balance loss of {config.model} is of a kind that cannot be taken an example at a time.",
            remedy="Train without it: `router_aux_loss_coef=0`.",
        )
    return Findings(transform, replace(balance, coefficient=coefficient))


def find_transform(scorer: Scorer, batch: Batch) -> LogitTransform | None:
    """Put known values in place of the head's output, and see what the model makes of them."""
    known = torch.tensor([[[_SMALL_LOGIT, _LARGE_LOGIT, -40.0, -3.0, 1.0, 12.0, 70.0]]], device=scorer.device)
    try:
        with torch.no_grad(), scorer.head_replaced(lambda _, hidden: hidden, lambda _: known.clone()):
            seen = scorer(batch, raw=True).logits.float()
        small, large = seen[0, 0, :2].tolist()
    except Exception:  # a head that cannot be stood in for
        return None
    scale = small / _SMALL_LOGIT
    if abs(scale - 1) < 1e-6:
        scale = 1.0
    is_capped = large < scale * _LARGE_LOGIT / 2
    transform = LogitTransform(scale, large if is_capped else None)
    if seen.shape == known.shape and torch.allclose(transform(known), seen, rtol=1e-4):
        return transform
    return None


def _model_setting(model: PreTrainedModel, *names: str) -> Any:
    """Return the first of these attributes that the model or its config has."""
    for owner in model, model.config.get_text_config(decoder=True):
        for name in names:
            if hasattr(owner, name):
                return getattr(owner, name)
    return None
