"""Frozen weights in 4 or 8 bits, through bitsandbytes, computed the same way in training and in evaluation."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from truetune import console
from truetune.compat import no_hub_kernels
from truetune.config import Settings
from truetune.errors import InputError, require

# Formats that have no backward pass, and that transformers can expand while it loads them.
_EXPANDABLE = ("mxfp4", "fp8")


def import_bitsandbytes() -> Any:
    with no_hub_kernels():
        return require("bitsandbytes", "quantize", "A model in 4 or 8 bits")


def stored_method(config: Any) -> str | None:
    """How the checkpoint itself is quantised, if it is."""
    stored = getattr(config, "quantization_config", None)
    if not stored:
        return None
    method = (stored if isinstance(stored, dict) else stored.to_dict()).get("quant_method", "bitsandbytes")
    return str(getattr(method, "value", method))


def stored_bits(config: Any) -> int | None:
    """4 or 8, for a checkpoint in bitsandbytes' format."""
    if stored_method(config) != "bitsandbytes":
        return None
    stored = config.quantization_config
    return 4 if (stored if isinstance(stored, dict) else stored.to_dict()).get("load_in_4bit") else 8


def base_bits(config: Any, settings: Settings) -> int | None:
    """The size of a frozen weight in a linear layer, if it is quantised."""
    return stored_bits(config) or (4 if settings.load_in_4bit else 8 if settings.load_in_8bit else None)


def check_quantization(name: str, config: Any, settings: Settings) -> None:
    method = stored_method(config)
    if settings.trains and not settings.lora_r:
        if settings.quantized:
            asked = settings.changed("load_in_4bit", "load_in_8bit")[0]
            raise InputError(
                f"Quantised weights cannot be trained. Add an adapter (--lora_r 16), or leave {asked} out."
            )
        if method not in (None, *_EXPANDABLE):
            raise InputError(
                f"{name} is stored quantised ({method}), so its weights cannot be trained. "
                "Add an adapter (--lora_r 16), or name the original model."
            )
    if method and settings.quantized and stored_bits(config) != (4 if settings.load_in_4bit else 8):
        asked = settings.changed("load_in_4bit", "load_in_8bit")[0]
        raise InputError(f"{name} is stored quantised ({method}) already. Leave {asked} out.")


def quantization_config(config: Any, settings: Settings, dtype: torch.dtype, skip: Sequence[str] | None = None) -> Any:
    """For `from_pretrained`; None where it needs none. `skip` names all the modules to leave as they are."""
    from transformers import BitsAndBytesConfig
    from transformers.quantizers import AutoQuantizationConfig

    method = stored_method(config)
    if method in _EXPANDABLE:
        if not (method == "mxfp4" and settings.lora_r):  # beside an adapter, the experts are packed again as they load
            console.notice(f"The checkpoint's {method} weights are expanded, since that format has no backward pass.")
        return AutoQuantizationConfig.from_dict(dict(config.quantization_config) | {"dequantize": True})
    if settings.quantized or method == "bitsandbytes":
        import_bitsandbytes()
    if method or not settings.quantized:
        return None
    return BitsAndBytesConfig(
        load_in_4bit=settings.load_in_4bit,
        load_in_8bit=settings.load_in_8bit,
        bnb_4bit_quant_type=settings.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=settings.bnb_4bit_use_double_quant,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=None if skip is None else list(skip),
    )


def make_steady(model: nn.Module, dtype: torch.dtype) -> None:
    """Make each quantised layer's output depend on its own token alone, in either mode."""
    if (bitsandbytes := sys.modules.get("bitsandbytes")) is None:
        return
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.compute_dtype, module.compute_type_is_set = dtype, True
            if module.weight.quant_state is not None:  # a stored one expands to the type that it was made from
                module.weight.quant_state.dtype = dtype
            # In eval mode it would repack its weight for a CPU kernel that has no backward pass.
            module.support_avx512bf16_for_cpu = False
        elif type(module) is bitsandbytes.nn.Linear8bitLt:
            module.__class__ = _weight_only_class()


def is_quantized(parameter: Tensor) -> bool:
    return type(parameter).__name__ in ("Params4bit", "Int8Params")


def dequantized(parameter: Any) -> Tensor:
    """The values that a quantised parameter computes with, in fp32."""
    if type(parameter).__name__ == "Int8Params":
        return _expand(parameter.data, parameter.SCB, torch.float32)
    parameter.quant_state.dtype = torch.float32
    return import_bitsandbytes().functional.dequantize_4bit(parameter.data, parameter.quant_state)


def weight_count(parameter: Tensor) -> int:
    """A packed parameter holds two weights a byte."""
    state = getattr(parameter, "quant_state", None)
    return int(state.shape.numel() if state is not None else getattr(parameter, "ds_numel", parameter.numel()))


@cache
def _weight_only_class() -> type:
    class Linear8bit(import_bitsandbytes().nn.Linear8bitLt):  # type: ignore[misc]
        """LLM.int8() also rounds its inputs, but for outlier columns that it picks from the whole batch. An example's
        result would then depend on its neighbours. This keeps the 8-bit weights, and leaves the inputs as they are."""

        def forward(self, x: Tensor) -> Tensor:
            scales = self.weight.SCB if self.weight.SCB is not None else self.state.SCB
            kind = x.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
            out = _EightBitProduct.apply(x.to(dtype), self.weight.data, scales)
            return out if self.bias is None else out + self.bias.to(dtype)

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
