"""AdamW on bf16 weights, in 10 bytes a weight: the weight, its gradient, two moments and a compensation, 2 bytes each.

An update too small for a bf16 weight gathers in its compensation (Kahan's summation). The second moment changes by a
thousandth a step, which rounding to nearest would lose too, so it is rounded stochastically. Its random bits are a
hash of the value and the step, and so the same on any layout.
"""

from typing import Any

import torch
from torch import Tensor

from truetune.kernels.compiled import compiled_or_plain

_PIECE = 1 << 20  # values at a time where the update is not fused, so that its fp32 copies stay in the cache


class KahanAdamW(torch.optim.Optimizer):
    grad_scale: Tensor | None = None  # the gradients are divided by it, as in torch's fused optimizers

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float, fuse: bool
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})
        self._fused_update = compiled_or_plain("the optimizer", _update, _update, dynamic=True) if fuse else None

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        factor = 1.0 if self.grad_scale is None else 1 / float(self.grad_scale)
        for group in self.param_groups:
            scalars: dict[int, Tensor] = {}  # by step; as a tensor, so that a compiled update serves every step
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not (state := self.state[weight]):
                    state.update({name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq", "compensation")})
                state["step"] = step = int(state.get("step", 0)) + 1
                tensors = [weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], state["compensation"]]
                flat = [
                    (each.to_local() if hasattr(each, "to_local") else each.detach()).reshape(-1) for each in tensors
                ]
                if step not in scalars:
                    (beta1, beta2), rate = group["betas"], group["lr"]
                    values = [factor, beta1, beta2, rate / (1 - beta1**step), (1 - beta2**step) ** 0.5, group["eps"]]
                    scalars[step] = torch.tensor([*values, rate * group["weight_decay"], step % 2**15]).to(
                        flat[0].device
                    )
                if self._fused_update is not None and flat[0].is_cuda:
                    self._fused_update(*flat, scalars[step])
                    continue
                for pieces in zip(*(each.split(_PIECE) for each in flat), strict=True):
                    _update(*pieces, scalars[step])  # type: ignore[call-arg]


def _update(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, compensation: Tensor, scalars: Tensor
) -> None:
    factor, beta1, beta2, step_size, correction, epsilon, decay, step = scalars.unbind()
    gradient = gradient.float() * factor
    first, second = gradient.lerp(mean.float(), beta1), gradient.square().lerp(square.float(), beta2)
    exact = weight.float() + compensation.float()
    exact = exact - exact * decay - step_size * first / (second.sqrt() / correction + epsilon)
    # By its bits, since a compiler may leave out a cast to bf16 and back.
    rounded = _without_low_bits(exact, 0x8000) if weight.dtype == torch.bfloat16 else exact
    noise = ((second.view(torch.int32).long() ^ step.long() * 0x9E3779B1) & 0x7FFFFFFF) * 0x5BD1E995 >> 24 & 0xFFFF
    weight.copy_(rounded)
    compensation.copy_(exact - rounded)
    mean.copy_(first)
    square.copy_(_without_low_bits(second, noise.int()))


def _without_low_bits(values: Tensor, added: Tensor | int) -> Tensor:
    return ((values.view(torch.int32) + added) & -0x10000).view(torch.float32)
