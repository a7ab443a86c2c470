"""Import the callable that a setting names."""

import hashlib
import importlib
import operator
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from truetune.config.code import FROM_PYTHON, Code
from truetune.errors import InputError, first_line


def load_callable(setting: str, code: Code) -> Callable[..., Any]:
    """Import what `code` names, and refuse it under `setting` if it cannot be called."""
    function = load_named(setting, code)
    if not callable(function):
        raise InputError(f"{setting}: {code.name} is of type {type(function).__name__}, and cannot be called.")
    return function


def load_named(setting: str, code: Code) -> object:
    """Return the object that was passed, or import the one that is named."""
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
    folder = Path(place).absolute().parent if is_file else Path.cwd()
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # as for a script, or for `python -m`
    try:
        if is_file:
            module = run_source(place, Path(place).read_bytes())
        else:
            module = importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"{setting}: {place} cannot be imported: {describe(error)}") from error
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{setting}: {place} has no {name}. It defines: {', '.join(own) or 'nothing'}.") from None


@cache
def run_source(path: str, source: bytes) -> ModuleType:
    """Run a file once for each content, so that a tool and a reward from one file share its state."""
    name = f"{Path(path).stem}_{hashlib.sha256(path.encode()).hexdigest()[:8]}"
    module = ModuleType(name)
    sys.modules[name] = module
    module.__file__ = path
    exec(compile(source, path, "exec"), vars(module))
    return module


def describe(error: BaseException) -> str:
    """Return a user's error in words, with the last line of their own code that it passed."""
    not_theirs = ("<", str(Path(__file__).parents[2]), sys.prefix, sys.base_prefix)
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        if not file.startswith(not_theirs):
            place = f" ({Path(file).name} line {line})"
    kind = type(error).__name__
    words = first_line(error)
    if words == kind:
        return kind + place
    return f"{kind}: {words}{place}"
