"""What a model's config and weights were when a run used them. An adapter or a checkpoint is right on no others."""

import json
from pathlib import Path
from typing import Any

from truetune import files
from truetune.errors import InputError, check_version, first_line
from truetune.model.files import ModelFiles, find_file
from truetune.model.weights.checksums import digest_of, tensor_checksums
from truetune.model.weights.downloads import ADAPTER, weight_files

FILE = "fingerprints.json"
FORMAT_VERSION = 1
# `config` is config.json's values, and `tensors` has a checksum for each name: neither depends on folder or shards.
Fingerprint = dict[str, dict[str, Any]]
_NO_EFFECT = ("_name_or_path", "transformers_version", "base_model_name_or_path")
_NAMED = 3


def of_base(spec: ModelFiles) -> Fingerprint:
    return fingerprint(find_file(spec.base, "config.json", spec.revision), weight_files(spec.base, spec.revision))


def of_adapter(spec: ModelFiles) -> Fingerprint:
    name, revision = str(spec.adapter), spec.adapter_revision
    return fingerprint(find_file(name, "adapter_config.json", revision), weight_files(name, revision, ADAPTER))


def digest(spec: ModelFiles) -> str:
    """Of a model with its adapter, if it has one."""
    return digest_of([of_base(spec), *([of_adapter(spec)] if spec.adapter else [])])


def fingerprint(config: Path | None, weights: list[Path]) -> Fingerprint:
    values = json.loads(config.read_bytes()) if config else {}
    tensors: dict[str, str] = {}
    for found in tensor_checksums(weights):
        tensors |= found
    return {"config": {key: value for key, value in values.items() if key not in _NO_EFFECT}, "tensors": tensors}


def write_fingerprints(folder: Path, fingerprints: dict[str, Fingerprint]) -> None:
    values = {"format_version": FORMAT_VERSION, "models": fingerprints}
    files.write_text(folder / FILE, json.dumps(values, sort_keys=True) + "\n")


def read_fingerprints(folder: Path) -> dict[str, Fingerprint] | None:
    """By the setting that names each. None for a folder that has no record."""
    file = folder / FILE
    if not file.is_file():
        return None
    try:
        values = json.loads(file.read_bytes())
        version, models = values["format_version"], values["models"].items()
        found = {role: {part: dict(each[part]) for part in ("config", "tensors")} for role, each in models}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged: {first_line(error)}. Remove it to go on without its check.") from None
    check_version(str(file), version, FORMAT_VERSION)
    return found


def differences(before: Fingerprint, now: Fingerprint) -> list[str]:
    old, new = (json.loads(json.dumps(each["config"])) for each in (before, now))
    found = [f"its config's {key} was {was}, and is now {value}" for key, was, value in _changed_values(old, new)]
    names = before["tensors"].keys() | now["tensors"].keys()
    if changed := sorted(name for name in names if before["tensors"].get(name) != now["tensors"].get(name)):
        listed = ", ".join(changed[:_NAMED]) + ", ..." * (len(changed) > _NAMED)
        found.append(f"its weights in {len(changed):,} of {len(names):,} tensors have changed: {listed}")
    return found


def check_base(spec: ModelFiles) -> None:
    """Refuse to put an adapter on another base than the one that it was trained on."""
    recorded = read_fingerprints(Path(spec.adapter)) if spec.adapter else None
    if recorded and "model" in recorded and (changes := differences(recorded["model"], of_base(spec))):
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"{spec.base} is not the base that {spec.adapter} was trained on:{listed}\n"
            f"Put the original back, or name a copy of it: truetune export {spec.adapter} --model COPY --to DIR\n"
            f"To use this one all the same, remove {Path(str(spec.adapter), FILE)}."
        )


def _changed_values(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[tuple[str, str, str]]:
    found = []
    for key in sorted(old.keys() | new.keys()):
        if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
            found += _changed_values(old[key], new[key], f"{prefix}{key}.")
            continue
        was, now = (json.dumps(values[key]) if key in values else "absent" for values in (old, new))
        if was != now and key not in _NO_EFFECT:
            found.append((prefix + key, was, now))
    return found
