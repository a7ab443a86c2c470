"""Loose names and values to checked `Settings`, and back."""

import os
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from truetune import console
from truetune.config.code import Code, parse_code
from truetune.config.dialects import OWN, dialect_of
from truetune.config.dialects.spelling import PRECISION_FLAGS, canonical, is_setting, plain_key
from truetune.config.dialects.translation import Dialect, Translation
from truetune.config.groups.objective import DECLARED, ObjectiveSettings
from truetune.config.run_config import RunConfig, plain_value
from truetune.config.schema import FIELDS, Settings, conflicts, inconsistencies
from truetune.config.sources import Source, parse_sources
from truetune.config.yaml_file import parse_value, read_yaml
from truetune.errors import InputError, check_version
from truetune.objectives import OBJECTIVES

FORMAT_VERSION = 1
# Two ways to say one thing. An override in one way replaces what the file says in the other.
_FORMS = (
    ({"batch_size"}, {"per_device_train_batch_size", "gradient_accumulation_steps"}),
    (
        {"batch_tokens", "batch_tokens_per_device"},
        {"batch_size", "per_device_train_batch_size", "gradient_accumulation_steps"},
    ),
    ({"num_train_epochs"}, {"max_steps"}),
    ({"eval_data"}, {"eval_fraction"}),
)
_FREE_TEXT_LISTS = ("sample_prompts", "new_tokens", "trainable_parameters")
_LISTED_PROBLEMS = 40


def build_settings(file: str | Path | Settings | None = None, /, **overrides: Any) -> Settings:
    """Settings from a YAML file, truetune's or another trainer's, or from other settings, with `overrides` on top."""
    path = None if isinstance(file, Settings) else file
    config = {} if path is None else _read_file(path)
    dialect = OWN if isinstance(file, Settings) else dialect_of([*map(plain_key, config)], [*map(plain_key, overrides)])
    stored = config.pop("format_version", None) is not None
    if dialect is not OWN:
        theirs = {key for key in overrides if path is None or _is_theirs(dialect, plain_key(key))}
        config |= {plain_key(key): overrides.pop(key) for key in [*overrides] if key in theirs}
    on_top = Translation(OWN, overrides, _convert, {}, Path())
    below = Translation(dialect, config, _convert, {} if dialect is OWN else on_top.values, Path(path or "").parent)
    problems = [*(f"{path}: {problem}" if path else problem for problem in below.problems), *on_top.problems]

    values = dict(vars(file)) if isinstance(file, Settings) else below.values
    for form, other in (pair for forms in _FORMS for pair in (forms, forms[::-1])):
        if any(on_top.values.get(name) is not None for name in form):
            values = {name: value for name, value in values.items() if name not in other}
    if any(canonical(key) == values.get("precision") for key in overrides):  # as in --bf16 false
        values["precision"] = "fp32"
    values |= on_top.values
    if problems:  # a setting that seems to be missing may be one of those, but two that conflict are sure
        _refuse([*problems, *conflicts(Settings(**values))])
    settings = Settings(**_in_tokens(values, below) if below.packs else values)
    _refuse([*inconsistencies(settings)])
    _tell(settings, below, on_top, asked=on_top.values if stored else below.values | on_top.values)
    return settings


def build_config(file: str | Path | Settings | RunConfig | None = None, /, **overrides: Any) -> RunConfig:
    """Read and check settings as `build_settings` does, and return them in parts."""
    base = file.flat() if isinstance(file, RunConfig) else file
    return build_settings(base, **overrides).to_config()


def _is_theirs(dialect: Dialect, flag: str) -> bool:
    return flag in dialect.own_flags or (not is_setting(flag) and dialect.rule(flag) is not None)


def _refuse(problems: list[str]) -> None:
    if len(problems := list(dict.fromkeys(problems))) > 1:
        raise InputError("\n  ".join([f"The settings have {len(problems):,} problems:", *problems[:_LISTED_PROBLEMS]]))
    if problems:
        raise InputError(problems[0])


