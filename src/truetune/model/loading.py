"""From a model's spec to the model: frozen, or ready to train."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from truetune.compat import weights_kept_wide
from truetune.config import RunConfig
from truetune.config.groups.training import Precision
from truetune.errors import InputError, first_line
from truetune.model import quantization
from truetune.model.capabilities import model_class, trainable_modules, why_not_trainable
from truetune.model.experts.bias import train_biases
from truetune.model.experts.packing import hidden_weights, packed_kind, packing_experts
from truetune.model.freezing import check_new_tokens_can_learn, freeze_others
from truetune.model.head_kinds import check_score_layer, start_score_layer
from truetune.model.lora.targets import find_whole
from truetune.model.precision import storage_dtype
from truetune.model.schemes import stored as stored_schemes
from truetune.model.schemes.arithmetic import KINDS
from truetune.model.schemes.qat import qat_coverage, round_layers
from truetune.model.scratch import new_model
from truetune.model.spec import ModelSpec
from truetune.model.vocabulary import grow_embeddings, rows_needed, untrained_tokens
from truetune.model.weights.downloads import weight_files
from truetune.model.weights.fingerprints import check_base
from truetune.model.weights.tensor_files import open_tensors
from truetune.notices import notice

if TYPE_CHECKING:
    from peft import PeftModel


def load_model(
    spec: ModelSpec, config: RunConfig, device: torch.device, vocab_size: int, marker_token_ids: Sequence[int] = ()
) -> "PreTrainedModel | PeftModel":
    """Load a model onto a device. If `config` trains, the weights that it trains require gradients.

    Args:
        spec: The model.
        config: Gives the precision, the seed, and what is trained.
        device: Where the weights go.
        vocab_size: The rows that the embedding needs at least.
        marker_token_ids: The added tokens that the data uses. The rows of those that were never trained now are.
    """
    torch.manual_seed(config.training.seed)
    base = _load_base(spec, config, device)
    return make_trainable(base, spec, config, vocab_size, marker_token_ids).to(device)


def load_for_inference(
    spec: ModelSpec, device: torch.device | str, precision: Precision
) -> "PreTrainedModel | PeftModel":
    """Load a model as it was trained, in eval mode and with its adapter unmerged. Random state is left as it was."""
    device = torch.device(device)
    config = RunConfig.of(precision=precision, num_train_epochs=0)
    with torch.random.fork_rng([]):  # peft draws initial values as it loads
        model = make_trainable(_load_base(spec, config, device), spec, config, len(spec.tokenizer))
    if spec.head.predicts_tokens:
        model.generation_config.eos_token_id = list(spec.prompting.stop_token_ids) or None
    return model.to(device).eval()


def make_trainable(
    model: PreTrainedModel, spec: ModelSpec, config: RunConfig, vocab_size: int, marker_token_ids: Sequence[int] = ()
) -> "PreTrainedModel | PeftModel":
    """Make room for new tokens, round layers for `qat`, attach the adapter, and freeze what is not trained."""
    settings = config.adapter
    grow_embeddings(model, rows_needed(spec, vocab_size, config.trains))
    if spec.adapter:
        _take_generation_config(model, spec)
    tokens = []
    if config.trains and (settings.lora_r or settings.freezes):
        tokens = untrained_tokens(model, spec, config, vocab_size, marker_token_ids)
    if spec.qat:
        round_layers(model, spec.qat)
    if spec.adapter or settings.lora_r:
        from truetune.model.lora.adapters import attach_adapter  # peft is slow to import
        from truetune.model.schemes.adapted import round_with_adapter

        model = attach_adapter(model, spec, config, tokens)
        round_with_adapter(model)
    if not config.trains:
        return model
    if not settings.lora_r:
        _freeze_other_modalities(model, spec, settings.freeze_vision_tower)
    if settings.freezes:
        freeze_others(model, config, tokens)
    if config.value("router_bias_update_rate"):
        train_biases(model)
    return model


def with_saved_adapter(base: PreTrainedModel, spec: ModelSpec) -> "PeftModel":
    """Put the spec's adapter, frozen, on a base that was loaded in another way."""
    return make_trainable(base, spec, RunConfig.of(num_train_epochs=0), len(spec.tokenizer))


