"""What a model's config and weights were when a run used them. An adapter or a checkpoint is right on no others."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

from truetune import files
from truetune.errors import InputError, check_version, first_line
from truetune.model.files import ModelFiles, find_file
from truetune.model.weights import checksums
from truetune.model.weights.checksums import TensorChecksums, digest_of
from truetune.model.weights.downloads import ADAPTER, weight_files

FILE = "fingerprints.json"
FORMAT_VERSION = 1
_NO_EFFECT = ("_name_or_path", "transformers_version", "base_model_name_or_path")
_NAMED = 3


class Fingerprint(TypedDict):
    """A model's config values, and a checksum for each tensor. Neither depends on its folder or its shards."""

    config: dict[str, Any]
    tensors: TensorChecksums


def of_base(model: ModelFiles) -> Fingerprint:
    """Return the fingerprint of a model's base."""
    return fingerprint(find_file(model.base, "config.json", model.revision), weight_files(model.base, model.revision))


def of_adapter(model: ModelFiles) -> Fingerprint:
    """Return the fingerprint of a model's adapter."""
    weights = weight_files(str(model.adapter), model.adapter_revision, ADAPTER)
    return fingerprint(model.own_file("adapter_config.json"), weights)


def digest(model: ModelFiles) -> str:
    """Return a short hash of a model, with its adapter if it has one."""
    parts = [of_base(model)]
    if model.adapter:
        parts.append(of_adapter(model))
    return digest_of(parts)


def fingerprint(config: Path | None, weights: list[Path]) -> Fingerprint:
    """Return a config's values that have an effect, and each tensor's checksum."""
    values = json.loads(config.read_bytes()) if config else {}
    tensors: TensorChecksums = {}
    for found in checksums.tensor_checksums(weights):
        tensors |= found
    return {"config": {key: value for key, value in values.items() if key not in _NO_EFFECT}, "tensors": tensors}


def write_fingerprints(folder: Path, fingerprints: dict[str, Fingerprint]) -> None:
    """Write a folder's fingerprints, by each model's role."""
    values = {"format_version": FORMAT_VERSION, "models": fingerprints}
    files.write_text(folder / FILE, json.dumps(values, sort_keys=True) + "\n")


def read_fingerprints(folder: Path) -> dict[str, Fingerprint] | None:
    """Return a folder's fingerprints, by the setting that names each model. None if it has no record."""
    file = folder / FILE
    if not file.is_file():
        return None
    found: dict[str, Fingerprint] = {}
    try:
        values = json.loads(file.read_bytes())
        check_version(str(file), values["format_version"], FORMAT_VERSION)
        for role, each in values["models"].items():
            found[role] = {"config": dict(each["config"]), "tensors": dict(each["tensors"])}
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged: {first_line(error)}. Remove it to go on without its check.") from None
    return found


def differences(before: Fingerprint, now: Fingerprint) -> list[str]:
    """Describe each config value that differs, and then the tensors that do."""
    found = list(_changed_values(before["config"], now["config"]))
    names = before["tensors"].keys() | now["tensors"].keys()
    changed = sorted(name for name in names if before["tensors"].get(name) != now["tensors"].get(name))
    if changed:
        if len(changed) <= _NAMED:
            listed = changed
        else:
            listed = [*changed[:_NAMED], "..."]
        found.append(f"its weights in {len(changed):,} of {len(names):,} tensors have changed: {', '.join(listed)}")
    return found


def check_base(model: ModelFiles) -> None:
    """Refuse a result whose files are damaged, and an adapter on another base than the one that it was trained on."""
    checksums.verify(model.base)
    if not model.adapter:
        return
    checksums.verify(model.adapter)
    recorded = read_fingerprints(Path(model.adapter)) or {}
    if "model" not in recorded:
        return
    changes = differences(recorded["model"], of_base(model))
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"{model.base} is not the base that {model.adapter} was trained on:{listed}\n"
            f"Put the original back, or name a copy of it: truetune export {model.adapter} --model COPY --to DIR\n"
            f"To use this one all the same, remove {Path(model.adapter, FILE)}."
        )


def _changed_values(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key in sorted(old.keys() | new.keys()):
        if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
            yield from _changed_values(old[key], new[key], f"{prefix}{key}.")
            continue
        was = json.dumps(old[key]) if key in old else "absent"
        now = json.dumps(new[key]) if key in new else "absent"
        if was != now and key not in _NO_EFFECT:
            yield f"its config's {prefix}{key} was {was}, and is now {now}"
