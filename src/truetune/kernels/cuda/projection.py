"""Linear layers that read one input, with their LoRA and 4-bit weights, forward and backward.

The products are cuBLAS's. An adapter's term is written first, and the base product adds to it as it finishes, so no
pass over the output is spent on the sum. A cast or dequantised weight lasts for one product.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truetune.kernels.cuda.adapter_casts import AdapterCasts
from truetune.kernels.cuda.jit import pointwise
from truetune.kernels.cuda.jit.launch import TILE, launch, tiles
from truetune.kernels.fast_path import falls_back_to
from truetune.kernels.matching import Projection

QuantState = Any  # bitsandbytes' class, which is an extra


def _plain_dequantize(codes: Tensor, state: QuantState, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(codes.view(-1, 1), state).to(dtype)


@falls_back_to(_plain_dequantize, "4-bit weights")
def dequantize(codes: Tensor, state: QuantState, dtype: torch.dtype) -> Tensor:
    """The weight that bitsandbytes' 4-bit `codes` stand for."""
    out = codes.new_empty(state.shape, dtype=dtype)
    nested_scales = (None, None, None)
    scale_block = 1
    if state.nested:
        nested_scales = (state.state2.code, state.state2.absmax, state.offset)
        scale_block = state.state2.blocksize
    blocks = out.numel() // state.blocksize
    rows = max(TILE // state.blocksize, 1)
    arguments = (out, codes, state.code, state.absmax, *nested_scales, blocks)
    launch(
        pointwise.dequantize,
        (tiles(blocks, rows),),
        *arguments,
        BLOCK=state.blocksize,
        SCALE_BLOCK=scale_block,
        ROWS=rows,
        num_warps=8,
    )
    return out


def dense_weight(layer: Projection, dtype: torch.dtype) -> Tensor:
    """The layer's weight as `[outputs, inputs]`."""
    if layer.quant_state is not None:
        return dequantize(layer.weight, layer.quant_state, dtype)
    weight = layer.weight.to(dtype)
    return weight.T if layer.transposed else weight


def can_group(layers: Sequence[Projection]) -> bool:
    """Whether a `LayerGroup` should compute these layers."""
    if not torch.is_grad_enabled() and any(layer.lora_a is None and layer.weight.requires_grad for layer in layers):
        return False  # autocast's one copy of a trained weight serves every step of the sampler
    return len({layer.scale for layer in layers if layer.lora_a is not None}) <= 1


def gradient_product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`left @ right`, for a weight that is kept in `dtype`. cuBLAS hands over its fp32 sums unrounded."""
    if left.is_cuda and dtype == torch.float32 and left.dtype != dtype:
        return torch.mm(left, right, out_dtype=dtype)
    return torch.mm(left, right)


class LayerGroup:
    """Linear layers that read one input, for one pass. Inputs and outputs are `[tokens, features]`.

    `narrow` is the adapters' intermediate, `scale * x @ A.T`, for all of the layers side by side.
    """

    def __init__(self, layers: Sequence[Projection], dtype: torch.dtype, casts: AdapterCasts) -> None:
        self.layers = layers
        self.dtype = dtype
        self.adapters = casts.of(layers, dtype)
        # The inputs of an autograd function, in the order of `weight_gradients`.
        self.trained = [
            tensor
            for layer in layers
            for tensor in (layer.weight, layer.bias, layer.lora_a, layer.lora_b)
            if tensor is not None and tensor.requires_grad
        ]

    def narrow(self, x: Tensor) -> Tensor | None:
        if self.adapters is None:
            return None
        narrow = x.new_empty(x.shape[0], self.adapters.down.shape[0])
        return narrow.addmm_(x, self.adapters.down.T, beta=0, alpha=self.adapters.scale)

    def empty_outputs(self, x: Tensor) -> list[Tensor]:
        """Room for each layer's output, with the leading dimensions of `x`, which may have any number."""
        return [x.new_empty(*x.shape[:-1], _output_size(layer)) for layer in self.layers]

    def fill(self, outputs: Sequence[Tensor], x: Tensor, narrow: Tensor | None) -> None:
        """Write each layer's output. Gradients must be off."""
        for at, layer in enumerate(self.layers):
            out = outputs[at].flatten(0, -2)
            weight = dense_weight(layer, self.dtype).T
            up = self.adapters.ups[at] if self.adapters else None
            if self.adapters is None or narrow is None or up is None:
                self._write_product(out, x, weight, layer.bias)
            else:
                self._write_product(out, narrow[:, self.adapters.spans[at]], up.T, layer.bias)
                out.addmm_(x, weight)
            del weight  # or two dequantised weights would be held at once

    def _write_product(self, out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> None:
        if bias is None:
            torch.mm(left, right, out=out)
        else:
            torch.addmm(bias.to(self.dtype), left, right, out=out)

    def narrow_gradient(self, grads: Sequence[Tensor]) -> Tensor | None:
        """The gradient of `x @ A.T`, from those of the outputs."""
        if self.adapters is None:
            return None
        result = grads[0].new_empty(grads[0].shape[0], self.adapters.down.shape[0])
        for grad, up, span in zip(grads, self.adapters.ups, self.adapters.spans, strict=True):
            if up is not None:
                result[:, span].addmm_(grad, up, beta=0, alpha=self.adapters.scale)
        return result

    def input_gradient(self, grads: Sequence[Tensor], grad_narrow: Tensor | None) -> Tensor:
        total = None
        if self.adapters is not None and grad_narrow is not None:
            total = torch.mm(grad_narrow, self.adapters.down)
        for layer, grad in zip(self.layers, grads, strict=True):
            if total is None:
                total = torch.mm(grad, dense_weight(layer, self.dtype))
            else:
                total.addmm_(grad, dense_weight(layer, self.dtype))
        assert total is not None
        return total

    def weight_gradients(
        self, x: Tensor, narrow: Tensor | None, grads: Sequence[Tensor], grad_narrow: Tensor | None
    ) -> list[Tensor]:
        """The gradients of `trained`."""
        found = []
        by_down = None
        for at, (layer, grad) in enumerate(zip(self.layers, grads, strict=True)):
            if layer.weight.requires_grad:
                left, right = (x, grad) if layer.transposed else (grad, x)
                found.append(gradient_product(left.T, right, layer.weight.dtype))
            if layer.bias is not None and layer.bias.requires_grad:
                found.append(grad.sum(0, dtype=torch.float32))
            if layer.lora_a is None or layer.lora_b is None:
                continue
            assert self.adapters is not None and narrow is not None and grad_narrow is not None
            span = self.adapters.spans[at]
            if layer.lora_a.requires_grad:
                if by_down is None:
                    by_down = gradient_product(grad_narrow.T, x, layer.lora_a.dtype)
                found.append(by_down[span])
            if layer.lora_b.requires_grad:
                found.append(gradient_product(grad.T, narrow[:, span], layer.lora_b.dtype))
        return found


def _output_size(layer: Projection) -> int:
    if layer.quant_state is not None:
        return int(layer.quant_state.shape[0])
    return layer.weight.shape[1 if layer.transposed else 0]
