"""Score answers, calling each function as TRL does."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from truetune import console
from truetune.data.prompts import PromptRow
from truetune.errors import InputError, RunError
from truetune.rl.rewards.calls import Outcome, TimedOut, call_all
from truetune.rl.rewards.functions import ModelReward, RewardFunction
from truetune.rl.rewards.user_code import describe

_NOT_PASSED = ("prompt", "completion", "completion_ids")
_ALWAYS_PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_ROWS_NAMED = 4


class Answer(NamedTuple):
    row: PromptRow
    prompt: Any  # both are strings, or both are lists of messages
    completion: Any
    ids: list[int]
    environment: Any
    last_turn: str  # with its reasoning, for the built-in rewards


@dataclass
class Scores:
    rewards: list[dict[str, float | None]]  # for each answer, by function
    extra: list[dict[str, Any]]  # for each answer, from `log_extra`
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # from `log_metric`
    extra_counts: Counter[str] = field(default_factory=Counter)  # of each column's values

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value := float(value)):
            self.metrics[str(name)].append(value)
        else:
            console.notice(f"Some values of logged/{name} are not finite. Its mean leaves them out.")

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """As in TRL, a call goes on where the last one for that column ended."""
        for given in values if self.extra else ():
            value = given.tolist() if hasattr(given, "tolist") else given
            is_json = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
            self.extra[self.extra_counts[column] % len(self.extra)][str(column)] = value if is_json else str(value)
            self.extra_counts[column] += 1


class Rewards:
    def __init__(self, functions: list[RewardFunction], rows: Sequence[PromptRow], seconds: float) -> None:
        """`rows` are all that it will score. A column that some of them lack is None there."""
        self.functions, self._seconds = functions, seconds
        self._columns = sorted({name for row in rows for name in row.columns} - {*_NOT_PASSED, *_ALWAYS_PASSED})
        self._has_references = any(row.reference is not None for row in rows)

    def check_arguments(self, environments: bool) -> None:
        known = {
            *_ALWAYS_PASSED,
            *self._columns,
            *["environments"] * environments,
            *["reference"] * self._has_references,
        }
        for function in self.functions:
            for name in (name for name in function.required if name not in known):
                wanted = "answers to compare with" if name == "reference" else f"a column {name}"
                fault = f"needs {wanted}, which the data does not have"
                if name in _NOT_PASSED:
                    fault = f"takes `{name}`, but it gets a whole batch, as in TRL, and returns a list"
                raise InputError(
                    f"The reward function {function.name} {fault}. "
                    f"It can take {', '.join([*_ALWAYS_PASSED[:3], *self._columns]):.400}."
                )

    def total(self, rewards: dict[str, float | None]) -> float | None:
        """None if no function has scored the answer."""
        given = [value * each.weight for each in self.functions if (value := rewards[each.name]) is not None]
        return math.fsum(given) if given else None

    def score(self, answers: Sequence[Answer], state: Any) -> Scores:
        scores = Scores([{} for _ in answers], [{} for _ in answers])
        if not answers:
            return scores
        outcomes = call_all([self._call(each, answers, state, scores) for each in self.functions], self._seconds)
        for function, outcome in zip(self.functions, outcomes, strict=True):
            if outcome.error is not None:
                raise self._failure(function, answers, state, outcome.error) from outcome.error
            for rewards, value in zip(scores.rewards, _checked(function, answers, outcome), strict=True):
                rewards[function.name] = value
        for column in (column for column, count in scores.extra_counts.items() if count % len(answers)):
            console.notice(f"log_extra did not get a value of {column} for each completion, so some may be misplaced.")
        return scores

    def _call(self, function: RewardFunction, answers: Sequence[Answer], state: Any, log: Scores) -> Callable[[], Any]:
        lists = {name: [answer.row.columns.get(name) for answer in answers] for name in self._columns}
        lists["prompts"], lists["completions"], lists["completion_ids"], environments = map(
            list, zip(*(answer[1:5] for answer in answers), strict=True)
        )
        if function.is_built_in:
            lists["completions"] = [answer.last_turn for answer in answers]
        if "reference" in function.named and (function.is_built_in or "reference" not in lists):
            lists["reference"] = [answer.row.reference for answer in answers]
        if isinstance(function.function, ModelReward):  # it reads a system message too
            lists["prompts"] = [answer.row.messages or answer.prompt for answer in answers]
        arguments: dict[str, Any] = {
            name: [deepcopy(value) for value in values]  # a function may change what it gets
            for name, values in lists.items()
            if function.takes_any or name in function.named
        }
        others = {"trainer_state": state, "log_extra": log.log_extra, "log_metric": log.log_metric}
        others |= {"environments": environments} if environments[0] is not None else {}
        arguments |= {name: value for name, value in others.items() if function.takes_any or name in function.named}
        return partial(_evaluated, function.function, arguments)

    def _failure(
        self, function: RewardFunction, answers: Sequence[Answer], state: Any, error: BaseException
    ) -> RunError:
        if isinstance(error, TimedOut):
            return _error(function, answers, f"took more than reward_timeout, {self._seconds:g} seconds,")
        for answer in answers:  # one at a time, to find the row
            (alone,) = call_all([self._call(function, [answer], state, Scores([], []))], self._seconds)
            if type(alone.error) is type(error) and str(alone.error) == str(error):
                return _error(function, [answer], f"raised {describe(error)}", _other_form(answer, error))
            if isinstance(alone.error, TimedOut):
                break
        return _error(function, answers, f"raised {describe(error)}")


def _evaluated(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """A generator does its work when it is read, which must be within the time limit."""
    rewards = function(**arguments)
    return list(rewards) if isinstance(rewards, Iterator) else rewards


def _other_form(answer: Answer, error: BaseException) -> str:
    """A hint, where the function seems to be written for chats and got strings, or the reverse."""
    words = str(error) if isinstance(error, TypeError | AttributeError) else ""
    if isinstance(answer.completion, str):
        return " Its completions are strings, since the row's prompt is one." * ("string indices" in words)
    return " Its completions are lists of messages, as with any chat or tools." * ("'list'" in words)


def _checked(function: RewardFunction, answers: Sequence[Answer], outcome: Outcome) -> list[float | None]:
    values = outcome.value.tolist() if hasattr(outcome.value, "tolist") else outcome.value
    if not isinstance(values, Iterable) or isinstance(values, str | dict):
        raise _error(function, answers, f"returned {values!r:.60}, not a list with a reward for each completion,")
    if len(values := list(values)) != len(answers):
        raise _error(function, answers, f"returned {len(values):,} rewards for {len(answers):,} completions")
    for answer, value in zip(answers, values, strict=True):
        if value is not None and not _is_finite(value):
            raise _error(function, [answer], f"returned {value!r:.60}, which is neither a finite number nor None,")
    return [None if value is None else float(value) for value in values]


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _error(function: RewardFunction, answers: Sequence[Answer], what: str, hint: str = "") -> RunError:
    rows = list(dict.fromkeys(answer.row.origin for answer in answers))
    more = f" and {len(rows) - _ROWS_NAMED:,} more" if len(rows) > _ROWS_NAMED else ""
    return RunError(f"The reward function {function.name} {what} on {'; '.join(rows[:_ROWS_NAMED])}{more}.{hint}")
