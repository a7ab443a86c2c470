"""Which number format a device computes in."""

import torch

from truetune.compat import cpu_has_bf16
from truetune.config import RunConfig
from truetune.config.groups.training import Precision
from truetune.errors import InputError
from truetune.notices import notice

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The start of the types of models whose activations are reported to pass fp16's largest value.
_OVERFLOW_IN_FP16 = ("gemma2", "gemma3", "gemma4", "glm4", "gpt_oss", "plamo2")


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether the device has instructions for bf16."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8 or torch.version.hip is not None
    if device.type == "cpu":
        return cpu_has_bf16()
    return device.type == "neuron"


def choose_precision(asked: Precision | None, device: torch.device, model_type: str | None = None) -> Precision:
    """bf16 where the hardware has it. A GPU with only fp16 tensor cores takes fp16, if the model is known to suit it.

    A run gives its `model_type`, and stops at a loss that is not finite. Where nothing would notice an overflow, as
    in a chat, none is given, and fp16 is not chosen unasked.
    """
    if asked is None and has_fast_bf16(device):
        return "bf16"
    if asked is None:
        suits_fp16 = model_type is not None and not model_type.startswith(_OVERFLOW_IN_FP16)
        if suits_fp16 and _has_tensor_cores(device):
            return "fp16"
        return "fp32"
    if asked == "bf16" and not has_fast_bf16(device):
        if device.type == "cuda":
            raise InputError("This GPU has no bf16.", remedy="Use `precision=fp16` or fp32.")
        notice("slow_precision", f"This {device.type} has no bf16 instructions, so bf16 is slower here than fp32.")
    if asked == "fp16" and device.type == "cpu":
        notice(
            "slow_precision",
            "fp16 is slow on most CPUs.",
            remedy="Leave `precision` unset for bf16 where the CPU has it, else fp32.",
        )
    return asked


def say_default_precision(precision: Precision, device: torch.device, model_type: str) -> None:
    """Say what a GPU with no bf16 runs in, where the user has not chosen."""
    if device.type != "cuda" or precision == "bf16":
        return
    if precision == "fp16":
        remedy = "If the model overflows, the run stops and says so; `precision=fp32` is slower, and does not."
        notice("no_bf16", "This GPU has no bf16, so the run is in fp16.", remedy=remedy)
    elif _has_tensor_cores(device):
        text = f"This GPU has no bf16, and {model_type} models can overflow in fp16, so the run is in fp32."
        notice("no_bf16", text, remedy="`precision=fp16` is faster, in less memory, if this one does not.")
    else:
        notice("no_bf16", "This GPU has no bf16, so the run is in fp32.", remedy="`precision=fp16` takes less memory.")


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
