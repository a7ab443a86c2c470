"""LoRA, in peft's format."""

from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel

from truetune import console
from truetune.errors import InputError, first_line
from truetune.model.source import ModelSource
from truetune.settings import Settings


def attach_adapter(model: PreTrainedModel, source: ModelSource, settings: Settings) -> Any:
    if source.adapter is None:
        return _new_adapter(model, source, settings)
    adapted = PeftModel.from_pretrained(model, source.adapter, is_trainable=bool(settings.lora_r))
    if not settings.trains:
        return adapted
    if not settings.lora_r:
        console.notice(f"The adapter in {source.adapter} is merged into its base, and all weights are trained.")
        return adapted.merge_and_unload().requires_grad_(True)
    if (rank := adapted.peft_config["default"].r) != settings.lora_r:
        raise InputError(f"{source.adapter} is an adapter of rank {rank}. Continue it with --lora_r {rank}.")
    console.notice(f"Training continues the adapter in {source.adapter}; the result holds what both runs learned.")
    return adapted


def _new_adapter(model: PreTrainedModel, source: ModelSource, settings: Settings) -> PeftModel:
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=[name for name in settings.lora_target_modules if name != "all-linear"] or "all-linear",
        modules_to_save=list(settings.modules_to_save) or None,
        use_dora=settings.use_dora,
        use_rslora=settings.use_rslora,
    )
    try:
        return get_peft_model(model, config, revision=source.revision)
    except ValueError as error:
        raise InputError(f"lora_target_modules: {first_line(error)}") from None
