"""Settings that name code: reward functions, tools and environments."""

import operator
import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from truetune.errors import InputError

BUILT_IN_REWARDS = ("exact_match", "math", "json", "regex:PATTERN")
REGEX = "regex:"
JUDGE = "judge:"
_SCRIPTS = (".py", ".js", ".mjs", ".ts", ".sh", ".rb")
FROM_PYTHON = "<python>"  # in place of a module, for a callable that another process could not import


@dataclass(frozen=True)
class Code:
    """A built-in reward, a reward model, a grader, a judge's rubric, or a function of the user's."""

    name: str  # what run.yaml holds
    passed: Any = field(default=None, compare=False, repr=False)  # the callable itself. Workers get a copy.

    @property
    def is_built_in(self) -> bool:
        return self.passed is None and (self.name in BUILT_IN_REWARDS or self.name.startswith(REGEX))

    @property
    def rubric(self) -> str | None:
        """The file of `judge:RUBRIC_FILE`. A bare name that is no file is a function of a module called judge."""
        file = self.name.removeprefix(JUDGE)
        if self.passed is not None or file == self.name or (file.isidentifier() and not Path(file).is_file()):
            return None
        return file

    @property
    def is_grader(self) -> bool:
        """Whether it is the file of one of OpenAI's graders, which may hold code."""
        is_file = self.passed is None and not self.is_built_in and self.rubric is None
        return is_file and self.name.lower().endswith(".json")

    @property
    def is_python(self) -> bool:
        """Whether it names a function, so that to load it is to run someone's code."""
        return ":" in self.name and not self.is_built_in and self.rubric is None and not self.is_grader

    def with_absolute_path(self) -> "Code":
        """Make a file's or a reward model's path absolute. A module's name and a Hub id stay."""
        if self.is_built_in:
            return self
        if self.rubric:
            return replace(self, name=JUDGE + _absolute(self.rubric))
        if self.is_python:
            file, _, attribute = self.name.rpartition(":")
            if file.endswith(".py"):
                return replace(self, name=f"{_absolute(file)}:{attribute}")
            return self
        if Path(self.name).expanduser().exists():
            return replace(self, name=_absolute(self.name))
        return self


def _absolute(path: str) -> str:
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100 - it leaves links as they are


def scripts_of(words: list[str]) -> list[str]:
    """Return the words of a command that are files of its code. Others may be files that it writes."""
    named = [word for at, word in enumerate(words) if word.endswith(_SCRIPTS) or (at == 0 and os.sep in word)]
    return [word for word in named if os.path.isfile(word)]  # noqa: PTH113 - `Path` fails on a long text


def with_absolute_scripts(command: str) -> str:
    """Return a command that finds its code from any folder."""
    words = shlex.split(command)
    scripts = scripts_of(words)
    return shlex.join(_absolute(word) if word in scripts else word for word in words)


def parse_code(setting: str, value: object) -> tuple[Code, ...]:
    """Read names, which may be joined by commas, or callables, or a list of those."""
    found = []
    entries = value if isinstance(value, list | tuple) else [value]
    for entry in entries:
        if isinstance(entry, Code):
            found.append(entry)
        elif isinstance(entry, str | os.PathLike):
            text = os.fspath(entry)
            if text.startswith(REGEX):
                names = [text]
            else:
                names = [part.strip() for part in text.split(",")]
            found += [Code(name) for name in names if name]
        elif callable(entry) or (setting == "environment_factory" and isinstance(entry, Mapping)):
            found.append(Code(_name_of(entry), entry))
        else:
            shown = "a mapping" if isinstance(entry, Mapping) else repr(entry)
            raise InputError(f"{setting} takes FILE.py:NAME, MODULE:NAME or a callable; got {shown:.80}.")
    return tuple(found)


def _name_of(function: object) -> str:
    """Return `MODULE:NAME` if that imports this very function. Otherwise the name is only for people to read."""
    module = getattr(function, "__module__", "")
    name = getattr(function, "__qualname__", "")
    is_script = module in ("__main__", "__mp_main__")  # to import it would run its training again
    with suppress(AttributeError, KeyError):
        if not is_script and operator.attrgetter(name)(sys.modules[module]) is function:
            return f"{module}:{name}"
    function = getattr(function, "func", function)  # of a partial
    return f"{FROM_PYTHON}:{getattr(function, '__name__', type(function).__name__).strip('<>')}"
