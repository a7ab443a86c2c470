"""What the table of what combines needs to know of a run's model and its files. No weights are read."""

from truetune.config import RunConfig
from truetune.config.rules import Fact, Known
from truetune.data.preparation import uses_token_files
from truetune.model.capabilities import output_layer
from truetune.model.facts import architecture_facts
from truetune.model.loading import skeleton
from truetune.model.lora.targets import adapter_targets, matching
from truetune.model.spec import ModelSpec

_BEYOND_LORA = ("use_dora", "modules_to_save", "trainable_token_indices")  # in adapter_config.json


def facts_of(spec: ModelSpec, config: RunConfig) -> Known:
    """Return the facts that are known before any row is read."""
    is_merged = config.trains and not config.adapter.lora_r  # an earlier adapter then ends in the base's weights
    return {
        **architecture_facts(spec.config, spec.trust_remote_code),
        Fact.TOKEN_FILES: lambda: uses_token_files(config.data.sources),
        Fact.NEW_ROWS: lambda: len(spec.tokenizer) > spec.text_config.vocab_size,
        Fact.DORA_ADAPTER: bool(spec.adapter_config.get("use_dora")),
        Fact.EXTENDED_ADAPTER: not is_merged and any(map(spec.adapter_config.get, _BEYOND_LORA)),
        Fact.ADAPTED_EXPERTS: lambda: _adapts_experts(spec, config),
        Fact.ADAPTED_HEAD: lambda: not is_merged and _adapts_head(spec, config),
    }


def _adapts_experts(spec: ModelSpec, config: RunConfig) -> bool:
    if spec.adapter_config.get("target_parameters"):
        return True
    return bool(config.adapter.lora_target_modules and adapter_targets(skeleton(spec), config.adapter).experts)


def _adapts_head(spec: ModelSpec, config: RunConfig) -> bool:
    saved = spec.adapter_config.get("target_modules")
    if not config.adapter.lora_target_modules and not saved:
        return False
    model = skeleton(spec)
    head = next(name for name, module in model.named_modules() if module is output_layer(model))
    if isinstance(saved, list) and matching([head], saved):
        return True
    return head in adapter_targets(model, config.adapter).modules
