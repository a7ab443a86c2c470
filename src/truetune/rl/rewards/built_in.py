"""The built-in rewards. Each gives 1 or 0, and reads what follows a `</think>`."""

import json
import re
import threading
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any, NoReturn

from truetune.config.code import REGEX
from truetune.data.rendering.turns import END_THINK, THINK
from truetune.errors import InputError, require

_FINAL = "####"  # GSM8K's mark
_SECONDS_TO_SOLVE = 5


def built_in(name: str) -> Callable[..., list[Any]]:
    if name.startswith(REGEX):
        return _regex(name.removeprefix(REGEX))
    if name == "math":
        require("math_verify", "math", "The math reward")
        return math_answer
    return valid_json if name == "json" else exact_match


def exact_match(completions: list[str], reference: list[str | None]) -> list[float | None]:
    return [
        None if wanted is None else float(_final(_text(completion)) == _final(_text(wanted)))
        for completion, wanted in zip(completions, reference, strict=True)
    ]


def math_answer(completions: list[str], reference: list[str | None]) -> list[float | None]:
    """None where the reference holds no expression."""
    from math_verify import verify

    rewards: list[float | None] = []
    for completion, wanted in zip(completions, reference, strict=True):
        if not (gold := wanted and _gold(_final(_text(wanted)))):
            rewards.append(None)
            continue
        answer = _final(_text(completion))
        readings = map(_parse, dict.fromkeys([answer, _delimited(answer)]))
        rewards.append(float(any(verify(gold, found, timeout_seconds=_seconds()) for found in readings)))
    return rewards


def valid_json(completions: list[str]) -> list[float]:
    """An object or a list: a bare number is valid too, and would be all that a model learned."""
    return [float(_is_json(_text(completion))) for completion in completions]


def _regex(pattern: str) -> Callable[..., list[float]]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"reward_funcs: {pattern!r:.80} is not a regular expression: {error}.") from None
    if not pattern:
        raise InputError(f"reward_funcs: {REGEX} needs a pattern after it.")
    read: Callable[[str], str] = str.strip if "think>" in pattern else _text  # it checks the form of the reasoning
    return lambda completions: [float(bool(compiled.search(read(completion)))) for completion in completions]


def _text(completion: str) -> str:
    """Reasoning that never ends is no answer."""
    text = completion.rpartition(END_THINK)[2].strip()
    return "" if text.startswith(THINK) else text


def _final(text: str) -> str:
    """A line that starts with the mark and has more after it is a Markdown heading."""
    if "<answer>" in text and text.endswith("</answer>"):
        text = text.rpartition("<answer>")[2].removesuffix("</answer>").strip()
    _, mark, rest = text.rpartition(_FINAL)
    return rest.strip() if mark and "\n" not in rest.strip() else text


@lru_cache(1024)
def _gold(text: str) -> list[Any]:
    return [found for found in _parse(_delimited(text)) if not isinstance(found, str)]


def _delimited(text: str) -> str:
    """Data sets write a bare answer in LaTeX, with no delimiters, and so does a model that has learned from them."""
    if re.fullmatch(r"-?\d+(\.\d+)?e[+-]?\d\d?", text):  # as JSON writes a number; in LaTeX, e is Euler's
        return format(Decimal(text), "f")
    is_bare = "$" not in text and "\\boxed" not in text and not re.search(r"(?<![\\{a-zA-Z])[a-zA-Z]{3}", text)
    return f"${text}$" if is_bare else text


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    return list(parse(text, parsing_timeout=_seconds()))


def _seconds() -> Any:
    """math-verify's own limit works on the main thread alone."""
    return _SECONDS_TO_SOLVE if threading.current_thread() is threading.main_thread() else None


def _is_json(text: str) -> bool:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return isinstance(json.loads(text, parse_constant=refuse), dict | list)
    except (ValueError, RecursionError):
        return False
