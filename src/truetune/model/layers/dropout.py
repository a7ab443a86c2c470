"""Dropout whose masks depend on the seed, the step and the text alone, and so not on the layout.

A token's mask is a slice of one fixed pool of random bits. The slice starts at a hash of the token's path, the
module and the step. That is also quicker than drawing new bits, and needs no generator state.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

POOL_OFFSETS = 1 << 22
_LONGEST_SLICE = 1 << 20
DropoutKernel = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class AttentionDropout(NamedTuple):
    """The weight of key position k for a query is kept when `pool[offsets[head, query] + k]`."""

    probability: float
    pool: Tensor  # bool
    offsets: Tensor  # int64 [heads, tokens]


def plain_drop(values: Tensor, pool: Tensor, offsets: Tensor, scale: float) -> Tensor:
    """Apply dropout in plain code. Each row of `values` keeps what the pool says from the row's offset on."""
    kept = pool.unfold(0, values.shape[-1], 1).index_select(0, offsets)
    return values * kept.view(values.shape) * scale


class KeyedDropout:
    """Takes over the model's dropout layers. Outside `keyed`, they draw their masks as usual."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self.seed = seed
        self.step = 0
        self.token_keys: Tensor | None = None  # of the batch in hand
        self.kernel: DropoutKernel = plain_drop
        self._pools: dict[tuple[float, torch.device], Tensor] = {}
        self._salts: dict[int, int] = {}
        for name, module in model.named_modules():
            self._salts[id(module)] = zlib.crc32(name.encode())
            if type(module) is nn.Dropout and 0 < module.p < 1:
                module.forward = partial(self._drop, module)  # type: ignore[method-assign]

    @contextmanager
    def keyed(self, token_keys: Tensor | None, step: int, kernel: DropoutKernel) -> Iterator[None]:
        outer = self.token_keys, self.step, self.kernel
        self.token_keys = token_keys
        self.step = step
        self.kernel = kernel
        try:
            yield
        finally:
            self.token_keys, self.step, self.kernel = outer

    def pool(self, probability: float, device: torch.device) -> Tensor:
        """Return the fixed random bits, each of which is false with this probability."""
        if (probability, device) not in self._pools:
            draws = torch.rand(POOL_OFFSETS + _LONGEST_SLICE, generator=torch.Generator().manual_seed(self.seed))
            self._pools[probability, device] = (draws >= probability).to(device)
        return self._pools[probability, device]

    def offsets(self, module: nn.Module, streams: int = 1) -> Tensor:
        """Return `[streams, tokens]` places in the pool."""
        assert self.token_keys is not None
        salt = zlib.crc32(self.step.to_bytes(8, "little"), self._salts.get(id(module), 0)) >> 1
        stream = torch.arange(streams, device=self.token_keys.device)[:, None]
        mixed = ((self.token_keys.flatten() ^ salt) + stream * 0x3C6EF35F) % (1 << 31) * 0x5BD1E995
        return (mixed ^ (mixed >> 29)) % POOL_OFFSETS

    def for_attention(self, module: nn.Module, probability: float, query: Tensor) -> AttentionDropout:
        return AttentionDropout(probability, self.pool(probability, query.device), self.offsets(module, query.shape[1]))

    def _drop(self, module: nn.Dropout, values: Tensor) -> Tensor:
        if not module.training:
            return values
        width = values.shape[-1]
        if self.token_keys is None or values.numel() != self.token_keys.numel() * width:  # not one row a token
            return nn.functional.dropout(values, module.p)
        return self.kernel(values, self.pool(module.p, values.device), self.offsets(module)[0], 1 / (1 - module.p))
