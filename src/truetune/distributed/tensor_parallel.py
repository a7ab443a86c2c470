"""Tensor parallel, after Megatron-LM: a block's first products are divided by output, and its last by input.

The plan is the one in the model's transformers config. Each rank keeps plain tensors, and the collectives are hooks
around whole linear layers, so adapters and fused kernels work inside them unchanged.

torch.distributed.tensor.parallel makes the weights DTensors, which Triton and C kernels cannot take. Its styles refuse
any module but `nn.Linear` and `nn.Embedding`, so also peft's layers and GPT-2's `Conv1D`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from truetune.distributed.collectives import all_gather_columns, all_reduce, differentiable, identity, own_columns
from truetune.distributed.shards import ShardSpec
from truetune.distributed.world import Axis
from truetune.model.layers.blocks import block_lists, in_block
from truetune.model.layers.dropout import KeyedDropout

# The dimensions of a linear layer's weight.
_OUTPUTS = 0
_INPUTS = 1


class Style(NamedTuple):
    """How one kind of layer is divided."""

    divides: int | None  # None: whole on every rank, but applied to divided activations
    whole_outside: bool = False  # the activations on the divided side are whole outside the layer
    parts: int = 1
    transposed: bool = False


_STYLES = {
    "colwise": Style(_OUTPUTS),
    "rowwise": Style(_INPUTS),
    "colwise_gather_output": Style(_OUTPUTS, whole_outside=True),
    "rowwise_split_input": Style(_INPUTS, whole_outside=True),
    "replicated_with_grad_allreduce": Style(None),
}
_GPT2 = {
    "attn.c_attn": Style(_OUTPUTS, parts=3, transposed=True),  # queries, keys and values, side by side
    "attn.c_proj": Style(_INPUTS, transposed=True),
    "mlp.c_fc": Style(_OUTPUTS, transposed=True),
    "mlp.c_proj": Style(_INPUTS, transposed=True),
}


def _named_styles(config: PretrainedConfig) -> dict[str, str]:
    plan = getattr(config, "base_model_tp_plan", None) or {}
    return {key.partition(".*.")[2]: style for key, style in plan.items() if ".*." in key}


def plan_for(config: PretrainedConfig) -> dict[str, Style]:
    """Styles by a module's path within its block."""
    if config.model_type == "gpt2":
        return _GPT2
    return {path: _STYLES[style] for path, style in _named_styles(config).items()}


def why_not(model: PreTrainedModel, size: int) -> str | None:
    """Say why the model cannot be divided among so many tensor ranks."""
    config = model.config
    unknown = sorted(set(_named_styles(config).values()) - set(_STYLES))
    if unknown:
        return f"its plan has the style {unknown[0]}, which is not supported"
    plan = plan_for(config)
    if not plan:
        return "transformers has no plan for it"
    for name in ("num_attention_heads", "num_key_value_heads"):
        heads = _fewest_heads(config, name)
        if heads % size == 0:
            continue
        divisors = ", ".join(str(count) for count in range(2, heads + 1) if heads % count == 0)
        if divisors:
            return f"{name} is {heads}, which divides by {divisors}"
        return f"{name} is {heads}"
    divided = tuple(f"{path.rpartition('.')[0]}." for path, style in plan.items() if style == Style(_OUTPUTS))
    for name, parameter in model.named_parameters():
        found = in_block(name)
        if found is None:
            continue
        style, _ = _style_of(plan, found.path)
        if style is None and found.path.startswith(divided):  # it might see a part of the activations only
            return f"its plan does not say what to do with {found.path}"
        dim = _divided_dim(plan, found.path)
        if dim is not None and parameter.shape[dim] % size:
            return f"{found.path} has the shape {list(parameter.shape)}"
    return None


def _fewest_heads(config: PretrainedConfig, name: str) -> int:
    """Return a number of heads, or 0 if there is none. Where layers differ, as Gemma 4's do, their common divisor."""
    if name in (getattr(config, "per_layer_attributes", None) or ()):
        return math.gcd(*(getattr(layer, name) for layer in config.per_layer_config))
    return getattr(config, name, None) or 0


def _style_of(plan: dict[str, Style], path: str) -> tuple[Style | None, str]:
    """The style of the layer that a parameter is in, and the parameter's name there."""
    for layer, style in plan.items():
        if path.startswith(f"{layer}."):
            return style, path.removeprefix(f"{layer}.")
    return None, ""


