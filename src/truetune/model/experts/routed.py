"""The experts' forward pass, with LoRA applied to the routed tokens. No expert's adapted weight is ever formed."""

from collections.abc import Callable, Sequence
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from truetune.compat import expert_gate, expert_norm, has_expert_gate
from truetune.model.experts.formats import PackedFormat
from truetune.model.precision import product_dtype

# Modules whose attributes are made at run time.
Experts = Any  # follows transformers' interface for experts
Wrapper = Any  # peft's ParamWrapper around `Experts`

GroupedKernel = Callable[[Tensor, Tensor, Tensor], Tensor]  # takes rows, matrices and the groups' ends

_ALIGNMENT = 8  # of a grouped product's rows, in 16-bit numbers


def is_experts(module: nn.Module) -> bool:
    """Return whether it follows transformers' interface for experts."""
    return "is_transposed" in vars(module) and has_expert_gate(module)


def has_stacked_adapter(module: Wrapper) -> bool:
    """Return whether it is peft's wrapper around experts."""
    return hasattr(module, "parameter_name") and is_experts(module.get_base_layer())


def packed_formats(experts: nn.Module) -> dict[str, PackedFormat]:
    """Return the formats of the stacks that are kept in few bits, by their names."""
    return vars(experts).get("packed_formats", {})


def route_tokens(model: nn.Module, only_packed: bool = False) -> Callable[[], None]:
    """Give the experts, and peft's wrappers around them, the forward pass of this file. Returns its undoing."""
    replaced = []
    module: Wrapper
    for module in model.modules():
        wraps = has_stacked_adapter(module)
        experts = module.get_base_layer() if wraps else module
        if is_experts(experts) and "forward" not in vars(module) and (packed_formats(experts) or not only_packed):
            module.forward = MethodType(_through_wrapper if wraps else _forward, module)
            replaced.append(module)

    def undo() -> None:
        for module in replaced:
            del module.forward

    return undo


class Groups:
    """The routed tokens, sorted by expert."""

    def __init__(self, choices: Tensor, count: int, kernel: GroupedKernel | None = None) -> None:
        """`kernel` is a fast path's product in 16 bits, in place of torch's."""
        self._kernel = kernel
        self.experts, self.order = choices.flatten().sort(stable=True)
        bounds = torch.arange(1, count + 1, device=choices.device)
        self.ends = torch.searchsorted(self.experts, bounds, out_int32=True)

    @cached_property
    def sizes(self) -> list[int]:
        return self.ends.diff(prepend=self.ends.new_zeros(1)).tolist()

    def product(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Return each row of `x` times its expert's matrix of `[experts, inputs, outputs]`."""
        if self._kernel is not None and x.element_size() == 2 and len(x) > 0:
            return self._kernel(x, matrices, self.ends)
        if has_grouped_kernel(x) and not any(size % _ALIGNMENT for size in matrices.shape[1:]):
            return nn.functional.grouped_mm(x.contiguous(), matrices, offs=self.ends)
        return torch.cat([rows @ matrix for rows, matrix in zip(x.split(self.sizes), matrices.unbind(), strict=True)])

    def packed_product(self, x: Tensor, rows: Tensor, packed: PackedFormat, transposed: bool) -> Tensor:
        """Do as `product` does, for matrices that are packed in `rows`."""

        def matrices(some: Tensor) -> Tensor:
            expanded = packed.expand(some).to(x.dtype)
            return expanded.mT if transposed else expanded

        if has_grouped_kernel(x):
            return self.product(x, matrices(rows))
        parts = [part @ matrices(rows[at : at + 1])[0] for at, part in enumerate(x.split(self.sizes)) if len(part)]
        if parts:
            return torch.cat(parts)
        outputs, inputs = packed.shape
        return x.new_zeros(0, outputs if transposed else inputs)


def has_grouped_kernel(x: Tensor) -> bool:
    """Return whether torch's grouped matrix product takes these tokens."""
    return x.is_cuda and x.dtype == torch.bfloat16 and len(x) > 0 and torch.cuda.get_device_capability(x.device)[0] >= 8


def _through_wrapper(wrapper: Wrapper, *inputs: Tensor, adapters: Sequence[Wrapper] = (), **named: Tensor) -> Tensor:
    """Hand the wrapper's adapter on to the experts inside it."""
    if not (wrapper.disable_adapters or wrapper.merged):
        adapters = (*adapters, wrapper)
    return wrapper.base_layer(*inputs, adapters=adapters, **named)


def _forward(
    experts: Experts, hidden: Tensor, *routing: Tensor, adapters: Sequence[Wrapper] = (), **named: Tensor
) -> Tensor:
    choices, weights = (*routing, *named.values())  # families pass these by place or by name
    dtype = product_dtype(hidden)
    groups = Groups(choices, len(experts.down_proj), vars(experts).get("grouped_kernel"))
    x = hidden.flatten(0, -2).to(dtype).index_select(0, groups.order // choices.shape[-1])
    if experts.has_gate:
        x = expert_gate(experts, _project(experts, "gate_up_proj", x, groups, adapters))
    else:
        x = experts.act_fn(_project(experts, "up_proj", x, groups, adapters))
    x = _project(experts, "down_proj", x.to(dtype), groups, adapters)
    if getattr(experts, "has_post_expert_norm", False):
        x = expert_norm(experts, x, groups.experts)
    by_token = x.index_select(0, groups.order.argsort()).view(*choices.shape, x.shape[-1])
    return (by_token * weights[..., None].to(dtype)).sum(-2).to(hidden.dtype).view(hidden.shape)


def _project(experts: Experts, name: str, x: Tensor, groups: Groups, adapters: Sequence[Wrapper]) -> Tensor:
    """Multiply each row by its expert's matrix of the stack `name`, and add the adapters' terms and the bias."""
    stack = getattr(experts, name)
    packed = packed_formats(experts).get(name)
    if packed:
        out = _PackedProduct.apply(x, stack, packed, groups)
    else:
        matrices = stack if experts.is_transposed else stack.mT
        out = groups.product(x, matrices.to(x.dtype))
    for adapter in adapters:
        if adapter.parameter_name == name:
            down, up = _factors(adapter, len(stack), x)
            out = out.add(groups.product(groups.product(x, down.mT), up), alpha=adapter.scaling["default"])
    if experts.has_bias:
        out = out + getattr(experts, f"{name}_bias")[groups.experts].to(out.dtype)
    return out


def _factors(adapter: Wrapper, count: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return peft's A as `[experts, rank, inputs]`, and its B as `[experts, rank, outputs]`."""
    a = adapter.lora_A["default"].weight.to(x.dtype)
    b = adapter.lora_B["default"].weight.to(x.dtype)
    down = a.view(count, -1, a.shape[1])
    up = b.view(len(b), -1, count).permute(2, 1, 0)
    padding = -down.shape[1] % _ALIGNMENT
    if padding and has_grouped_kernel(x):
        down = nn.functional.pad(down, (0, 0, 0, padding))
        up = nn.functional.pad(up, (0, 0, 0, padding))
    return down, up.contiguous()


class _PackedProduct(torch.autograd.Function):
    """The weights are expanded again in the backward pass, so only one layer's are ever held."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, packed: PackedFormat, groups: Groups) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.packed = packed
        ctx.groups = groups
        return groups.packed_product(x, rows, packed, transposed=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.groups.packed_product(gradient, *ctx.saved_tensors, ctx.packed, transposed=False), None, None, None
