"""An adapter folded into plain weights, each of which is computed when it is written."""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from truetune.errors import InputError, first_line
from truetune.model.experts.formats import PackedFormat
from truetune.model.experts.packing import packed_kind
from truetune.model.experts.routed import is_experts
from truetune.model.loading import quantization_options, skeleton, with_saved_adapter
from truetune.model.precision import DTYPES
from truetune.model.quantization import COMPRESSED_TENSORS, stored_method
from truetune.model.schemes.layers import TrainedLinear, rounded_weight
from truetune.model.schemes.qat import round_layers
from truetune.model.spec import ModelSpec
from truetune.model.vocabulary import grow_embeddings, rows_needed, token_tables
from truetune.model.weights.lazy import LazyTensor, lazily, value_of
from truetune.model.weights.reader import StoredModel
from truetune.model.writing.layout import kept_exact, main_dtype
from truetune.model.writing.writer import weights_of
from truetune.notices import notice

_READABLE = (None, "bitsandbytes", "mxfp4", "fp8", COMPRESSED_TENSORS)


@dataclass(frozen=True)
class Unmerged:
    """A model as it was trained, with weights that are not in memory.

    Attributes:
        base: The base's files. Where the spec is quantised, its weights have the values that their codes stand for.
        bare: The base alone, with room for new tokens.
        model: The base with the adapter on it, if there is one.
        modules: The modules of `model`, by their names in the base.
    """

    spec: ModelSpec
    base: StoredModel
    bare: PreTrainedModel
    model: PreTrainedModel
    modules: dict[str, nn.Module]


@dataclass(frozen=True)
class Merged:
    """A plain model whose weights are not in memory. `changed` names those that an adapter acts on."""

    spec: ModelSpec
    base: StoredModel
    model: PreTrainedModel
    changed: set[str]

    @property
    def stored_dtype(self) -> torch.dtype:
        return main_dtype(self.base.tensors)

    def default_dtype(self) -> str:
        """Return the stored type's name, or fp32 for an adapter that was trained in it."""
        if self.spec.adapter and self.spec.precision == "fp32":
            return "fp32"
        stored = self.spec.config.dtype or self.stored_dtype
        return next((name for name, dtype in DTYPES.items() if dtype == stored), "fp32")

    def with_weights(self, weights: dict[str, Tensor]) -> "Merged":
        """Return the same model on other weights of the same names."""
        model = self.base.model(weights, self.model.config)
        model.generation_config = self.model.generation_config
        return replace(self, model=model)

    def rounded(self, rounding: Callable[[str, Tensor], Tensor]) -> "Merged":
        """Return the model with `rounding` applied, by name, to each weight that training can have changed."""
        weights = weights_of(self.model)
        names = self.changed if self.spec.adapter else weights.keys()
        results: dict[int, Tensor] = {}  # tied weights stay tied
        for name in sorted(names - kept_exact(self.model, names)):
            if id(weights[name]) not in results:
                results[id(weights[name])] = rounding(name, weights[name])
        return self.with_weights({name: results.get(id(value), value) for name, value in weights.items()})


def quantized_by_run(spec: ModelSpec) -> bool:
    """Return whether an adapter's run quantised its base.

    Of one that is stored quantised, only stacked experts are left.
    """
    has_plain_weights = not stored_method(spec.config) or hasattr(spec.text_config, "num_experts_per_tok")
    return bool(spec.adapter) and spec.quantization is not None and has_plain_weights


def open_unmerged(spec: ModelSpec) -> Unmerged:
    """Open a model's files, and put its adapter on it. Only the adapter is read."""
    method = stored_method(spec.config)
    if method not in _READABLE:
        raise InputError(f"{spec.base} is stored as {method}, which cannot be expanded to plain weights.")
    if quantized_by_run(spec):
        loaded_as = spec
    else:
        loaded_as = replace(spec, quantization=None)
    blank = skeleton(loaded_as)
    quantization = quantization_options(loaded_as, torch.float32, "cpu").get("quantization_config")
    base = StoredModel(type(blank), spec.base, spec.revision, blank.config, quantization)
    experts = loaded_as.quantization and packed_kind(spec.config, loaded_as.quantization, adapted=True)
    if experts:
        base.weights |= _as_packed(blank, base.weights, experts)
    model = base.model()
    if not spec.adapter:
        trained = model
        if spec.qat:
            trained = base.model()
            round_layers(trained, spec.qat)
        return Unmerged(spec, base, model, trained, dict(trained.named_modules(remove_duplicate=False)))
    rows = rows_needed(spec, len(spec.tokenizer))
    if rows > model.get_input_embeddings().weight.shape[0]:
        _read_tables(model)
        grow_embeddings(model, rows)
    bare = base.model(weights_of(model), model.config)
    modules = dict(model.named_modules(remove_duplicate=False))
    with torch.random.fork_rng([]):  # peft draws initial values as it loads
        adapted = with_saved_adapter(model, loaded_as).get_base_model().eval()
    return Unmerged(spec, base, bare, adapted, modules)


