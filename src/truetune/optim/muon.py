"""Muon for hidden matrices and AdamW for the rest, as one optimizer.

`torch.optim.Muon` takes whole two-dimensional tensors only, and always iterates in bf16. This one makes the same
update, also for stacked experts and sharded weights, and in fp32 where bf16 is slow or unwanted.
"""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from truetune.model.wrappers import local

MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients
_ITERATIONS = 5
_ADAMW_RMS = 0.2  # of a typical AdamW update; Liu et al., "Muon is Scalable for LLM Training"


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of the last two dimensions near 1, by Newton-Schulz iteration."""
    tall = matrices.size(-2) > matrices.size(-1)
    x = matrices.reshape(-1, *matrices.shape[-2:])
    if tall:
        x = x.mT
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    if tall:
        x = x.mT
    return x.reshape(matrices.shape)


class Shard(Protocol):
    """This rank's part of a matrix, which cannot be orthogonalised alone."""

    def gather(self, part: Tensor) -> Tensor: ...

    def take(self, whole: Tensor) -> Tensor: ...


class Muon(torch.optim.Optimizer):
    """Groups with `muon=True` get Muon; the others get AdamW.

    Updates are scaled to AdamW's size, so both share one learning rate and weight decay. That scale is the same for a
    matrix and its transpose, so GPT-2's Conv1D needs no case of its own.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        dtype: torch.dtype = torch.float32,
        fused: bool | None = None,
        shards: Mapping[nn.Parameter, Shard] | None = None,
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0, "muon": False})
        self._dtype = dtype
        self._fused = fused
        self._shards = shards or {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if group["muon"]:
                for parameter in parameters:
                    self._muon_step(parameter, group)
            elif parameters:
                self._adamw_step(parameters, group)

    def _muon_step(self, parameter: nn.Parameter, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        assert parameter.grad is not None
        momentum = state["momentum_buffer"].lerp_(parameter.grad, 1 - MOMENTUM)
        update = parameter.grad.lerp(momentum, MOMENTUM).to(self._dtype)
        shard = self._shards.get(parameter)
        if shard:
            update = shard.gather(update)
        update = orthogonalize(update)
        size = group["lr"] * _ADAMW_RMS * math.sqrt(max(update.shape[-2:]))
        if shard:
            update = shard.take(update)
        local(parameter).mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-size)

    def _adamw_step(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros(())
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
            state["step"] = state["step"].to(parameter.device if self._fused else "cpu")
        adamw(
            parameters,
            [parameter.grad for parameter in parameters if parameter.grad is not None],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=self._fused,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
