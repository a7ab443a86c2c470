"""GPTQ (Frantar et al., 2022): each input's weights are rounded in turn, and those still to come make up the error.

The scales are fixed beforehand, so inputs can be taken in order of their size and the file needs no index of them.
"""

import torch
from torch import Tensor

from truetune.errors import InputError
from truetune.model.schemes.arithmetic import Scheme

_INPUTS_AT_ONCE = 128
_DAMPING = 0.01
_DAMPING_OF_FEW_TOKENS = 0.3  # with as many tokens as inputs; it keeps the weights from fitting those tokens alone


class InputStatistics:
    """What calibration keeps of a layer's inputs, in memory that does not grow with their number.

    Attributes:
        products: The sum of each input's product with each other one, or None if only `largest` is wanted.
        largest: The largest size of any input.
    """

    def __init__(self, width: int, device: torch.device, with_products: bool = True) -> None:
        self.products = torch.zeros(width, width, device=device) if with_products else None
        self.tokens = 0
        self.largest = 0.0

    def add(self, inputs: Tensor) -> None:
        """Count `[tokens, width]` more."""
        if not len(inputs):
            return
        if not inputs.isfinite().all():
            raise InputError("The model computes values that are not finite on the calibration rows.")
        if self.products is not None:
            self.products.addmm_(inputs.T, inputs)
        self.tokens += len(inputs)
        self.largest = max(self.largest, float(inputs.abs().max()))


def quantize(scheme: Scheme, weight: Tensor, inputs: InputStatistics | None) -> tuple[Tensor, Tensor]:
    """Return a matrix's codes and scales, chosen to keep its outputs on these inputs. With none, the nearest ones."""
    if inputs is None or inputs.products is None or not inputs.largest:
        return scheme.quantize(weight)
    importance = inputs.products.diagonal()
    scales = _best_scales(scheme, weight, importance)
    order = importance.argsort(descending=True, stable=True)
    damping = max(_DAMPING, _DAMPING_OF_FEW_TOKENS * len(order) / inputs.tokens)
    spread = _spread_of_errors(inputs.products, order, damping)

    remaining = weight.T[order]  # a row for each input; it ends up holding the codes
    by_group = scales.T.contiguous()
    groups = (order // (scheme.group or len(order))).tolist()
    for start in range(0, len(order), _INPUTS_AT_ONCE):
        end = min(start + _INPUTS_AT_ONCE, len(order))
        errors = torch.empty_like(remaining[start:end])
        for at in range(start, end):
            done = at - start
            row = torch.addmv(remaining[at], errors[:done].T, spread[start:at, at], alpha=-1)
            scale = by_group[groups[at]]
            remaining[at] = scheme.codes(row / scale)
            errors[done] = row - remaining[at] * scale
        remaining[end:].addmm_(spread[start:end, end:].T, errors, alpha=-1)
    return remaining[order.argsort()].T.contiguous(), scales


def _best_scales(scheme: Scheme, weight: Tensor, importance: Tensor) -> Tensor:
    """A scale that clips a group's largest weight rounds the others more finely."""
    grouped = scheme.grouped(weight)
    weighing = scheme.grouped(importance)
    best = scheme.group_scales(grouped)
    least = torch.full_like(best, torch.inf)
    extremes = torch.stack([grouped.amin(-1), grouped.amax(-1)], dim=-1)
    for stretch in scheme.stretches:
        scales = scheme.group_scales(extremes * stretch)
        error = ((scheme.codes(grouped / scales) * scales - grouped).square_() * weighing).sum(-1, keepdim=True)
        best = torch.where(error < least, scales, best)
        least = torch.minimum(error, least)
    return best.squeeze(-1)


def _spread_of_errors(products: Tensor, order: Tensor, damping: float) -> Tensor:
    """Return the share of input i's error that each later input j takes, at `[i, j]`.

    That is the upper Cholesky factor of the inverse of `products`, found here from the factor of its mirror image.
    """
    mirrored = order.flip(0)
    while True:
        damped = products[mirrored[:, None], mirrored] / products.diagonal().mean()
        damped.diagonal().add_(damping)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            break
        damping *= 10
    identity = torch.eye(len(order), device=products.device, out=damped)
    upper = torch.linalg.solve_triangular(lower, identity, upper=False).flip(0, 1)
    return upper.div_(upper.diagonal().clone()[:, None])
