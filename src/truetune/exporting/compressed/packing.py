"""The tensors and the config of a quantised model's files, under the keys of its base's."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache, partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.exporting.compressed.blocks import Quantized
from truetune.model.experts.routed import is_experts
from truetune.model.layers.blocks import in_block
from truetune.model.schemes import stored
from truetune.model.schemes.arithmetic import Float4, Int4
from truetune.model.schemes.coverage import Coverage
from truetune.model.weights.lazy import LazyTensor, value_of
from truetune.model.writing.layout import Layout
from truetune.model.writing.writer import Packing

_WEIGHT = ".weight"


class Packer:
    """Packs a model's weights a matrix at a time, as they are written.

    Attributes:
        names: The weights that the files can hold in the scheme.
        left_out: Those that the scheme is for, but that stay as they are.
    """

    def __init__(self, model: PreTrainedModel, coverage: Coverage, layout: Layout, dtype: torch.dtype) -> None:
        self._model = model
        self._scheme = coverage.scheme
        self._layout = layout
        self._scale_dtype = dtype if isinstance(coverage.scheme, Int4) else torch.float32  # as the kernels take them
        self._quantized: Mapping[str, Quantized] = {}
        self._latest_matrices = lru_cache(maxsize=1)(self._matrices)  # a stack's experts are written one after another
        self._latest_packed = lru_cache(maxsize=1)(self._packed)

        weights = [layer + _WEIGHT for layer in coverage.layers]
        self.names = [name for name in weights if self._is_stored_as_matrices(name)]
        lacking = [name for name in coverage.stacks if not self._can_pack_stack(name)] + list(coverage.unfit)
        whole_experts = {name.rpartition(".")[0] for name in lacking}  # a server has one kernel for all their stacks
        self.names += [name for name in coverage.stacks if name.rpartition(".")[0] not in whole_experts]
        self.left_out = [name for name in (*weights, *coverage.stacks, *coverage.unfit) if name not in self.names]

    def packing(self, quantized: Mapping[str, Quantized], base_keys: Mapping[str, Tensor]) -> Packing:
        """Return what the files hold in place of these weights. No values are read yet."""
        self._quantized = quantized
        tensors: dict[str, dict[str, Tensor]] = {}
        for name, weight in quantized.items():
            for key, (codes, scales) in self._split(name, _blank(weight.codes), _blank(weight.scales)).items():
                tensors[key] = {
                    f"{key.removesuffix(_WEIGHT)}.{part}": LazyTensor(
                        blank.shape, blank.dtype, partial(self._part, name, key, part)
                    )
                    for part, blank in self._pack(codes, scales, weight).items()
                }
        config = stored.config_of(self._scheme, self._ignored(tensors, base_keys))
        # compressed-tensors expands nvfp4 to bf16, so a model that is loaded in another type cannot run.
        return Packing(tensors, config, torch.bfloat16 if isinstance(self._scheme, Float4) else None)

    def _can_pack_stack(self, name: str) -> bool:
        experts = self._model.get_submodule(name.rpartition(".")[0])
        return self._scheme.packs_experts and not experts.is_transposed and self._is_stored_as_matrices(name)

    def _is_stored_as_matrices(self, name: str) -> bool:
        parts = self._layout.as_stored(name, _blank(self._model.get_parameter(name)))
        return bool(parts) and all(key.endswith(_WEIGHT) and part.ndim == 2 for key, part in parts.items())

    def _split(self, name: str, codes: Tensor, scales: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        by_key = self._layout.as_stored(name, scales)
        return {key: (part, by_key[key]) for key, part in self._layout.as_stored(name, codes).items()}

    def _matrices(self, name: str) -> dict[str, tuple[Tensor, Tensor]]:
        weight = self._quantized[name]
        return self._split(name, value_of(weight.codes), value_of(weight.scales))

    def _packed(self, name: str, key: str) -> dict[str, Tensor]:
        return self._pack(*self._latest_matrices(name)[key], self._quantized[name])

    def _part(self, name: str, key: str, part: str) -> Tensor:
        return self._latest_packed(name, key)[part]

    def _pack(self, codes: Tensor, scales: Tensor, weight: Quantized) -> dict[str, Tensor]:
        parts = stored.packed(self._scheme, codes, scales, weight.global_scale)
        if weight.input_global_scale is None:
            parts["weight_scale"] = parts["weight_scale"].to(self._scale_dtype)
        else:
            parts[stored.INPUT_SCALE] = torch.tensor([weight.input_global_scale])
        return parts

    def _ignored(self, packed_keys: Collection[str], base_keys: Mapping[str, Tensor]) -> list[str]:
        """Name what is not packed, both as transformers names it and as the files do. A server goes by the files."""
        packed = {name.rpartition(".")[0] for name in (*packed_keys, *self.names)}
        modules = self._model.named_modules()
        plain = {name for name, module in modules if isinstance(module, nn.Linear) or is_experts(module)}
        for key, tensor in base_keys.items():
            if key.endswith(_WEIGHT) and tensor.ndim == 2 and "embed_tokens" not in key:
                plain.add(key.removesuffix(_WEIGHT))
        return _shortened(plain - packed, packed)


def _shortened(names: set[str], others: set[str]) -> list[str]:
    """Give the names that repeat in every block one pattern, where that takes in none of the `others`."""
    other_paths = {_path_pattern(name) for name in others}
    found = set()
    for name in names:
        path = _path_pattern(name)
        is_shared = path is None or any(f"{other}\\.".startswith(f"{path}\\.") for other in other_paths)
        found.add(name if is_shared else rf"re:.*\.\d+\.{path}(\..*)?$")
    return sorted(found)


def _path_pattern(name: str) -> str | None:
    place = in_block(name)
    if place is None:
        return None
    return r"\.".join(r"\d+" if part.isdecimal() else re.escape(part) for part in place.path.split("."))


def _blank(like: Tensor) -> Tensor:
    return torch.empty(like.shape, device="meta")
