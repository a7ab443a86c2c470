"""A stored model whose weights stay in their files. Each is read by transformers' own loader, when it is needed."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
)
from transformers.utils.quantization_config import QuantizationConfigMixin

from truetune.compat import (
    deferring_class,
    forget_initialised,
    load_deferred,
    model_from_config,
    own_buffers,
    own_parameters,
)
from truetune.errors import InputError, TruetuneError, first_line
from truetune.model.quantization import dequantized, is_quantized
from truetune.model.weights.downloads import weight_files
from truetune.model.weights.lazy import LazyTensor, value_of
from truetune.model.weights.tensor_files import open_tensors

_HOST = {"": "cpu"}


@dataclass
class Group:
    """Weights that are loaded together, from the same stored tensors."""

    names: list[str]  # in the model
    keys: list[str] = field(default_factory=list)  # in the files
    converted: bool = False  # else it is one tensor, at most renamed


def group_tensors(
    model: PreTrainedModel, keys: Iterable[str], conversions: Sequence[WeightTransform]
) -> tuple[list[Group], list[str]]:
    """Return the groups, and the keys that the model has no place for."""
    state = model.state_dict()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    targets = {pattern: each.target_patterns for each in converters for pattern in each.source_patterns}
    groups: dict[str, Group] = {}
    unused = []
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name = key
            pattern = None
        if name not in state:
            unused.append(key)
            continue
        made = [name]
        if pattern:
            made = [name.replace(targets[pattern][0], target) for target in targets[pattern]]
        names = [each for each in dict.fromkeys(made) if each in state]
        groups.setdefault(name, Group(names, converted=pattern is not None)).keys.append(key)
    return list(groups.values()), unused


class StoredModel:
    """A model's files, opened as `from_pretrained` would load them, with no values read.

    Args:
        kind: The model's class.
        name: Its folder or Hub id.
        revision: Its revision on the Hub.
        config: Its config.
        quantization: How to quantise its weights as they are read. They are then expanded again.

    Attributes:
        tensors: What the files hold, by key.
        weights: What the model's state dict would hold, in fp32 and never quantised.
        missing: The weights that the files lack. These read as zeros.
    """

    def __init__(
        self,
        kind: type,
        name: str,
        revision: str | None,
        config: PretrainedConfig,
        quantization: QuantizationConfigMixin | None = None,
    ) -> None:
        self.name = name
        self.tensors = open_tensors(weight_files(name, revision))
        if not self.tensors:
            raise InputError(f"Cannot load the weights of {name}: it has no model.safetensors or pytorch_model.bin.")
        options: dict[str, Any] = {}
        if quantization is not None:
            options["quantization_config"] = quantization
        if quantization is not None or getattr(config, "quantization_config", None):
            options["device_map"] = _HOST
        try:
            self._model = deferring_class(kind).from_pretrained(
                name, config=config, revision=revision, dtype=torch.float32, use_kernels=False, **options
            )
        except Exception as error:  # transformers raises many kinds
            raise InputError(f"Cannot load the weights of {name}: {first_line(error)}") from None
        self._kind = kind
        self._config = copy.deepcopy(self._model.config)
        vars(self._config).pop("quantization_config", None)
        self._generation_config = getattr(self._model, "generation_config", None) or GenerationConfig()
        self._quantized = {name for name, parameter in self._model.named_parameters() if is_quantized(parameter)}
        self.missing: list[str] = []
        self.weights = self._find_weights()

    def model(
        self, weights: Mapping[str, Tensor] | None = None, config: PretrainedConfig | None = None
    ) -> PreTrainedModel:
        """Return a plain model that runs on these weights, or on others of the same names."""
        model = shell(self._kind, config or self._config)
        buffers = dict(self._model.named_buffers(remove_duplicate=False))
        put_weights(model, {**buffers, **(weights or self.weights)})
        model.generation_config = copy.deepcopy(self._generation_config)
        return model

    def _find_weights(self) -> dict[str, Tensor]:
        own = self._model.state_dict(keep_vars=True)
        if self._quantized:
            plain = shell(self._kind, self._config).state_dict()
        else:
            plain = own
        groups, _ = group_tensors(self._model, self.tensors, self._model.deferred.weight_mapping or ())
        stored: dict[str, Tensor] = {}
        for group in groups:
            for name in filter(plain.__contains__, group.names):
                stored[name] = LazyTensor(plain[name].shape, plain[name].dtype, partial(self._read, group, name))

        names = [name for name in plain if name in own]
        weights: dict[str, Tensor] = {}
        first_of_tied: dict[int, Tensor] = {}
        for name in sorted(names, key=lambda name: name not in stored):
            tied_to = first_of_tied.get(id(own[name]))
            value = stored.get(name)
            if tied_to is not None and (value is None or torch.equal(value_of(tied_to), value_of(value))):
                value = tied_to
            elif value is None and own[name].is_meta:
                self.missing.append(name)
                value = zeros_like(plain[name])
            elif value is None:  # the model makes it itself
                value = own[name].detach()
            weights[name] = value
            first_of_tied.setdefault(id(own[name]), value)
        return {name: weights[name] for name in names}

    def _read(self, group: Group, name: str) -> Tensor:
        blank = self._model.get_parameter_or_buffer(name)
        if not group.converted and name not in self._quantized:
            value = value_of(self.tensors[group.keys[-1]])
            if value.shape == blank.shape:  # all that the loader would do, with none of its walks over the model
                return value.to(blank.dtype)
        try:
            with self._loaded(group, name) as value:
                if is_quantized(value):
                    return dequantized(value)
                return value.detach().to(blank.dtype)
        except TruetuneError:
            raise
        except Exception as error:
            lines = str(error).strip().splitlines() or [type(error).__name__]
            raise InputError(f"Cannot load {name} of {self.name}: {lines[-1]}") from None

    @contextmanager
    def _loaded(self, group: Group, name: str) -> Iterator[Tensor]:
        """Have transformers load a group into the model, yield one of its weights, and empty the model again."""
        model = self._model
        blanks = {each: model.get_parameter_or_buffer(each) for each in group.names}
        attributes = {each: dict(vars(blank)) for each, blank in blanks.items()}  # the loader takes some away
        for blank in blanks.values():
            forget_initialised(blank)
        try:
            report = load_deferred(self._kind, model, {key: value_of(self.tensors[key]) for key in group.keys})
            if report.conversion_errors or report.mismatched_keys or name in report.missing_keys:
                cause = next(iter(report.conversion_errors.values()), "it has another shape than its config says")
                raise ValueError(cause.rsplit("\nError", 1)[0])  # its last line names the step, not the cause
            yield model.get_parameter_or_buffer(name)
        finally:
            for each, blank in blanks.items():
                path, _, leaf = each.rpartition(".")
                vars(blank).update(attributes[each])
                setattr(model.get_submodule(path), leaf, blank)
                vars(model.get_submodule(path)).pop("quant_state", None)


def shell(kind: type[PreTrainedModel], config: PretrainedConfig) -> PreTrainedModel:
    """Build the modules of a model of this class, in fp32, with no weights."""
    with torch.device("meta"):
        return model_from_config(kind, copy.deepcopy(config), torch.float32).eval().requires_grad_(False)


def put_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give a shell its weights. Names that share a tensor are tied. Buffers and vectors are small, and read at once."""
    made: dict[int, nn.Parameter] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        buffers = own_buffers(module)
        for leaf in buffers:
            value = weights.get(prefix + leaf)
            if value is not None:
                buffers[leaf] = value if value.is_meta else value_of(value).clone()
        parameters = own_parameters(module)
        for leaf in parameters:
            value = weights.get(prefix + leaf)
            if value is None:
                continue
            if id(value) not in made:
                data = value if value.ndim > 1 else value_of(value).clone()
                made[id(value)] = nn.Parameter(data, requires_grad=False)
            parameters[leaf] = made[id(value)]


def zeros_like(tensor: Tensor) -> Tensor:
    """Return zeros that take no memory until they are used."""
    zeros: Callable[[], Tensor] = partial(torch.zeros, tensor.shape, dtype=tensor.dtype)
    return LazyTensor(tensor.shape, tensor.dtype, zeros)
