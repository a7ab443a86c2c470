"""Quantising one block, on the inputs that the blocks before it give once they are quantised."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from truetune.compat import expert_gate
from truetune.exporting.compressed import gptq
from truetune.exporting.compressed.gptq import InputStatistics
from truetune.exporting.compressed.walk import Call
from truetune.model.experts.routed import Experts
from truetune.model.schemes.arithmetic import FP4_MAX, FP8, FP8_MAX, Float4, Scheme

_ROOM_FOR_LARGER_INPUTS = 2.0  # than any that calibration has seen
_SMALLEST_FP8 = 2.0**-9


@dataclass(frozen=True)
class Quantized:
    """A weight in a scheme. Only nvfp4 has the two scales for a whole tensor."""

    codes: Tensor
    scales: Tensor
    global_scale: float | None = None
    input_global_scale: float | None = None


@torch.no_grad()
def quantize_block(
    scheme: Scheme, block: nn.Module, names: Sequence[str], calls: Sequence[Call], calibrates: bool
) -> dict[str, Quantized]:
    """Round some of a block's weights in place, and return them by name.

    Args:
        scheme: The scheme.
        block: The block, with its weights in memory.
        names: The weights, by their names in the block: those of linear layers, and stacks of experts.
        calls: The block's inputs. Only nvfp4 needs any if it is not to calibrate.
        calibrates: Whether the codes are chosen on those inputs. Otherwise each weight gets its nearest.
    """
    weights = {name: block.get_parameter(name) for name in names}
    recorder = _Recorder(block, names, calibrates)
    recorder.record(calls)
    found: dict[str, Quantized] = {}
    for inputs, sharing in recorder.by_inputs():
        codes, scales = gptq.quantize(scheme, torch.cat([weights[name] for name in sharing]), inputs)
        sizes = [len(weights[name]) for name in sharing]
        found |= zip(sharing, map(Quantized, codes.split(sizes), scales.split(sizes)), strict=True)
    for name in names:
        if weights[name].ndim == 3:
            owner = block.get_submodule(name.rpartition(".")[0])
            routed = recorder.routed[owner] if calibrates else []
            found[name] = _quantize_stack(scheme, owner, name.rpartition(".")[2], routed)
    if isinstance(scheme, Float4):
        found = _with_global_scales(scheme, found, recorder.inputs)
    for name, each in found.items():
        weights[name].copy_(scheme.values(each.codes, each.scales))
    return {name: replace(each, codes=each.codes.to(scheme.code_dtype)) for name, each in found.items()}


class _Recorder:
    """Runs a block, and keeps what its layers are given. Layers that get the very same tensor share their record."""

    def __init__(self, block: nn.Module, names: Sequence[str], with_products: bool) -> None:
        self._block = block
        self._with_products = with_products
        self._owners = {name: block.get_submodule(name.rpartition(".")[0]) for name in names}
        self._device = block.get_parameter(names[0]).device
        self._latest: tuple[Tensor, InputStatistics] | None = None
        self.inputs: dict[str, InputStatistics] = {}
        self.routed: dict[nn.Module, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # tokens, and their experts

    def record(self, calls: Sequence[Call]) -> None:
        linear = {name: owner for name, owner in self._owners.items() if isinstance(owner, nn.Linear)}
        experts = set(self._owners.values()) - set(linear.values())
        for call in calls:
            with ExitStack() as hooks:
                for name, layer in linear.items():
                    hooks.enter_context(layer.register_forward_pre_hook(partial(self._note_inputs, call, name)))
                for module in experts:
                    note = partial(self._note_routing, call)
                    hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
                call.run(self._block, self._device)
        self._latest = None

    def by_inputs(self) -> list[tuple[InputStatistics | None, list[str]]]:
        """Return the linear layers' weights, with those together that get the same inputs."""
        sharing: dict[InputStatistics, list[str]] = defaultdict(list)
        unused: list[tuple[InputStatistics | None, list[str]]] = []
        for name, owner in self._owners.items():
            if name in self.inputs:
                sharing[self.inputs[name]].append(name)
            elif isinstance(owner, nn.Linear):
                unused.append((None, [name]))
        return [*sharing.items(), *unused]

    def _note_inputs(self, call: Call, name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        x = args[0]
        if self._latest is not None and self._latest[0] is x:
            self.inputs.setdefault(name, self._latest[1])
            return
        if name not in self.inputs:
            self.inputs[name] = InputStatistics(x.shape[-1], x.device, self._with_products)
        self.inputs[name].add(call.real_rows(x))
        self._latest = x, self.inputs[name]

    def _note_routing(self, call: Call, experts: nn.Module, args: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
        tokens, choices, *_ = (*args, *named.values())  # families pass these by place or by name
        self.routed[experts].append((call.real_rows(tokens), call.real_rows(choices)))


def _quantize_stack(scheme: Scheme, experts: Experts, leaf: str, routed: list[tuple[Tensor, Tensor]]) -> Quantized:
    """Each expert is calibrated on the tokens that were routed to it."""
    stack = getattr(experts, leaf)
    parts = []
    for number, matrix in enumerate(stack):
        inputs = None
        if routed:
            x = torch.cat([tokens[(choices == number).any(-1)] for tokens, choices in routed])
            inputs = InputStatistics(matrix.shape[-1], matrix.device)
            inputs.add(_hidden_units(experts, number, x) if leaf == "down_proj" else x)
        parts.append(gptq.quantize(scheme, matrix, inputs))
    return Quantized(torch.stack([codes for codes, _ in parts]), torch.stack([scales for _, scales in parts]))


def _hidden_units(experts: Experts, number: int, x: Tensor) -> Tensor:
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    bias = None
    if experts.has_bias:
        bias = getattr(experts, f"{first}_bias")[number]
    projected = nn.functional.linear(x, getattr(experts, first)[number], bias)
    if experts.has_gate:
        return expert_gate(experts, projected)
    return experts.act_fn(projected)


def _with_global_scales(
    scheme: Float4, found: dict[str, Quantized], inputs: dict[str, InputStatistics]
) -> dict[str, Quantized]:
    """Bring nvfp4's scales into FP8's range. Sibling layers get one global scale, since servers join them in one."""
    largest: dict[str, float] = defaultdict(float)
    for name, each in found.items():
        largest[_parent(name)] = max(largest[_parent(name)], float(each.scales.max()))
    fitted = {}
    for name, each in found.items():
        global_scale = _power_of_two_below(FP8_MAX / largest[_parent(name)])
        scales = (each.scales * global_scale).clamp(min=_SMALLEST_FP8).to(FP8).float() / global_scale
        codes = scheme.codes(scheme.grouped(each.codes) * (each.scales / scales)[..., None]).flatten(-2)
        largest_input = (inputs[name].largest if name in inputs else 0) or 1.0
        for_inputs = _power_of_two_below(FP8_MAX * FP4_MAX / (_ROOM_FOR_LARGER_INPUTS * largest_input))
        fitted[name] = Quantized(codes, scales, global_scale, for_inputs)
    return fitted


def _parent(weight: str) -> str:
    return ".".join(weight.split(".")[:-2])


def _power_of_two_below(value: float) -> float:
    return 2.0 ** math.floor(math.log2(value))
