"""What the table of what combines needs to know of an architecture. No weights are read."""

import copy
from functools import cache

import torch
from transformers import PretrainedConfig, PreTrainedModel

from truetune.config.rules import Fact, Known
from truetune.model.capabilities import has_experts, model_class
from truetune.model.experts.bias import biased_routers
from truetune.model.experts.routed import is_experts
from truetune.model.quantization import stays_quantized, stored_method


def architecture_facts(model: PretrainedConfig, trust_remote_code: bool) -> Known:
    """Return the facts about a model's config. Its modules are built only if a rule asks about them."""
    modules = cache(lambda: without_weights(model, trust_remote_code))
    return {
        Fact.STORED_QUANTIZED: stored_method(model) is not None,
        Fact.STAYS_QUANTIZED: stays_quantized(model),
        Fact.MULTIMODAL: model.get_text_config(decoder=True) is not model,
        Fact.ROUTERS: lambda: has_experts(modules()),
        Fact.STACKED_EXPERTS: lambda: any(map(is_experts, modules().modules())),
        Fact.ROUTER_BIAS: lambda: bool(biased_routers(modules())),
    }


def without_weights(model: PretrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """Build the modules that a config describes, on the meta device."""
    with torch.device("meta"):
        return model_class(model).from_config(copy.deepcopy(model), trust_remote_code=trust_remote_code)