def skeleton(spec: ModelSpec, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """Build the model's modules, with no weights."""
    with torch.device("meta"):
        config = copy.deepcopy(spec.config)
        return model_class(config).from_config(config, dtype=dtype, trust_remote_code=spec.trust_remote_code)


def count_parameters(model: torch.nn.Module) -> tuple[int, int]:
    """Count the weights that are trained, and all weights."""
    parameters = list(model.parameters())
    trained = sum(quantization.weight_count(parameter) for parameter in parameters if parameter.requires_grad)
    total = sum(map(quantization.weight_count, parameters)) + hidden_weights(model)
    return trained, total


def check_can_run(spec: ModelSpec, config: RunConfig) -> None:
    """Refuse, before any weights load, a model that a run cannot train or evaluate with these settings."""
    reason = None if spec.from_scratch else why_not_trainable(spec.config)
    if reason:
        raise InputError(f"{spec.base} is not a causal language model: {reason}.")
    quantization.check_quantization(spec)
    if spec.qat:
        qat_coverage(skeleton(spec), spec.qat)
    if config.trains and config.adapter.freezes and config.model.new_tokens:
        check_new_tokens_can_learn(skeleton(spec), config)


def rounds_inputs(spec: ModelSpec, config: RunConfig) -> bool:
    """Tell whether the loaded model rounds activations as its `qat` or its compressed files ask, if they do."""
    if spec.qat:
        return KINDS[spec.qat].rounds_inputs
    is_compressed = quantization.stored_method(spec.config) == quantization.COMPRESSED_TENSORS
    return is_compressed and not (config.trains or spec.adapter or spec.has_exact_inputs)


def quantization_options(
    spec: ModelSpec, dtype: torch.dtype, device: torch.device | str, config: RunConfig | None = None
) -> dict[str, Any]:
    """Return the arguments with which `from_pretrained` quantises the base. Modules that train whole are left out."""
    settings = (config or RunConfig()).adapter
    whole = [*settings.modules_to_save, *(spec.adapter_config.get("modules_to_save") or ())]
    skip = None
    if spec.quantization and whole:
        from transformers.quantizers.base import get_keys_to_not_convert

        shell = skeleton(spec, dtype)
        skip = [*get_keys_to_not_convert(shell), *find_whole(shell, whole)]
    made = quantization.quantization_config(spec, dtype, skip, has_adapter=bool(settings.lora_r or spec.adapter))
    if made is not None:
        return {"quantization_config": made, "device_map": {"": device}}
    if quantization.stored_method(spec.config):
        return {"device_map": {"": device}}
    return {}


def _load_base(spec: ModelSpec, config: RunConfig, device: torch.device) -> PreTrainedModel:
    dtype = storage_dtype(config)
    if spec.from_scratch:
        if not config.trains:
            dtype = torch.float32
        return new_model(spec.config, config.training.seed, spec.trust_remote_code, _first_home(device), dtype)
    quantization.check_quantization(spec)
    check_base(spec)
    if spec.loaded is not None:
        if _trains_in_place(spec.loaded, spec, config):
            return _prepare_in_place(spec.loaded, spec, config)
        notice(
            "loaded_anew", "These settings need the model loaded anew, so the object that was passed stays as it is."
        )
    return _read_weights(spec, config, device)


def _first_home(device: torch.device) -> torch.device:
    """A GPU takes each weight as it is read. Otherwise every rank of a machine would hold the model on the host."""
    if device.type == "cuda":
        return device
    return torch.device("cpu")


def _trains_in_place(loaded: PreTrainedModel, spec: ModelSpec, config: RunConfig) -> bool:
    """Tell whether the caller's own object can be trained, with no copy."""
    if spec.quantization or spec.qat or spec.config_changes or spec.adapter or getattr(loaded, "is_quantized", False):
        return False
    if spec.head.predicts_tokens != (loaded.get_output_embeddings() is not None):
        return False
    if config.changed("deepspeed", "fsdp", "tensor_parallel_size", "pipeline_parallel_size"):
        return False
    if loaded.dtype == torch.float32 and config.adapter.lora_r:
        return True
    return storage_dtype(config) in (torch.float32, loaded.dtype)  # it must lose no bits


def _prepare_in_place(model: PreTrainedModel, spec: ModelSpec, config: RunConfig) -> PreTrainedModel:
    if storage_dtype(config) == torch.float32:
        for parameter in model.parameters():
            parameter.data = parameter.data.float()
    if config.trains and not any(weight.requires_grad for weight in model.parameters()):
        model.requires_grad_(True)  # peft leaves a merged model frozen
    if model.is_gradient_checkpointing:  # its own would recompute outside the scorer's batch
        model.gradient_checkpointing_disable()
        model.disable_input_require_grads()
    if not spec.head.predicts_tokens:
        model.config.update({"architectures": spec.config.architectures, "pad_token_id": spec.config.pad_token_id})
    return model


def _read_weights(spec: ModelSpec, config: RunConfig, device: torch.device) -> PreTrainedModel:
    dtype = storage_dtype(config)
    options = quantization_options(spec, dtype, device, config)
    is_quantized = bool(options)
    if _first_home(device).type != "cpu":
        options["device_map"] = {"": device}
    weight_files(spec.base, spec.revision)  # downloads them, with a progress bar
    experts = packed_kind(spec.config, spec.quantization, adapted=bool(config.adapter.lora_r or spec.adapter))
    try:
        with packing_experts(experts, device):
            model, report = model_class(spec.config).from_pretrained(
                spec.base,
                config=copy.deepcopy(spec.config),
                revision=spec.revision,
                dtype=dtype,
                trust_remote_code=spec.trust_remote_code,
                output_loading_info=True,
                use_kernels=False,  # they are downloaded code, and each switch of mode would undo the fast paths
                **options,
            )
    except Exception as error:  # transformers, safetensors and the Hub client raise many kinds
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{spec.base} comes with code of its own.", remedy="Read it, then pass `trust_remote_code=true`."
            ) from None
        raise InputError(f"Cannot load the weights of {spec.base}: {first_line(error)}") from None
    unused = {key for key in report["unexpected_keys"] if not key.endswith(stored_schemes.INPUT_SCALE)}
    _check_complete(model, spec, config, set(report["missing_keys"]), unused)
    if is_quantized:
        _settle_quantized(model, spec, config)
    return model


