"""The sizes that decide a model's memory, counted on a copy that holds no weights."""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from truetune.errors import InputError, first_line
from truetune.model.capabilities import why_not_packed
from truetune.model.source import ModelSource
from truetune.settings import Settings


@dataclass(frozen=True)
class Census:
    parameters: int
    embedding: int  # parameters of the embedding and the head
    linear: int  # parameters of the linear layers, which can be quantised
    trained: int
    layers: int
    hidden: int
    heads: int
    attention_width: int  # a token's queries, keys, values and attention output, in one layer
    mlp_width: int  # a token's activations inside one feed-forward block, over the experts that it uses
    vocabulary: int
    packed: bool


def take_census(source: ModelSource, settings: Settings) -> Census:
    try:
        with torch.device("meta"):
            config = copy.deepcopy(source.config)
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)
    except Exception as error:  # a config can fail in any way that its model's code does
        raise InputError(f"{settings.model} cannot be built as a causal language model: {first_line(error)}") from None
    text, embedding, head = source.text_config, model.get_input_embeddings(), model.get_output_embeddings()
    vocabulary, hidden = embedding.weight.shape
    linear = {
        name: module.weight
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }
    experts = {name: weight for name, weight in model.named_parameters() if weight.ndim == 3 and "expert" in name}
    parameters = sum(weight.numel() for weight in model.parameters())
    heads = _size(text, "num_attention_heads") or 1
    head_size = _size(text, "head_dim", "qk_head_dim") or hidden // heads
    inner = _size(text, "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
    if used := _size(text, "num_experts_per_tok"):
        inner = (_size(text, "moe_intermediate_size") or inner) * (used + _size(text, "n_shared_experts"))
    gated = any("gate" in name for name in (*linear, *experts))
    return Census(
        parameters=parameters,
        embedding=sum(weight.numel() for weight in {embedding.weight, getattr(head, "weight", embedding.weight)}),
        linear=sum(weight.numel() for weight in linear.values()),
        trained=_adapter_size(model, linear | experts, settings) if settings.lora_r else parameters * settings.trains,
        layers=_size(text, "num_hidden_layers", "num_layers") or 1,
        hidden=hidden,
        heads=heads,
        attention_width=2 * head_size * (heads + (_size(text, "num_key_value_heads") or heads)),
        mlp_width=inner * (2 if gated else 1),
        vocabulary=vocabulary,
        packed=settings.packing and why_not_packed(model) is None,
    )


def _adapter_size(model: nn.Module, weights: dict[str, Any], settings: Settings) -> int:
    def named(name: str, endings: tuple[str, ...]) -> bool:
        return any(re.search(rf"(^|\.){re.escape(ending)}($|\.)", name) for ending in endings)

    targets = tuple(name for name in settings.lora_target_modules if name != "all-linear")
    sides = sum(
        weight.shape[:-2].numel() * sum(weight.shape[-2:])
        for name, weight in weights.items()
        if not targets or named(name, targets)
    )
    whole = model.named_parameters(remove_duplicate=False)
    return sides * int(settings.lora_r or 0) + sum(
        w.numel() for name, w in whole if named(name, settings.modules_to_save)
    )


def _size(config: Any, *names: str) -> int:
    """The first of these that the config has. Where layers differ, the largest."""
    for name in names:
        value = getattr(config, name, None)
        value = max(value) if isinstance(value, list | tuple) and value else value
        if isinstance(value, int) and value > 0:
            return value
    return 0
