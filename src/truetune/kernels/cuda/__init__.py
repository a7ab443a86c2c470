"""Fast paths for NVIDIA GPUs, from PyTorch's own kernels. docs/gpu.md says when each applies."""

from typing import TYPE_CHECKING

import torch

from truetune import console
from truetune.kernels.fast_path import FastPath

if TYPE_CHECKING:
    from truetune.model.scorer import Scorer


def fast_paths(scorer: "Scorer") -> list[FastPath]:
    from truetune.kernels.cuda import adapters, attention, head

    paths = [FastPath("the head", head.install), FastPath("adapters", adapters.install)]
    if scorer.dtype == torch.float32 or torch.cuda.get_device_capability(scorer.device)[0] < 8:
        console.notice("Attention runs an example at a time: its fused kernel needs bf16 or fp16, on Ampere or later.")
        return paths
    return [FastPath("attention", attention.install), *paths]


def allow_tf32(allowed: bool) -> None:
    torch.set_float32_matmul_precision("high" if allowed else "highest")
