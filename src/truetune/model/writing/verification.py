"""A saved folder, loaded afresh and compared with the model that it was written from. No second copy is held."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel

from truetune import console
from truetune.compat import weights_not_saved
from truetune.errors import InputError, first_line
from truetune.model.quantization import expanding_config, stored_method
from truetune.model.spec import ModelSpec
from truetune.model.weights.lazy import value_of
from truetune.model.weights.reader import StoredModel, put_weights, shell, zeros_like
from truetune.model.weights.tensor_files import LoadsDifferently
from truetune.model.writing.configs import ConfigValues, config_values
from truetune.model.writing.team import ALONE, Team
from truetune.notices import notice

if TYPE_CHECKING:
    from peft import PeftModel


def verify_model(
    folder: Path,
    model: PreTrainedModel,
    weights: Mapping[str, Tensor],
    trust_remote_code: bool,
    dtype: torch.dtype | None = None,
    team: Team = ALONE,
) -> StoredModel:
    """Check that every weight loads as it is in `weights`, or as that rounds to `dtype`. Returns the loaded model.

    A member of a `team` compares its share of them.
    """
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        expanding = expanding_config(config) if stored_method(config) else None
        stored = StoredModel(type(model), str(folder), None, config, expanding)
        lacking = [name for name in weights if name in stored.missing or name not in stored.weights]
        if lacking:
            raise LoadsDifferently(f"{len(lacking):,} weights are missing, such as {lacking[0]}")
        saved = {name: weights[name] for name in team.share(weights) if name not in weights_not_saved(model)}
        _compare(saved, stored.weights, dtype)
    except (InputError, OSError, ValueError) as error:
        raise LoadsDifferently(first_line(error)) from None
    for key, value, found in _changed(config_values(model.config), config_values(config)):
        notice("config_differs", f"The saved config loads with {key} {found}, where the trained model had {value}.")
    return stored


def verify_adapter(folder: Path, adapted: "PeftModel", spec: ModelSpec) -> None:
    """Check that peft puts each trained weight back in its place. Zeros stand for the base, which plays no part."""
    from truetune.model.lora.saved import load_adapter  # peft is slow to import

    trained = adapted.get_base_model()
    base = shell(type(trained), trained.config)
    state = base.state_dict(keep_vars=True)
    blanks = {id(value): zeros_like(value) for value in state.values()}
    put_weights(base, {name: blanks[id(value)] for name, value in state.items()})
    try:
        loaded = load_adapter(base, replace(spec, adapter=str(folder), adapter_revision=None))
    except InputError as error:
        raise LoadsDifferently(first_line(error)) from None
    found = dict(loaded.named_parameters())
    expected = {name: value for name, value in adapted.named_parameters() if ".default" in name}
    lacking = sorted(expected.keys() - found.keys())
    if lacking:
        raise LoadsDifferently(f"peft has no place for {lacking[0]}")
    _compare(expected, found, None)


def _compare(expected: Mapping[str, Tensor], found: Mapping[str, Tensor], dtype: torch.dtype | None) -> None:
    seen = set()
    with console.progress("Checking the saved tensors", len(expected)) as advance:
        for name, tensor in expected.items():
            advance()
            pair = id(tensor), id(found[name])
            if pair not in seen:  # tied weights are compared once
                seen.add(pair)
                _compare_one(name, value_of(tensor), value_of(found[name]), dtype)


def _compare_one(name: str, ours: Tensor, theirs: Tensor, dtype: torch.dtype | None) -> None:
    if ours.shape != theirs.shape:
        raise LoadsDifferently(f"{name} has the shape {list(theirs.shape)}, and not {list(ours.shape)}")
    if dtype is not None and ours.is_floating_point():
        ours = ours.to(dtype)
    theirs = theirs.to(ours.dtype)
    if not torch.equal(ours, theirs) and not torch.allclose(ours, theirs, rtol=1e-6, atol=0, equal_nan=True):
        raise LoadsDifferently(f"{name} has other values")


def _changed(expected: ConfigValues, found: ConfigValues, prefix: str = "") -> Iterator[tuple[str, object, object]]:
    """Yield each key that differs, with both values. One that was left open may be filled in as the config loads."""
    for key, value in expected.items():
        if isinstance(value, dict) and isinstance(found.get(key), dict):
            yield from _changed(value, found[key], f"{prefix}{key}.")
        elif value is not None and found.get(key) != value:
            yield prefix + key, value, found.get(key)
