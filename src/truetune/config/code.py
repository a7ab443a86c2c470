"""Settings that name code: reward functions, tools and environments."""

import operator
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from truetune.errors import InputError

BUILT_IN_REWARDS = ("exact_match", "math", "json", "regex:PATTERN")
REGEX = "regex:"
FROM_PYTHON = "<python>"  # in place of a module, for a callable that another process could not import


@dataclass(frozen=True)
class Code:
    name: str  # what run.yaml holds
    passed: Any = field(default=None, compare=False, repr=False)  # the callable itself. Workers get a copy.

    @property
    def is_built_in(self) -> bool:
        return self.passed is None and (self.name in BUILT_IN_REWARDS or self.name.startswith(REGEX))

    @property
    def is_python(self) -> bool:
        """Whether to load it is to run someone's code, which is not so for a built-in or a reward model."""
        return ":" in self.name and not self.is_built_in

    def with_absolute_path(self) -> "Code":
        if self.is_built_in:
            return self
        place, colon, attribute = self.name.rpartition(":") if ":" in self.name else (self.name, "", "")
        path = Path(place).expanduser()
        is_path = place.endswith(".py") if colon else path.exists()
        return replace(self, name=f"{os.path.abspath(path)}{colon}{attribute}") if is_path else self  # noqa: PTH100


def parse_code(setting: str, value: Any) -> tuple[Code, ...]:
    found = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        if isinstance(entry, Code):
            found.append(entry)
        elif isinstance(entry, str | os.PathLike):
            text = os.fspath(entry)
            names = [text] if text.startswith(REGEX) else [part.strip() for part in text.split(",")]
            found += [Code(name) for name in names if name]
        elif callable(entry) or (setting == "environment_factory" and isinstance(entry, Mapping)):
            found.append(Code(_name_of(entry), entry))
        else:
            shown = "a mapping" if isinstance(entry, Mapping) else repr(entry)
            raise InputError(f"{setting} takes FILE.py:NAME, MODULE:NAME or a callable; got {shown:.80}.")
    return tuple(found)


def _name_of(function: Any) -> str:
    module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", "")
    with suppress(AttributeError, KeyError):
        # To import a script would run its training again.
        if (
            module not in ("__main__", "__mp_main__")
            and operator.attrgetter(name)(sys.modules[str(module)]) is function
        ):
            return f"{module}:{name}"
    function = getattr(function, "func", function)  # of a partial
    return f"{FROM_PYTHON}:{getattr(function, '__name__', type(function).__name__).strip('<>')}"
