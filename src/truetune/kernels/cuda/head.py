"""The head's softmax and its derivative as one compiled kernel, which never holds fp32 logits."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from truetune.kernels.compiled import compiled_or_plain
from truetune.kernels.fast_path import Undo
from truetune.model.heads import LogitTransform, linear_head, plain_softmax

if TYPE_CHECKING:
    from truetune.model.scorer import Scorer


def install(scorer: "Scorer") -> Undo:
    fused = compiled_or_plain("the head", fusable_softmax, plain_softmax)

    def softmax(
        logits: Tensor, targets: Tensor, transform: LogitTransform, wants_gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        targets = targets.clone()  # a view would be compiled for its offset and its base
        for rows in (logits, targets):
            torch._dynamo.maybe_mark_dynamic(rows, 0)
        return fused(logits, targets, transform, wants_gradient)

    return scorer.replan(head_kernel=partial(linear_head, softmax=softmax))


def fusable_softmax(
    logits: Tensor, targets: Tensor, transform: LogitTransform, wants_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """`plain_softmax` with a comparison in place of its scatter, which would need the probabilities in memory."""
    shaped = transform(logits.float())
    log_total = shaped.logsumexp(1, keepdim=True)
    log_probs = (transform(logits.gather(1, targets[:, None]).float()) - log_total)[:, 0]
    if not wants_gradient:
        return log_probs, None
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    grad_logits = (is_target.float() - (shaped - log_total).exp()) * transform.scale
    if transform.cap:
        grad_logits = grad_logits * (1 - (shaped / transform.cap).square())
    return log_probs, grad_logits.to(logits.dtype)
