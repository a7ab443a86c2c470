"""A stored model whose weights stay in their files. Each is read by transformers' own loader, when it is needed."""

import copy
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from truetune.compat import forget_initialised
from truetune.errors import InputError, TruetuneError, first_line
from truetune.model.quantization import dequantized, is_quantized
from truetune.model.weights.downloads import weight_files
from truetune.model.weights.groups import Group, group_tensors
from truetune.model.weights.lazy import LazyTensor, value_of
from truetune.model.weights.tensor_files import open_tensors

_HOST = {"": "cpu"}


class StoredModel:
    """`weights` has what `from_pretrained` would put in the model's state dict, in fp32 and never quantised."""

    def __init__(self, kind: type, name: str, revision: str | None, config: Any, quantization: Any = None) -> None:
        self.name = name
        self.tensors = open_tensors(weight_files(name, revision))
        if not self.tensors:
            raise InputError(f"Cannot load the weights of {name}: it has no model.safetensors or pytorch_model.bin.")
        options = {} if quantization is None else {"quantization_config": quantization}
        if options or getattr(config, "quantization_config", None):
            options["device_map"] = _HOST
        try:
            self._model = _deferring(kind).from_pretrained(
                name, config=config, revision=revision, dtype=torch.float32, use_kernels=False, **options
            )
        except Exception as error:  # transformers raises many kinds
            raise InputError(f"Cannot load the weights of {name}: {first_line(error)}") from None
        self._kind, self._config = kind, copy.deepcopy(self._model.config)
        vars(self._config).pop("quantization_config", None)
        self.generation_config = getattr(self._model, "generation_config", None) or GenerationConfig()
        self.quantized = {name for name, parameter in self._model.named_parameters() if is_quantized(parameter)}
        self.missing: list[str] = []  # these read as zeros
        self.weights = self._find_weights()

    def model(self, weights: Mapping[str, Tensor] | None = None, config: Any = None) -> Any:
        """A plain model that runs on these weights, or on others of the same names."""
        model = shell(self._kind, config or self._config)
        put_weights(model, {**dict(self._model.named_buffers(remove_duplicate=False)), **(weights or self.weights)})
        model.generation_config = copy.deepcopy(self.generation_config)
        return model

    def _find_weights(self) -> dict[str, Tensor]:
        own = self._model.state_dict(keep_vars=True)
        like = shell(self._kind, self._config).state_dict() if self.quantized else own
        groups, _ = group_tensors(self._model, self.tensors, self._model.deferred.weight_mapping or ())
        stored: dict[str, Tensor] = {
            name: LazyTensor(like[name].shape, like[name].dtype, partial(self._read, group, name))
            for group in groups
            for name in group.names
            if name in like
        }
        weights: dict[str, Tensor] = {}
        tied: dict[int, Tensor] = {}
        for name in sorted((name for name in like if name in own), key=lambda name: name not in stored):
            first, value = tied.get(id(own[name])), stored.get(name)
            if first is not None and (value is None or torch.equal(value_of(first), value_of(value))):
                value = first
            elif value is None and own[name].is_meta:
                self.missing.append(name)
                value = zeros_like(like[name])
            weights[name] = own[name].detach() if value is None else value
            tied.setdefault(id(own[name]), weights[name])
        return {name: weights[name] for name in like if name in weights}

    def _read(self, group: Group, name: str) -> Tensor:
        model = self._model
        blanks = {each: model.get_parameter_or_buffer(each) for each in group.names}
        if not group.converted and name not in self.quantized:
            value = value_of(self.tensors[group.keys[-1]])
            if value.shape == blanks[name].shape:  # all that the loader would do, with none of its walks over the model
                return value.to(blanks[name].dtype)
        attributes = {each: dict(vars(blank)) for each, blank in blanks.items()}  # the loader takes some away
        for blank in blanks.values():
            forget_initialised(blank)
        try:
            report, _ = self._kind._load_pretrained_model(  # type: ignore[attr-defined]
                model, {key: value_of(self.tensors[key]) for key in group.keys}, None, model.deferred
            )
            if report.conversion_errors or report.mismatched_keys or name in report.missing_keys:
                fault = next(iter(report.conversion_errors.values()), "it has another shape than its config says")
                raise ValueError(fault.rsplit("\nError", 1)[0])  # its last line names the step, not the cause
            value = model.get_parameter_or_buffer(name)
            return dequantized(value) if is_quantized(value) else value.detach().to(blanks[name].dtype)
        except TruetuneError:
            raise
        except Exception as error:
            cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
            raise InputError(f"Cannot load {name} of {self.name}: {cause[0]}") from None
        finally:
            for each, blank in blanks.items():
                path, _, leaf = each.rpartition(".")
                vars(blank).update(attributes[each])
                setattr(model.get_submodule(path), leaf, blank)
                vars(model.get_submodule(path)).pop("quant_state", None)


def shell(kind: Any, config: Any) -> Any:
    """The modules of a model of this class, in fp32, with no weights."""
    with torch.device("meta"):
        return kind._from_config(copy.deepcopy(config), dtype=torch.float32).eval().requires_grad_(False)


def put_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Names that share a tensor are tied. Buffers and vectors are small, and are read at once."""
    made: dict[int, nn.Parameter] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for held in (module._parameters, module._buffers):
            for leaf in held:
                if (value := weights.get(f"{path}.{leaf}".lstrip("."))) is None:
                    continue
                if held is module._buffers:
                    held[leaf] = value if value.is_meta else value_of(value).clone()
                    continue
                if id(value) not in made:
                    made[id(value)] = nn.Parameter(value if value.ndim > 1 else value_of(value).clone(), False)
                held[leaf] = made[id(value)]


def zeros_like(tensor: Tensor) -> Tensor:
    zeros: Callable[[], Tensor] = partial(torch.zeros, tensor.shape, dtype=tensor.dtype)
    return LazyTensor(tensor.shape, tensor.dtype, zeros)


@cache
def _deferring(kind: Any) -> Any:
    """The class, with a `from_pretrained` that does everything but read the weights, and notes how it would."""

    def defer(model: Any, state_dict: Any, files: Any, load_config: Any, *_: Any, **__: Any) -> Any:
        model.deferred = load_config
        report, index = kind._load_pretrained_model(model, {}, None, load_config)
        for parameter in model.state_dict(keep_vars=True).values():
            parameter._is_hf_initialized = True
        # What is reported as missing gets tied, or else allocated and initialised.
        optional = model._keys_to_ignore_on_load_missing or ()
        report.missing_keys = {name for name in report.missing_keys if any(re.search(each, name) for each in optional)}
        for name in report.missing_keys:
            model.get_parameter_or_buffer(name)._is_hf_initialized = False
        report.missing_keys |= model.all_tied_weights_keys.keys()
        return report, index

    members = {"__module__": kind.__module__, "__doc__": kind.__doc__, "_load_pretrained_model": staticmethod(defer)}
    return type(kind.__name__, (kind,), members)
