"""The program in which math-verify compares answers. It reads a pair a line, as JSON, and writes a verdict a line.

An answer such as `9^{9^{9^9}}` never finishes, and only a process can be ended safely from any thread. This file is run
by its path and imports nothing of truetune, so that it starts quickly.
"""

import faulthandler
import json
import logging
import sys
from dataclasses import replace
from functools import lru_cache
from typing import Any

_SMALL = 1e-3
_SIX_DIGITS = 1e-5
_ROUNDING = 1e-15


def is_equal(reference: tuple[str, bool], answer: tuple[str, bool]) -> bool | None:
    """Compare two texts, each given with whether it is bare LaTeX. None if the reference holds no expression."""
    from math_verify import verify

    wanted = _parse(*reference)
    if not wanted:
        return None
    given = _parse(*answer)
    if not verify(wanted, given, timeout_seconds=None):
        return bool(given) and (_differ_by_rounding(wanted[0], given[0]) or _differ_by_percent(wanted[0], given[0]))
    return _small_numbers_agree(wanted[0], given[0]) and _small_numbers_agree(given[0], wanted[0])


@lru_cache(1024)
def _parse(text: str, is_latex: bool) -> list[Any]:
    """Return an expression if there is one, and then its text, which is compared where LaTeX cannot be read."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    keeping_units = replace(LatexExtractionConfig().normalization_config, units=False)  # they are off already
    latex = LatexExtractionConfig(normalization_config=keeping_units)
    if is_latex:  # only as a whole: a number within it is not the answer
        return list(parse(f"\\[{text}\\]", [latex], "first_match", "first_match", None))
    return list(parse(text, [latex, ExprExtractionConfig()], parsing_timeout=None))


def _differ_by_rounding(one: Any, other: Any) -> bool:
    """math-verify compares by absolute difference, so that to it 6.02e23 is not 60.2e22."""
    from sympy import Expr, Float

    pair = (one, other)
    if not all(isinstance(each, Expr) and each.is_number for each in pair) or not any(each.has(Float) for each in pair):
        return False
    numbers = _numbers(one) + _numbers(other)
    return len(numbers) == 2 and _is_close(numbers[0], numbers[1], _ROUNDING)


def _differ_by_percent(one: Any, other: Any) -> bool:
    """Asked for a percentage, data sets leave the sign out, as they do a unit. math-verify allows that for integers.

    Up to 1, the bare number may as well be a share: 0.5 is not 0.5%.
    """
    from math_verify import verify
    from sympy import Expr, Rational, UnevaluatedExpr

    percent = UnevaluatedExpr(Rational(1, 100))
    pair = (one, other)
    if not all(isinstance(each, Expr) for each in pair) or one.has(percent) == other.has(percent):
        return False
    bare = [each.subs(percent, 1).doit() for each in pair]
    if not all(each.is_number and each.is_real and abs(each) > 1 for each in bare):
        return False
    return bool(verify(*bare, timeout_seconds=None))


def _small_numbers_agree(one: object, other: object) -> bool:
    """math-verify rounds to six decimals, so that to it all tiny numbers are equal."""
    small = [number for number in _numbers(one) if 0 < abs(number) < _SMALL]
    others = _numbers(other) if small else []
    return all(any(_is_close(number, each, _SIX_DIGITS) for each in others) for number in small)


def _is_close(one: Any, other: Any, tolerance: float) -> bool:
    return bool(abs(one - other) <= tolerance * abs(one))


def _numbers(expression: Any) -> list[Any]:
    """Return the finite values of an expression's largest constant parts, as SymPy's floats, which never underflow."""
    from sympy import Expr, MatrixBase

    if isinstance(expression, MatrixBase):
        return [number for entry in expression for number in _numbers(entry)]
    try:
        if isinstance(expression, Expr):
            expression = expression.doit()
            if expression.is_number:
                value = expression.evalf(20)
                if abs(value).is_Number and value.is_finite:
                    return [value]
                return []
    except Exception:  # SymPy raises many kinds
        return []
    return [number for part in getattr(expression, "args", ()) for number in _numbers(part)]


def main(seconds: float) -> None:
    """Answer the pairs on stdin. One that takes more than `seconds` ends the process."""
    verdicts = sys.stdout
    sys.stdout = sys.stderr  # the LaTeX parser prints
    logging.disable()
    is_equal(("\\sqrt{x}", True), ("It is 1", False))  # loading the libraries is no part of the time limit
    for line in sys.stdin:
        faulthandler.dump_traceback_later(seconds, exit=True)
        reference, answer = json.loads(line)
        verdict = is_equal(tuple(reference), tuple(answer))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(verdict), file=verdicts, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
