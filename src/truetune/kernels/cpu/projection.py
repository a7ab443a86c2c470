"""A linear layer as plain tensors, with its LoRA and 4-bit weights, and its arithmetic forward and backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truetune.kernels.cpu import allocator, native
from truetune.kernels.cpu.patching import can_bypass, standing_gradient
from truetune.kernels.cpu.product import Term, product

_LORA_CLASSES = {"peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit"}
_FOUR_BIT_CLASS = "bitsandbytes.nn.modules.Linear4bit"
TENSORS = 4  # how many of a projection's fields, from the first, are tensors


class Projection(NamedTuple):
    """`x @ weight.T + bias + scale * (x @ lora_a.T) @ lora_b.T`."""

    weight: Tensor
    bias: Tensor | None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    scale: float = 1.0
    transposed: bool = False  # GPT-2 stores [inputs, outputs]
    quant_state: Any = None

    def dense(self, dtype: torch.dtype) -> Tensor:
        """The weight as `[outputs, inputs]`."""
        if self.quant_state is not None:
            return dequantize(self.weight, self.quant_state, dtype)
        return self.weight.T if self.transposed else self.weight


def _class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def is_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D) or _class_name(module) in {*_LORA_CLASSES, _FOUR_BIT_CLASS}


def read_projection(module: Any) -> Projection | None:
    """What calling `module` computes just now, or None if that is more than a `Projection` can say."""
    if type(module) in (nn.Linear, Conv1D):
        weight, bias = module.weight, module.bias
        if native.supports(weight) and weight.is_contiguous() and (bias is None or native.supports(bias)):
            return Projection(weight, bias, transposed=type(module) is Conv1D)
    elif _class_name(module) in _LORA_CLASSES:
        return _read_lora(module)
    elif _class_name(module) == _FOUR_BIT_CLASS and _is_plain_four_bit(module.weight):
        return Projection(module.weight.data, module.bias, quant_state=module.weight.quant_state)
    return None


def read_inner(module: nn.Module) -> Projection | None:
    """Likewise, for a module that will not be called."""
    return read_projection(module) if can_bypass(module) else None


def _read_lora(module: Any) -> Projection | None:
    base = read_inner(module.base_layer)
    if base is None or base.lora_a is not None or module.merged:
        return None
    active = [] if module.disable_adapters else [name for name in module.active_adapters if name in module.lora_A]
    if not active:
        return base
    name = active[0]
    if len(active) > 1 or name in module.lora_variant or type(module.lora_dropout[name]) is not nn.Identity:
        return None
    a, b = read_inner(module.lora_A[name]), read_inner(module.lora_B[name])
    if a is None or b is None or b.bias is not None:
        return None
    return Projection(base.weight, base.bias, a.weight, b.weight, module.scaling[name], *base[-2:])


def _is_plain_four_bit(weight: Any) -> bool:
    state = getattr(weight, "quant_state", None)
    if state is None or getattr(state, "packing_format_for_cpu", False):
        return False
    return weight.is_cpu and weight.dtype is torch.uint8 and state.shape[1] % state.blocksize == 0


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
    terms, narrow = [(x, layer.dense(x.dtype).T)], None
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
        terms = [(self.grad, self.layer.dense(self.grad.dtype))]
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
