"""The arithmetic of a linear layer with its LoRA and 4-bit weights, forward and backward."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from truetune.kernels.cpu import allocator, native
from truetune.kernels.cpu.patching import standing_gradient
from truetune.kernels.cpu.product import Term, product
from truetune.kernels.matching import Projection


def dense(layer: Projection, dtype: torch.dtype) -> Tensor:
    """The weight as `[outputs, inputs]`."""
    if layer.quant_state is not None:
        return dequantize(layer.weight, layer.quant_state, dtype)
    return layer.weight.T if layer.transposed else layer.weight


def supported(layer: Projection | None) -> TypeGuard[Projection]:
    if layer is None or not (layer.weight.is_cpu and layer.weight.is_contiguous()):
        return False
    floats = layer.weight if layer.quant_state is None else None, layer.bias, layer.lora_a, layer.lora_b
    return all(tensor is None or native.supports(tensor) for tensor in floats)


def dequantize(codes: Tensor, state: Any, dtype: torch.dtype) -> Tensor:
    scales = state.absmax
    if state.nested:  # the scales are 8-bit codes themselves
        inner = state.state2
        spread = inner.absmax.repeat_interleave(inner.blocksize)[: len(scales)]
        scales = inner.code.index_select(0, scales.int()) * spread + state.offset
    out = allocator.empty(state.shape, dtype)
    native.call("dequantize", out, codes, scales.float(), state.code.float(), state.blocksize)
    return out


def project(x: Tensor, layer: Projection) -> tuple[Tensor, Tensor | None]:
    """The output, in `x`'s precision, and the adapter's narrow intermediate that the backward pass needs."""
    terms, narrow = [(x, dense(layer, x.dtype).T)], None
    if layer.lora_a is not None and layer.lora_b is not None:
        narrow = product([(x, layer.lora_a.T)], x.dtype, scale=layer.scale)
        terms.append((narrow, layer.lora_b.T))
    return product(terms, x.dtype, start=layer.bias), narrow


class Backward:
    """The backward pass of one projection, from the gradient of its output."""

    def __init__(self, layer: Projection, grad: Tensor) -> None:
        self.layer, self.grad = layer, grad
        if layer.lora_b is not None:
            self.grad_narrow = product([(grad, layer.lora_b)], grad.dtype, scale=layer.scale)

    def input_terms(self) -> list[Term]:
        """Products whose sum is the input's gradient."""
        terms = [(self.grad, dense(self.layer, self.grad.dtype))]
        return terms if self.layer.lora_a is None else [*terms, (self.grad_narrow, self.layer.lora_a)]

    def tensor_gradients(self, x: Any, narrow: Any, needed: Sequence[bool]) -> list[Tensor | None]:
        """The gradients of the projection's tensors. `x` and `narrow` are what `project` took and gave."""
        layer, grad = self.layer, self.grad

        def like(parameter: Any, a: Tensor, b: Tensor) -> Tensor | None:
            if (standing := standing_gradient(parameter)) is not None:
                standing = standing if standing.dim() == 2 else standing[None]
                product([(a, b)], grad.dtype, out=standing, start=standing)
                return None
            out = allocator.empty_like(parameter)
            product([(a, b)], grad.dtype, out=out if out.dim() == 2 else out[None])
            return out

        return [
            like(layer.weight, *((x.T, grad) if layer.transposed else (grad.T, x))) if needed[0] else None,
            like(layer.bias, grad.new_ones(1, len(grad)), grad) if needed[1] else None,
            like(layer.lora_a, self.grad_narrow.T, x) if needed[2] else None,
            like(layer.lora_b, grad.T, narrow) if needed[3] else None,
        ]
