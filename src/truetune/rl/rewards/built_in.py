"""The built-in rewards. Each gives 1 or 0, and reads what follows a `</think>`."""

import json
import re
from collections.abc import Callable, Sequence
from typing import NoReturn

from truetune.config.code import REGEX
from truetune.errors import InputError, require
from truetune.notices import notice
from truetune.rl.rewards.final_answer import final_math, final_text, without_reasoning
from truetune.rl.rewards.math_judge import shared_judge

Reference = str | Sequence[str] | None  # one right answer, or several of which any counts


def built_in(name: str) -> Callable[..., Sequence[float | None]]:
    """Return the built-in reward function of this name."""
    if name.startswith(REGEX):
        return _regex(name.removeprefix(REGEX))
    if name == "math":
        require("math_verify", "math", "The math reward")
        return math_answer
    if name == "json":
        return valid_json
    return exact_match


def exact_match(completions: list[str], reference: list[Reference]) -> list[float | None]:
    """Score whether each answer is exactly its reference. None where the reference is blank."""
    rewards: list[float | None] = []
    for completion, wanted in zip(completions, reference, strict=True):
        accepted = {final_text(text) for text in _accepted(wanted)} - {""}
        if accepted:
            rewards.append(float(final_text(without_reasoning(completion)) in accepted))
        else:
            rewards.append(None)
    return rewards


def math_answer(
    completions: list[str], reference: list[Reference], log_metric: Callable[[str, float], None] | None = None
) -> list[float | None]:
    """Score whether each answer has its reference's value. None where the reference holds no expression."""
    judge = shared_judge()
    rewards: list[float | None] = []
    for completion, wanted in zip(completions, reference, strict=True):
        answer = final_math(without_reasoning(completion))
        verdicts = []
        timed_out = False
        for text in _accepted(wanted):
            try:
                verdicts.append(judge.is_equal(final_math(text), answer))
            except TimeoutError:
                verdicts.append(False)  # as None, such an answer would escape its group's comparison
                timed_out = True
        rewards.append(max((float(verdict) for verdict in verdicts if verdict is not None), default=None))
        if log_metric:
            log_metric("math_timeouts", timed_out)
        if timed_out:
            notice(
                "math_timeouts",
                f"The math reward timed out on some answers, twice after {judge.seconds:g} seconds each, and gave "
                "them 0. The metric logged/math_timeouts is their share.",
            )
    return rewards


def valid_json(completions: list[str]) -> list[float]:
    """Score whether each answer is an object or a list. A bare number is JSON too, and would be all that is learned."""
    return [float(_is_json(without_reasoning(completion))) for completion in completions]


def _regex(pattern: str) -> Callable[..., list[float]]:
    if not pattern:
        raise InputError(f"reward_funcs: {REGEX} needs a pattern after it.", settings=["reward_funcs"])
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"reward_funcs: {pattern!r:.80} is not a regular expression: {error}.", settings=["reward_funcs"]
        ) from None
    checks_the_reasoning = "think>" in pattern
    read: Callable[[str], str] = str.strip if checks_the_reasoning else without_reasoning

    def matches(completions: list[str]) -> list[float]:
        return [float(bool(compiled.search(read(completion)))) for completion in completions]

    return matches


def _accepted(reference: Reference) -> list[str]:
    texts = [reference] if isinstance(reference, str) else reference or []
    return list(filter(None, map(without_reasoning, texts)))


def _is_json(text: str) -> bool:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return isinstance(json.loads(text, parse_constant=refuse), dict | list)
    except (ValueError, RecursionError):
        return False
