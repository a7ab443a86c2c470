"""Shows the settings to editors: in signatures and `help` at run time, and as a TypedDict for type checkers."""

import inspect
import textwrap
import types
import typing
from collections.abc import Callable
from dataclasses import Field
from typing import Any, TypeVar

from truetune.config.code import Code
from truetune.config.dialects.spelling import PRECISION_FLAGS
from truetune.config.run_config import FIELDS
from truetune.config.sources import Source
from truetune.objectives import FROZEN_SETTINGS

Function = TypeVar("Function", bound=Callable[..., Any])

_WIDTH = 120
_MAY_BE_OBJECTS = ("model", *FROZEN_SETTINGS, "tokenizer")
_HEADER = '''"""The settings as keywords, for type checkers. `python -m truetune.config.manual` writes this file."""

# fmt: off
# ruff: noqa: E501

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypedDict

from truetune.config.sources import Source


class Loaded(Protocol):
    """A model or a tokenizer that is in memory."""

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any: ...


LocalPath = str | PathLike[str]
Data = LocalPath | Source | Iterable[Any]
Function = LocalPath | Callable[..., Any] | Mapping[str, Callable[..., Any]]


class SettingKeywords(TypedDict, total=False):
    """Every setting, under each of its names."""
'''


def takes_settings(function: Function) -> Function:
    """List the settings in the signature and the docstring of a function that takes them as `**settings`."""
    signature = inspect.signature(function)
    *own, others = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default) for name, field in FIELDS.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *keywords, others])
    meanings = [f"    {name}: {field.metadata['help']}" for name, field in FIELDS.items()]
    function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Settings:", *meanings])
    return function


def keywords_module() -> str:
    """Return the source of `keywords.py`."""
    lines = [_HEADER]
    for name, field in FIELDS.items():
        annotation = f"{_accepted(name, field)} | None"
        lines += [f"    {name}: {annotation}", _docstring(field.metadata["help"])]
        for alias in field.metadata["aliases"]:
            lines += [f"    {alias}: {annotation}", _docstring(f"Another name for `{name}`.")]
    for name in PRECISION_FLAGS:
        lines += [f"    {name}: bool | None", _docstring(f"Sets `precision` to `{name}`.")]
    return "\n".join(lines) + "\n"


def _docstring(text: str) -> str:
    return textwrap.fill(f'"""{text}"""', _WIDTH, initial_indent="    ", subsequent_indent="    ")


def _accepted(name: str, field: Field[Any]) -> str:
    """Return the source of the type that a caller may pass, which is wider than the one that is kept."""
    if name in _MAY_BE_OBJECTS:
        return "LocalPath | Loaded"
    if field.metadata["path"]:
        return "LocalPath"
    if field.type == tuple[Source, ...]:
        return "Data"
    if field.type == tuple[Code, ...]:
        return "Function | Sequence[Function]"
    if name == "scale_rewards":  # as in TRL
        return f"{_source_of(field.type)} | bool"
    if name in ("loss_type", "agent_command"):  # DPO's names; a command's words
        return "str | Sequence[str]"
    return _source_of(field.type)


def _source_of(annotation: Any) -> str:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is typing.Annotated:
        return _source_of(arguments[0])
    if origin in (typing.Union, types.UnionType):
        options = [_source_of(option) for option in arguments if option is not types.NoneType]
        return " | ".join(dict.fromkeys(options))
    if origin is typing.Literal:
        choices = ", ".join(f'"{choice}"' for choice in arguments)
        return f"Literal[{choices}]"
    if origin is tuple:
        return f"Sequence[{_source_of(arguments[0])}] | str"
    if origin is dict:
        return f"Mapping[str, {_source_of(arguments[1])}] | str"
    return str(annotation.__name__)
