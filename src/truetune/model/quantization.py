"""Frozen weights in 4 or 8 bits, through bitsandbytes, computed the same way in training and in evaluation."""

import sys
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PretrainedConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from truetune.compat import no_hub_kernels
from truetune.errors import InputError, require
from truetune.model.precision import product_dtype
from truetune.model.spec import ModelSpec
from truetune.notices import notice

COMPRESSED_TENSORS = "compressed-tensors"
# Formats that have no backward pass, and that transformers can expand while it loads them.
_EXPANDABLE = ("mxfp4", "fp8", COMPRESSED_TENSORS)


def import_bitsandbytes() -> ModuleType:
    """Import bitsandbytes with no download of kernels, or name its install command."""
    with no_hub_kernels():
        return require("bitsandbytes", "quantize", "A model in 4 or 8 bits")


def require_compressed_tensors() -> None:
    """Name the install command of compressed-tensors, if it is missing."""
    require("compressed_tensors", "compress", "A model in the compressed-tensors format")


def stored_method(config: PretrainedConfig) -> str | None:
    """Return how the checkpoint itself is quantised, if it is."""
    stored = stored_quantization(config)
    if not stored:
        return None
    method = stored.get("quant_method", "bitsandbytes")
    return str(getattr(method, "value", method))


def stored_bits(config: PretrainedConfig) -> int | None:
    """Return 4 or 8 for a checkpoint in bitsandbytes' format."""
    if stored_method(config) != "bitsandbytes":
        return None
    if stored_quantization(config).get("load_in_4bit"):
        return 4
    return 8


def stored_quantization(config: PretrainedConfig) -> dict[str, Any]:
    """Return the checkpoint's `quantization_config`, which is empty for plain weights."""
    stored = getattr(config, "quantization_config", None) or {}
    if isinstance(stored, dict):
        return stored
    return stored.to_dict()


def base_bits(spec: ModelSpec) -> int | None:
    """Return the size of a frozen weight in a linear layer, if it is quantised."""
    if spec.quantization:
        return spec.quantization.bits
    return stored_bits(spec.config)


def stays_quantized(config: PretrainedConfig) -> bool:
    """Return whether a checkpoint is stored in a format that is not expanded as it loads, and so cannot be trained."""
    return stored_method(config) not in (None, *_EXPANDABLE)


def check_quantization(spec: ModelSpec) -> None:
    """Refuse to quantise a checkpoint that is stored quantised."""
    method = stored_method(spec.config)
    if method is None:
        return
    if spec.quantization and spec.quantization.bits != stored_bits(spec.config):
        raise InputError(
            f"{spec.base} is stored quantised ({method}) already.", remedy=f"Leave `{spec.quantization.setting}` out."
        )


def expanding_config(config: PretrainedConfig) -> QuantizationConfigMixin:
    """Make the config with which `from_pretrained` turns a checkpoint's codes into plain weights."""
    from transformers.quantizers import AutoQuantizationConfig

    if stored_method(config) == COMPRESSED_TENSORS:
        require_compressed_tensors()
    return AutoQuantizationConfig.from_dict(stored_quantization(config) | {"dequantize": True})


def quantization_config(
    spec: ModelSpec, dtype: torch.dtype, skip: Sequence[str] | None, has_adapter: bool
) -> QuantizationConfigMixin | None:
    """Make the config for `from_pretrained`, where it needs one. `skip` names all the modules to leave as they are."""
    method = stored_method(spec.config)
    if method == COMPRESSED_TENSORS:
        return expanding_config(spec.config)
    if method in _EXPANDABLE:
        if not (method == "mxfp4" and has_adapter):  # beside an adapter, the experts are packed again as they load
            notice(
                "weights_expanded",
                f"The checkpoint's {method} weights are expanded, since that format has no backward pass.",
            )
        return expanding_config(spec.config)
    if spec.quantization or method == "bitsandbytes":
        import_bitsandbytes()
    if method or spec.quantization is None:
        return None
    return BitsAndBytesConfig(
        load_in_4bit=spec.quantization.bits == 4,
        load_in_8bit=spec.quantization.bits == 8,
        bnb_4bit_quant_type=spec.quantization.kind,
        bnb_4bit_use_double_quant=spec.quantization.double,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=None if skip is None else list(skip),
    )


def make_steady(model: nn.Module, dtype: torch.dtype) -> None:
    """Make each quantised layer's output depend on its own token alone, in either mode."""
    bitsandbytes = sys.modules.get("bitsandbytes")
    if bitsandbytes is None:
        return
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.compute_dtype = dtype
            module.compute_type_is_set = True
            if module.weight.quant_state is not None:  # a stored one expands to the type that it was made from
                module.weight.quant_state.dtype = dtype
            # In eval mode it would repack its weight for a CPU kernel that has no backward pass.
            module.support_avx512bf16_for_cpu = False
        elif type(module) is bitsandbytes.nn.Linear8bitLt:
            module.__class__ = _weight_only_class()


def is_quantized(parameter: Tensor) -> bool:
    """Return whether bitsandbytes holds this parameter in 4 or 8 bits."""
    return type(parameter).__name__ in ("Params4bit", "Int8Params")


def dequantized(parameter: Any) -> Tensor:
    """Return the values that a quantised parameter computes with, in fp32."""
    if type(parameter).__name__ == "Int8Params":
        return _expand(parameter.data, parameter.SCB, torch.float32)
    parameter.quant_state.dtype = torch.float32
    return import_bitsandbytes().functional.dequantize_4bit(parameter.data, parameter.quant_state)


def weight_count(parameter: Tensor) -> int:
    """Count a parameter's weights, also where two share a byte, or ZeRO 3 has taken them away."""
    state = getattr(parameter, "quant_state", None)
    if state is not None:
        return int(state.shape.numel())
    return int(getattr(parameter, "ds_numel", parameter.numel()))


@cache
def _weight_only_class() -> type:
    class Linear8bit(import_bitsandbytes().nn.Linear8bitLt):  # type: ignore[misc]
        """LLM.int8() also rounds its inputs, but for outlier columns that it picks from the whole batch. An example's
        result would then depend on its neighbours. This keeps the 8-bit weights, and leaves the inputs as they are."""

        def forward(self, x: Tensor) -> Tensor:
            if self.weight.SCB is not None:
                scales = self.weight.SCB
            else:
                scales = self.state.SCB
            dtype = product_dtype(x)
            out = _EightBitProduct.apply(x.to(dtype), self.weight.data, scales)
            if self.bias is None:
                return out
            return out + self.bias.to(dtype)

    return Linear8bit


class _EightBitProduct(torch.autograd.Function):
    """The weight is expanded again in the backward pass, so only its codes are held."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        ctx.weight = codes, scales
        return nn.functional.linear(x, _expand(codes, scales, x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        codes, scales = ctx.weight
        return grad @ _expand(codes, scales, grad.dtype), None, None


def _expand(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.to(dtype).mul_(scales[:, None] / 127)
