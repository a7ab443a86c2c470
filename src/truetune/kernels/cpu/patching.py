"""What the CPU kernels take, and where they may put gradients."""

import torch
from torch import Tensor, nn

from truetune.compat import backward_accumulates, has_gradient_hooks
from truetune.kernels.cpu import native


def takes(x: Tensor) -> bool:
    """Return whether this input is for the kernels. Token-by-token generation and compiled code keep torch's own."""
    return not torch.compiler.is_compiling() and native.supports(x) and x.dim() > 1 and x.shape[-2] > 1


def standing_gradient(parameter: Tensor) -> Tensor | None:
    """Return the gradient of earlier micro-batches, where a backward pass may add to it in autograd's place.

    That saves a copy as large as the weight. It is not done where anything, such as DDP, waits for the gradient.
    """
    if type(parameter) is not nn.Parameter or parameter.grad is None:
        return None
    if has_gradient_hooks(parameter) or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    gradient = parameter.grad
    if backward_accumulates() and native.supports(gradient) and gradient.is_contiguous():
        return gradient
    return None
