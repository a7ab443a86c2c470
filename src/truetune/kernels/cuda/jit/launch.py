"""Starting a kernel, and what it takes."""

from typing import Any

import torch
import triton
from torch import Tensor

DEVICE = "cpu" if triton.knobs.runtime.interpret else "cuda"
TILE = 4096  # values that one program holds


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Triton uses the current device, so that is set to the one of the first tensor."""
    with torch.cuda.device_of(next(value for value in arguments if value is not None)):
        kernel[grid](*arguments, enable_fp_fusion=True, **constants)  # Triton 3.9 warns unless it is told


def takes(x: Tensor) -> bool:
    """Whether this input is for the kernels. Token-by-token generation and compiled code keep torch's own."""
    if torch.compiler.is_compiling() or x.device.type != DEVICE or x.dtype is torch.float64:
        return False
    return x.dim() > 1 and x.shape[-2] > 1 and x.numel() > 0


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def tiles(count: int, size: int) -> int:
    return -(-count // size)
