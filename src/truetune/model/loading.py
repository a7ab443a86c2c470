"""From a model source to a model that is ready to train."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from truetune import console
from truetune.errors import InputError, first_line
from truetune.model.precision import storage_dtype
from truetune.model.quantize import check_quantization, make_steady, quantization_config, weight_count
from truetune.model.source import ModelSource
from truetune.settings import Settings


def load_model(
    source: ModelSource, settings: Settings, device: torch.device, vocab_size: int, marker_token_ids: Sequence[int] = ()
) -> Any:
    """The model, or a peft model around it. `vocab_size` is the tokenizer's."""
    torch.manual_seed(settings.seed)
    model = load_base(source, settings, device)
    if vocab_size > model.get_input_embeddings().num_embeddings:
        console.notice(f"The embedding grows to {vocab_size:,} rows, for the tokenizer's new tokens.")
        model.resize_token_embeddings(vocab_size)
    if source.adapter or settings.lora_r:
        from truetune.model.adapters import attach_adapter  # peft is slow to import

        model = attach_adapter(model, source, settings)
    return model.to(device)


def load_base(source: ModelSource, settings: Settings, device: torch.device) -> PreTrainedModel:
    if settings.from_scratch:
        from truetune.model.scratch import new_model

        return new_model(source.config, settings.seed)
    check_quantization(source.base, source.config, settings)
    quantization = quantization_config(source.config, settings, storage_dtype(settings))
    options = {} if quantization is None else {"quantization_config": quantization, "device_map": {"": device}}
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            source.base,
            config=source.config,
            revision=source.revision,
            dtype=storage_dtype(settings),
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    except Exception as error:  # transformers, safetensors and the Hub client raise many kinds
        raise InputError(f"Cannot load the weights of {source.base}: {first_line(error)}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{source.base} lacks {len(missing)} of its model's weights, such as {missing[0]}.")
    make_steady(model, storage_dtype(settings))
    return model


def count_parameters(model: torch.nn.Module) -> tuple[int, int]:
    """Trained and all."""
    parameters = list(model.parameters())
    return sum(weight_count(p) for p in parameters if p.requires_grad), sum(weight_count(p) for p in parameters)
