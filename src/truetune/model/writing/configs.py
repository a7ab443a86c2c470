"""The files beside a model's weights. They keep the base's keys and bytes, but for what has changed."""

import copy
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoConfig, GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from truetune import files
from truetune.data.images.processor import processor_of
from truetune.model.saved_spec import SPEC_FILE
from truetune.model.spec import ModelSpec
from truetune.model.weights import checksums, fingerprints
from truetune.model.weights.downloads import WEIGHT_PATTERNS, weight_files
from truetune.model.writing.tokenizer_files import TOKENIZER_FILES
from truetune.notices import notice

ConfigValues = dict[str, Any]

_WRITTEN_ANEW = (
    *(".*", "config.json", "generation_config.json", "adapter_config.json"),
    *(SPEC_FILE, checksums.FILE, *TOKENIZER_FILES),
)
_OF_A_RUN = ("run.yaml", "state.json", "report.html", "verdict.json", "*.jsonl", "*.logprobs", fingerprints.FILE)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_NOT_THE_MODELS = ("transformers_version", "quantization_config", "architectures", "use_cache", *_DTYPE_KEYS)


@dataclass(frozen=True)
class BaseConfig:
    """A base's config.json, as text and as transformers reads it. Version 5 renames keys that 4 still needs."""

    text: str
    loaded: PretrainedConfig

    @classmethod
    def read(cls, folder: Path, spec: ModelSpec) -> Self:
        loaded = AutoConfig.from_pretrained(spec.base, revision=spec.revision, trust_remote_code=spec.trust_remote_code)
        return cls((folder / "config.json").read_text(encoding="utf-8"), loaded)

    @property
    def stored(self) -> ConfigValues:
        return dict(json.loads(self.text))

    def has_the_layers_of(self, other: PretrainedConfig) -> bool:
        return _layer_count(self.loaded) == _layer_count(other)

    def write_for(self, folder: Path, model: PreTrainedModel, dtype: torch.dtype, quantization: ConfigValues) -> None:
        """Write this file with the values in which the model's config differs. `quantization` may be empty."""
        values = self.stored
        _apply_changes(values, config_values(self.loaded), config_values(model.config))
        values.pop("quantization_config", None)
        values["architectures"] = [type(model).__name__]
        name = str(dtype).removeprefix("torch.")
        if not any(map(values.get, _DTYPE_KEYS)):
            values["dtype"] = name
        _set_dtype(values, name)
        if quantization:
            values["quantization_config"] = quantization
        files.write_json(folder / "config.json", values, self.text)


def write_new_config(folder: Path, model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Write config.json for a model that has no base, with the model's own code if it has any."""
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.architectures = [type(model).__name__]
    config.dtype = dtype
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)


def write_generation_config(folder: Path, generation: GenerationConfig, origin: Path | None) -> None:
    """Write `generation`, which was read from `origin`. transformers refuses to save some settings that it loads."""
    text = "{}"
    before = {}
    if origin:
        text = origin.read_text(encoding="utf-8")
        before = _differing_from_defaults(GenerationConfig.from_dict(json.loads(text)))
    changes = {key: value for key, value in _differing_from_defaults(generation).items() if before.get(key) != value}
    values = json.loads(text) | changes
    if values != json.loads(text):
        values.pop("_from_model_config", None)  # or config.json's values would outrank these
    files.write_json(folder / "generation_config.json", values, text)


def write_processor(folder: Path, spec: ModelSpec) -> None:
    """Write a multimodal model's image and audio settings. Its old chat template must not outrank the trained one."""
    for name in _PROCESSOR_FILES if spec.config.sub_configs else ():
        file = spec.file(name)
        if file:
            text = file.read_text(encoding="utf-8")
            values = json.loads(text)
            values.pop("chat_template", None)
            files.write_json(folder / name, values, text)
    processor = processor_of(spec.tokenizer)
    if processor:
        processor.write_overrides(folder)


def copy_other_files(base_folder: Path, folder: Path, base_name: str) -> None:
    """Copy what else the top of a base's folder holds, such as a licence or code."""
    folders = []
    for entry in sorted(base_folder.iterdir()):
        if any(map(entry.match, _WRITTEN_ANEW)):
            continue
        if entry.is_dir():
            folders.append(entry.name)
        elif entry.is_file() and not any(map(entry.match, (*WEIGHT_PATTERNS, *_OF_A_RUN))):
            shutil.copyfile(entry, folder / entry.name)
    if folders and not (base_folder / "run.yaml").exists():
        notice("folders_left_out", f"These folders of {base_name} are not carried over: {', '.join(folders)}.")


def say_files_left_out(spec: ModelSpec) -> None:
    """Name the other weight files in a base's folder, which `copy_other_files` passes over."""
    base = Path(spec.base)
    if not base.is_dir():
        return
    used = weight_files(spec.base, spec.revision)
    others = (file for pattern in WEIGHT_PATTERNS for file in base.glob(pattern) if file not in used)
    names = sorted({file.name for file in others if file.suffix != ".json"})
    if names:
        text = f"These files of the base are not copied, since they may hold old weights: {', '.join(names)}."
        notice("files_left_out", text)


def config_values(config: PretrainedConfig) -> ConfigValues:
    """Return the values that decide how the model computes."""
    return _of_the_model(json.loads(config.to_json_string(use_diff=False)))


def _of_the_model(values: ConfigValues) -> ConfigValues:
    kept = {key: value for key, value in values.items() if not key.startswith("_") and key not in _NOT_THE_MODELS}
    return {key: _of_the_model(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _layer_count(config: PretrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "num_hidden_layers", None)


def _differing_from_defaults(generation: GenerationConfig) -> ConfigValues:
    return dict(json.loads(generation.to_json_string(use_diff=True)))


def _apply_changes(stored: ConfigValues, before: ConfigValues, after: ConfigValues) -> None:
    """Change `stored`, which transformers reads as `before`, so that it reads as `after`."""
    for key, value in after.items():
        if key in before and value == before[key]:
            continue
        is_config = isinstance(value, dict) and "model_type" in value and isinstance(before.get(key), dict)
        if is_config and isinstance(stored.get(key), dict):
            _apply_changes(stored[key], before[key], value)
        elif is_config and "hidden_size" in stored:  # older multimodal configs hold the text model's keys at the top
            _apply_changes(stored, before[key], value)
        elif key == "rope_parameters" and key not in stored and "rope_theta" in (value or {}):
            scaling = {name: each for name, each in value.items() if name != "rope_theta"}
            stored["rope_theta"] = value["rope_theta"]
            stored["rope_scaling"] = None if scaling == {"rope_type": "default"} else scaling
        else:
            stored[key] = value
            if key == "rope_parameters":
                stored.pop("rope_scaling", None)  # it would outrank them


def _set_dtype(values: ConfigValues, dtype: str) -> None:
    """Set the number type wherever a config, or one inside it, states one."""
    for key, value in values.items():
        if key in _DTYPE_KEYS and value:
            values[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            _set_dtype(value, dtype)
