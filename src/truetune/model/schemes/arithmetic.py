"""How each scheme rounds. Training and exports both round here, so they agree on every weight.

A value is a code times a scale. Scales have so few digits that rounding a rounded weight changes nothing, and that a
4-bit weight is exact in bf16.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from truetune.core.schemes import SchemeName

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP4_MAX = 6.0
_TINY = 2.0**-60  # the scale of values that are all zero
_FP32_DIGITS = 24


@dataclass(frozen=True)
class Scheme(ABC):
    """One way of rounding a linear layer. Tensors are in fp32, and a weight is `[..., outputs, inputs]`.

    Attributes:
        group: How many neighbouring inputs share a weight's scale. None for a whole row.
    """

    group: int | None = None

    name: ClassVar[SchemeName]
    preset: ClassVar[str]  # compressed-tensors' name for it
    file_format: ClassVar[str]  # and for the way that it is stored
    groups: ClassVar[tuple[int | None, ...]] = (None,)  # the sizes that servers have kernels for, best first
    stretches: ClassVar[tuple[float, ...]] = (1.0,)  # of a scale, for calibration to choose from
    code_dtype: ClassVar[torch.dtype] = torch.int8
    rounds_inputs: ClassVar[bool] = True
    packs_experts: ClassVar[bool] = False  # whether transformers can load a mixture's experts in it

    @abstractmethod
    def codes(self, scaled: Tensor) -> Tensor:
        """Return the nearest code to each value, which has been divided by its scale."""

    @abstractmethod
    def group_scales(self, grouped: Tensor) -> Tensor:
        """Return the scale with which the codes span the last dimension. That is kept, with a size of 1."""

    def rounded_inputs(self, x: Tensor, global_scale: float | None = None) -> Tensor:
        """Round a layer's inputs, each token's by itself."""
        return x

    def grouped(self, weight: Tensor) -> Tensor:
        """Give the values that share a scale a last dimension of their own."""
        return weight.unflatten(-1, (-1, self.group or weight.shape[-1]))

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Round each value by itself. Returns the codes, and the scales as `[..., outputs, groups]`."""
        grouped = self.grouped(weight)
        scales = self.group_scales(grouped)
        return self.codes(grouped / scales).flatten(-2), scales.squeeze(-1)

    def values(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Return what the codes stand for."""
        return (self.grouped(codes.float()) * scales[..., None]).flatten(-2)

    def rounded(self, weight: Tensor) -> Tensor:
        return self.values(*self.quantize(weight))


class Int4(Scheme):
    name = "w4a16"
    preset = "W4A16"
    file_format = "pack-quantized"
    groups = (128, 64, 32)
    stretches = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7)
    rounds_inputs = False
    packs_experts = True

    def codes(self, scaled: Tensor) -> Tensor:
        return scaled.round().clamp_(-8, 7)

    def group_scales(self, grouped: Tensor) -> Tensor:
        above = _divided(grouped.amax(-1, keepdim=True), 7)
        below = _divided(grouped.amin(-1, keepdim=True), -8)
        return _with_digits(torch.maximum(above, below), 5).clamp(min=2.0**-20)  # fp16 holds it too


class Int8(Scheme):
    name = "w8a8"
    preset = "W8A8"
    file_format = "int-quantized"

    def codes(self, scaled: Tensor) -> Tensor:
        return scaled.round().clamp_(-128, 127)

    def group_scales(self, grouped: Tensor) -> Tensor:
        return _with_digits(_span(grouped, 127), 8)

    def rounded_inputs(self, x: Tensor, global_scale: float | None = None) -> Tensor:
        scales = _span(x, 127.5)
        return self.codes(x / scales) * scales


class Float8(Scheme):
    name = "fp8"
    preset = "FP8_DYNAMIC"
    file_format = "float-quantized"
    code_dtype = FP8
    packs_experts = True

    def codes(self, scaled: Tensor) -> Tensor:
        return _as_fp8(scaled)

    def group_scales(self, grouped: Tensor) -> Tensor:
        return _with_digits(_span(grouped, FP8_MAX), 8)

    def rounded_inputs(self, x: Tensor, global_scale: float | None = None) -> Tensor:
        scales = _span(x, FP8_MAX)
        return self.codes(x / scales) * scales


class Float4(Scheme):
    """Files hold each group's scale in FP8, times a scale for the whole tensor.

    Exports make that one a power of two, which moves FP8's range and none of its digits. So training needs none.
    """

    name = "nvfp4"
    preset = "NVFP4"
    file_format = "nvfp4-pack-quantized"
    groups = (16,)
    stretches = (1.0, 0.88, 0.94, 1.06, 1.12, 1.25, 1.4, 1.5)
    code_dtype = FP8

    def codes(self, scaled: Tensor) -> Tensor:
        size = scaled.abs()
        step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
        return ((scaled / step).round_() * step).clamp_(-FP4_MAX, FP4_MAX)

    def group_scales(self, grouped: Tensor) -> Tensor:
        return _with_digits(_span(grouped, FP4_MAX), 4)

    def rounded_inputs(self, x: Tensor, global_scale: float | None = None) -> Tensor:
        if global_scale is None:
            return self.rounded(x)
        grouped = self.grouped(x)
        scales = (_as_fp8(_span(grouped, FP4_MAX) * global_scale) / global_scale).clamp(min=_TINY)
        return (self.codes(grouped / scales) * scales).flatten(-2)


KINDS: dict[str, type[Scheme]] = {kind.name: kind for kind in (Int4, Int8, Float8, Float4)}


def _span(values: Tensor, largest_code: float) -> Tensor:
    return _divided(values.abs().amax(-1, keepdim=True), largest_code).clamp(min=_TINY)


def _divided(values: Tensor, divisor: float) -> Tensor:
    """Given a plain number, a GPU multiplies by its inverse, and so breaks ties otherwise than a CPU."""
    return values / torch.full_like(values, divisor)


def _with_digits(values: Tensor, digits: int) -> Tensor:
    """Round to so many significant binary digits. A tie goes to the even neighbour."""
    dropped = _FP32_DIGITS - digits
    bits = values.contiguous().view(torch.int32)
    nudged = bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)
    return (nudged & -(1 << dropped)).view(torch.float32)


def _as_fp8(values: Tensor) -> Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8).float()