def merge(unmerged: Unmerged) -> Merged:
    """Fold the adapter in, if there is one, and round as `qat` did. Nothing is computed yet."""
    base = unmerged.base
    weights = dict(base.weights)
    changed: set[str] = set()
    if unmerged.spec.adapter or unmerged.spec.qat:
        weights, changed = _merged_weights(unmerged)
    lacking = [name for name in base.missing if name not in changed]
    if lacking:
        raise InputError(f"{unmerged.spec.base} lacks {len(lacking)} of its model's weights, such as {lacking[0]}.")
    config = _settle_tying(unmerged.model.config, base, weights)
    model = base.model(weights, config)
    model.generation_config = unmerged.model.generation_config
    return Merged(replace(unmerged.spec, qat=None), base, model, changed)


def _as_packed(model: PreTrainedModel, weights: dict[str, Tensor], kind: str) -> dict[str, Tensor]:
    """Return the stacked experts, with the values that their codes stood for in training."""
    found = {}
    for path, experts in model.named_modules():
        if not is_experts(experts):
            continue
        for name, stack in experts.named_parameters(path, recurse=False):
            if stack.ndim != 3:
                continue
            matrices = stack.mT if experts.is_transposed else stack
            packed = PackedFormat(kind, tuple(matrices.shape[1:]), torch.float32)
            if packed.fits:
                found[name] = lazily(weights[name], partial(_through_codes, packed, experts.is_transposed))
    return found


def _through_codes(packed: PackedFormat, transposed: bool, stack: Tensor) -> Tensor:
    matrices = stack.mT if transposed else stack
    values = packed.expand(torch.stack([packed.pack(matrix) for matrix in matrices]))
    return (values.mT if transposed else values).contiguous()


def _read_tables(model: PreTrainedModel) -> None:
    """Read the embeddings and the head, which must be in memory to grow."""
    read: dict[int, nn.Parameter] = {}
    for table, weight in [(table, table.weight) for table in token_tables(model)]:
        if id(weight) not in read:
            read[id(weight)] = nn.Parameter(value_of(weight).clone(), requires_grad=False)
        table.weight = read[id(weight)]


def _merged_weights(unmerged: Unmerged) -> tuple[dict[str, Tensor], set[str]]:
    """Return every weight by its name in the base, and the names of those that the adapter or `qat` changes."""
    trained_copies: dict[nn.Module, nn.Module] = {}
    layers: dict[nn.Module, list[BaseTunerLayer]] = defaultdict(list)
    for module in unmerged.model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            originals = module.original_module.modules()
            trained_copies |= zip(originals, module.modules_to_save["default"].modules(), strict=False)
        elif isinstance(module, BaseTunerLayer):
            layers[module.get_base_layer()].append(module)
    weights = {}
    changed = set()
    for name in unmerged.base.weights:
        path, _, leaf = name.rpartition(".")
        original = unmerged.modules[path]
        module = trained_copies.get(original, original)
        value = getattr(module, leaf)
        acting = [layer for layer in layers.get(module, ()) if getattr(layer, "parameter_name", leaf) == leaf]
        weights[name] = value
        if isinstance(module, TrainedLinear) and leaf == "weight":
            update = acting[0].update() if acting else None
            weights[name] = lazily(value, partial(rounded_weight, module.scheme, update=update))
            changed.add(name)
        elif acting:
            weights[name] = LazyTensor(value.shape, value.dtype, partial(_merged, module, leaf, acting))
        if module is not original or (acting and value.ndim > 1):
            changed.add(name)
    return weights, changed


def _merged(module: nn.Module, leaf: str, layers: list[BaseTunerLayer]) -> Tensor:
    """Run peft's own merge, on a copy of this one module's weights."""
    own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    for name in [leaf] if hasattr(layers[0], "parameter_name") else own:
        setattr(module, name, nn.Parameter(value_of(own[name]).clone(), requires_grad=False))
    try:
        with torch.no_grad():
            for layer in layers:
                layer.merge()
        merged = value_of(getattr(module, leaf))
    except (ValueError, AttributeError, NotImplementedError) as error:
        raise InputError(f"This adapter cannot be merged: {first_line(error)}") from None
    finally:
        for name, value in own.items():
            setattr(module, name, value)
        for layer in layers:
            layer.merged_adapters.clear()
    if not merged.isfinite().all():
        raise InputError("This adapter cannot be merged: it gives weights that are not finite.")
    return merged


def _settle_tying(config: PretrainedConfig, base: StoredModel, weights: dict[str, Tensor]) -> PretrainedConfig:
    """Return the merged model's config. Weights that were tied, and are still equal, become one again in `weights`."""
    config = copy.deepcopy(config)
    first_names: dict[int, str] = {}
    tied_to = {}
    for name, value in base.weights.items():
        first = first_names.setdefault(id(value), name)
        if first != name:
            tied_to[name] = first
    pairs = ((weights[name], weights[first]) for name, first in tied_to.items())
    if all(one is other or torch.equal(value_of(one), value_of(other)) for one, other in pairs):
        weights |= {name: weights[first] for name, first in tied_to.items()}
        return config
    notice("untied", "The adapter changes weights that were tied in different ways, so they are no longer tied.")
    weights |= {name: lazily(weights[name], Tensor.contiguous) for name in tied_to}  # the one setting unties them all
    for part in (config, config.get_text_config(decoder=True)):
        part.tie_word_embeddings = False
    return config