def _check_complete(
    model: PreTrainedModel, spec: ModelSpec, config: RunConfig, missing: set[str], unused: set[str]
) -> None:
    """Refuse a checkpoint that lacks weights, but for a head that the run or the adapter brings."""
    if not spec.head.predicts_tokens and (config.objective.objective or spec.adapter):
        check_score_layer(model)
        missing = start_score_layer(model, missing, config.training.seed)
        unused = unused - {"lm_head.weight"}
    if missing:
        raise InputError(f"{spec.base} lacks {len(missing)} of its model's weights, such as {min(missing)}.")
    if unused and config.trains:
        notice(
            "unused_tensors",
            f"{len(unused)} tensors of the checkpoint are not part of the model, such as {min(unused)}.",
        )


def _settle_quantized(model: PreTrainedModel, spec: ModelSpec, config: RunConfig) -> None:
    dtype = storage_dtype(config)
    quantizer = getattr(model, "hf_quantizer", None)
    if config.trains and quantizer is not None and not quantizer.is_trainable:
        raise InputError(f"{spec.base} is quantised in a format that has no backward pass. Name the original model.")
    # transformers leaves a bitsandbytes checkpoint's other weights as they are stored, and 5.17 expands MXFP4 to bf16.
    # It gives compressed experts the type of their scales.
    if quantization.stored_method(spec.config) in ("bitsandbytes", "mxfp4", quantization.COMPRESSED_TENSORS):
        _cast_plain_weights(model, dtype)
    if quantization.stored_method(spec.config) == quantization.COMPRESSED_TENSORS:
        _settle_compressed(model, spec, config)
    quantization.make_steady(model, dtype)
    stacks = [
        weight
        for name, weight in model.named_parameters()
        if "expert" in name and weight.ndim == 3 and "lora" not in name
    ]
    if spec.quantization and stacks:
        share = sum(stack.numel() for stack in stacks) / count_parameters(model)[1]
        reason = "quantize_experts is off"
        if spec.quantization.experts:
            reason = "their layer or size is unusual"
        notice("experts_unquantized", f"The experts, {share:.0%} of the weights, stay unquantised: {reason}.")


def _settle_compressed(model: PreTrainedModel, spec: ModelSpec, config: RunConfig) -> None:
    """A compressed-tensors model computes as a server does, unless it is the start of another model."""
    if config.trains:
        text = f"The weights of {spec.base} are expanded to be trained on, and the result is not quantised."
        notice("weights_expanded", text)
    elif not spec.qat and rounds_inputs(spec, config):
        tensors = open_tensors(weight_files(spec.base, spec.revision))
        stored_schemes.round_inputs_as_stored(model, quantization.stored_quantization(spec.config), tensors)


def _cast_plain_weights(model: PreTrainedModel, dtype: torch.dtype) -> None:
    kept_wide = weights_kept_wide(model, dtype)
    for name, parameter in model.named_parameters():
        is_placeholder = not all(parameter.stride())  # of a weight that another rank holds
        if is_placeholder or quantization.is_quantized(parameter) or not parameter.is_floating_point():
            continue
        if not any(part in name for part in kept_wide):
            parameter.data = parameter.data.to(dtype)


def _take_generation_config(model: PreTrainedModel, spec: ModelSpec) -> None:
    """An adapter's own generation config replaces its base's."""
    file = spec.own_file("generation_config.json")
    if file is not None:
        model.generation_config = GenerationConfig.from_pretrained(file.parent, file.name)


def _freeze_other_modalities(model: PreTrainedModel, spec: ModelSpec, freeze_vision_tower: bool) -> None:
    modules = trainable_modules(model, with_tower=not freeze_vision_tower)
    used = {parameter for module in modules.values() for parameter in module.parameters(recurse=False)}
    unused = [parameter for parameter in model.parameters() if parameter not in used]
    if not unused:
        return
    for parameter in unused:
        parameter.requires_grad_(False)
    count = sum(map(quantization.weight_count, unused))
    if spec.images and freeze_vision_tower:
        notice(
            "tower_frozen",
            f"The vision tower's {count:,} weights are frozen.",
            remedy="To train them, set `freeze_vision_tower=false`.",
        )
    else:
        notice("text_only", f"The model trains on text. Its {count:,} weights for other inputs are saved as they are.")
