"""The arithmetic of a linear layer with its LoRA and 4-bit weights, forward and backward."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from truetune.kernels.cpu import allocator, native
from truetune.kernels.cpu.patching import standing_gradient
from truetune.kernels.cpu.product import Term, product
from truetune.kernels.matching import TENSORS, Projection


def dense(layer: Projection, dtype: torch.dtype) -> Tensor:
    """Return the weight as `[outputs, inputs]`."""
    if layer.quant_state is not None:
        return dequantize(layer.weight, layer.quant_state, dtype)
    if layer.transposed:
        return layer.weight.T
    return layer.weight


def supported(layer: Projection | None) -> TypeGuard[Projection]:
    """Tell whether the kernels can read all of the layer's tensors."""
    if layer is None or not (layer.weight.is_cpu and layer.weight.is_contiguous()):
        return False
    if layer.quant_state is None and not native.supports(layer.weight):
        return False
    return all(tensor is None or native.supports(tensor) for tensor in (layer.bias, layer.lora_a, layer.lora_b))


def dequantize(codes: Tensor, state: Any, dtype: torch.dtype) -> Tensor:
    """Expand 4-bit codes by bitsandbytes' `QuantState`."""
    scales = state.absmax
    if state.nested:  # the scales are 8-bit codes themselves
        inner = state.state2
        spread = inner.absmax.repeat_interleave(inner.blocksize)[: len(scales)]
        scales = inner.code.index_select(0, scales.int()) * spread + state.offset
    out = allocator.empty(state.shape, dtype)
    native.call("dequantize", out, codes, scales.float(), state.code.float(), state.blocksize)
    return out


def project(x: Tensor, layer: Projection) -> tuple[Tensor, Tensor | None]:
    """Return the output, in `x`'s precision, and the adapter's narrow intermediate, which the backward pass needs."""
    terms = [(x, dense(layer, x.dtype).T)]
    narrow = None
    if layer.lora_a is not None and layer.lora_b is not None:
        narrow = product([(x, layer.lora_a.T)], x.dtype, scale=layer.scale)
        terms.append((narrow, layer.lora_b.T))
    return product(terms, x.dtype, start=layer.bias), narrow


class Backward:
    """The backward pass of one projection, from the gradient of its output."""

    def __init__(self, layer: Projection, grad: Tensor) -> None:
        self.layer = layer
        self.grad = grad
        if layer.lora_b is not None:
            self.grad_narrow = product([(grad, layer.lora_b)], grad.dtype, scale=layer.scale)

    def input_terms(self) -> list[Term]:
        """Return the products whose sum is the input's gradient."""
        terms = [(self.grad, dense(self.layer, self.grad.dtype))]
        if self.layer.lora_a is not None:
            terms.append((self.grad_narrow, self.layer.lora_a))
        return terms

    def tensor_gradients(self, x: Tensor, narrow: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
        """Return the gradients of the projection's tensors. `x` and `narrow` are what `project` took and gave."""
        layer = self.layer
        grad = self.grad
        gradients: list[Tensor | None] = [None] * TENSORS
        if needed[0] and layer.transposed:
            gradients[0] = _gradient_of(layer.weight, (x.T, grad), grad.dtype)
        elif needed[0]:
            gradients[0] = _gradient_of(layer.weight, (grad.T, x), grad.dtype)
        if needed[1]:
            gradients[1] = _gradient_of(layer.bias, (grad.new_ones(1, len(grad)), grad), grad.dtype)
        if needed[2]:
            gradients[2] = _gradient_of(layer.lora_a, (self.grad_narrow.T, x), grad.dtype)
        if needed[3]:
            gradients[3] = _gradient_of(layer.lora_b, (grad.T, narrow), grad.dtype)
        return gradients


def _gradient_of(parameter: Tensor | None, term: Term, dtype: torch.dtype) -> Tensor | None:
    """Return the product as the parameter's gradient, or None after adding it to the one that is there."""
    assert parameter is not None
    standing = standing_gradient(parameter)
    if standing is not None:
        total = _as_matrix(standing)
        product([term], dtype, out=total, start=total)
        return None
    gradient = allocator.empty_like(parameter)
    product([term], dtype, out=_as_matrix(gradient))
    return gradient


def _as_matrix(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor[None]
