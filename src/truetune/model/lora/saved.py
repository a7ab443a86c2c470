"""An adapter that an earlier run saved: load it, merge it, or carry what it learned into a new one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import peft
import torch
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn

from truetune import console
from truetune.compat import unless_imported
from truetune.errors import InputError, first_line
from truetune.model.capabilities import output_layer
from truetune.model.experts.packing import shown_whole, unpack_experts
from truetune.model.lora.targets import Targets, table_names
from truetune.model.lora.text_model_names import fit_to_model
from truetune.model.spec import ModelSpec

# With any of these, an adapter is more than its matrices, or its base is not the stored one.
_UNUSUAL = ("lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass
class Factors:
    a: Tensor
    b: Tensor  # times the adapter's scale
    magnitude: Tensor | None


@dataclass
class Learned:
    """What an adapter holds, by the names of the plain model."""

    targets: Targets = field(default_factory=Targets)
    factors: dict[str, Factors] = field(default_factory=dict)
    whole: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    rows: dict[str, dict[int, Tensor]] = field(default_factory=dict)


def with_config(model: Any, config: Any, spec: ModelSpec) -> Any:
    with (
        unless_imported("bitsandbytes", peft.tuners.lora.model, "is_bnb_available", "is_bnb_4bit_available"),
        shown_whole(model),
    ):
        return peft.get_peft_model(model, config, revision=spec.revision)


def load_adapter(model: Any, spec: ModelSpec) -> Any:
    """The peft model, frozen. peft itself only warns of weights that do not fit."""
    try:
        config = peft.PeftConfig.from_pretrained(spec.adapter, revision=spec.adapter_revision)
        if config.is_prompt_learning:
            raise ValueError("it is a learned prompt, and not a change to the weights")
        config.inference_mode, config.base_model_name_or_path = False, spec.base
        renamed = fit_to_model(config, model, spec)
        adapted = with_config(model, config, spec)
        keep_in_fp32(adapted)
        report = adapted.load_adapter(
            spec.adapter, "default", torch_device="cpu", revision=spec.adapter_revision, key_mapping=renamed
        )
    except Exception as error:  # peft, safetensors and the Hub client raise many kinds
        raise InputError(f"Cannot load the adapter {spec.adapter}: {first_line(error)}") from None
    copies = (".modules_to_save.", ".original_module.", ".token_adapter.")  # peft may save these tables twice
    unexpected = [key for key in report.unexpected_keys if not any(part in key for part in copies)]
    if unfit := [*report.missing_keys, *unexpected]:
        raise InputError(f"The adapter {spec.adapter} does not fit {spec.base}: see its weight {unfit[0]}.")
    return adapted.requires_grad_(False)


def keep_in_fp32(adapted: Any) -> None:
    """Trained weights go to fp32. A module that is trained whole still hands on the frozen model's type."""
    base = adapted.get_base_model()
    for wrapper in _wrappers(base, peft.utils.ModulesToSaveWrapper).values():
        dtype = next(wrapper.original_module.parameters()).dtype
        if dtype in (torch.bfloat16, torch.float16) and wrapper is not output_layer(base):
            wrapper.register_forward_hook(
                lambda _, __, out, dtype=dtype: out.to(dtype) if torch.is_tensor(out) else out
            )
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
            if parameter.is_meta and ".lora_magnitude" not in name and ".lora_" in name:
                owner, _, leaf = name.rpartition(".")
                setattr(adapted.get_submodule(owner), leaf, nn.Parameter(torch.empty_like(parameter, device="cpu")))


def merge_adapter(adapted: Any) -> Any:
    """The plain model with the adapter folded in."""
    base = adapted.get_base_model()
    unpack_experts(base)
    embedding, head = _innermost(base.get_input_embeddings()), _innermost(output_layer(base))
    if tied := head.weight is embedding.weight:  # or what is merged into one would reach the other too
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    try:
        model = adapted.merge_and_unload(safe_merge=True)
    except (ValueError, AttributeError, NotImplementedError) as error:
        raise InputError(f"This adapter cannot be merged: {first_line(error)}") from None
    if tied:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if equal := torch.equal(head.weight, embedding.weight):
            head.weight = embedding.weight
        else:
            console.notice("The adapter changes the head and the embedding differently, so they are no longer tied.")
        for config in (model.config, model.config.get_text_config(decoder=True)):
            config.tie_word_embeddings = equal
    return model


