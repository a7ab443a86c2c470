"""Which tensors a whole model's files hold: those of its base, with the base's own bytes where nothing has changed."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from truetune.compat import kept_in_fp32, weights_not_saved, with_weight_conversions
from truetune.errors import InputError
from truetune.model.weights.lazy import LazyTensor, lazily, value_of
from truetune.model.weights.reader import Group, group_tensors
from truetune.model.writing.team import ALONE, Team
from truetune.notices import notice

_PLAIN = (torch.float32, torch.bfloat16, torch.float16)
_FP8_SCALES = "_scale_inv"
_VOCABULARY_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.")


class Layout:
    """Puts a model's weights under the keys of its base's files, and in their shapes.

    Args:
        model: A plain model, whose weights are not read.
        stored: The base's tensors, by key.
        quantization: The `quantization_config` in the base's config.json, if it has one.
    """

    def __init__(
        self, model: PreTrainedModel, stored: Mapping[str, Tensor], quantization: Mapping[str, Any] | None = None
    ) -> None:
        self._stored = stored
        self._quantization = quantization
        conversions = get_model_conversion_mapping(model)
        self._groups, self._unused = group_tensors(model, stored, conversions)
        # Not the model's own list: after quantised weights are expanded, that would quantise them again.
        self._model = with_weight_conversions(model, [each for each in conversions if each.was_used()])
        self._latest_group: Group | None = None
        self._latest_tensors: dict[str, Tensor] = {}

    @classmethod
    def of_new_model(cls, model: PreTrainedModel, weights: Mapping[str, Tensor]) -> Self:
        """Make the layout that transformers gives a model of this kind. A tied weight is stored once."""
        names: dict[int, str] = {}
        for name in sorted(weights, key=lambda name: name in model.all_tied_weights_keys):
            if name not in weights_not_saved(model):
                names.setdefault(id(weights[name]), name)
        blanks = {name: _blank(weights[name]) for name in names.values()}
        layout = cls(model, revert_weight_conversion(with_weight_conversions(model, None), blanks))
        layout._unused = []  # they have no values
        return layout

    def tensors(
        self,
        weights: Mapping[str, Tensor],
        changed: Collection[str],
        dtype: torch.dtype | None = None,
        cast_unchanged: bool = False,
        same: Collection[str] | None = None,
    ) -> dict[str, Tensor]:
        """Return what to store, by key. Weights outside `changed` are compared, unless `same` has the outcome.

        Changed weights take `dtype`. With `cast_unchanged`, so do the others that have the base's main type.
        """
        if same is None:
            same = self.same_as_base(weights, changed)
        exact = kept_exact(self._model, weights)
        main = main_dtype(self._stored)

        def unchanged(key: str, tensor: Tensor) -> Tensor:
            if cast_unchanged and tensor.dtype == main:
                return _cast(key, tensor, dtype)
            return tensor

        found: dict[str, Tensor] = {}
        for group in self._with_new_weights(weights):
            is_exact = not exact.isdisjoint(group.names)
            for key, value in self._as_stored(group, weights).items():
                if key in same:
                    base = self._stored[key]
                    found[key] = base if is_exact else unchanged(key, base)
                else:
                    found[key] = value if is_exact else _cast(key, value, dtype)
        for key, value in self._carried(weights, dtype or main).items():
            found.setdefault(key, unchanged(key, value))
        return found

    def as_stored(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Cut a tensor as the weight `name` is cut in the files, by key. Empty if it is stored with other weights."""
        group = next((group for group in self._groups if name in group.names), Group([name], converted=True))
        if len(group.names) > 1:
            return {}
        if not group.converted:
            return dict.fromkeys(group.keys, tensor)
        return dict(revert_weight_conversion(self._model, {name: tensor}))

    def same_as_base(self, weights: Mapping[str, Tensor], changed: Collection[str], team: Team = ALONE) -> set[str]:
        """Return the keys whose stored tensors give these weights, among this member's share of those not `changed`."""
        groups = [
            group for group in self._with_new_weights(weights) if not any(name in changed for name in group.names)
        ]
        same = set()
        for group in team.share(groups):
            for key, value in self._as_stored(group, weights).items():
                if key in self._stored and _loads_as(self._stored[key], value):
                    same.add(key)
        return same

    def leave_out_unused(self, why: str) -> None:
        """Do not carry over the tensors that the model has no place for."""
        if self._unused:
            text = f"{len(self._unused):,} tensors of the base, such as {self._unused[0]}, are left out: {why}."
            notice("tensors_left_out", text)
        self._unused = []

    def _with_new_weights(self, weights: Mapping[str, Tensor]) -> list[Group]:
        """Give a group to each weight that the base lacks, unless it is tied to one that has."""
        groups = list(self._groups)
        seen = {id(weights[name]) for group in groups for name in group.names}
        for name, value in weights.items():
            if id(value) not in seen and name not in weights_not_saved(self._model):
                seen.add(id(value))
                groups.append(Group([name], converted=True))
        return groups

    def _as_stored(self, group: Group, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not group.converted:
            return dict.fromkeys(group.keys, weights[group.names[0]])
        blanks = {name: _blank(weights[name]) for name in group.names}
        return {
            key: LazyTensor(blank.shape, blank.dtype, partial(self._reverted, group, weights, key))
            for key, blank in revert_weight_conversion(self._model, blanks).items()
        }

    def _reverted(self, group: Group, weights: Mapping[str, Tensor], key: str) -> Tensor:
        """Compute one stored tensor of a group. Its siblings are written next, so they are kept."""
        if self._latest_group is not group:
            self._latest_group = None
            self._latest_tensors = {}
            values = {name: value_of(weights[name]) for name in group.names}
            self._latest_tensors = revert_weight_conversion(self._model, values)
            self._latest_group = group
        return self._latest_tensors[key]

    def _carried(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the tensors that transformers has no place for, such as layers for multi-token prediction."""
        keys = self._unused
        if self._model.get_output_embeddings() is None:  # a classifier's head has taken the vocabulary's place
            keys = [key for key in keys if not _VOCABULARY_HEAD.search(key)]
        if not self._quantization:
            return {key: self._stored[key] for key in keys}
        # The codes and scales of the model's own weights lie beside or below those.
        owners = {key.rpartition(".")[0] for group in self._groups for key in group.keys}
        owners |= {name.rpartition(".")[0] for name in weights}
        keys = [key for key in keys if owners.isdisjoint((key.rpartition(".")[0], key.partition(".weight.")[0]))]
        found = {key: self._stored[key] for key in keys if not key.endswith(_FP8_SCALES)}
        for key, codes in found.items():
            scales = self._stored.get(key + _FP8_SCALES)
            if scales is not None:
                block = self._quantization.get("weight_block_size") or codes.shape[-2:]
                found[key] = lazily(codes, partial(_expanded, scales, block, dtype), dtype)
        return found


def main_dtype(tensors: Mapping[str, Tensor]) -> torch.dtype:
    """Return the number type that most of the values have."""
    return max(_PLAIN, key=lambda dtype: sum(tensor.numel() for tensor in tensors.values() if tensor.dtype == dtype))


def kept_exact(model: PreTrainedModel, names: Collection[str]) -> set[str]:
    """Return those of `names` that are never rounded: buffers, and what transformers always loads in fp32."""
    patterns = [each.replace("*", ".*") for each in kept_in_fp32(model)]
    buffers = {name for name, _ in model.named_buffers()}
    return {name for name in names if name in buffers or any(re.search(pattern, name) for pattern in patterns)}


def _blank(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="meta")


def _loads_as(base: Tensor, value: Tensor) -> bool:
    """Return whether `value` is what loading `base` gives."""
    plain = base.dtype in _PLAIN or base.dtype == value.dtype
    return plain and base.shape == value.shape and torch.equal(value_of(base).to(value.dtype), value_of(value))


def _cast(key: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype in (None, tensor.dtype) or tensor.dtype not in _PLAIN:
        return tensor

    def rounded(value: Tensor) -> Tensor:
        result = value.to(dtype)
        if dtype == torch.float16 and not result.isfinite().all() and value.isfinite().all():
            raise InputError(f"{key} has values beyond the range of fp16.", remedy="Use `dtype=bf16` or `dtype=fp32`.")
        return result

    return lazily(tensor, rounded, dtype)


def _expanded(scales: Tensor, block: Sequence[int], dtype: torch.dtype, codes: Tensor) -> Tensor:
    """FP8 has a scale for each block of a matrix."""
    factors = torch.atleast_2d(value_of(scales).float()).repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return (codes.float() * factors[..., : codes.shape[-2], : codes.shape[-1]]).to(dtype)
