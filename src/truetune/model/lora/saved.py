"""An adapter that an earlier run saved: load it, merge it, or carry what it learned into a new one."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from transformers import PreTrainedModel

from truetune.compat import own_children, unless_imported
from truetune.errors import InputError, first_line
from truetune.model.capabilities import output_layer
from truetune.model.experts.packing import shown_whole, unpack_experts
from truetune.model.head_kinds import TOKEN_LAYER
from truetune.model.layers.blocks import in_block
from truetune.model.lora.targets import Targets, table_names
from truetune.model.lora.text_model_names import fit_to_model
from truetune.model.spec import ModelSpec
from truetune.model.weights.set_aside import whole_weights
from truetune.notices import notice

Wrapper = TypeVar("Wrapper")

# With any of these, an adapter is more than its matrices, or its base is not the stored one.
_UNUSUAL = ("lora_bias", "alora_invocation_tokens", "use_qalora")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass
class Factors:
    """One layer's LoRA matrices, and DoRA's lengths if it has them."""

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


def with_config(model: PreTrainedModel, config: peft.PeftConfig, spec: ModelSpec) -> peft.PeftModel:
    """Put a new adapter of this config on the model."""
    with (
        unless_imported("bitsandbytes", peft.tuners.lora.model, "is_bnb_available", "is_bnb_4bit_available"),
        unless_imported("torchao", peft.tuners.lora.torchao, "is_torchao_available"),
        shown_whole(model),
        _each_layer_whole() if getattr(config, "use_dora", False) else nullcontext(),
    ):
        return peft.get_peft_model(model, config, revision=spec.named_revision)


@contextmanager
def _each_layer_whole() -> Iterator[None]:
    """Keep the layer that peft is wrapping whole until it takes the next. DoRA starts from its rows' lengths."""
    with ExitStack() as latest:

        def take_next(_wrapper: nn.Module, name: str, layer: nn.Module) -> None:
            if name == "base_layer":
                latest.close()
                latest.enter_context(whole_weights(layer))

        with module_hooks.register_module_module_registration_hook(take_next):
            yield


def load_adapter(model: PreTrainedModel, spec: ModelSpec) -> peft.PeftModel:
    """Load the spec's adapter onto the model, frozen. peft itself only warns of weights that do not fit."""
    try:
        config = peft.PeftConfig.from_pretrained(spec.adapter, revision=spec.adapter_revision)
        if config.is_prompt_learning:
            raise ValueError("it is a learned prompt, and not a change to the weights")
        config.inference_mode = False
        config.base_model_name_or_path = spec.base
        if getattr(config, "megatron_config", None):  # peft would import a module that the file names
            raise ValueError("it is for Megatron's layers")
        loses_head = not spec.head.predicts_tokens and config.task_type != spec.head.peft_task
        if loses_head:
            _leave_out_token_head(config)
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
    if loses_head:
        unexpected = [key for key in unexpected if TOKEN_LAYER not in key.split(".")]
    unfit = [*report.missing_keys, *unexpected]
    if unfit:
        raise InputError(f"The adapter {spec.adapter} does not fit {spec.base}: see its weight {unfit[0]}.")
    return adapted.requires_grad_(False)


def _leave_out_token_head(config: peft.PeftConfig) -> None:
    """Fit a language model's adapter to a reward model, whose score layer has taken the head's place."""
    config.task_type = None
    config.ensure_weight_tying = False
    for setting in ("target_modules", "modules_to_save", "modules_to_tie"):
        names = getattr(config, setting, None)
        if isinstance(names, list | set):
            setattr(config, setting, [name for name in names if name != TOKEN_LAYER] or None)
    rows = getattr(config, "trainable_token_indices", None)
    if isinstance(rows, dict):
        config.trainable_token_indices = {name: ids for name, ids in rows.items() if name != TOKEN_LAYER} or None


def keep_in_fp32(adapted: peft.PeftModel) -> None:
    """Cast the trained weights to fp32. A module that is trained whole still hands on the frozen model's type."""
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


def merge_adapter(adapted: peft.PeftModel) -> PreTrainedModel:
    """Return the plain model with the adapter folded in."""
    base = adapted.get_base_model()
    unpack_experts(base)
    head = _innermost(output_layer(base))
    tied = head.weight is _innermost(base.get_input_embeddings()).weight
    if tied:  # or what is merged into one would reach the other too
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    try:
        for name, layer in _wrappers(base, BaseTunerLayer).items():
            if in_block(f"{name}.weight"):
                with whole_weights(layer.get_base_layer()):
                    layer.merge(safe_merge=True)
        with warnings.catch_warnings(action="ignore"):  # of the layers that are merged already
            model = adapted.merge_and_unload(safe_merge=True)
    except (ValueError, AttributeError, NotImplementedError) as error:
        raise InputError(f"This adapter cannot be merged: {first_line(error)}") from None
    if tied:
        _tie_if_equal(model)
    return model


def _tie_if_equal(model: PreTrainedModel) -> None:
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    equal = torch.equal(head.weight, embedding.weight)
    if equal:
        head.weight = embedding.weight
    else:
        notice("untied", "The adapter changes the head and the embedding differently, so they are no longer tied.")
    for config in (model.config, model.config.get_text_config(decoder=True)):
        config.tie_word_embeddings = equal


