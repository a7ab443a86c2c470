"""Import the callable that a setting names."""

import hashlib
import importlib
import operator
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from truetune.config.code import FROM_PYTHON, Code
from truetune.errors import InputError, first_line


def load_callable(setting: str, code: Code) -> Callable[..., Any]:
    if not callable(function := load_named(setting, code)):
        raise InputError(f"{setting}: {code.name} is of type {type(function).__name__}, and cannot be called.")
    return function


def load_named(setting: str, code: Code) -> Any:
    if code.passed is not None:
        return code.passed
    place, _, name = code.name.rpartition(":")
    if not place or not name:
        raise InputError(f"{setting}: {code.name!r:.80} is not FILE.py:NAME or MODULE:NAME.")
    if place == FROM_PYTHON:
        raise InputError(
            f"{setting}: {name} was passed from Python, and no file holds it. Pass it again in the same way. "
            "To resume from the command line, keep such a function in a file, and name it as FILE.py:NAME."
        )
    is_file = place.endswith(".py")
    if is_file and not Path(place).is_file():
        raise InputError(f"{setting}: there is no file {place}.")
    if (folder := str(Path(place).absolute().parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(folder)  # as for a script, or for `python -m`
    try:
        module = _run_file(place, Path(place).read_bytes()) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"{setting}: {place} cannot be imported: {describe(error)}") from error
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{setting}: {place} has no {name}. It defines: {', '.join(own) or 'nothing'}.") from None


@cache
def _run_file(path: str, source: bytes) -> ModuleType:
    """Once for each content, so that a tool and a reward from one file share its state."""
    name = f"{Path(path).stem}_{hashlib.sha256(path.encode()).hexdigest()[:8]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = path
    exec(compile(source, path, "exec"), vars(module))
    return module


def describe(error: BaseException) -> str:
    """A user's error, with the line that raised it."""
    place, trace = "", error.__traceback__
    while trace:
        file = trace.tb_frame.f_code.co_filename
        if not file.startswith(("<", str(Path(__file__).parents[2]), sys.prefix, sys.base_prefix)):
            place = f" ({Path(file).name} line {trace.tb_lineno})"
        trace = trace.tb_next
    kind, words = type(error).__name__, first_line(error)
    return (kind if words == kind else f"{kind}: {words}") + place
