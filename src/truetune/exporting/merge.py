"""An adapter folded into plain weights, each of which is computed when it is written."""

import copy
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from truetune import console
from truetune.errors import InputError, first_line
from truetune.exporting.drift import Drift, measure_drift, predictions
from truetune.model.experts.formats import PackedFormat
from truetune.model.experts.packing import packed_kind
from truetune.model.experts.routed import is_experts
from truetune.model.loading import quantization_options, skeleton, with_saved_adapter
from truetune.model.precision import DTYPES
from truetune.model.quantization import stored_method
from truetune.model.saved_spec import write_spec
from truetune.model.spec import ModelSpec
from truetune.model.stop_tokens import add_to_model_config, stop_token_ids
from truetune.model.verification import verify_model
from truetune.model.vocabulary import grow_embeddings, rows_needed, token_tables
from truetune.model.weights.downloads import local_folder
from truetune.model.weights.folder import TOKENIZER_FILES, say_files_left_out, write_generation_config, write_model
from truetune.model.weights.lazy import LazyTensor, lazily, value_of
from truetune.model.weights.reader import StoredModel
from truetune.model.weights.writer import main_dtype
from truetune.runs.models.saved_tokenizer import write_tokenizer
from truetune.runs.saving import copy_processor, generation_file

_READABLE = (None, "bitsandbytes", "mxfp4", "fp8")


@dataclass
class Merged:
    """A plain model whose weights are not in memory, and what the model as trained predicted on the probe sequences."""

    spec: ModelSpec
    base: StoredModel
    model: Any
    changed: set[str]  # names of the weights that the adapter acts on
    probes: list[list[int]]
    trained: Tensor

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(self.model.state_dict(keep_vars=True))

    def drift(self, exported: Any) -> Drift:
        return measure_drift(self.trained, predictions(exported, self.probes))

    def default_dtype(self) -> str:
        """The base's type; fp32 if an adapter was trained in it, or small updates would be lost."""
        stored = self.spec.config.dtype or main_dtype(self.base.tensors)
        name = next((name for name, dtype in DTYPES.items() if dtype == stored), "fp32")
        return "fp32" if self.spec.adapter and self.spec.precision == "fp32" else name


def quantized_by_run(spec: ModelSpec) -> bool:
    """Of a base that is stored quantised, only stacked experts are left for a run to quantise."""
    left = not stored_method(spec.config) or hasattr(spec.text_config, "num_experts_per_tok")
    return bool(spec.adapter) and spec.quantization is not None and left


def merge(spec: ModelSpec, tokenizer: Any, probes: list[list[int]], dequantize: bool) -> Merged:
    method = stored_method(spec.config)
    if method not in _READABLE:
        raise InputError(f"{spec.base} is stored as {method}, which cannot be expanded to plain weights.")
    if dequantize and not (quantized_by_run(spec) or method):
        raise InputError(f"dequantize has no effect: {spec.name} was not trained on quantised weights.")
    base, model, modules = _open(spec, tokenizer, quantized_by_run(spec))
    trained = predictions(model, probes)
    if trained.isnan().any():
        raise InputError(f"{spec.name} predicts values that are not finite, so its weights are broken.")
    if quantized_by_run(spec) and not dequantize:
        base, model, modules = _open(spec, tokenizer, False)
    weights, changed = _merged_weights(model, modules, base) if spec.adapter else (base.weights, set())
    merged = base.model(weights, _with_tying(model, base, weights))
    merged.generation_config = model.generation_config
    merged.generation_config.eos_token_id = stop_token_ids(model.generation_config, tokenizer) or None
    # config.json is all that some programs read.
    add_to_model_config(merged, stop_token_ids(merged.generation_config))
    if lacking := [name for name in base.missing if name not in changed]:
        raise InputError(f"{spec.base} lacks {len(lacking)} of its model's weights, such as {lacking[0]}.")
    return Merged(spec, base, merged, changed, probes, trained)


def write_folder(merged: Merged, tokenizer: Any, folder: Path, dtype: str, cast_unchanged: bool) -> None:
    spec = merged.spec
    trusted = spec.trust_remote_code
    write_model(folder, merged.model, merged.weights, merged.changed, spec, trusted, DTYPES[dtype], cast_unchanged)
    write_generation_config(folder, merged.model.generation_config, generation_file(spec))
    write_spec(folder, spec.saved(whole=True))
    copy_processor(spec, folder)
    write_tokenizer(folder, tokenizer, local_folder(str(spec.tokenizer_source), None, TOKENIZER_FILES), trusted)


def save_safetensors(merged: Merged, tokenizer: Any, folder: Path, dtype: str | None) -> Drift:
    """Write a folder that `from_pretrained` loads, and measure the drift on it as it loads."""
    chosen, trusted = dtype or merged.default_dtype(), merged.spec.trust_remote_code
    write_folder(merged, tokenizer, folder, chosen, cast_unchanged=dtype is not None)
    say_files_left_out(merged.spec)
    return merged.drift(verify_model(folder, merged.model, merged.weights, trusted, DTYPES[chosen]).model())


