"""Recognise modules by what their code does, and swap their `forward` in a way that can be undone."""

import inspect
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from truetune.kernels.cpu import native
from truetune.kernels.fast_path import Undo


def same_code(first: Callable[..., Any] | None, second: Callable[..., Any]) -> bool:
    """transformers copies functions between families under new names. Their bytecode tells the true copies."""

    def essence(function: Any) -> object:
        function = inspect.unwrap(function.forward if isinstance(function, nn.Module) else function)
        code = getattr(function, "__code__", None)
        return code and (code.co_code, code.co_names, [x for x in code.co_consts if x != function.__doc__])

    return first is not None and essence(first) == essence(second)


def replace_forwards(forwards: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Undo:
    """Give each module its function as `forward`, unless someone has replaced that already."""
    replaced = [(module, forward) for module, forward in forwards if "forward" not in vars(module)]
    for module, forward in replaced:
        module.forward = MethodType(forward, module)

    def undo() -> None:
        for module, _ in replaced:
            vars(module).pop("forward", None)

    return undo


def can_bypass(module: nn.Module) -> bool:
    """Whether nothing waits for this module to be called: no hook, and no foreign `forward`."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return False
    forward = vars(module).get("forward")
    return forward is None or getattr(forward, "__module__", "").startswith(__package__)


def takes(x: Tensor) -> bool:
    """Whether this input is for the kernels. Token-by-token generation and compiled code keep torch's own."""
    return not torch.compiler.is_compiling() and native.supports(x) and x.dim() > 1 and x.shape[-2] > 1


def product_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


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
