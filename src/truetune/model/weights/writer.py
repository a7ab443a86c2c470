"""A model's weights, written in its base's layout. What a run did not change is the base's own bytes."""

import copy
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from truetune import console
from truetune.errors import InputError
from truetune.model.weights.groups import Group, group_tensors
from truetune.model.weights.lazy import LazyTensor, lazily, value_of

_PLAIN = (torch.float32, torch.bfloat16, torch.float16)
_FP8_SCALES = "_scale_inv"


class Layout:
    """`model` is a plain one, whose weights are not read. `stored` and `config` are its base's."""

    def __init__(self, model: Any, stored: Mapping[str, Tensor], config: Mapping[str, Any]) -> None:
        self._stored, self._quantization = stored, config.get("quantization_config")
        conversions = get_model_conversion_mapping(model)
        self._groups, self._unused = group_tensors(model, stored, conversions)
        # Not the model's own list: after quantised weights are expanded, that would quantise them again.
        self._model = copy.copy(model)
        self._model._weight_conversions = [each for each in conversions if each.was_used()]
        self._latest: tuple[Group | None, dict[str, Tensor]] = None, {}

    def tensors(
        self,
        weights: Mapping[str, Tensor],
        changed: Collection[str],
        dtype: torch.dtype | None = None,
        cast_unchanged: bool = False,
    ) -> dict[str, Tensor]:
        """What to store, by key. Weights outside `changed` are compared with the base's. `dtype` is for the rest."""
        exact, main = self._kept_exact(weights), main_dtype(self._stored)
        found: dict[str, Tensor] = {}
        for group in self._with_new_weights(weights):
            kept = not exact.isdisjoint(group.names)
            for key, value in self._as_stored(group, weights).items():
                base = self._stored.get(key)
                if all(name not in changed for name in group.names) and base is not None and _holds(base, value):
                    found[key] = _cast(key, base, dtype) if cast_unchanged and base.dtype == main and not kept else base
                else:
                    found[key] = value if kept else _cast(key, value, dtype)
        for key, value in self._carried(weights, dtype or main).items():
            found.setdefault(key, _cast(key, value, dtype) if cast_unchanged and value.dtype == main else value)
        return found

    def leave_out_unused(self, why: str) -> None:
        if self._unused:
            console.notice(
                f"{len(self._unused):,} tensors of the base, such as {self._unused[0]}, are left out: {why}."
            )
        self._unused = []

    def _with_new_weights(self, weights: Mapping[str, Tensor]) -> list[Group]:
        """A weight that the base lacks gets a group, unless it is tied to one that has."""
        groups = list(self._groups)
        seen = {id(weights[name]) for group in groups for name in group.names}
        for name, value in weights.items():
            if id(value) not in seen and name not in (self._model._keys_to_ignore_on_save or ()):
                seen.add(id(value))
                groups.append(Group([name], converted=True))
        return groups

    def _as_stored(self, group: Group, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not group.converted:
            return dict.fromkeys(group.keys, weights[group.names[0]])
        blanks = {
            name: torch.empty(weights[name].shape, dtype=weights[name].dtype, device="meta") for name in group.names
        }
        return {
            key: LazyTensor(blank.shape, blank.dtype, partial(self._reverted, group, weights, key))
            for key, blank in revert_weight_conversion(self._model, blanks).items()
        }

    def _reverted(self, group: Group, weights: Mapping[str, Tensor], key: str) -> Tensor:
        if self._latest[0] is not group:
            self._latest = None, {}
            values = {name: value_of(weights[name]) for name in group.names}
            self._latest = group, revert_weight_conversion(self._model, values)
        return self._latest[1][key]

    def _kept_exact(self, weights: Mapping[str, Tensor]) -> set[str]:
        """Buffers, and what transformers itself loads in fp32 whatever it is asked for."""
        patterns = [each.replace("*", ".*") for each in self._model._keep_in_fp32_modules_strict or ()]
        buffers = {name for name, _ in self._model.named_buffers()}
        return {name for name in weights if name in buffers or any(re.search(each, name) for each in patterns)}

    def _carried(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """The tensors that transformers has no place for, such as layers for multi-token prediction."""
        keys = self._unused
        if self._model.get_output_embeddings() is None:  # a classifier's head has taken the vocabulary's place
            keys = [key for key in keys if not re.search(r"(^|\.)(lm_head|embed_out)\.", key)]
        if not self._quantization:
            return {key: self._stored[key] for key in keys}
        # The codes and scales of the model's own weights lie beside or below those.
        owners = {key.rpartition(".")[0] for group in self._groups for key in group.keys}
        owners |= {name.rpartition(".")[0] for name in weights}
        keys = [key for key in keys if owners.isdisjoint((key.rpartition(".")[0], key.partition(".weight.")[0]))]
        found = {key: self._stored[key] for key in keys if not key.endswith(_FP8_SCALES)}
        for key in (key for key in keys if key + _FP8_SCALES in self._stored):
            block = self._quantization.get("weight_block_size") or found[key].shape[-2:]
            found[key] = lazily(found[key], partial(_expanded, self._stored[key + _FP8_SCALES], block, dtype), dtype)
        return found


def main_dtype(tensors: Mapping[str, Tensor]) -> torch.dtype:
    """The number type that most of the values have."""
    return max(_PLAIN, key=lambda dtype: sum(tensor.numel() for tensor in tensors.values() if tensor.dtype == dtype))


def _holds(base: Tensor, value: Tensor) -> bool:
    """Whether `value` is what loading `base` gives."""
    plain = base.dtype in _PLAIN or base.dtype == value.dtype
    return plain and base.shape == value.shape and torch.equal(value_of(base).to(value.dtype), value_of(value))


def _cast(key: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    def rounded(value: Tensor) -> Tensor:
        result = value.to(dtype)
        if dtype == torch.float16 and not result.isfinite().all() and value.isfinite().all():
            raise InputError(f"{key} has values beyond the range of fp16. Use --dtype bf16 or fp32.")
        return result

    return tensor if dtype in (None, tensor.dtype) or tensor.dtype not in _PLAIN else lazily(tensor, rounded, dtype)


def _expanded(scales: Tensor, block: Any, dtype: torch.dtype, codes: Tensor) -> Tensor:
    """FP8 has a scale for each block of a matrix."""
    factors = torch.atleast_2d(value_of(scales).float()).repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return (codes.float() * factors[..., : codes.shape[-2], : codes.shape[-1]]).to(dtype)