def read_adapter(model: Any, spec: ModelSpec) -> Learned:
    """Leaves `model` as it was."""
    adapted = load_adapter(model, spec)
    config, learned = adapted.peft_config["default"], Learned()
    plain = config.peft_type == "LORA" and config.bias == "none" and config.init_lora_weights in _PLAIN_STARTS
    if not plain or any(getattr(config, name, None) for name in _UNUSUAL):
        raise _not_continued(spec, "it is not plain LoRA or DoRA")
    for name, layer in lora_layers(model):
        if layer.lora_variant and not config.use_dora:
            raise _not_continued(spec, "it is not plain LoRA or DoRA")
        a, b = _factors(layer)
        magnitude = layer.lora_magnitude_vector["default"].weight.data if config.use_dora else None
        learned.factors[name] = Factors(a, b * layer.scaling["default"], magnitude)
        names = frozenset([name])
        learned.targets |= Targets(experts=names) if hasattr(layer, "parameter_name") else Targets(modules=names)
    for name, wrapper in _wrappers(model, peft.utils.ModulesToSaveWrapper).items():
        learned.whole[name] = wrapper.modules_to_save["default"].state_dict()
    for name, wrapper in _wrappers(model, peft.utils.TrainableTokensWrapper).items():
        layer = wrapper.token_adapter
        rows = layer.trainable_tokens_delta["default"].data
        learned.rows[name] = dict(zip(layer.token_indices["default"], rows, strict=True))
    adapted.unload()
    return learned


def carry_over(learned: Learned, model: Any, spec: ModelSpec) -> None:
    """Make the new adapter on `model` compute what the earlier one did. Ranks beyond the earlier ones add zero."""
    for name, layer in lora_layers(model):
        if (old := learned.factors.get(name)) is None:
            continue
        (a, b), rank = _factors(layer), old.a.shape[1]
        if rank > a.shape[1]:
            raise _not_continued(spec, f"its {name} has rank {rank}, which a lower rank cannot hold")
        a[:, :rank], b[:, :rank], b[:, rank:] = old.a, old.b / layer.scaling["default"], 0
        if "default" in layer.lora_magnitude_vector:
            magnitude = layer.lora_magnitude_vector["default"].weight.data
            magnitude.copy_(_lengths(layer) if old.magnitude is None else old.magnitude)
    whole = _wrappers(model, peft.utils.ModulesToSaveWrapper)
    if lost := sorted(learned.whole.keys() - whole.keys() | learned.factors.keys() - dict(lora_layers(model)).keys()):
        raise _not_continued(spec, f"these settings would train its {lost[0]} in another way")
    for name, state in learned.whole.items():
        whole[name].modules_to_save["default"].load_state_dict(state)
    _carry_rows(learned, model, spec)


def _carry_rows(learned: Learned, model: Any, spec: ModelSpec) -> None:
    for name, rows in learned.rows.items():
        table = model.get_submodule(name)
        if isinstance(table, peft.utils.ModulesToSaveWrapper):
            values, tokens = table.modules_to_save["default"].weight, range(max(rows) + 1)
        elif isinstance(table, peft.utils.TrainableTokensWrapper):
            values = table.token_adapter.trainable_tokens_delta["default"]
            tokens = table.token_adapter.token_indices["default"]
        else:
            raise _not_continued(spec, f"these settings would train its rows of {name} in another way")
        for token, row in rows.items():
            values.data[tokens.index(token)] = row
    names = table_names(model)
    if len(kept := [learned.whole[name] for name in names if name in learned.whole]) and (
        model.get_input_embeddings().weight is output_layer(model).weight
        and (len(kept) < len(names) or not torch.equal(kept[0]["weight"], kept[-1]["weight"]))
    ):
        raise _not_continued(spec, "it trained the tied embedding and head apart, without ensure_weight_tying")


def lora_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """Each adapted layer, by the name of the module or the stacked weight that it adapts."""
    for name, layer in _wrappers(model, peft.tuners.lora.LoraLayer).items():
        name = name.replace(".base_layer", "")
        yield f"{name}.{layer.parameter_name}" if hasattr(layer, "parameter_name") else name, layer


def _factors(layer: Any) -> tuple[Tensor, Tensor]:
    """Views of A as `[experts, rank, inputs]` and of B as `[outputs, rank, experts]`."""
    if "default" in layer.lora_embedding_A:
        a, b = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
    else:
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    rank = layer.r["default"]
    return a.data.view(-1, rank, a.shape[1]), b.data.view(len(b), rank, -1)


def _lengths(layer: Any) -> Tensor:
    """The DoRA magnitudes that leave a LoRA layer as it is."""
    weight = dequantize_module_weight(layer.get_base_layer()).float()
    weight = weight + layer.get_delta_weight("default").to(weight)
    return weight.norm(dim=0 if layer.fan_in_fan_out or "default" in layer.lora_embedding_A else 1)


def _wrappers(model: Any, kind: type) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def _innermost(module: Any) -> Any:
    """The plain layer inside peft's wrappers."""
    inner = [module._modules.get(name) for name in ("original_module", "base_layer", "token_adapter")]
    return next((_innermost(layer) for layer in inner if layer is not None), module)


def _not_continued(spec: ModelSpec, reason: str) -> InputError:
    return InputError(
        f"The adapter {spec.adapter} cannot be continued: {reason}. "
        f"Merge it (truetune export {spec.adapter} --to DIR), and train a new adapter on DIR."
    )
