"""What is known about a model before it runs."""

import re
from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PretrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from truetune.compat import attention_of, can_set_attention
from truetune.model.head_kinds import SCORE_HEAD, SCORE_LAYER, head_of
from truetune.model.layers.recurrence import packs_recurrence

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_HYBRID_LAYERS = {"linear_attention", "conv", "mamba", "hybrid", "mlp", "moe"}
_OTHER_MODALITY = re.compile("vision|visual|image|video|audio|speech|vq")


def model_class(config: PretrainedConfig) -> type[AutoModelForCausalLM]:
    """Return the auto class that loads all of a checkpoint.

    For some multimodal ones, the causal-LM class loads a part.
    """
    if head_of(config) is SCORE_HEAD:
        return modeling_auto.AutoModelForSequenceClassification
    remote = getattr(config, "auto_map", None) or {}
    if "AutoModelForCausalLM" in remote and type(config).__module__.startswith("transformers_modules"):
        return AutoModelForCausalLM
    if config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return AutoModelForImageTextToText
    if config.model_type in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        return modeling_auto.AutoModelForMultimodalLM
    return AutoModelForCausalLM


def output_layer(model: PreTrainedModel) -> Any:
    """Return a language model's head, or a classifier's score layer."""
    return model.get_output_embeddings() or getattr(model, SCORE_LAYER, None)


def why_not_trainable(config: PretrainedConfig) -> str | None:
    """Return why this is no causal language model, as far as the config shows. The start-up check finds the rest."""
    text = config.get_text_config(decoder=True)
    kind = config.model_type
    if getattr(config, "is_encoder_decoder", False):
        return "it is an encoder-decoder model"
    native = type(config).__module__.startswith("transformers.")
    has_class = type(config) in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING
    if native and model_class(config) is AutoModelForCausalLM and not has_class:
        return f"transformers has no causal language model of the type {kind}"
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and kind not in ("bart", "mbart", "mvp"):
        flag = "causal" if hasattr(config, "causal") else "is_decoder"
        if not getattr(config, flag, False):
            return f"it is a masked language model, whose tokens see later ones (its config has {flag} off)"
    if getattr(text, "use_bidirectional_attention", None) in (True, "all") or not getattr(text, "is_causal", True):
        return "its config makes attention bidirectional, so tokens see later ones"
    return None


def uses_attention_interface(model: PreTrainedModel) -> bool:
    """Tell whether the text layers can be given another attention after loading."""
    of_text = can_set_attention(text_model(model))
    if of_text is None:
        return bool(can_set_attention(model))
    return of_text


def why_not_packed(model: PreTrainedModel) -> str | None:
    """Return why examples cannot share a row in this model, if that is known before it runs."""
    config = model.config.get_text_config(decoder=True)
    if not uses_attention_interface(model):
        return "it does not use transformers' attention interface"
    known = _ATTENTION_LAYERS | (_HYBRID_LAYERS if packs_recurrence(model) else set())
    kinds = set(getattr(config, "layer_types", None) or ()) - known
    if kinds:
        return f"its {', '.join(sorted(kinds))} layers cannot keep packed examples apart"
    # The next two act only on sequences that are far longer than those of the start-up check.
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales attention by a token's place in the batch, and not by its position"
    if getattr(config, "index_topk", None):
        return "its sparse attention picks keys from the whole batch"
    if not any("attention" in type(module).__name__.lower() for module in model.modules()):
        return "its recurrent layers cannot keep packed examples apart"
    return None


def own_attention(model: PreTrainedModel) -> str:
    """Return the name of the padded layout's attention. SDPA would leave out a soft cap."""
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "attn_logit_softcapping", None):
        return "eager"
    return attention_of(config)


def position_limit(config: PretrainedConfig) -> int | None:
    """Return the longest sequence that the config allows, if it states one."""
    names = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
    limits = (getattr(config.get_text_config(decoder=True), name, None) for name in names)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def rope_switch_length(config: PretrainedConfig) -> int | None:
    """Return the length above which the model rescales all the positions of its batch."""
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    kinds = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    switching = [kind for kind in kinds if kind.get("rope_type") == "longrope" or "long_mscale" in kind]
    return min((kind["original_max_position_embeddings"] for kind in switching), default=None)


def has_experts(model: nn.Module) -> bool:
    """Return whether any module is named as an expert or a router."""
    return any(
        re.search("expert|router", f"{name} {type(part).__name__}", re.I) for name, part in model.named_modules()
    )


def text_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return the language model inside a multimodal one, or the model itself."""
    if model.config.get_text_config(decoder=True) is model.config:
        return model
    return model.get_decoder()


def tower_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return, by name, the outermost modules that only images pass through: the vision tower and its projector."""
    text = text_modules(model)
    around = {name.rsplit(".", depth)[0] for name in text for depth in range(name.count(".") + 1)} | {""}
    return {
        name: module
        for name, module in model.named_modules()
        if name not in around and name.rpartition(".")[0] in around and not re.search("audio|speech", name)
    }


def trainable_modules(model: PreTrainedModel, with_tower: bool) -> dict[str, nn.Module]:
    """Return, by name, the modules that a run can train: those of the text, and perhaps of the vision tower."""
    modules = text_modules(model)
    if with_tower:
        for name, tower in tower_modules(model).items():
            modules.update(tower.named_modules(prefix=name))
    return modules


def text_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return, by name, the modules that text passes through: no vision or audio tower, and no projector."""
    roots = text_model(model), model.get_input_embeddings(), output_layer(model)
    kept = {module for root in roots if root is not None for module in root.modules()}
    others = [getattr(model.config, key) for key in model.config.sub_configs if _OTHER_MODALITY.search(key)]
    kinds = {type(config) for config in others if config is not None}
    if kinds:
        for module in model.modules():
            if type(vars(module).get("config")) in kinds:
                kept -= set(module.modules())
    return {name: module for name, module in model.named_modules() if module in kept}
