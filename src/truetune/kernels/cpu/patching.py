"""What the CPU kernels take, and where they may put gradients."""

from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.cpu import native


def takes(x: Tensor) -> bool:
    """Whether this input is for the kernels. Token-by-token generation and compiled code keep torch's own."""
    return not torch.compiler.is_compiling() and native.supports(x) and x.dim() > 1 and x.shape[-2] > 1


def standing_gradient(parameter: Any) -> Tensor | None:
    """The gradient of earlier micro-batches, where a backward pass may add to it in autograd's place.

    That saves a copy as large as the weight. It is not done where anything, such as DDP, waits for the gradient.
    """
    if type(parameter) is not nn.Parameter or (gradient := parameter.grad) is None:
        return None
    watched = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    if watched or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    whole_backward = torch.autograd._is_checkpoint_valid()  # false inside torch.autograd.grad
    return gradient if whole_backward and native.supports(gradient) and gradient.is_contiguous() else None
