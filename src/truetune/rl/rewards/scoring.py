"""Score answers, calling each function as TRL does."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, ValuesView
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from truetune.data.prompts import PromptRow
from truetune.data.schemas.rows import Message
from truetune.errors import InputError, RunError, TruetuneError
from truetune.notices import notice
from truetune.rl.rewards.calls import Call, TimedOut, call_all
from truetune.rl.rewards.functions import ModelReward, RewardFunction
from truetune.rl.rewards.row_rewards import RowReward, Sample
from truetune.rl.rewards.user_code import describe

if TYPE_CHECKING:  # it imports peft, which is slow
    from transformers import TrainerState

_OF_ONE_ANSWER = ("prompt", "completion", "completion_ids")
_ANSWER_LISTS = ("prompts", "completions", "completion_ids")
_ALWAYS_PASSED = (*_ANSWER_LISTS, "trainer_state", "log_extra", "log_metric")
_ROWS_NAMED = 4


class Answer(NamedTuple):
    """One completion, with all that a reward function may be given of it."""

    row: PromptRow
    prompt: str | list[Message]  # it and the completion are both strings, or both lists
    completion: str | list[Message]
    ids: list[int]
    environment: object
    last_turn: str  # with its reasoning, for the built-in rewards
    tool_calls: Sequence[Message] = ()  # of all its turns


@dataclass
class Scores:
    """What the reward functions returned and logged for some answers."""

    rewards: list[dict[str, float | None]]  # for each answer, by function
    extra: list[dict[str, object]]  # for each answer, from `log_extra`
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # from `log_metric`
    extra_counts: Counter[str] = field(default_factory=Counter)  # of each column's values

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(float(value)):
            self.metrics[str(name)].append(float(value))
        else:
            notice("metric_not_finite", f"Some values of logged/{name} are not finite. Its mean leaves them out.")

    def log_extra(self, column: str, values: Iterable[object]) -> None:
        """Give each answer a value. As in TRL, a call goes on where the last one for that column ended."""
        if not self.extra:
            return
        for value in values:
            self.extra[self.extra_counts[column] % len(self.extra)][str(column)] = _as_json(value)
            self.extra_counts[column] += 1


class Rewards:
    """A run's reward functions. `rows` are all that they will score: a column that some of them lack is None there."""

    def __init__(self, functions: list[RewardFunction], rows: Sequence[PromptRow], seconds: float) -> None:
        self.functions = functions
        self._seconds = seconds
        self._columns = sorted({name for row in rows for name in row.columns} - {*_OF_ONE_ANSWER, *_ALWAYS_PASSED})
        self._has_references = any(row.reference is not None for row in rows)

    def check_arguments(self, environments: bool) -> None:
        """Refuse a function that needs an argument which it would not get."""
        known = {*_ALWAYS_PASSED, *self._columns}
        if environments:
            known.add("environments")
        if self._has_references:
            known.add("reference")
        for function in self.functions:
            for name in function.required:
                if name not in known and not isinstance(function.function, RowReward):
                    raise self._missing_argument(function, name)

    def total(self, rewards: dict[str, float | None]) -> float | None:
        """Return an answer's weighted sum, or None if no function has scored it."""
        weighted = []
        for function in self.functions:
            reward = rewards[function.name]
            if reward is not None:
                weighted.append(reward * function.weight)
        return math.fsum(weighted) if weighted else None

    def score(self, answers: Sequence[Answer], state: "TrainerState") -> Scores:
        scores = Scores([{} for _ in answers], [{} for _ in answers])
        if not answers:
            return scores
        outcomes = call_all([self._call(each, answers, state, scores) for each in self.functions], self._seconds)
        for function, outcome in zip(self.functions, outcomes, strict=True):
            if outcome.error is not None:
                raise self._failure(function, answers, state, outcome.error) from outcome.error
            for rewards, value in zip(scores.rewards, _checked(function, answers, outcome.value), strict=True):
                rewards[function.name] = value
        for column, count in scores.extra_counts.items():
            if count % len(answers):
                notice(
                    "extra_misplaced",
                    f"log_extra did not get a value of {column} for each completion, so some may be misplaced.",
                )
        return scores

    def _missing_argument(self, function: RewardFunction, name: str) -> InputError:
        remedy = ""
        if name in _OF_ONE_ANSWER:
            problem = f"takes `{name}`, but it gets a whole batch, as in TRL, and returns a list"
        elif name == "reference":
            problem = "needs answers to compare with, which the data does not have"
            remedy = "If a column holds them, name it with `columns=answer=NAME`."
        else:
            problem = f"needs a column {name}, which the data does not have"
        offered = ", ".join([*_ANSWER_LISTS, *self._columns])
        return InputError(f"The reward function {function.name} {problem}. It can take {offered:.400}.", remedy=remedy)

    def _call(self, function: RewardFunction, answers: Sequence[Answer], state: "TrainerState", log: Scores) -> Call:
        arguments: dict[str, object] = {
            name: [deepcopy(value) for value in values]  # a function may change what it gets
            for name, values in self._lists(function, answers).items()
            if function.takes(name)
        }
        others: dict[str, object] = {"trainer_state": state, "log_extra": log.log_extra, "log_metric": log.log_metric}
        if answers[0].environment is not None:
            others["environments"] = [answer.environment for answer in answers]
        arguments |= {name: value for name, value in others.items() if function.takes(name)}
        return partial(_evaluated, function.function, arguments)

    def _lists(self, function: RewardFunction, answers: Sequence[Answer]) -> dict[str, Sequence[object]]:
        """Return the arguments that have a value for each answer."""
        if isinstance(function.function, RowReward):
            return {"samples": [Sample(answer.row, answer.last_turn, tuple(answer.tool_calls)) for answer in answers]}
        if function.is_built_in:
            return {
                "completions": [answer.last_turn for answer in answers],
                "reference": [answer.row.accepted_answers for answer in answers],
            }
        lists: dict[str, Sequence[object]] = {
            name: [answer.row.columns.get(name) for answer in answers] for name in self._columns
        }
        lists["prompts"] = [answer.prompt for answer in answers]
        lists["completions"] = [answer.completion for answer in answers]
        lists["completion_ids"] = [answer.ids for answer in answers]
        if "reference" in function.named:
            lists.setdefault("reference", [answer.row.reference for answer in answers])
        if isinstance(function.function, ModelReward):  # it reads a system message too
            lists["prompts"] = [answer.row.messages or answer.prompt for answer in answers]
        return lists

    def _failure(
        self, function: RewardFunction, answers: Sequence[Answer], state: "TrainerState", error: BaseException
    ) -> RunError:
        if isinstance(error, TimedOut):
            return _error(function, answers, f"took more than reward_timeout, {self._seconds:g} seconds,")
        if isinstance(function.function, RowReward) and isinstance(error, TruetuneError):  # its judge, and no row
            return RunError.from_notice(error.notice, f"The judge of the reward {function.name} failed: ")
        for answer in answers:  # one at a time, to find the row
            (alone,) = call_all([self._call(function, [answer], state, Scores([], []))], self._seconds)
            if type(alone.error) is type(error) and str(alone.error) == str(error):
                return _error(function, [answer], f"raised {describe(error)}", _form_hint(answer, error))
            if isinstance(alone.error, TimedOut):
                break
        return _error(function, answers, f"raised {describe(error)}")


