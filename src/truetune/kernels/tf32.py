"""TF32 for the matrix products that stay in fp32, but not for the angles of rotary embeddings.

transformers forms those angles by a matrix product, and TF32 holds whole numbers exactly only up to 2,048.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from truetune.kernels.fast_path import FastPath, Undo
from truetune.kernels.matching import replace_forwards
from truetune.model.scorer import Scorer


def turn_off() -> None:
    """Compute fp32 products in full precision again."""
    torch.set_float32_matmul_precision("highest")


@contextmanager
def exact_products() -> Iterator[None]:
    """Compute fp32 products in full fp32 inside the block."""
    before = torch.get_float32_matmul_precision()
    turn_off()
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _install(scorer: Scorer) -> Undo:
    rotaries = [module for module in scorer.base.modules() if _forms_angles(module)]
    forward = torch.compiler.disable(_exact_forward)
    restore_forwards = replace_forwards((module, forward) for module in rotaries)
    torch.set_float32_matmul_precision("high")

    def undo() -> None:
        turn_off()
        restore_forwards()

    return undo


def _forms_angles(module: nn.Module) -> bool:
    has_frequencies = any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))
    return has_frequencies and not list(module.children())


def _exact_forward(module: nn.Module, *arguments: object, **keywords: object) -> object:
    with exact_products():
        return type(module).forward(module, *arguments, **keywords)


FAST_PATH = FastPath("TF32", _install)
