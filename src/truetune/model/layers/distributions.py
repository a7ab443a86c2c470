"""A head for losses over whole distributions. It forms a chunk of logits at a time, with their gradient."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truetune.core.head import DistributionLoss
from truetune.model.layers.heads import HeadCall, LogitTransform, chunk_rows, linear_head

COPIES = 4  # two distributions and their terms are held at once, so a chunk has fewer rows


def distribution_head(
    module: nn.Module,
    logits: Callable[[Tensor], Tensor],
    vocabulary: int,
    hidden: Tensor,
    loss: DistributionLoss,
    call: HeadCall,
) -> Tensor:
    """Compute `loss` for each row of `hidden`. `module` is the output layer, and `logits` calls it."""
    rows = torch.arange(len(hidden), device=hidden.device)
    kernel = partial(_through_transform, loss)
    if type(module) is nn.Linear:
        return linear_head(hidden, module.weight, module.bias, call._replace(targets=rows, copies=COPIES), kernel)

    def chunk(states: Tensor, places: Tensor) -> Tensor:
        raw = logits(states).float()
        with torch.autocast(raw.device.type, enabled=False):
            values, gradient = kernel(raw.detach().clone(), places, call.transform, raw.requires_grad)
        if gradient is None:
            return values
        return values + ((raw - raw.detach()) * gradient).sum(1)  # adds zero, whose gradient is the known one

    size = chunk_rows(vocabulary * COPIES, hidden.device)
    pieces = zip(hidden.split(size), rows.split(size), strict=True)
    return torch.cat([checkpoint(chunk, *piece, use_reentrant=False) for piece in pieces])


def _through_transform(
    loss: DistributionLoss, raw: Tensor, rows: Tensor, transform: LogitTransform, wants_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    shaped = transform(raw.float())
    steepness = None
    if transform.cap and wants_gradient:  # now, since the loss may overwrite the logits
        steepness = 1 - (shaped / transform.cap).square()
    values, gradient = loss(shaped, rows, wants_gradient)
    if gradient is None:
        return values, None
    if steepness is not None:
        gradient *= steepness
    if transform.scale != 1:
        gradient *= transform.scale
    return values, gradient.to(raw.dtype)
