"""Import the callable that a setting names, and tell when its code has changed."""

import dis
import hashlib
import importlib
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from truetune.errors import InputError, first_line
from truetune.settings.code import FROM_PYTHON, Code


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
        if not file.startswith(("<", str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix)):
            place = f" ({Path(file).name} line {trace.tb_lineno})"
        trace = trace.tb_next
    kind, words = type(error).__name__, first_line(error)
    return (kind if words == kind else f"{kind}: {words}") + place


def code_digest(function: Any) -> str:
    """Of its code and bound arguments, the functions of its file that it calls, and the numbers that it closes over."""
    return hashlib.sha256(repr(_parts(function, set())).encode()).hexdigest()[:8]


def _parts(value: Any, seen: set[FunctionType]) -> Any:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _parts(value.co_consts, seen)
    if isinstance(value, tuple | frozenset):
        return [_parts(entry, seen) for entry in (value if isinstance(value, tuple) else sorted(value, key=repr))]
    if isinstance(value, partial):
        return _parts((value.func, value.args, tuple(value.keywords.items())), seen)
    if inspect.isclass(value):
        return _parts(tuple(inspect.getmembers(value, inspect.isfunction)), seen)
    if callable(value):
        function = inspect.unwrap(value)
        if not isinstance(function := getattr(function, "__func__", function), FunctionType):
            return _parts(type(function), seen)
        if function in seen:
            return function.__name__
        seen.add(function)
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        return _parts((function.__code__, *defaults, *_reached(function)), seen)
    return value if isinstance(value, str | bytes | int | float) else None


def _reached(function: FunctionType) -> Iterator[Any]:
    """Not strings, which are often addresses or keys, and not variables that it assigns, which are its state."""
    steps = [*_instructions(function.__code__)]
    for name in dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL"):
        if getattr(other := function.__globals__.get(name), "__module__", None) == function.__module__ and callable(
            other
        ):
            yield other
    assigned = {step.argval for step in steps if step.opname == "STORE_DEREF"}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            if name not in assigned and isinstance(cell.cell_contents, int | float | FunctionType | partial):
                yield cell.cell_contents


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()