def _divided_dim(plan: dict[str, Style], path: str) -> int | None:
    """Return the dimension along which the parameter at `path` is divided, or None if it stays whole."""
    style, name = _style_of(plan, path)
    if style is None or style.divides is None:
        return None
    if name.endswith("bias"):
        return 0 if style.divides == _OUTPUTS else None
    if name.startswith("lora_"):  # the narrow side of an adapter stays whole
        divided_side = "lora_B" if style.divides == _OUTPUTS else "lora_A"
        if not name.startswith(divided_side):
            return None
        return style.divides
    return style.divides ^ style.transposed


class TensorParallel:
    """Divides a model's layers among the ranks of one axis."""

    def __init__(self, config: PretrainedConfig, axis: Axis) -> None:
        self.config = config
        self.axis = axis
        self.plan = plan_for(config) if axis.size > 1 else {}

    def spec(self, name: str, shape: torch.Size) -> ShardSpec:
        whole = ShardSpec.whole(shape)
        found = in_block(name)
        if found is None:
            return whole
        dim = _divided_dim(self.plan, found.path)
        if dim is None:
            return whole
        style, _ = _style_of(self.plan, found.path)
        return whole.divided(dim, self.axis.rank, self.axis.size, style.parts if style else 1)

    def adds_once(self, name: str) -> bool:
        """Return whether this is a bias on partial sums. The first rank alone has it."""
        style = self._style(name)
        return style is not None and style.divides == _INPUTS and name.endswith("bias")

    def has_partial_gradient(self, name: str) -> bool:
        """Return whether a parameter that is whole on every rank gets only a part of its gradient on each."""
        return self._style(name) is not None

    def connect(self, model: nn.Module, dropout: KeyedDropout) -> None:
        """Add the collectives to a model whose weights are divided already."""
        shifted: set[nn.Module] = set()
        for block in (block for blocks in block_lists(model) for block in blocks):
            entry = _SharedInput(self.axis)
            block.register_forward_hook(entry.forget)
            for path, module in block.named_modules():
                style = self.plan.get(path)
                if style is None or style.divides is None:
                    continue
                self._connect_layer(module, style, entry)
                if style.divides == _INPUTS:
                    shifted.update(inner for inner in module.modules() if isinstance(inner, nn.Dropout))
                if style.parts > 1:
                    block.attn.split_size //= self.axis.size  # type: ignore[union-attr, operator]
        self._shift_dropout(dropout, shifted)

    def _connect_layer(self, module: nn.Module, style: Style, entry: "_SharedInput") -> None:
        axis = self.axis
        if style.divides == _OUTPUTS:
            for layer in module.modules():
                if isinstance(layer, Conv1D):  # it shapes its output by this
                    layer.nf //= axis.size
            module.register_forward_pre_hook(lambda _, inputs: (entry(inputs[0]), *inputs[1:]))
            if style.whole_outside:
                module.register_forward_hook(
                    lambda _, __, output: differentiable(output, all_gather_columns, own_columns, axis)
                )
            return
        if style.whole_outside:
            module.register_forward_pre_hook(
                lambda _, inputs: differentiable(inputs[0], own_columns, all_gather_columns, axis)
            )
        module.register_forward_hook(lambda _, __, output: differentiable(output, all_reduce, identity, axis))

    def _shift_dropout(self, dropout: KeyedDropout, divided_inputs: set[nn.Module]) -> None:
        """Give this rank's heads and columns the masks that they have in the whole model."""
        whole_offsets = dropout.offsets
        rank = self.axis.rank
        size = self.axis.size
        widths: dict[nn.Module, int] = {}
        for module in divided_inputs:
            module.register_forward_pre_hook(lambda module, inputs: widths.update({module: inputs[0].shape[-1]}))

        def offsets(module: nn.Module, streams: int = 1) -> Tensor:
            if not isinstance(module, nn.Dropout) and streams * size == self.config.num_attention_heads:
                return whole_offsets(module, streams * size)[rank * streams : (rank + 1) * streams]
            return whole_offsets(module, streams) + rank * widths.get(module, 0)

        dropout.offsets = offsets  # type: ignore[method-assign]

    def _style(self, name: str) -> Style | None:
        found = in_block(name)
        return found and _style_of(self.plan, found.path)[0]


class _SharedInput:
    """Where whole activations enter divided layers. Layers with the same input share one sum of its gradient."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._last: tuple[Tensor, Tensor] | None = None

    def __call__(self, values: Tensor) -> Tensor:
        if self._last is None or self._last[0] is not values:
            self._last = values, differentiable(values, identity, all_reduce, self._axis)
        return self._last[1]

    def forget(self, *_: object) -> None:
        self._last = None
