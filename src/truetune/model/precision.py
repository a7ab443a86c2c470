"""Which number format a device computes in."""

import torch

from truetune.compat import cpu_has_bf16
from truetune.config import RunConfig
from truetune.config.groups.training import Precision
from truetune.errors import InputError
from truetune.notices import notice

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8 or torch.version.hip is not None
    if device.type == "cpu":
        return cpu_has_bf16()
    return device.type == "neuron"


def choose_precision(asked: Precision | None, device: torch.device) -> Precision:
    """bf16 where the hardware has it. fp16 can overflow, so it is never chosen unasked."""
    if asked is None:
        return "bf16" if has_fast_bf16(device) else "fp32"
    if asked == "bf16" and not has_fast_bf16(device):
        if device.type == "cuda":
            raise InputError("This GPU has no bf16.", remedy="Use `precision=fp16` or fp32.")
        notice("slow_precision", f"This {device.type} has no bf16 instructions, so bf16 is slower here than fp32.")
    if asked == "fp16" and device.type == "cpu":
        notice(
            "slow_precision",
            "fp16 is slow on most CPUs.",
            remedy="Leave `precision` unset for bf16 where supported, else fp32.",
        )
    return asked


def inference_precision(device: torch.device, trained_in: Precision | None) -> Precision:
    """On a GPU with no bf16, a model that was trained in fp16 may not fit in more."""
    if device.type == "cpu":
        return "fp32"
    return "fp16" if trained_in == "fp16" and not has_fast_bf16(device) else choose_precision(None, device)


def storage_dtype(config: RunConfig) -> torch.dtype:
    """Return the type of the base's weights.

    Frozen weights are stored as they are computed. Trained ones stay in fp32, or small updates would be lost, unless
    the optimizer keeps those apart.
    """
    is_frozen = config.adapter.lora_r or not config.trains
    if is_frozen or config.training.optim == "adamw_kahan":
        return DTYPES[config.training.precision or "fp32"]
    return torch.float32
