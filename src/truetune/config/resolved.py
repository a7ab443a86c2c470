"""Small typed configs from the flat settings, once their defaults are filled in."""

import types
import typing
from dataclasses import MISSING, fields
from typing import Any, TypeVar

from truetune.config.run_config import RunConfig
from truetune.config.schema import Settings
from truetune.objectives import Objective

Config = TypeVar("Config")


def resolve(config: type[Config], settings: Settings | RunConfig, **given: Any) -> Config:
    """A dataclass whose fields are the settings of their names. One that is still open takes the field's default."""
    for field in fields(typing.cast(Any, config)):
        if field.name in given:
            continue
        value = settings.value(field.name) if isinstance(settings, RunConfig) else getattr(settings, field.name)
        if value is not None or (field.default is MISSING and types.NoneType in typing.get_args(field.type)):
            given[field.name] = value
    return config(**given)


def objective_of(settings: Settings | RunConfig, name: str | None = None) -> Objective:
    config = settings if isinstance(settings, RunConfig) else settings.to_config()
    return config.objective_for(name)