def _open(spec: ModelSpec, tokenizer: Any, quantized: bool) -> tuple[StoredModel, Any, dict[str, nn.Module]]:
    """The base; the model, with its adapter unmerged; and the model's modules by their names in the base."""
    if not quantized:
        spec = replace(spec, quantization=None)
    blank = skeleton(spec)
    quantization = quantization_options(spec, torch.float32, "cpu").get("quantization_config")
    base = StoredModel(type(blank), spec.base, spec.revision, blank.config, quantization)
    if quantized and (kind := packed_kind(spec.config, spec.quantization, adapted=True)):
        base.weights |= _as_packed(blank, base.weights, kind)
    model = base.model()
    if not spec.adapter:
        return base, model, {}
    if rows_needed(spec, len(tokenizer)) > model.get_input_embeddings().weight.shape[0]:
        _read_tables(model)
        grow_embeddings(model, rows_needed(spec, len(tokenizer)))
    modules = dict(model.named_modules(remove_duplicate=False))
    return base, with_saved_adapter(model, spec).get_base_model().eval(), modules


def _as_packed(model: Any, weights: dict[str, Tensor], kind: str) -> dict[str, Tensor]:
    """The stacked experts, with the values that their codes stood for in training."""

    def rounded(packed: PackedFormat, transposed: bool, stack: Tensor) -> Tensor:
        values = packed.expand(torch.stack([packed.pack(each) for each in (stack.mT if transposed else stack)]))
        return (values.mT if transposed else values).contiguous()

    found = {}
    for path, experts in model.named_modules():
        for name, stack in experts.named_parameters(path, recurse=False) if is_experts(experts) else ():
            shape = (stack.mT if experts.is_transposed else stack).shape[1:] if stack.ndim == 3 else None
            if shape and (packed := PackedFormat(kind, tuple(shape), torch.float32)).fits:
                found[name] = lazily(weights[name], partial(rounded, packed, experts.is_transposed))
    return found


def _read_tables(model: Any) -> None:
    """Read the embeddings and the head, which must be in memory to grow."""
    read: dict[int, nn.Parameter] = {}
    for table, weight in [(table, table.weight) for table in token_tables(model)]:
        if id(weight) not in read:
            read[id(weight)] = nn.Parameter(value_of(weight).clone(), requires_grad=False)
        table.weight = read[id(weight)]


def _merged_weights(model: Any, modules: dict[str, nn.Module], base: StoredModel) -> tuple[dict[str, Tensor], set[str]]:
    from peft.tuners.tuners_utils import BaseTunerLayer  # peft is slow to import
    from peft.utils import ModulesToSaveWrapper

    copies: dict[nn.Module, nn.Module] = {}
    layers: dict[nn.Module, list[Any]] = defaultdict(list)
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            copies |= zip(module.original_module.modules(), module.modules_to_save["default"].modules(), strict=False)
        elif isinstance(module, BaseTunerLayer):
            layers[module.get_base_layer()].append(module)
    weights, changed = {}, set()
    for name in base.weights:
        path, _, leaf = name.rpartition(".")
        module = copies.get(modules[path], modules[path])
        weights[name] = value = getattr(module, leaf)
        if acting := [layer for layer in layers.get(module, ()) if getattr(layer, "parameter_name", leaf) == leaf]:
            weights[name] = LazyTensor(value.shape, value.dtype, partial(_merged, module, leaf, acting))
        if module is not modules[path] or (acting and value.ndim > 1):
            changed.add(name)
    return weights, changed


def _merged(module: nn.Module, leaf: str, layers: list[Any]) -> Tensor:
    """peft's own merge, on a copy of this one module's weights."""
    own = dict(module._parameters)
    for name in [leaf] if hasattr(layers[0], "parameter_name") else own:
        if (value := own[name]) is not None:
            module._parameters[name] = nn.Parameter(value_of(value).clone(), requires_grad=False)
    try:
        with torch.no_grad():
            for layer in layers:
                layer.merge()
        merged = value_of(getattr(module, leaf))
    except (ValueError, AttributeError, NotImplementedError) as error:
        raise InputError(f"This adapter cannot be merged: {first_line(error)}") from None
    finally:
        module._parameters.update(own)
        for layer in layers:
            layer.merged_adapters.clear()
    if not merged.isfinite().all():
        raise InputError("This adapter cannot be merged: it gives weights that are not finite.")
    return merged


def _with_tying(model: Any, base: StoredModel, weights: dict[str, Tensor]) -> Any:
    """The merged model's config. Weights that were tied, and are still equal, become one again in `weights`."""
    config, first = copy.deepcopy(model.config), dict[int, str]()
    tied = {name: other for name, value in base.weights.items() if (other := first.setdefault(id(value), name)) != name}
    pairs = ((weights[name], weights[other]) for name, other in tied.items())
    if all(one is other or torch.equal(value_of(one), value_of(other)) for one, other in pairs):
        weights |= {name: weights[other] for name, other in tied.items()}
        return config
    console.notice("The adapter changes weights that were tied in different ways, so they are no longer tied.")
    weights |= {name: lazily(weights[name], Tensor.contiguous) for name in tied}  # the one setting unties them all
    for part in (config, config.get_text_config(decoder=True)):
        part.tie_word_embeddings = False
    return config
