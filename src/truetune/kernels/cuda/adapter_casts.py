"""The adapters' matrices in the precision of the products.

Adapters are kept in fp32. To cast each where it is used takes over a thousand small kernels in a pass of an 8B model,
so all are cast together when a pass begins.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from truetune.kernels.fast_path import Undo
from truetune.kernels.matching import Projection
from truetune.model.scorer import Scorer


@dataclass(frozen=True)
class Adapters:
    """The LoRA matrices of layers that read one input. The lists have an entry for each layer."""

    down: Tensor  # the A matrices, stacked so that the input is read once for them all
    ups: list[Tensor | None]
    spans: list[slice]  # each layer's rows of `down`
    scale: float


class AdapterCasts:
    """Gives the casts that a layer needs: those of the running pass, or else new ones."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._kept: dict[tuple[object, ...], Adapters] = {}
        self._weights: list[Tensor] = []
        self._casts: list[Tensor] = []

    def install(self, undo_users: Undo) -> Undo:
        """Start to follow the weights. The result stops that, and undoes the layers that use these casts."""
        hook = self._scorer.model.register_forward_pre_hook(lambda *_: self._refresh())

        def undo() -> None:
            hook.remove()
            undo_users()

        return undo

    def of(self, layers: Sequence[Projection], dtype: torch.dtype) -> Adapters | None:
        """The adapters of `layers`, which must have one scale. None if they have no adapter."""
        adapted = [layer for layer in layers if layer.lora_a is not None]
        if not adapted:
            return None
        if not self._in_pass():
            return _cast(layers, dtype)
        key = (dtype, adapted[0].scale, *(id(layer.lora_a) for layer in layers))
        if key not in self._kept:
            self._keep(key, layers, _cast(layers, dtype))
        return self._kept[key]

    def _in_pass(self) -> bool:
        """Sharded weights are whole only inside their own block, so they cannot be cast ahead."""
        return self._scorer.batch is not None and not self._scorer.sharded

    def _keep(self, key: tuple[object, ...], layers: Sequence[Projection], adapters: Adapters) -> None:
        self._kept[key] = adapters
        for layer, span, up in zip(layers, adapters.spans, adapters.ups, strict=True):
            if layer.lora_a is not None and layer.lora_b is not None and up is not None:
                self._weights += [layer.lora_a, layer.lora_b]
                self._casts += [adapters.down[span], up]

    @torch.no_grad()
    def _refresh(self) -> None:
        if self._casts and self._in_pass():
            torch._foreach_copy_(self._casts, self._weights)


@torch.no_grad()
def _cast(layers: Sequence[Projection], dtype: torch.dtype) -> Adapters:
    downs: list[Tensor] = []
    ups: list[Tensor | None] = []
    spans: list[slice] = []
    scale = 1.0
    rank = 0
    for layer in layers:
        if layer.lora_a is None or layer.lora_b is None:
            ups.append(None)
            spans.append(slice(rank, rank))
            continue
        downs.append(layer.lora_a)
        ups.append(layer.lora_b.to(dtype, copy=True))
        spans.append(slice(rank, rank + len(layer.lora_a)))
        rank += len(layer.lora_a)
        scale = layer.scale
    return Adapters(torch.cat(downs).to(dtype), ups, spans, scale)
