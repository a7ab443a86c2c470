"""From a model source to a model that is ready to train."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from truetune import console
from truetune.config import Settings
from truetune.errors import InputError, first_line
from truetune.model.capabilities import model_class, trainable_modules
from truetune.model.experts.bias import train_biases
from truetune.model.experts.packing import hidden_weights, packed_kind, packing_experts
from truetune.model.freezing import freeze_others
from truetune.model.layers.classifier import is_classifier, start_score
from truetune.model.lora.targets import find_whole
from truetune.model.precision import storage_dtype
from truetune.model.quantization import (
    check_quantization,
    is_quantized,
    make_steady,
    quantization_config,
    stored_method,
    weight_count,
)
from truetune.model.spec import ModelSpec
from truetune.model.vocabulary import grow_embeddings, untrained_tokens
from truetune.model.weights.downloads import weight_files
from truetune.model.weights.fingerprints import check_base


def load_model(
    spec: ModelSpec, settings: Settings, device: torch.device, vocab_size: int, marker_token_ids: Sequence[int] = ()
) -> Any:
    """The model, or a peft model around it. `vocab_size` is the tokenizer's."""
    torch.manual_seed(settings.seed)
    return make_trainable(load_base(spec, settings, device), spec, settings, vocab_size, marker_token_ids).to(device)


def make_trainable(
    model: Any, spec: ModelSpec, settings: Settings, vocab_size: int, marker_token_ids: Sequence[int] = ()
) -> Any:
    """Make room for new tokens, attach the adapter, and freeze what is not trained."""
    grow_embeddings(model, vocab_size)
    partly = (settings.lora_r or settings.freezes) and settings.trains
    markers = [token for token in marker_token_ids if token != getattr(spec.config, "image_token_id", None)]
    tokens = untrained_tokens(model, spec, settings, vocab_size, markers) if partly else []
    if spec.adapter or settings.lora_r:
        from truetune.model.lora.adapters import attach_adapter  # peft is slow to import

        model = attach_adapter(model, spec, settings, tokens)
    if not settings.lora_r and settings.trains:
        _freeze_other_modalities(model, spec, settings)
    if settings.freezes and settings.trains:
        freeze_others(model, settings, tokens)
    if settings.router_bias_update_rate and settings.trains:
        train_biases(model)
    return model


def load_base(spec: ModelSpec, settings: Settings, device: torch.device) -> PreTrainedModel:
    if settings.from_scratch:
        from truetune.model.scratch import new_model

        model = new_model(spec.config, settings.seed, settings.trust_remote_code)
        for parameter in model.parameters() if settings.trains else ():
            parameter.data = parameter.data.to(storage_dtype(settings))
        return model
    check_quantization(spec.base, spec.config, settings)
    check_base(spec)
    dtype = storage_dtype(settings)
    if spec.loaded is not None:
        if _trains_in_place(spec, settings, dtype):
            for parameter in spec.loaded.parameters() if dtype == torch.float32 else ():
                parameter.data = parameter.data.float()
            if settings.trains and not any(weight.requires_grad for weight in spec.loaded.parameters()):
                spec.loaded.requires_grad_(True)  # peft leaves a merged model frozen
            if spec.loaded.is_gradient_checkpointing:  # its own would recompute outside the scorer's batch
                spec.loaded.gradient_checkpointing_disable()
                spec.loaded.disable_input_require_grads()
            if is_classifier(spec.config):
                spec.loaded.config.update(
                    {"architectures": spec.config.architectures, "pad_token_id": spec.config.pad_token_id}
                )
            return spec.loaded
        console.notice("These settings need the model loaded anew, so the object that was passed stays as it is.")
    options = quantization_options(spec, settings, dtype, device)
    weight_files(spec.base, spec.revision)  # downloads them, with a progress bar
    try:
        with packing_experts(packed_kind(spec.config, settings, bool(settings.lora_r or spec.adapter)), device):
            model, report = model_class(spec.config).from_pretrained(
                spec.base,
                config=copy.deepcopy(spec.config),
                revision=spec.revision,
                dtype=dtype,
                trust_remote_code=settings.trust_remote_code,
                output_loading_info=True,
                use_kernels=False,  # they are downloaded code, and each switch of mode would undo the fast paths
                **options,
            )
    except Exception as error:  # transformers, safetensors and the Hub client raise many kinds
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{spec.base} comes with code of its own. Read it, then pass --trust_remote_code."
            ) from None
        raise InputError(f"Cannot load the weights of {spec.base}: {first_line(error)}") from None
    if is_classifier(spec.config):
        report["missing_keys"] = start_score(model, set(report["missing_keys"]), settings.seed)
        report["unexpected_keys"] = set(report["unexpected_keys"]) - {"lm_head.weight"}
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{spec.base} lacks {len(missing)} of its model's weights, such as {missing[0]}.")
    if (unused := sorted(report["unexpected_keys"])) and settings.trains:
        console.notice(f"{len(unused)} tensors of the checkpoint are not part of the model, such as {unused[0]}.")
    if options:
        _settle_quantized(model, spec, settings, dtype)
    return model


