"""Balancing experts by a bias on their routing scores, with no loss term: DeepSeek-V3, section 2.1.2.

The bias becomes a parameter whose "gradient" is each expert's load. So it is summed over micro-batches and ranks,
checkpointed and saved as the others are. It is taken out before the norm, and moved by its own rule.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truetune.model.experts.routed import is_experts
from truetune.model.layers.balance import token_weights
from truetune.model.scorer import Scorer

_BIAS = "e_score_correction_bias"


def biased_routers(model: nn.Module) -> list[nn.Module]:
    """Return the routers that choose their experts with a bias."""
    return [module for module in model.modules() if hasattr(module, _BIAS)]


def train_biases(model: nn.Module) -> None:
    """Make each router's bias a parameter."""
    for router in biased_routers(model):
        values = getattr(router, _BIAS).detach().float()
        delattr(router, _BIAS)
        setattr(router, _BIAS, nn.Parameter(values))


class BiasBalancer:
    """Counts each expert's tokens during a step, and moves its bias by `rate` towards an even load."""

    def __init__(self, scorer: Scorer, rate: float) -> None:
        self._rate = rate
        self._routers: list[nn.Module] = []
        self._loads: list[Tensor | None] = []
        assert not scorer.packing.minimal  # each example counts all its own tokens
        for block in scorer.base.modules():
            experts = next(filter(is_experts, block.children()), None)
            if experts is not None:
                router = next(module for module in block.modules() if hasattr(module, _BIAS))
                experts.register_forward_pre_hook(partial(_count, scorer, router), prepend=True)
                self._routers.append(router)

    def take_loads(self) -> None:
        """Take the loads out of the gradients, once the ranks have summed them."""
        self._loads = [getattr(router, _BIAS).grad for router in self._routers]
        for router in self._routers:
            getattr(router, _BIAS).grad = None

    def update(self) -> None:
        for router, load in zip(self._routers, self._loads, strict=True):
            if load is not None:
                getattr(router, _BIAS).data += self._rate * (load.sum() - load * load.numel()).sign()


def _count(
    scorer: Scorer, router: nn.Module, _experts: nn.Module, inputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...] | None:
    batch = scorer.batch
    if batch is None or not torch.is_grad_enabled():
        return None
    hidden, choices, weights = inputs
    bias = getattr(router, _BIAS)
    counted = (token_weights(batch) * batch.request.real).repeat_interleave(choices.shape[-1])
    load = bias.new_zeros(bias.numel()).index_add_(0, choices.flatten(), counted).view(bias.shape)
    return hidden, choices, _WithLoad.apply(weights, bias, load)


class _WithLoad(torch.autograd.Function):
    """Passes the routing weights on, and gives the bias the load as its gradient."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, bias: Tensor, load: Tensor) -> Tensor:
        ctx.load = load
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, ctx.load, None
