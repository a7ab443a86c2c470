"""One setting's value, as it was typed or passed, to the type that the setting has."""

import functools
import os
import shlex
import types
import typing
from typing import TYPE_CHECKING, Any

from truetune.config.code import Code, parse_code
from truetune.config.dialects.spelling import PRECISION_FLAGS
from truetune.config.run_config import FIELDS
from truetune.config.sources import Source, parse_sources
from truetune.config.yaml_file import parse_value
from truetune.errors import InputError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_FREE_TEXT_LISTS = ("sample_prompts", "new_tokens", "trainable_parameters")


def kind(name: str) -> Any:
    """Return a setting's outer type, such as `bool`, `tuple` or `dict`."""
    annotation: Any = bool if name in PRECISION_FLAGS else FIELDS[name].type
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation


def convert(name: str, value: object) -> Any:
    """Return `value` in the type of the setting `name`, or raise `InputError`."""
    field = FIELDS[name]
    if _leaves_open(name, value):
        return field.default
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if field.type == tuple[Source, ...]:
        return parse_sources(name, _structured(name, value))
    if field.type == tuple[Code, ...]:
        return parse_code(name, _structured(name, value))
    if name == "agent_command" and isinstance(value, list | tuple):
        value = shlex.join(map(str, value))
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
    elif isinstance(value, str) and not value.strip() and (name, value) != ("system_prompt", ""):  # which is none
        raise InputError(f"{name} is empty. {field.metadata['help']}")
    return validate(name, field.type, value)


def _leaves_open(name: str, value: object) -> bool:
    if value is None or (name == "max_steps" and str(value) == "-1"):  # as in transformers
        return True
    is_a_word_for_none = isinstance(value, str) and value.lower() in ("none", "null", "auto")
    return is_a_word_for_none and kind(name) is not str and FIELDS[name].default is None


def _structured(name: str, value: object) -> Any:
    """Read JSON or YAML typed in place of a list or of its entries. A glob such as `[ab]*.json` stays text."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str) and value[:1] + value[-1:] in ("[]", "{}"):
        return parse_value(name, value)
    if isinstance(value, list) and value and isinstance(value[0], str):
        return [_structured(name, entry) for entry in value]
    return value


def _as_list(name: str, value: object) -> list[Any]:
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


def validate(name: str, annotation: object, value: object) -> Any:
    """Return `value` as an `annotation`, or raise an `InputError` that begins with `name`."""
    from pydantic import ValidationError  # slow to import, and --help does without

    try:
        return _validator(annotation).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Input ").partition(", unable")[0]
        raise InputError(f"{name} {reason}; got {problem['input']!r:.80}.") from None


@functools.cache
def _validator(annotation: Any) -> "TypeAdapter[Any]":
    from pydantic import ConfigDict, TypeAdapter

    return TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True))