def _trains_in_place(spec: ModelSpec, settings: Settings, dtype: torch.dtype) -> bool:
    changed = bool(settings.quantized or settings.model_config or spec.adapter or settings.deepspeed)
    changed = changed or is_classifier(spec.config) != (spec.loaded.get_output_embeddings() is None)
    divided = settings.changed("fsdp", "tensor_parallel_size", "pipeline_parallel_size")
    keeps_bits = dtype in (torch.float32, spec.loaded.dtype) or (
        spec.loaded.dtype == torch.float32 and bool(settings.lora_r)
    )
    return keeps_bits and not (changed or divided or getattr(spec.loaded, "is_quantized", False))


def quantization_options(
    spec: ModelSpec, settings: Settings, dtype: torch.dtype, device: torch.device | str
) -> dict[str, Any]:
    """What `from_pretrained` needs to quantise the base as the run does. Modules that train whole are left out."""
    skip = None
    whole = [*settings.modules_to_save, *(spec.adapter_config.get("modules_to_save") or ())]
    if settings.quantized and whole:
        from transformers.quantizers.base import get_keys_to_not_convert

        shell = skeleton(spec, settings)
        skip = [*get_keys_to_not_convert(shell), *find_whole(shell, whole)]
    if (config := quantization_config(spec.config, settings, dtype, skip)) is not None:
        return {"quantization_config": config, "device_map": {"": device}}
    return {"device_map": {"": device}} if getattr(spec.config, "quantization_config", None) else {}


def skeleton(spec: ModelSpec, settings: Settings) -> PreTrainedModel:
    """The model's modules, with no weights."""
    with torch.device("meta"):
        return model_class(spec.config).from_config(
            copy.deepcopy(spec.config), dtype=storage_dtype(settings), trust_remote_code=settings.trust_remote_code
        )


def count_parameters(model: torch.nn.Module) -> tuple[int, int]:
    """Trained and all."""
    parameters = list(model.parameters())
    return sum(weight_count(p) for p in parameters if p.requires_grad), sum(
        map(weight_count, parameters)
    ) + hidden_weights(model)


def _settle_quantized(model: Any, spec: ModelSpec, settings: Settings, dtype: torch.dtype) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    if settings.trains and quantizer is not None and not quantizer.is_trainable:
        raise InputError(f"{spec.base} is quantised in a format that has no backward pass. Name the original model.")
    # transformers leaves a bitsandbytes checkpoint's other weights as they are stored, and 5.17 expands MXFP4 to bf16.
    if stored_method(spec.config) in ("bitsandbytes", "mxfp4"):
        exact = tuple(model._get_dtype_plan(dtype))
        for name, parameter in model.named_parameters():
            plain = parameter.is_floating_point() and not is_quantized(parameter) and all(parameter.stride())
            if plain and not any(part in name for part in exact):
                parameter.data = parameter.data.to(dtype)
    make_steady(model, dtype)
    stacked = sum(
        p.numel() for name, p in model.named_parameters() if "expert" in name and p.ndim == 3 and "lora" not in name
    )
    if settings.quantized and stacked:
        share = stacked / count_parameters(model)[1]
        console.notice(
            f"The experts, {share:.0%} of the weights, stay unquantised: "
            + ("quantize_experts is off." if settings.quantize_experts is False else "their layer or size is unusual.")
        )


def _freeze_other_modalities(model: Any, spec: ModelSpec, settings: Settings) -> None:
    modules = trainable_modules(model, not settings.freeze_vision_tower)
    used = {parameter for module in modules.values() for parameter in module.parameters(recurse=False)}
    if unused := [parameter for parameter in model.parameters() if parameter not in used]:
        for parameter in unused:
            parameter.requires_grad_(False)
        count = sum(map(weight_count, unused))
        if spec.images and settings.freeze_vision_tower:
            console.notice(
                f"The vision tower's {count:,} weights are frozen. To train them: --freeze_vision_tower false"
            )
        else:
            console.notice(f"The model trains on text. Its {count:,} weights for other inputs are saved as they are.")
