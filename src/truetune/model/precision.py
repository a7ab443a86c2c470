"""Which number format a device computes in."""

import torch

from truetune.compat import cpu_has_bf16
from truetune.config import RunConfig
from truetune.config.groups.training import Precision
from truetune.errors import InputError, require
from truetune.notices import notice

# Under fp8, all but the linear layers' products is in bf16.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
_FP8_FROM = (8, 9)  # Ada's compute capability
# The start of the types of models whose activations are reported to pass fp16's largest value.
_OVERFLOW_IN_FP16 = ("gemma2", "gemma3", "gemma4", "glm4", "gpt_oss", "plamo2")


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether the device has instructions for bf16."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8 or torch.version.hip is not None
    if device.type == "cpu":
        return cpu_has_bf16()
    return device.type == "neuron"


def why_not_fp16(config: RunConfig, model_type: str) -> str | None:
    """Say why a run should not take fp16 unasked."""
    if model_type.startswith(_OVERFLOW_IN_FP16):
        return f"{model_type} models can overflow in fp16"
    if config.layout.deepspeed:
        return "DeepSpeed cannot repeat a step that overflows in fp16"
    return None


def choose_precision(asked: Precision | None, device: torch.device, may_take_fp16: bool = False) -> Precision:
    """bf16 where the hardware has it. A GPU whose tensor cores have only fp16 takes that, if it may.

    A run may, since it stops at a loss that is not finite. A chat may not: nothing there would notice an overflow.
    """
    if asked is None and has_fast_bf16(device):
        return "bf16"
    if asked is None:
        if may_take_fp16 and _has_tensor_cores(device):
            return "fp16"
        return "fp32"
    if asked == "bf16" and not has_fast_bf16(device):
        if device.type == "cuda":
            raise InputError("This GPU has no bf16.", remedy="Use `precision=fp16` or fp32.")
        notice("slow_precision", f"This {device.type} has no bf16 instructions, so bf16 is slower here than fp32.")
    if asked == "fp8":
        _check_fp8(device)
    if asked == "fp16" and device.type == "cpu":
        notice(
            "slow_precision",
            "fp16 is slow on most CPUs.",
            remedy="Leave `precision` unset for bf16 where the CPU has it, else fp32.",
        )
    return asked


def _check_fp8(device: torch.device) -> None:
    require("torchao.float8", "fp8", "precision: fp8")
    if device.type == "cpu":
        notice("slow_precision", "A CPU only emulates FP8, which is slower than any other precision.")
    elif device.type != "cuda" or torch.cuda.get_device_capability(device) < _FP8_FROM:
        raise InputError("This device has no FP8, which came with Ada and Hopper.", remedy="Leave `precision` unset.")


def say_default_precision(precision: Precision, device: torch.device, reason_against_fp16: str | None) -> None:
    """Say what a GPU with no bf16 runs in, where the user has not chosen."""
    if device.type != "cuda" or precision == "bf16":
        return
    if precision == "fp16":
        remedy = "If the model overflows, the run stops and says so; `precision=fp32` is slower, and does not."
        notice("no_bf16", "This GPU has no bf16, so the run is in fp16.", remedy=remedy)
    else:
        reason = reason_against_fp16 or "no tensor cores for fp16"
        notice("no_bf16", f"This GPU has no bf16, and {reason}, so the run is in fp32.", settings=["precision"])


def _has_tensor_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7


def inference_precision(device: torch.device, trained_in: Precision | None) -> Precision:
    """Choose the precision to sample in.

    On a GPU with no bf16, a model that was trained in fp16 may not fit in more.
    """
    if device.type == "cpu":
        return "fp32"
    if trained_in == "fp16" and not has_fast_bf16(device):
        return "fp16"
    return choose_precision(None, device)


def storage_dtype(config: RunConfig) -> torch.dtype:
    """Return the type of the base's weights.

    Frozen weights are stored as they are computed. Trained ones stay in fp32, or small updates would be lost, unless
    the optimizer keeps those apart.
    """
    is_frozen = config.adapter.lora_r or not config.trains
    if is_frozen or config.training.optim == "adamw_kahan":
        return DTYPES[config.training.precision or "fp32"]
    return torch.float32


def product_dtype(x: torch.Tensor) -> torch.dtype:
    """Return the type in which a matrix product of `x` is computed just now."""
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def computed_value_bytes(config: RunConfig) -> int:
    """Return the size of a value that a pass computes, once the run's precision is settled."""
    if config.training.precision == "fp32":
        return 4
    return 2


def trained_weight_bytes(config: RunConfig) -> int:
    """Return the size of a trained weight, which is also that of its gradient."""
    if config.training.optim == "adamw_kahan":
        return 2
    return 4
