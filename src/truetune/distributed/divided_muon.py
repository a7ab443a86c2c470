"""Muon under tensor parallel, where a rank's matrices are plain tensors that hold a part of the real ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed

from truetune.distributed.shards import ShardedParameter, local
from truetune.distributed.tensor_parallel import TensorParallel
from truetune.optim.muon import _ADAMW_RMS, MOMENTUM, Muon, orthogonalize


class DividedMuon(Muon):
    """The same update. Each matrix is put together to be orthogonalised, and every rank keeps its part."""

    def __init__(self, plain: Muon, held: Sequence[ShardedParameter], tensor: TensorParallel) -> None:
        options = {name: plain.defaults[name] for name in ("lr", "betas", "eps")}
        super().__init__(plain.param_groups, **options, dtype=plain._dtype, fused=plain._fused)
        self._held, self._tensor = {each.parameter: each for each in held}, tensor

    def _muon_step(self, parameter: Any, group: dict[str, Any]) -> None:
        held, state = self._held[parameter], self.state[parameter]
        if parameter.shape == held.region.shape:
            super()._muon_step(parameter, group)
            return
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        momentum = state["momentum_buffer"].lerp_(parameter.grad, 1 - MOMENTUM)
        part = parameter.grad.lerp(momentum, MOMENTUM).to(self._dtype)
        part = part.full_tensor() if hasattr(part, "full_tensor") else part  # over FSDP2's ranks
        whole = part.new_zeros(held.region.shape)
        for outer, inner in self._tensor.region(held.name, whole.shape).blocks():
            whole[outer] = part[inner]
        distributed.all_reduce(whole, group=self._tensor.axis.group)
        update = held.region.take(orthogonalize(whole), whole.device)
        rate = group["lr"] * _ADAMW_RMS * math.sqrt(max(whole.shape[-2:]))
        local(parameter).mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-rate)
