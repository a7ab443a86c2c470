"""Loose names and values to checked `Settings`, and back."""

import difflib
import os
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from truetune.errors import InputError, check_version
from truetune.settings.schema import ALIASES, FIELDS, Settings, check_consistent
from truetune.settings.sources import Source, parse_sources
from truetune.settings.yaml_file import parse_value, read_yaml

FORMAT_VERSION = 1
PRECISION_FLAGS = ("bf16", "fp16")
# Two ways to say one thing. An override in one way replaces what the file says in the other.
_FORMS = (
    ({"batch_size"}, {"per_device_train_batch_size", "gradient_accumulation_steps"}),
    ({"num_train_epochs"}, {"max_steps"}),
    ({"eval_data"}, {"eval_fraction"}),
)
_FREE_TEXT_LISTS = ("sample_prompts", "new_tokens")
_SECRETS = {"token": "HF_TOKEN", "hub_token": "HF_TOKEN", "hf_token": "HF_TOKEN", "wandb_api_key": "WANDB_API_KEY"}


def build_settings(file: str | Path | Settings | None = None, /, **overrides: Any) -> Settings:
    """Settings from a YAML file, or from other settings, with `overrides` on top."""
    values = dict(vars(file)) if isinstance(file, Settings) else _read_file(file) if file is not None else {}
    on_top = _checked(overrides)
    for form, other in (pair for forms in _FORMS for pair in (forms, forms[::-1])):
        if any(on_top.get(name) is not None for name in form):
            values = {name: value for name, value in values.items() if name not in other}
    if any(canonical(key) == values.get("precision") for key in overrides):  # as in --bf16 false
        values["precision"] = "fp32"
    settings = Settings(**values | on_top)
    check_consistent(settings)
    return settings


def canonical(key: str) -> str:
    """A setting's own name, from any spelling of it."""
    name = key.strip().lower().replace("-", "_")
    if name in FIELDS or name in PRECISION_FLAGS:
        return name
    if name in ALIASES:
        return ALIASES[name]
    if name in _SECRETS:
        raise InputError(f"{name} is not a setting, since settings are saved. Set {_SECRETS[name]} in the environment.")
    nearest = difflib.get_close_matches(name, [*FIELDS, *ALIASES, *PRECISION_FLAGS], n=1, cutoff=0.5)
    hint = f"Did you mean {ALIASES.get(nearest[0], nearest[0])}?" if nearest else "See truetune train --help."
    raise InputError(f"Unknown setting {key!r}. {hint}")


def check_ratio(key: str, value: Any) -> None:
    """`warmup_ratio` is another name of `warmup_steps` only below 1."""
    if key.lower().replace("-", "_") == "warmup_ratio" and (_convert("warmup_steps", value) or 0) >= 1:
        raise InputError(f"warmup_ratio must be below 1; got {value!r}. For a number of steps, use warmup_steps.")


def kind(name: str) -> Any:
    """A setting's outer type, such as `bool`, `tuple` or `dict`."""
    annotation: Any = bool if name in PRECISION_FLAGS else FIELDS[name].type
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation


def to_plain(settings: Settings, only_changed: bool = False) -> dict[str, Any]:
    """Settings as values that YAML and JSON can hold."""
    names = settings.changed(*FIELDS) if only_changed else FIELDS
    return {name: _plain(getattr(settings, name)) for name in names}


def dump_settings(settings: Settings, only_changed: bool = False) -> str:
    values = {"format_version": FORMAT_VERSION} | to_plain(settings, only_changed)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _plain(value: Any) -> Any:
    if isinstance(value, Source):
        return value.to_plain()
    return [_plain(entry) for entry in value] if isinstance(value, tuple) else value


def _read_file(file: str | Path) -> dict[str, Any]:
    values = read_yaml(file)
    version = str(values.pop("format_version", FORMAT_VERSION))
    check_version(str(file), int(version) if version.isdecimal() else version, FORMAT_VERSION)
    if Path(file).name == "run.yaml" and Path(file).with_name("state.json").is_file():
        values["output_dir"] = str(Path(file).parent)  # the run may have been moved
    try:
        return _checked(values)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for key, raw in given.items():
        name = canonical(key)
        if name in PRECISION_FLAGS:
            if not _validate(name, bool | None, raw):
                continue
            name, raw = "precision", name
        value = _convert(name, raw)
        check_ratio(key, raw)
        if values.get(name, value) != value:
            raise InputError(f"{spelled[name]} and {key} both set {name}, to different values. Leave one out.")
        values[name], spelled[name] = value, key
    return values


def _convert(name: str, value: Any) -> Any:
    field = FIELDS[name]
    blank = isinstance(value, str) and value.lower() in ("none", "null", "auto") and kind(name) is not str
    if value is None or (blank and field.default is None) or (name == "max_steps" and str(value) == "-1"):
        return field.default
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if field.type == tuple[Source, ...]:
        return parse_sources(name, _structured(name, value))
    if kind(name) is tuple:
        value = _as_list(name, value)
    elif kind(name) is dict and isinstance(value, str):
        value = _as_mapping(name, value)
    elif kind(name) is typing.Literal and isinstance(value, str):
        value = value.lower()
    elif isinstance(value, bool) and kind(name) is not bool:
        raise InputError(f"{name} needs a value, not {str(value).lower()}. {field.metadata['help']}")
    elif isinstance(value, str) and not value.strip():
        raise InputError(f"{name} is empty. {field.metadata['help']}")
    return _validate(name, field.type, value)


def _structured(name: str, value: Any) -> Any:
    """Read JSON or YAML typed in place of a list or of its entries. A glob such as `[ab]*.json` stays text."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str) and value[:1] + value[-1:] in ("[]", "{}"):
        return parse_value(name, value)
    if isinstance(value, list) and value and isinstance(value[0], str):
        return [_structured(name, entry) for entry in value]
    return value


def _as_list(name: str, value: Any) -> list[Any]:
    if name not in _FREE_TEXT_LISTS:
        value = _structured(name, value)
    entries = list(value) if isinstance(value, list | tuple) else [value]
    if name in _FREE_TEXT_LISTS:
        return entries
    return [part.strip() for entry in entries for part in str(entry).split(",") if part.strip()]


def _as_mapping(name: str, text: str) -> Any:
    if text.lstrip().startswith("{"):
        return parse_value(name, text)
    pairs = [part.partition("=") for part in text.split(",")]
    if not all(equals for _, equals, _ in pairs):
        raise InputError(f"{name}: expected JSON or key=value,key=value; got {text!r:.80}")
    typed = FIELDS[name].type == dict[str, Any] | None
    return {key.strip(): parse_value(name, value) if typed else value.strip() for key, _, value in pairs}


def _validate(name: str, annotation: Any, value: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter, ValidationError  # slow to import, and --help does without

    try:
        config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
        return TypeAdapter(annotation, config=config).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Input ").partition(", unable")[0]
        raise InputError(f"{name} {reason}; got {problem['input']!r:.80}.") from None
