"""Quantising stacked experts while they load, and showing them to code that knows only their whole form."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from transformers import PretrainedConfig

from truetune.compat import mark_initialised, own_parameters
from truetune.model.experts.formats import PackedFormat
from truetune.model.experts.routed import Experts, is_experts, packed_formats, route_tokens
from truetune.model.quantization import stored_method
from truetune.model.saved_spec import Quantization
from truetune.model.weights.set_aside import whole_weights


def packed_kind(config: PretrainedConfig, quantization: Quantization | None, adapted: bool) -> str | None:
    """Return the format that the experts are kept in, if it is not their own."""
    if stored_method(config) == "mxfp4":
        return "mxfp4" if adapted else None
    if quantization is None or not quantization.experts:
        return None
    if quantization.bits == 4:
        return quantization.kind
    return "int8"


@contextmanager
def packing_experts(kind: str | None, device: torch.device) -> Iterator[None]:
    """Pack the experts that load inside the block.

    Each stack is packed as the loader hands it to its module, so that no more than one is ever whole.
    """
    watched: list[Experts] = []

    def watch(_parent: nn.Module, _name: str, child: Experts) -> None:
        if kind and child is not None and is_experts(child) and "register_parameter" not in vars(child):
            child.register_parameter = partial(_register, child, kind, device)
            watched.append(child)

    try:
        with module_hooks.register_module_module_registration_hook(watch):
            yield
    finally:
        for experts in watched:
            del experts.register_parameter
            route_tokens(experts, only_packed=True)


def _register(experts: Experts, kind: str, device: torch.device, name: str, stack: nn.Parameter | None) -> None:
    if stack is not None and stack.ndim == 3 and not stack.is_meta:
        matrices = stack.data.mT if experts.is_transposed else stack.data
        packed = PackedFormat(kind, (matrices.shape[1], matrices.shape[2]), stack.dtype)
        if packed.fits:
            stack = nn.Parameter(torch.stack([packed.pack(matrix.to(device)) for matrix in matrices]), False)
            mark_initialised(stack)
            experts.packed_formats = packed_formats(experts) | {name: packed}
    nn.Module.register_parameter(experts, name, stack)


def packed_stacks(model: nn.Module) -> Iterator[tuple[Experts, str, PackedFormat]]:
    """Yield each packed stack's module, name and format."""
    for experts in list(model.modules()):
        yield from ((experts, name, packed) for name, packed in packed_formats(experts).items())


def hidden_weights(model: nn.Module) -> int:
    """Return how many more weights the packed stacks hold than bytes."""
    stacks = ((getattr(experts, name), packed.shape) for experts, name, packed in packed_stacks(model))
    return sum(len(rows) * shape[0] * shape[1] - rows.numel() for rows, shape in stacks)


@contextmanager
def shown_whole(model: nn.Module) -> Iterator[None]:
    """Show peft, which sizes an adapter by the stack, stand-ins of the whole shape that take no memory."""
    stacks = [(experts, name, packed, own_parameters(experts)[name]) for experts, name, packed in packed_stacks(model)]
    for experts, name, packed, rows in stacks:
        blank = rows.new_zeros((), dtype=packed.dtype).expand(len(rows), *packed.shape)
        own_parameters(experts)[name] = nn.Parameter(_as_stored(experts, blank), False)
    try:
        yield
    finally:
        for experts, name, _, rows in stacks:
            own_parameters(experts)[name] = rows
        route_tokens(model, only_packed=True)


def unpack_experts(model: nn.Module) -> None:
    """Give the experts the values that their codes stand for."""
    for experts, name, packed in list(packed_stacks(model)):
        with whole_weights(experts):
            whole = _as_stored(experts, packed.expand(getattr(experts, name))).contiguous()
        setattr(experts, name, nn.Parameter(whole, False))
        del experts.packed_formats[name]


def _as_stored(experts: Experts, matrices: Tensor) -> Tensor:
    if experts.is_transposed:
        return matrices.mT
    return matrices
