"""A multi grader's `calculate_output`. It is parsed, and only arithmetic in it is carried out."""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from truetune.errors import InputError

Scores = Mapping[str, float]
_Term = Callable[[Scores], float]


class _Function(NamedTuple):
    call: Callable[..., float]
    most_arguments: float = 1


_OPERATORS: dict[type[ast.AST], Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS = {
    "min": _Function(lambda *values: min(values), math.inf),
    "max": _Function(lambda *values: max(values), math.inf),
    "abs": _Function(abs),
    "floor": _Function(math.floor),
    "ceil": _Function(math.ceil),
    "exp": _Function(math.exp),
    "sqrt": _Function(math.sqrt),
    "log": _Function(math.log, 2),
}
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")
_PREFIX = "_"  # before each name, since a grader may be called `class` or `lambda`
_LONGEST = 2000  # characters


class Formula:
    """Arithmetic on the scores of `names`, with `^` for a power.

    Attributes:
        used: The names that it reads.

    Examples:
        >>> Formula("(name + 2 * email ^ 2) / 3", ["name", "email"])({"name": 1.0, "email": 0.5})
        0.5
    """

    def __init__(self, text: str, names: Collection[str]) -> None:
        self.used: set[str] = set()
        self._names = names
        self._text = text
        if len(text) > _LONGEST:
            raise self._error(f"is over {_LONGEST:,} characters long")
        if "#" in text:  # Python would drop the rest as a comment
            raise self._error("is not a formula")
        source = _NAME.sub(lambda name: _PREFIX + name[0], " ".join(text.split())).replace("^", "**")
        try:
            self._term = self._compiled(ast.parse(source, mode="eval").body)
        except (SyntaxError, RecursionError, MemoryError, OverflowError):
            raise self._error("is not a formula") from None

    def __call__(self, scores: Scores) -> float | None:
        """Return its value, or None where it has none, as in a division by 0."""
        try:
            value = float(self._term(scores))
        except (ArithmeticError, ValueError):
            return None
        return value if math.isfinite(value) else None

    def _compiled(self, node: ast.expr) -> _Term:
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            number = float(node.value)
            return lambda scores: number
        if isinstance(node, ast.Name):
            return self._score(node.id.removeprefix(_PREFIX))
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return self._applied(_OPERATORS[type(node.op)], [node.left, node.right])
        if isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
            return self._applied(_OPERATORS[type(node.op)], [node.operand])
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.keywords:
            function = _FUNCTIONS.get(node.func.id.removeprefix(_PREFIX))
            if function and 1 <= len(node.args) <= function.most_arguments:
                return self._applied(function.call, node.args)
        raise self._error(f"may hold only numbers, the graders' keys, + - * / ^ and calls of {', '.join(_FUNCTIONS)}")

    def _score(self, name: str) -> _Term:
        if name not in self._names:
            raise self._error(f"names {name:.80}, which is not among its graders: {', '.join(self._names):.400}")
        self.used.add(name)
        return operator.itemgetter(name)

    def _applied(self, function: Callable[..., float], arguments: list[ast.expr]) -> _Term:
        terms = [self._compiled(argument) for argument in arguments]
        return lambda scores: function(*[term(scores) for term in terms])

    def _error(self, problem: str) -> InputError:
        return InputError(f"calculate_output {self._text!r:.120} {problem}")
