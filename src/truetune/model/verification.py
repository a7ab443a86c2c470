"""A saved folder, loaded afresh and compared with the model that it was written from. No second copy is held."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from truetune import console
from truetune.errors import InputError, RunError, first_line
from truetune.model.spec import ModelSpec
from truetune.model.weights.folder import config_values
from truetune.model.weights.lazy import value_of
from truetune.model.weights.reader import StoredModel, put_weights, shell, zeros_like


class LoadsDifferently(RunError):
    """The files do not give the model that was trained."""


def verify_model(
    folder: Path, model: Any, weights: Mapping[str, Tensor], trust_remote_code: bool, dtype: torch.dtype | None = None
) -> StoredModel:
    """Every weight must load as it is in `weights`, or as that rounds to `dtype`."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        stored = StoredModel(type(model), str(folder), None, config)
        ignored = model._keys_to_ignore_on_save or ()
        if lacking := [name for name in weights if name in stored.missing or name not in stored.weights]:
            raise LoadsDifferently(f"{len(lacking):,} weights are missing, such as {lacking[0]}")
        _compare({name: value for name, value in weights.items() if name not in ignored}, stored.weights, dtype)
    except (InputError, OSError, ValueError) as error:
        raise LoadsDifferently(first_line(error)) from None
    for key, value, found in _changed(config_values(model.config), config_values(config)):
        console.notice(f"The saved config loads with {key} {found}, where the trained model had {value}.")
    return stored


def verify_adapter(folder: Path, adapted: Any, spec: ModelSpec) -> None:
    """peft must put each trained weight back in its place. The base's values play no part, so zeros stand for them."""
    from truetune.model.lora.saved import load_adapter

    trained = adapted.get_base_model()
    base = shell(type(trained), trained.config)
    blanks = {id(value): zeros_like(value) for value in base.state_dict(keep_vars=True).values()}
    put_weights(base, {name: blanks[id(value)] for name, value in base.state_dict(keep_vars=True).items()})
    try:
        found = dict(load_adapter(base, replace(spec, adapter=str(folder), adapter_revision=None)).named_parameters())
    except InputError as error:
        raise LoadsDifferently(first_line(error)) from None
    expected = {name: value for name, value in adapted.named_parameters() if ".default" in name}
    if lacking := sorted(expected.keys() - found.keys()):
        raise LoadsDifferently(f"peft has no place for {lacking[0]}")
    _compare(expected, found, None)


def _compare(expected: Mapping[str, Tensor], found: Mapping[str, Tensor], dtype: torch.dtype | None) -> None:
    seen = set()
    with console.progress("Checking the saved tensors", len(expected)) as advance:
        for name, tensor in expected.items():
            advance()
            if (pair := (id(tensor), id(found[name]))) in seen:
                continue
            seen.add(pair)
            ours, theirs = value_of(tensor), value_of(found[name])
            if ours.shape != theirs.shape:
                raise LoadsDifferently(f"{name} has the shape {list(theirs.shape)}, and not {list(ours.shape)}")
            common = dtype if dtype is not None and ours.is_floating_point() else ours.dtype
            ours, theirs = ours.to(common), theirs.to(common)
            if not torch.equal(ours, theirs) and not torch.allclose(ours, theirs, rtol=1e-6, atol=0, equal_nan=True):
                raise LoadsDifferently(f"{name} has other values")


def _changed(expected: dict[str, Any], found: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """A value that was left open may be filled in as the config loads."""
    changes = []
    for key, value in expected.items():
        if isinstance(value, dict) and isinstance(found.get(key), dict):
            changes += [(f"{key}.{inner}", *values) for inner, *values in _changed(value, found[key])]
        elif value is not None and found.get(key) != value:
            changes.append((key, value, found.get(key)))
    return changes  # type: ignore[return-value]