def _as_json(value: object) -> object:
    plain = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(plain, str | int | None) or (isinstance(plain, float) and math.isfinite(plain)):
        return plain
    return str(plain)


def _evaluated(function: Callable[..., object], arguments: dict[str, object]) -> object:
    """Call a function. A generator does its work when it is read, which must be within the time limit."""
    rewards = function(**arguments)
    if isinstance(rewards, Iterator):
        return list(rewards)
    return rewards


def _form_hint(answer: Answer, error: BaseException) -> str:
    """Return a hint, where the function seems to be written for chats and got strings, or the reverse."""
    if not isinstance(error, TypeError | AttributeError):
        return ""
    if isinstance(answer.completion, str) and "string indices" in str(error):
        return " Its completions are strings, since the row's prompt is one."
    if isinstance(answer.completion, list) and "'list'" in str(error):
        return " Its completions are lists of messages, as with any chat or tools."
    return ""


def _checked(function: RewardFunction, answers: Sequence[Answer], returned: object) -> list[float | None]:
    """Return one number or None for each answer. What has no order, such as a set, is refused."""
    if hasattr(returned, "tolist"):
        returned = returned.tolist()
    if not isinstance(returned, Sequence | Iterator | ValuesView) or isinstance(returned, str | bytes | bytearray):
        raise _error(function, answers, f"returned {returned!r:.60}, not a list with a reward for each completion,")
    values = list(returned)
    if len(values) != len(answers):
        raise _error(function, answers, f"returned {len(values):,} rewards for {len(answers):,} completions")
    for answer, value in zip(answers, values, strict=True):
        if value is not None and not _is_finite(value):
            raise _error(function, [answer], f"returned {value!r:.60}, which is neither a finite number nor None,")
    return [None if value is None else float(value) for value in values]


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def _error(function: RewardFunction, answers: Sequence[Answer], what: str, hint: str = "") -> RunError:
    rows = list(dict.fromkeys(answer.row.origin for answer in answers))
    named = "; ".join(rows[:_ROWS_NAMED])
    if len(rows) > _ROWS_NAMED:
        named += f" and {len(rows) - _ROWS_NAMED:,} more"
    return RunError(f"The reward function {function.name} {what} on {named}.{hint}")
