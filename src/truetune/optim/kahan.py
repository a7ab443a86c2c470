"""AdamW on bf16 weights, in 10 bytes a weight: the weight, its gradient, two moments and a compensation, 2 bytes each.

An update too small for a bf16 weight gathers in its compensation (Kahan's summation). The second moment changes by a
thousandth a step, which rounding to nearest would lose too, so it is rounded stochastically. Its random bits are a
hash of the value and the step, and so the same on any layout.
"""

from typing import Any

import torch
from torch import Tensor

from truetune.kernels.compiled import compiled_or_plain
from truetune.model.wrappers import local

_STATE = ("exp_avg", "exp_avg_sq", "compensation")
_PIECE = 1 << 20  # values at a time where the update is not fused, so that its fp32 copies stay in the cache


class KahanAdamW(torch.optim.Optimizer):
    """AdamW that carries what rounding to bf16 loses over to the next update."""

    grad_scale: Tensor | None = None  # the gradients are divided by it, as in torch's fused optimizers

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float, fuse: bool
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})
        self._fused_update = compiled_or_plain("the optimizer", _update, dynamic=True) if fuse else None

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        factor = 1.0 if self.grad_scale is None else 1 / float(self.grad_scale)
        for group in self.param_groups:
            scalars: dict[int, Tensor] = {}  # by step
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state.update({name: torch.zeros_like(weight) for name in _STATE})
                step = int(state.get("step", 0)) + 1
                state["step"] = step
                tensors = [_flat(each) for each in (weight, weight.grad, *(state[name] for name in _STATE))]
                if step not in scalars:
                    scalars[step] = _scalars(group, step, factor).to(tensors[0].device)
                self._apply(tensors, scalars[step])

    def _apply(self, tensors: list[Tensor], scalars: Tensor) -> None:
        if self._fused_update is not None and tensors[0].is_cuda:
            self._fused_update(*tensors, scalars)
            return
        for weight, gradient, mean, square, compensation in zip(*(each.split(_PIECE) for each in tensors), strict=True):
            _update(weight, gradient, mean, square, compensation, scalars)


def _flat(tensor: Tensor) -> Tensor:
    """Return this rank's values, as a view."""
    return local(tensor).reshape(-1)


def _scalars(group: dict[str, Any], step: int, gradient_factor: float) -> Tensor:
    """Return the numbers of one update as a tensor, so that a compiled update serves every step."""
    beta1, beta2 = group["betas"]
    step_size = group["lr"] / (1 - beta1**step)
    correction = (1 - beta2**step) ** 0.5
    decay = group["lr"] * group["weight_decay"]
    return torch.tensor([gradient_factor, beta1, beta2, step_size, correction, group["eps"], decay, step % 2**15])


def _update(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, compensation: Tensor, scalars: Tensor
) -> None:
    factor, beta1, beta2, step_size, correction, epsilon, decay, step = scalars.unbind()
    gradient = gradient.float() * factor
    first = gradient.lerp(mean.float(), beta1)
    second = gradient.square().lerp(square.float(), beta2)
    exact = weight.float() + compensation.float()
    exact = exact - exact * decay - step_size * first / (second.sqrt() / correction + epsilon)
    # By its bits, since a compiler may leave out a cast to bf16 and back.
    if weight.dtype == torch.bfloat16:
        rounded = _without_low_bits(exact, 0x8000)
    else:
        rounded = exact
    seed = (second.view(torch.int32).long() ^ (step.long() * 0x9E3779B1)) & 0x7FFFFFFF
    noise = ((seed * 0x5BD1E995) >> 24) & 0xFFFF
    weight.copy_(rounded)
    compensation.copy_(exact - rounded)
    mean.copy_(first)
    square.copy_(_without_low_bits(second, noise.int()))


def _without_low_bits(values: Tensor, added: Tensor | int) -> Tensor:
    """Round fp32 values to bf16's precision: add to their low 16 bits, and then drop those."""
    return ((values.view(torch.int32) + added) & -0x10000).view(torch.float32)