def read_adapter(model: PreTrainedModel, spec: ModelSpec) -> Learned:
    """Read what the spec's adapter has learned. `model` is left as it was."""
    adapted = load_adapter(model, spec)
    config = adapted.peft_config["default"]
    learned = Learned()
    plain = config.peft_type == "LORA" and config.bias == "none" and config.init_lora_weights in _PLAIN_STARTS
    if not plain or any(getattr(config, name, None) for name in _UNUSUAL):
        raise _not_continued(spec, "it is not plain LoRA or DoRA")
    for name, layer in lora_layers(model):
        if layer.lora_variant and not config.use_dora:
            raise _not_continued(spec, "it is not plain LoRA or DoRA")
        a, b = _factors(layer)
        magnitude = None
        if config.use_dora:
            magnitude = layer.lora_magnitude_vector["default"].weight.data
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


def carry_over(learned: Learned, model: PreTrainedModel, spec: ModelSpec) -> None:
    """Make the new adapter on `model` compute what the earlier one did. Ranks beyond the earlier ones add zero."""
    for name, layer in lora_layers(model):
        old = learned.factors.get(name)
        if old is None:
            continue
        a, b = _factors(layer)
        rank = old.a.shape[1]
        if rank > a.shape[1]:
            raise _not_continued(spec, f"its {name} has rank {rank}, which a lower rank cannot hold")
        a[:, :rank] = old.a
        b[:, :rank] = old.b / layer.scaling["default"]
        b[:, rank:] = 0
        if "default" in layer.lora_magnitude_vector:
            magnitude = layer.lora_magnitude_vector["default"].weight.data
            magnitude.copy_(_lengths(layer) if old.magnitude is None else old.magnitude)
    whole = _wrappers(model, peft.utils.ModulesToSaveWrapper)
    lost = (learned.whole.keys() - whole.keys()) | (learned.factors.keys() - dict(lora_layers(model)).keys())
    if lost:
        raise _not_continued(spec, f"these settings would train its {min(lost)} in another way")
    for name, state in learned.whole.items():
        whole[name].modules_to_save["default"].load_state_dict(state)
    _carry_rows(learned, model, spec)
    _check_still_tied(learned, model, spec)


def _carry_rows(learned: Learned, model: PreTrainedModel, spec: ModelSpec) -> None:
    for name, rows in learned.rows.items():
        table = model.get_submodule(name)
        if isinstance(table, peft.utils.ModulesToSaveWrapper):
            values = table.modules_to_save["default"].weight
            tokens = range(max(rows) + 1)
        elif isinstance(table, peft.utils.TrainableTokensWrapper):
            values = table.token_adapter.trainable_tokens_delta["default"]
            tokens = table.token_adapter.token_indices["default"]
        else:
            raise _not_continued(spec, f"these settings would train its rows of {name} in another way")
        for token, row in rows.items():
            values.data[tokens.index(token)] = row


def _check_still_tied(learned: Learned, model: PreTrainedModel, spec: ModelSpec) -> None:
    names = table_names(model)
    kept = [learned.whole[name] for name in names if name in learned.whole]
    if not kept or model.get_input_embeddings().weight is not output_layer(model).weight:
        return
    if len(kept) < len(names) or not torch.equal(kept[0]["weight"], kept[-1]["weight"]):
        raise _not_continued(spec, "it trained the tied embedding and head apart, without ensure_weight_tying")


def lora_layers(model: nn.Module) -> Iterator[tuple[str, LoraLayer]]:
    """Yield each adapted layer, by the name of the module or the stacked weight that it adapts."""
    for name, layer in _wrappers(model, LoraLayer).items():
        name = name.replace(".base_layer", "")
        if hasattr(layer, "parameter_name"):
            name += f".{layer.parameter_name}"
        yield name, layer


def _factors(layer: LoraLayer) -> tuple[Tensor, Tensor]:
    """Views of A as `[experts, rank, inputs]` and of B as `[outputs, rank, experts]`."""
    if "default" in layer.lora_embedding_A:
        a = layer.lora_embedding_A["default"]
        b = layer.lora_embedding_B["default"]
    else:
        a = layer.lora_A["default"].weight
        b = layer.lora_B["default"].weight
    rank = layer.r["default"]
    return a.data.view(-1, rank, a.shape[1]), b.data.view(len(b), rank, -1)


def _lengths(layer: LoraLayer) -> Tensor:
    """The DoRA magnitudes that leave a LoRA layer as it is."""
    with whole_weights(layer.get_base_layer()):
        weight = dequantize_module_weight(layer.get_base_layer()).detach().float()
    weight = weight + layer.get_delta_weight("default").to(weight)
    return weight.norm(dim=0 if layer.fan_in_fan_out or "default" in layer.lora_embedding_A else 1)


def _wrappers(model: nn.Module, kind: type[Wrapper]) -> dict[str, Wrapper]:
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def _innermost(module: nn.Embedding | nn.Linear) -> nn.Embedding | nn.Linear:
    """The plain layer inside peft's wrappers."""
    inner = [own_children(module).get(name) for name in ("original_module", "base_layer", "token_adapter")]
    return next((_innermost(layer) for layer in inner if layer is not None), module)


def _not_continued(spec: ModelSpec, reason: str) -> InputError:
    return InputError(
        f"The adapter {spec.adapter} cannot be continued: {reason}. "
        f"Merge it (truetune export {spec.adapter} --to DIR), and train a new adapter on DIR."
    )
