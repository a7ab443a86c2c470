"""The sizes that decide a model's memory, counted on a copy that holds no weights."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from truetune.config import AdapterSettings, RunConfig
from truetune.errors import InputError, first_line
from truetune.inference.sampling import default_rows, prefill_tokens
from truetune.model.capabilities import output_layer, why_not_packed
from truetune.model.experts.formats import BYTES_A_WEIGHT
from truetune.model.experts.packing import packed_kind
from truetune.model.experts.routed import is_experts
from truetune.model.freezing import chosen_weights
from truetune.model.head_kinds import head_of
from truetune.model.loading import skeleton
from truetune.model.lora.targets import FUSED, Targets, adapter_targets, find_whole
from truetune.model.quantization import stored_bits
from truetune.model.saved_spec import Quantization
from truetune.model.spec import ModelSpec

_LOGIT_BYTES = {"cpu": 4, "cuda": 18}  # a GPU draws from all rows at once, through a few fp32 copies


@dataclass(frozen=True)
class ModelSizes:
    parameters: int
    embedding: int  # parameters of the embedding and the head
    linear: int  # parameters of the linear layers, which can be quantised
    experts: int  # parameters of the stacked experts
    packed_experts: float  # their bytes a weight, where they are kept in few bits; else 0
    active: float  # parameters that a token meets
    experts_used: int  # by a token, in a layer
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
    expert_count: int = 0  # in a layer
    adapter_inputs: int = 0  # the input sizes of the layers that have an adapter, added up


def measure_model(spec: ModelSpec, config: RunConfig) -> ModelSizes:
    try:
        model = skeleton(spec)
    except Exception as error:  # a config can fail in any way that its model's code does
        raise InputError(f"{spec.name} cannot be built as a causal language model: {first_line(error)}") from None
    text = spec.text_config
    embedding = model.get_input_embeddings()
    head = output_layer(model)
    vocabulary, hidden = embedding.weight.shape
    linear = [part.weight for part in model.modules() if isinstance(part, nn.Linear | Conv1D) and part is not head]
    stacks = [each for part in filter(is_experts, model.modules()) for each in part.parameters() if each.ndim == 3]
    parameters = _count(model.parameters())
    experts_used = _size(text, "num_experts_per_tok")

    heads = _size(text, "num_attention_heads") or 1
    key_heads = _size(text, "num_key_value_heads") or heads
    head_size = _size(text, "head_dim", "qk_head_dim") or hidden // heads
    has_adapter = bool(config.adapter.lora_r or spec.adapter)
    experts_format = packed_kind(spec.config, Quantization.of(config.adapter), has_adapter)
    return ModelSizes(
        parameters=parameters,
        embedding=_count({embedding.weight, getattr(head, "weight", embedding.weight)}),
        linear=_count(linear),
        experts=_count(stacks),
        active=parameters - sum(stack.numel() * (1 - experts_used / len(stack)) for stack in stacks),
        packed_experts=BYTES_A_WEIGHT.get(experts_format or "", 0),
        experts_used=experts_used,
        trained=_trained_count(model, config),
        layers=_size(text, "num_hidden_layers", "num_layers") or 1,
        hidden=hidden,
        heads=heads,
        attention_width=2 * head_size * (heads + key_heads),
        kv_width=2 * head_size * key_heads,
        mlp_width=_mlp_width(model, text, hidden),
        vocabulary=vocabulary,
        packed=config.layout.packing and why_not_packed(model) is None,
        stored_bits=stored_bits(spec.config),
        expert_count=max((len(stack) for stack in stacks), default=0),
        adapter_inputs=_adapter_inputs(model, config.adapter),
    )


def sampler_bytes(
    sizes: ModelSizes,
    device_type: str,
    element: int,
    *,
    prompts: int,
    num_generations: int,
    prompt_length: int,
    max_completion_length: int,
    max_rows: int | None = None,
) -> int:
    """The most that one rank takes for `prompts` of its own, with `element` bytes a number.

    With less memory than this, the sampler writes fewer completions at once.
    """
    rows = min(prompts * num_generations, max_rows or default_rows(device_type))
    slots = min(prompts, rows) * prompt_length + rows * max_completion_length
    tokens = max(min(prompts * prompt_length, prefill_tokens(device_type)), prompt_length)
    activations = 2 * tokens * (4 * sizes.hidden + sizes.attention_width + sizes.mlp_width) * element
    casts = sizes.parameters * element if element < 4 and sizes.trained == sizes.parameters else 0  # autocast's
    logits = rows * sizes.vocabulary * _LOGIT_BYTES.get(device_type, _LOGIT_BYTES["cuda"])
    return slots * sizes.layers * sizes.kv_width * element + activations + logits + casts


def _mlp_width(model: PreTrainedModel, text: PretrainedConfig, hidden: int) -> int:
    width = _size(text, "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
    experts_used = _size(text, "num_experts_per_tok")
    if experts_used:
        width = (_size(text, "moe_intermediate_size") or width) * (experts_used + _size(text, "n_shared_experts"))
    is_gated = any("gate" in name for name, _ in model.named_parameters())
    return 2 * width if is_gated else width


def _trained_count(model: PreTrainedModel, config: RunConfig) -> int:
    if config.adapter.lora_r:
        return _adapter_count(model, config.adapter, config.adapter.lora_r)
    if not config.trains:
        return 0
    if config.adapter.freezes:
        return _count(chosen_weights(model, config.adapter))
    return _count(model.parameters())


def _adapted(model: PreTrainedModel, adapter: AdapterSettings) -> tuple[Targets, set[str]]:
    """Return what gets an adapter, and the modules that are trained whole."""
    whole = find_whole(model, [*adapter.modules_to_save, *head_of(model.config).always_trained])
    return adapter_targets(model, adapter, whole), whole


def _adapter_inputs(model: PreTrainedModel, adapter: AdapterSettings) -> int:
    if not adapter.lora_r:
        return 0
    targets, _ = _adapted(model, adapter)
    layers = [model.get_submodule(name) for name in targets.modules]
    return sum(layer.weight.shape[1 if isinstance(layer, nn.Linear) else 0] for layer in layers)


def _adapter_count(model: PreTrainedModel, adapter: AdapterSettings, rank: int) -> int:
    targets, whole = _adapted(model, adapter)
    sides = sum(sum(model.get_submodule(name).weight.shape) for name in targets.modules)
    for name in targets.experts:
        experts, *matrix = model.get_parameter(name).shape
        projections = 2 if name.endswith(FUSED) else 1  # each has the whole rank
        sides += experts * sum(matrix) * projections
    return sides * rank + _count({weight for name in whole for weight in model.get_submodule(name).parameters()})


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _size(config: PretrainedConfig, *names: str) -> int:
    """Return the first of these sizes that the config has, or 0. Where layers differ, the largest."""
    for name in names:
        if name in (getattr(config, "per_layer_attributes", None) or ()):  # as Gemma 4's heads are
            return max(_size(layer, name) for layer in config.per_layer_config)
        value = getattr(config, name, None)
        if isinstance(value, list | tuple) and value:
            value = max(value)
        if isinstance(value, int) and value > 0:
            return value
    return 0