def _in_tokens(values: dict[str, Any], translation: Translation) -> dict[str, Any]:
    """Other trainers' packing fills each sequence with rows, so their batch size is a number of tokens."""
    if values.get("batch_size") or values.get("batch_tokens"):
        return values
    sequences = values.pop("per_device_train_batch_size") * (values.pop("gradient_accumulation_steps", None) or 1)
    tokens = sequences * values["max_length"]
    translation.notes.append(f"With packing, a step is {sequences} x {values['max_length']:,} tokens on each device.")
    return values | {"batch_tokens": tokens, "batch_tokens_per_device": True}


def _tell(settings: Settings, below: Translation, on_top: Translation, asked: Mapping[str, Any]) -> None:
    title = below.dialect.title
    if below.dialect is not OWN:
        taken = ", ".join(
            f"{name} {plain_value(getattr(settings, name))}" for name in settings.changed(*below.defaults)
        )
        console.notice(f"Read as a config of {title}" + (f", with its defaults: {taken}." if taken else "."))
    if ignored := dict.fromkeys([*below.ignored, *on_top.ignored]):
        console.notice(f"Ignored, as truetune needs none of them for the same result: {', '.join(ignored)}.")
    for note in dict.fromkeys([*below.notes, *on_top.notes]):
        console.notice(note)
    if asked.get("packing") and not settings.batch_tokens:
        console.notice(
            "packing only saves compute here: a step still holds batch_size rows. Other trainers' packing fills each "
            "sequence with rows. For steps of that size, set batch_tokens to the batch size times max_length."
        )
    if asked.get("hub_model_id") and not settings.push_to_hub:
        console.notice(
            f"Nothing is uploaded to {settings.hub_model_id} without push_to_hub, now or in truetune export."
        )


def check_declared(settings: ObjectiveSettings, objective: str) -> None:
    """A setting that objectives share takes the values of them all, until the objective is known."""
    for name in settings.changed(*DECLARED):
        if objective not in DECLARED[name]:
            raise InputError(
                f"{name} is for {', '.join(DECLARED[name])}, but this run's objective is {objective}. "
                f"Check the data's shape with truetune inspect, or leave {name} out."
            )
        _validate(f"With {objective}, {name}", DECLARED[name][objective].type, getattr(settings, name))


def objectives_taking(settings: ObjectiveSettings) -> list[str]:
    """Those that have all the objectives' settings that are given, with those values."""
    found = []
    for objective in OBJECTIVES:
        with suppress(InputError):
            check_declared(settings, objective)
            found.append(objective)
    return found


def kind(name: str) -> Any:
    """A setting's outer type, such as `bool`, `tuple` or `dict`."""
    annotation: Any = bool if name in PRECISION_FLAGS else FIELDS[name].type
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation


def to_plain(settings: Settings, only_changed: bool = False) -> dict[str, Any]:
    """Settings as values that YAML and JSON can hold."""
    return settings.to_config().to_plain(only_changed)


def dump_settings(settings: Settings, only_changed: bool = False) -> str:
    return dump_config(settings.to_config(), only_changed)


def dump_config(config: RunConfig, only_changed: bool = False) -> str:
    """Return the text of a run.yaml."""
    values = {"format_version": FORMAT_VERSION} | config.to_plain(only_changed)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _read_file(file: str | Path) -> dict[str, Any]:
    values = read_yaml(file)
    version = str(values.get("format_version", FORMAT_VERSION))
    check_version(str(file), int(version) if version.isdecimal() else version, FORMAT_VERSION)
    if Path(file).name == "run.yaml" and Path(file).with_name("state.json").is_file():
        values["output_dir"] = str(Path(file).parent)  # the run may have been moved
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
    if field.type == tuple[Code, ...]:
        return parse_code(name, _structured(name, value))
    if name == "scale_rewards":  # TRL takes a boolean too
        value = {"true": "group", "false": "none"}.get(str(value).lower(), value)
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
