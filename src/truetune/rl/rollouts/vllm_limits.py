"""What a vLLM server cannot take, beyond the settings that the table of what combines lists. No weights load."""

from truetune.config import RunConfig
from truetune.errors import InputError
from truetune.model.capabilities import output_layer
from truetune.model.loading import skeleton
from truetune.model.lora.targets import find_targets, matching
from truetune.model.spec import ModelSpec

_SETTING = "vllm_server_base_url"
_BEYOND_LORA = {
    "use_dora": "DoRA's lengths",
    "modules_to_save": "modules that were trained whole",
    "trainable_token_indices": "trained rows of the embedding",
}


def check_server_can_follow(config: RunConfig, spec: ModelSpec) -> None:
    """Refuse a run whose weights its vLLM servers could not load, or would load in part."""
    if not config.rewards.vllm_server_base_url:
        return
    rows = spec.text_config.vocab_size
    if len(spec.tokenizer) > rows:
        raise InputError(
            f"The tokenizer has {len(spec.tokenizer):,} tokens and the model {rows:,}, and a vLLM server's embedding "
            "cannot grow.",
            settings=[_SETTING],
            remedy="Train the new tokens first, and start both the server and this run from that run's export.",
        )
    if config.trains and not config.adapter.lora_r:
        return
    for key, what in _BEYOND_LORA.items():
        if spec.adapter_config.get(key):
            raise InputError(
                f"The adapter {spec.adapter} holds {what}, which vLLM does not load.",
                settings=[_SETTING],
                remedy="Merge it with truetune export, and start both the server and this run from the export.",
            )
    if _adapts_head(config, spec):
        raise InputError(
            "vLLM would sample without the adapter on the output layer.",
            settings=[_SETTING],
            remedy="Leave that layer out of `lora_target_modules`.",
        )


def _adapts_head(config: RunConfig, spec: ModelSpec) -> bool:
    asked = config.adapter.lora_target_modules
    saved = spec.adapter_config.get("target_modules")
    if not asked and not saved:
        return False
    model = skeleton(spec)
    head = next(name for name, module in model.named_modules() if module is output_layer(model))
    if isinstance(saved, list) and matching([head], saved):
        return True
    return head in find_targets(model, asked, tower=not config.adapter.freeze_vision_tower).modules
