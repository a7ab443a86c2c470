"""The sizes that decide a model's memory, counted on a copy that holds no weights."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from truetune.config import Settings
from truetune.errors import InputError, first_line
from truetune.model.capabilities import output_layer, why_not_packed
from truetune.model.experts.formats import BYTES_A_WEIGHT
from truetune.model.experts.packing import packed_kind
from truetune.model.experts.routed import is_experts
from truetune.model.freezing import chosen_weights
from truetune.model.head_kinds import head_of
from truetune.model.loading import skeleton
from truetune.model.lora.targets import ALL_LINEAR, FUSED, find_targets, find_whole
from truetune.model.quantization import stored_bits
from truetune.model.saved_spec import Quantization
from truetune.model.spec import ModelSpec


@dataclass(frozen=True)
class ModelSizes:
    parameters: int
    embedding: int  # parameters of the embedding and the head
    linear: int  # parameters of the linear layers, which can be quantised
    experts: int  # parameters of the stacked experts
    packed_experts: float  # their bytes a weight, where they are kept in few bits; else 0
    active: float  # parameters that a token meets
    trained: int
    layers: int
    hidden: int
    heads: int
    attention_width: int  # a token's queries, keys, values and attention output, in one layer
    kv_width: int  # its keys and values alone
    mlp_width: int  # a token's activations inside one feed-forward block, over the experts that it uses
    vocabulary: int
    packed: bool
    stored_bits: int | None = None  # of a checkpoint that is quantised already


def measure_model(spec: ModelSpec, settings: Settings) -> ModelSizes:
    try:
        model = skeleton(spec)
    except Exception as error:  # a config can fail in any way that its model's code does
        raise InputError(f"{settings.model} cannot be built as a causal language model: {first_line(error)}") from None
    text, embedding, head = spec.text_config, model.get_input_embeddings(), output_layer(model)
    vocabulary, hidden = embedding.weight.shape
    linear = {
        name: module.weight
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }
    parameters = sum(weight.numel() for weight in model.parameters())
    heads = _size(text, "num_attention_heads") or 1
    head_size = _size(text, "head_dim", "qk_head_dim") or hidden // heads
    inner = _size(text, "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
    if used := _size(text, "num_experts_per_tok"):
        inner = (_size(text, "moe_intermediate_size") or inner) * (used + _size(text, "n_shared_experts"))
    gated = any("gate" in name for name, _ in model.named_parameters())
    stacks = [each for part in filter(is_experts, model.modules()) for each in part.parameters() if each.ndim == 3]
    trained = chosen_weights(model, settings) if settings.freezes and settings.trains else model.parameters()
    whole = sum(weight.numel() for weight in trained) * settings.trains
    return ModelSizes(
        parameters=parameters,
        embedding=sum(weight.numel() for weight in {embedding.weight, getattr(head, "weight", embedding.weight)}),
        linear=sum(weight.numel() for weight in linear.values()),
        experts=sum(stack.numel() for stack in stacks),
        active=parameters - sum(stack.numel() * (1 - used / len(stack)) for stack in stacks),
        packed_experts=BYTES_A_WEIGHT.get(
            packed_kind(spec.config, Quantization.of(settings), bool(settings.lora_r or spec.adapter)) or "", 0
        ),
        trained=_adapter_size(model, settings) if settings.lora_r else whole,
        layers=_size(text, "num_hidden_layers", "num_layers") or 1,
        hidden=hidden,
        heads=heads,
        attention_width=2 * head_size * (heads + (_size(text, "num_key_value_heads") or heads)),
        kv_width=2 * head_size * (_size(text, "num_key_value_heads") or heads),
        mlp_width=inner * (2 if gated else 1),
        vocabulary=vocabulary,
        packed=settings.packing and why_not_packed(model) is None,
        stored_bits=stored_bits(spec.config),
    )


def _adapter_size(model: Any, settings: Settings) -> int:
    whole = find_whole(model, [*settings.modules_to_save, *head_of(model.config).always_trained])
    targets = find_targets(
        model, settings.lora_target_modules or (ALL_LINEAR,), whole, not settings.freeze_vision_tower
    )
    sides = sum(sum(model.get_submodule(name).weight.shape) for name in targets.modules)
    for name in targets.experts:
        count, *matrix = model.get_parameter(name).shape
        sides += count * sum(matrix) * (2 if name.endswith(FUSED) else 1)  # two projections, so twice the rank
    saved = {weight for name in whole for weight in model.get_submodule(name).parameters()}
    return sides * int(settings.lora_r or 0) + sum(weight.numel() for weight in saved)


def _size(config: Any, *names: str) -> int:
    """The first of these that the config has. Where layers differ, the largest."""
    for name in names:
        value = getattr(config, name, None)
        value = max(value) if isinstance(value, list | tuple) and value else value
        if isinstance(value, int) and value > 0:
            return value
    return 0
