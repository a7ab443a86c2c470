"""Tell whether a loss, a reward function, a tool or an environment has changed since a run began."""

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from types import CodeType, FunctionType
from typing import Any

_MOST_ENTRIES = 1000  # of a list or a dict, which may be a whole data set
_MOST_NUMBERS = 1 << 16  # of an array, which may be a model's weight


def code_digest(function: Any, strict: bool = False) -> str:
    """`CODE+VALUES`. A value that it reads from outside may be a setting, or only its state or a clock.

    With `strict`, a global or closed-over number, string or array counts as code. What is in a list, a dict or an
    object never does.
    """
    walk = _Walk(strict)
    walk.add(function, bound=True)
    code, walk.code = walk.code, walk.values  # what is reached through state is no surer than that state
    while walk.state:
        walk.add(*walk.state.pop())
    return "+".join(hashlib.sha256(repr(found).encode()).hexdigest()[:8] for found in (code, walk.values))


def same_code(one: str, other: str) -> bool:
    return one.partition("+")[0] == other.partition("+")[0]


class _Walk:
    """What a callable reaches in the user's code. A reward's outside strings are often addresses or keys."""

    def __init__(self, strict: bool) -> None:
        self.code: list[Any] = []
        self.values: list[Any] = []
        self.state: list[tuple[Any, bool, str | None]] = []  # what lists, dicts and objects hold, yet to be walked
        self._strict = strict
        self._seen: dict[int, Any] = {}  # holds each, so that its id is not used again

    def add(self, value: Any, bound: bool = False, module: str | None = None) -> None:
        """What is `bound` is in the code, a default or an argument. With `module`, other libraries are left out."""
        if isinstance(value, str | bytes | int | float):
            if bound or self._strict:
                self.code.append(value)
            elif isinstance(value, int | float):
                self.values.append(value)
        elif isinstance(value, tuple | frozenset):
            for entry in value if isinstance(value, tuple) else sorted(value, key=repr):
                self.add(entry, bound, module)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self._add_object(value, bound, module)

    def _add_object(self, value: Any, bound: bool, module: str | None) -> None:
        if isinstance(value, CodeType):
            self.add((value.co_code, value.co_names, value.co_consts), bound=True)
        elif isinstance(value, list | dict):
            entries = islice(value.values() if isinstance(value, dict) else value, _MOST_ENTRIES)
            self.state.append((tuple(entries), bound, module))
        elif isinstance(value, partial):
            self.add((value.func, value.args, tuple(value.keywords.items())), bound, module)
        elif inspect.ismethod(value):
            self.add(value.__func__, False, module)
            self.state.append((value.__self__, False, module or _module_of(value.__func__)))
        elif self._strict and hasattr(type(value), "tolist"):
            with suppress(RuntimeError):  # a sparse tensor, or one with no values
                flat = value.flatten() if hasattr(value, "flatten") else value
                self.code.append(flat[:: len(flat) // _MOST_NUMBERS + 1].tolist())
        elif type(value).__name__ in ("Namespace", "SimpleNamespace"):
            self.state.append((vars(value), False, module))
        elif inspect.ismodule(value) or (module not in (None, _module_of(value)) and _is_library(_module_of(value))):
            pass
        elif inspect.isclass(value):
            members = inspect.getmembers(value, lambda each: inspect.isfunction(each) or inspect.ismethod(each))
            self.add(tuple(member for _, member in members), False, value.__module__)
        elif callable(value) and _is_foreign_wrapper(value):
            self.add(value.__wrapped__)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif module or (bound and callable(value)):
            self.add(type(value) if bound else None)
            self.state.append(((type(value), getattr(value, "__dict__", None)), False, _module_of(value)))

    def _add_function(self, function: FunctionType) -> None:
        code, module = function.__code__, _module_of(function)
        self.add((code, function.__defaults__, tuple((function.__kwdefaults__ or {}).items())), bound=True)
        steps = [*_instructions(code)]
        assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}  # its own state
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                if name not in assigned:
                    value = cell.cell_contents
                    self.add(value, False, None if isinstance(value, FunctionType | partial) else module)
        for step, following in pairwise(steps):
            if step.opname == "LOAD_GLOBAL" and step.argval not in assigned:
                value = function.__globals__.get(step.argval)
                if inspect.ismodule(value) and not _is_library(value.__name__):
                    value = vars(value).get(str(following.argval))
                self.add(value, False, module)


def _module_of(value: Any) -> str:
    with suppress(AttributeError, ValueError):
        value = inspect.unwrap(value) if callable(value) else value
    return str(value.__module__ if isinstance(value, type | FunctionType) else type(value).__module__)


def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in ("truetune", *sys.stdlib_module_names) or "-packages" in file


def _is_foreign_wrapper(value: Any) -> bool:
    """A library's decorator changes with the library."""
    inner = vars(value).get("__wrapped__") if hasattr(value, "__dict__") else None
    return inner is not None and getattr(value, "__globals__", {}).get("__name__") != _module_of(inner)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()
