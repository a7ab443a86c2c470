"""A scheme in the terms of compressed-tensors: its `quantization_config`, and a weight's packed tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truetune.model.layers.blocks import in_block
from truetune.model.schemes.arithmetic import KINDS, Scheme
from truetune.model.schemes.layers import SchemeLinear
from truetune.model.weights.lazy import value_of
from truetune.notices import notice

INPUT_SCALE = "input_global_scale"
_ROUNDING = ("num_bits", "type", "symmetric", "strategy", "group_size", "dynamic")


def config_of(scheme: Scheme, ignored: Sequence[str]) -> dict[str, Any]:
    """Return the `quantization_config` of a model whose linear layers, but for the `ignored`, are in this scheme."""
    import compressed_tensors
    from compressed_tensors.quantization import QuantizationConfig, QuantizationStatus

    config = QuantizationConfig(
        config_groups={"group_0": _described(scheme)},
        format=scheme.file_format,
        quantization_status=QuantizationStatus.COMPRESSED,
        ignore=list(ignored),
    )
    return config.model_dump(mode="json") | {"version": compressed_tensors.__version__}


def packed(scheme: Scheme, codes: Tensor, scales: Tensor, global_scale: float | None = None) -> dict[str, Tensor]:
    """Return the tensors that a file holds for one matrix, by their names in its layer. Takes meta tensors too."""
    from compressed_tensors.compressors import BaseCompressor

    state = {"weight": scheme.values(codes, scales), "weight_scale": scales}
    if global_scale is not None:
        state["weight_scale"] = scales * global_scale
        state["weight_global_scale"] = torch.tensor([global_scale], device=codes.device)
    return dict(BaseCompressor.get_value_from_registry(scheme.file_format).compress(state, _described(scheme)))


def round_inputs_as_stored(model: nn.Module, stored: Mapping[str, object], tensors: Mapping[str, Tensor]) -> None:
    """Make a model whose weights have been expanded round its layers' inputs, as its files say that a server does.

    Args:
        model: The plain model.
        stored: The `quantization_config` of its files.
        tensors: What those hold, by key.
    """
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils import match_named_modules

    config = QuantizationConfig.model_validate(dict(stored))
    # A key and its layer's name can begin differently.
    scales = {in_block(key): float(value_of(value)) for key, value in tensors.items() if key.endswith(INPUT_SCALE)}
    for group in config.config_groups.values():
        if group.input_activations is None:
            continue
        scheme = _scheme_that_rounds(group.input_activations)
        if scheme is None:
            notice("inputs_unrounded", "The model's activations are not rounded here, though a server rounds them.")
            continue
        for name, layer in match_named_modules(model, group.targets, config.ignore):
            if type(layer) is nn.Linear:
                SchemeLinear.adopt(layer, scheme, scales.get(in_block(f"{name}.{INPUT_SCALE}")))


def _scheme_that_rounds(inputs: object) -> Scheme | None:
    for kind in KINDS.values():
        scheme = kind(kind.groups[0])
        ours = _described(scheme).input_activations
        if ours is not None and all(getattr(ours, key) == getattr(inputs, key) for key in _ROUNDING):
            return scheme
    return None


def _described(scheme: Scheme) -> Any:
    """Return the library's `QuantizationScheme`."""
    from compressed_tensors.quantization import preset_name_to_scheme

    described = preset_name_to_scheme(scheme.preset, ["Linear"])
    described.weights.group_size = scheme.group
    described.format = scheme.file_format
    return described
