"""A whole model's folder, made from its base's: the same tensors, config keys and files, but for what has changed."""

import json
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, GenerationConfig

from truetune import console
from truetune.errors import InputError
from truetune.model.spec import ModelSpec
from truetune.model.weights.downloads import WEIGHT_PATTERNS, local_folder, weight_files
from truetune.model.weights.fingerprints import FILE as FINGERPRINTS
from truetune.model.weights.tensor_files import open_tensors, write_shards
from truetune.model.weights.writer import Layout

TOKENIZER_FILES = (
    *("tokenizer*", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.*", "additional_chat_templates", "*.model", "*.tiktoken", "tekken.json", "tokenization_*.py"),
)
_WRITTEN_APART = (".*", "config.json", "generation_config.json", "adapter_config.json", *TOKENIZER_FILES)
_OF_A_RUN = ("run.yaml", "state.json", "report.html", "*.jsonl", "*.logprobs", FINGERPRINTS)
_DTYPE_KEYS = ("dtype", "torch_dtype")
_NOT_THE_MODELS = ("transformers_version", "quantization_config", "architectures", "use_cache", *_DTYPE_KEYS)


def write_model(
    folder: Path,
    model: Any,
    weights: Mapping[str, Tensor],
    changed: Collection[str],
    spec: ModelSpec,
    trust_remote_code: bool,
    dtype: torch.dtype | None = None,
    cast_unchanged: bool = False,
) -> None:
    """All but the tokenizer and the generation config. `model` gives the config and the names."""
    stored = open_tensors(weight_files(spec.base, spec.revision, download=False))  # as they were loaded
    base = local_folder(spec.base, spec.revision)
    if base is None or not stored:
        raise InputError(f"The files of {spec.base} are gone.")
    text = (base / "config.json").read_text(encoding="utf-8")
    before = AutoConfig.from_pretrained(spec.base, revision=spec.revision, trust_remote_code=trust_remote_code)
    layout = Layout(model, stored, json.loads(text))
    layers = [getattr(config.get_text_config(), "num_hidden_layers", None) for config in (before, model.config)]
    if layers[0] != layers[1]:
        layout.leave_out_unused("the run changed the number of layers")
    write_shards(folder, layout.tensors(weights, changed, dtype, cast_unchanged))
    for file in sorted(base.iterdir()):
        if file.is_file() and not any(map(file.match, (*WEIGHT_PATTERNS, *_WRITTEN_APART, *_OF_A_RUN))):
            shutil.copyfile(file, folder / file.name)
    left = [each.name for each in sorted(base.iterdir()) if each.is_dir() and not any(map(each.match, _WRITTEN_APART))]
    if left and not (base / "run.yaml").exists():
        console.notice(f"These folders of {spec.base} are not carried over: {', '.join(left)}.")

    values = _with_changes(json.loads(text), config_values(before), config_values(model.config))
    values.pop("quantization_config", None)
    values["architectures"] = [type(model).__name__]
    _set_dtype(values, str(dtype or model.dtype).removeprefix("torch."), always=True)
    write_json(folder / "config.json", values, text)


def write_generation_config(folder: Path, generation: Any, origin: Path | None) -> None:
    """`origin` is the file that it was read from. transformers refuses to save some settings that it loads."""
    text = origin.read_text(encoding="utf-8") if origin else "{}"
    before = json.loads(GenerationConfig.from_dict(json.loads(text)).to_json_string(use_diff=True)) if origin else {}
    values = json.loads(text) | {
        key: value
        for key, value in json.loads(generation.to_json_string(use_diff=True)).items()
        if before.get(key) != value
    }
    if values != json.loads(text):
        values.pop("_from_model_config", None)  # or config.json's values would outrank these
    write_json(folder / "generation_config.json", values, text)


def write_json(file: Path, values: dict[str, Any], original: str = "{}") -> None:
    same = values == json.loads(original)
    file.write_text(original if same else json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def say_files_left_out(spec: ModelSpec) -> None:
    if (base := Path(spec.base)).is_dir():
        used = weight_files(spec.base, spec.revision)
        others = (file for pattern in WEIGHT_PATTERNS for file in base.glob(pattern) if file not in used)
        if names := sorted({file.name for file in others if file.suffix != ".json"}):
            console.notice(
                f"These files of the base are not copied, since they may hold old weights: {', '.join(names)}."
            )


def config_values(config: Any) -> dict[str, Any]:
    """What decides how the model computes."""

    def kept(values: dict[str, Any]) -> dict[str, Any]:
        items = ((key, value) for key, value in values.items() if key[:1] != "_" and key not in _NOT_THE_MODELS)
        return {key: kept(value) if isinstance(value, dict) else value for key, value in items}

    return kept(json.loads(config.to_json_string(use_diff=False)))


def _with_changes(stored: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """`stored` is the file's, and `before` is how it reads: transformers 5 renames keys that 4 still needs."""
    for key, value in after.items():
        if key in before and value == before[key]:
            continue
        is_config = isinstance(value, dict) and "model_type" in value and isinstance(before.get(key), dict)
        if is_config and isinstance(stored.get(key), dict):
            _with_changes(stored[key], before[key], value)
        elif is_config and "hidden_size" in stored:  # older multimodal configs hold the text model's keys at the top
            _with_changes(stored, before[key], value)
        elif key == "rope_parameters" and key not in stored and "rope_theta" in (value or {}):
            scaling = {name: each for name, each in value.items() if name != "rope_theta"}
            stored["rope_theta"] = value["rope_theta"]
            stored["rope_scaling"] = None if scaling == {"rope_type": "default"} else scaling
        else:
            stored[key] = value
            if key == "rope_parameters":
                stored.pop("rope_scaling", None)  # it would outrank them
    return stored


def _set_dtype(values: dict[str, Any], dtype: str, always: bool = False) -> None:
    keys = [key for key in _DTYPE_KEYS if values.get(key)]
    values |= dict.fromkeys(keys or (["dtype"] if always else []), dtype)
    for key, value in values.items():
        if key.endswith("_config") and isinstance(value, dict):
            _set_dtype(value, dtype)
