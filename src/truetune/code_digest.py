"""Tell whether a loss, a reward function, a tool or an environment has changed since a run began.

A digest has two halves. One is of the source text of the callable and of the user's functions that it reaches. The
other is of the values that they read from outside, which may be settings, or only a log or a clock.
"""

import ast
import hashlib
import inspect
import linecache
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_PREFIX = "source:"  # earlier releases hashed bytecode, and wrote no prefix
_MOST_ENTRIES = 1000  # of a list or a dict, which may be a whole data set
_MOST_NUMBERS = 1 << 16  # of an array, which may be a model's weight
_MOST_DEPTH = 50  # of objects within objects

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Change(Enum):
    """What differs between two digests of the same function."""

    NONE = auto()
    VALUES = auto()
    CODE = auto()
    UNKNOWN = auto()  # an earlier release wrote the first digest


def code_digest(function: object, strict: bool = False) -> str:
    """Return a digest of a callable's source text and of what it reads. Comments and layout are no part of it.

    Defaults and bound arguments count as code. With `strict`, so does a global or closed-over number, string or array.
    What is in a list, a set, a dict or an object never does.
    """
    reader = _Reader(_package_of(function), strict)
    reader.add(function, is_code=True, depth=0)
    return f"{_PREFIX}{_hash(reader.code)}+{_hash(reader.values)}"


def change_between(earlier: str, now: str) -> Change:
    """Compare two digests. Each may follow a name, as in `weighted (DIGEST)`."""
    if earlier == now:
        return Change.NONE
    if not earlier or not now:
        return Change.CODE
    if _PREFIX not in earlier and earlier.startswith(now.partition(_PREFIX)[0]):
        return Change.UNKNOWN
    if earlier.partition("+")[0] == now.partition("+")[0]:
        return Change.VALUES
    return Change.CODE


class _Source(NamedTuple):
    text: str
    names: list[str]  # the variables that it reads and does not assign
    attributes: list[str]  # those that it reads of anything
    assignments: list[str]  # the statements of its file that set `names`


class _Reader:
    """Collects what a callable reaches. It enters no library but the callable's own package."""

    def __init__(self, package: str, strict: bool) -> None:
        self.code: list[object] = []
        self.values: list[object] = []
        self._package = package
        self._strict = strict
        self._seen: dict[int, object] = {}  # holds each, so that its id is not used again

    def add(self, value: object, is_code: bool, depth: int) -> None:
        found = self.code if is_code else self.values
        if isinstance(value, str | bytes | int | float | None):
            found.append(value)
        elif isinstance(value, re.Pattern):
            found.append((value.pattern, value.flags))
        elif isinstance(value, tuple):
            self._add_all(value, is_code, depth)
        elif hasattr(type(value), "tolist"):
            found.append(_some_numbers(value))
        elif id(value) not in self._seen and depth < _MOST_DEPTH:
            self._seen[id(value)] = value
            self._add_object(value, is_code, depth)

    def _add_all(self, values: Iterable[object], is_code: bool, depth: int) -> None:
        for value in list(islice(values, _MOST_ENTRIES)):
            self.add(value, is_code, depth + 1)

    def _add_object(self, value: object, is_code: bool, depth: int) -> None:
        state = getattr(value, "__dict__", {})
        if isinstance(value, list):
            self._add_all(value, False, depth)
        elif isinstance(value, set | frozenset):
            self._add_all(sorted(value, key=repr), False, depth)
        elif isinstance(value, dict):
            self._add_all(value.items(), False, depth)
        elif isinstance(value, partial):
            self._add_all([value.func, *value.args, *value.keywords.items()], is_code, depth)
        elif inspect.ismethod(value):
            self._add_all([value.__func__, value.__self__], False, depth)
        elif isinstance(value, staticmethod | classmethod):
            self._add_all([value.__func__], False, depth)
        elif isinstance(value, property):
            self._add_all([value.fget], False, depth)
        elif isinstance(value, FunctionType) and self._is_own(value.__globals__.get("__name__")):
            self._add_function(value, depth)
        elif isinstance(value, type):
            self._add_class(value, depth)
        elif "__wrapped__" in state:  # a library's decorator
            self._add_all([state["__wrapped__"]], False, depth)
        elif self._is_own(type(value).__module__) or type(value).__name__ in ("Namespace", "SimpleNamespace"):
            self._add_all([type(value), dict(state)], False, depth)

    def _add_class(self, kind: type, depth: int) -> None:
        for base in kind.__mro__:
            if not self._is_own(base.__module__):
                continue
            for name, member in vars(base).items():
                if isinstance(member, FunctionType) or not name.startswith("__"):
                    self.add(member, False, depth + 1)

    def _add_function(self, function: FunctionType, depth: int) -> None:
        source = _source_of(function.__code__)
        self.code.append(source.text)
        self.values += source.assignments
        self._add_all([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()], True, depth)
        scope = function.__globals__ | _closed_over(function)
        for name in source.names:
            value = scope.get(name)
            if not isinstance(value, ModuleType):
                self.add(value, self._strict, depth + 1)
            elif self._is_own(value.__name__):
                self._add_all(map(vars(value).get, source.attributes), self._strict, depth)

    def _is_own(self, module: str | None) -> bool:
        package = str(module).partition(".")[0]
        if package in ("truetune", *sys.stdlib_module_names):
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self._package or "-packages" not in file


def _source_of(code: CodeType) -> _Source:
    linecache.checkcache(code.co_filename)
    file = _parsed("".join(linecache.getlines(code.co_filename)))
    definitions = [node for node in ast.walk(file) if isinstance(node, Definition) and _defines(node, code)]
    if not definitions:
        return _without_text(code)
    nodes = [node for definition in definitions for node in ast.walk(definition)]
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    names = _names(nodes, ast.Load) - _names(nodes, ast.Store) - parameters
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assignments = [
        ast.unparse(node)
        for node in ast.walk(file)
        if isinstance(node, ast.Assign | ast.AnnAssign) and names & _names(ast.walk(node), ast.Store)
    ]
    return _Source("\n".join(map(ast.unparse, definitions)), sorted(names), sorted(attributes), assignments)


def _without_text(code: CodeType) -> _Source:
    """Stand in for a function that no file holds, such as one typed at Python's prompt."""
    inner = [_without_text(each) for each in code.co_consts if isinstance(each, CodeType)]
    constants = [each for each in code.co_consts if not isinstance(each, CodeType | frozenset)]
    names = sorted({*code.co_names, *code.co_freevars, *(name for each in inner for name in each.names)})
    return _Source(repr([code.co_code, names, constants, inner]), names, names, [])


@lru_cache(16)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:  # the file is being edited
        return ast.parse("")


def _defines(node: Definition, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        first_line = min(each.lineno for each in (node, *node.decorator_list))
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    if ("<lambda>", node.lineno) != (code.co_name, code.co_firstlineno):
        return False
    # One line can hold several.
    starts = {(each.lineno, each.col_offset) for each in ast.walk(node.body) if isinstance(each, ast.expr)}
    return any((line, column) in starts for line, _, column, _ in code.co_positions())


def _names(nodes: Iterable[ast.AST], use: type[ast.expr_context]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def _closed_over(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            values[name] = cell.cell_contents
    return values


def _some_numbers(array: Any) -> object:
    try:
        flat = array.flatten() if hasattr(array, "flatten") else array
        return flat[:: len(flat) // _MOST_NUMBERS + 1].tolist()
    except RuntimeError:  # a sparse tensor, or one with no values
        return None


def _package_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _hash(found: list[object]) -> str:
    return hashlib.sha256(ascii(found).encode()).hexdigest()[:8]
