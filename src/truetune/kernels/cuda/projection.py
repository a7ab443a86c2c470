"""Linear layers that read one input, with their LoRA and 4-bit weights, forward and backward.

The products are cuBLAS's. An adapter's term is written first, and the base product adds to it as it finishes, so no
pass over the output is spent on the sum. A cast or dequantised weight lasts for one product.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truetune.kernels.cuda.jit import pointwise
from truetune.kernels.cuda.jit.launch import TILE, launch, tiles
from truetune.kernels.fast_path import falls_back_to
from truetune.kernels.matching import TENSORS, Projection


def _plain_dequantize(codes: Tensor, state: Any, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(codes.view(-1, 1), state).to(dtype)


@falls_back_to(_plain_dequantize, "4-bit weights")
def dequantize(codes: Tensor, state: Any, dtype: torch.dtype) -> Tensor:
    out, inner = codes.new_empty(state.shape, dtype=dtype), state.state2 if state.nested else None
    nested = (inner.code, inner.absmax, state.offset) if inner else (None, None, None)
    count, rows = out.numel() // state.blocksize, max(TILE // state.blocksize, 1)
    launch(
        pointwise.dequantize,
        (tiles(count, rows),),
        *(out, codes, state.code, state.absmax, *nested, count),
        **{"BLOCK": state.blocksize, "SCALE_BLOCK": inner.blocksize if inner else 1, "ROWS": rows, "num_warps": 8},
    )
    return out


def dense(layer: Projection, dtype: torch.dtype) -> Tensor:
    """The weight as `[outputs, inputs]`."""
    if layer.quant_state is not None:
        return dequantize(layer.weight, layer.quant_state, dtype)
    return layer.weight.to(dtype).T if layer.transposed else layer.weight.to(dtype)


def shares_casts(layers: Sequence[Projection]) -> bool:
    """Whether to leave them to autocast, whose one copy of a trained weight serves every step of the sampler."""
    return not torch.is_grad_enabled() and any(layer.lora_a is None and layer.weight.requires_grad for layer in layers)


def _stacked(layers: Sequence[Projection], dtype: torch.dtype) -> Tensor | None:
    """The adapters' A matrices as one, so that the input is read once for them all."""
    parts = [layer.lora_a for layer in layers if layer.lora_a is not None]
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).to(dtype) if parts else None


def _ranks(layers: Sequence[Projection]) -> list[int]:
    return [0 if layer.lora_a is None else len(layer.lora_a) for layer in layers]


def project(x: Tensor, layers: Sequence[Projection]) -> tuple[list[Tensor], Tensor | None]:
    """Each layer's output, in `x`'s precision, and the adapters' narrow intermediate for the backward pass."""
    stacked = _stacked(layers, x.dtype)
    narrow = None if stacked is None else x @ stacked.T
    parts: Sequence[Any] = [None] * len(layers) if narrow is None else narrow.split(_ranks(layers), 1)
    outputs = []
    for layer, part in zip(layers, parts, strict=True):
        bias = None if layer.bias is None else layer.bias.to(x.dtype)
        if layer.lora_b is None:
            outputs.append(torch.nn.functional.linear(x, dense(layer, x.dtype), bias))
            continue
        up = layer.lora_b.to(x.dtype).T
        out = _product(part, up, layer.scale) if bias is None else torch.addmm(bias, part, up, alpha=layer.scale)
        outputs.append(out.addmm_(x, dense(layer, x.dtype).T))
    return outputs, narrow


def _product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


class Backward:
    """The backward pass of those layers, from the gradients of their outputs."""

    def __init__(self, layers: Sequence[Projection], grads: Sequence[Tensor]) -> None:
        self.layers, self.grads, self.dtype = layers, grads, grads[0].dtype
        pairs = zip(layers, grads, strict=True)
        parts = [
            _product(g, layer.lora_b.to(self.dtype), layer.scale) for layer, g in pairs if layer.lora_b is not None
        ]
        self.grad_narrow = torch.cat(parts, 1) if len(parts) > 1 else parts[0] if parts else None

    def input_gradient(self) -> Tensor:
        stacked = _stacked(self.layers, self.dtype)
        total = None if stacked is None or self.grad_narrow is None else self.grad_narrow @ stacked
        for layer, grad in zip(self.layers, self.grads, strict=True):
            weight = dense(layer, self.dtype)
            total = grad @ weight if total is None else total.addmm_(grad, weight)
            del weight
        assert total is not None
        return total

    def tensor_gradients(self, x: Any, narrow: Any, needed: Sequence[bool]) -> list[Tensor | None]:
        """For each layer's tensors in turn. `x` and `narrow` are what `project` took and gave."""
        ranks, found = _ranks(self.layers), []
        by_a: Any = None
        if self.grad_narrow is not None and any(needed[2::TENSORS]):
            by_a = (self.grad_narrow.T @ x).split(ranks)
        narrows: Any = None if narrow is None else narrow.split(ranks, 1)
        for at, (layer, grad) in enumerate(zip(self.layers, self.grads, strict=True)):
            weight, bias, lora_a, lora_b = needed[at * TENSORS : (at + 1) * TENSORS]
            found += [
                (x.T @ grad if layer.transposed else grad.T @ x) if weight else None,
                grad.sum(0, dtype=torch.float32) if bias else None,
                by_a[at] if lora_a else None,
                _product(grad.T, narrows[at], layer.scale) if lora_b else None,
            ]
        return found
