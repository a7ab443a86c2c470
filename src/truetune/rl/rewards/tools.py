"""The functions that a model can call: `tools`, and the public methods of an environment."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from truetune.code_digest import code_digest
from truetune.config import RewardSettings
from truetune.config.code import Code
from truetune.data.prompts import PromptRow
from truetune.data.schemas.rows import Message
from truetune.errors import InputError, RunError, first_line
from truetune.notices import notice
from truetune.rl.rewards.calls import Offload, Outcome, TimedOut, await_all, call_all
from truetune.rl.rewards.functions import RewardFunction
from truetune.rl.rewards.user_code import describe, load_callable, load_named

MOST_RESULT_CHARACTERS = 1_000_000
_NOT_TOOLS = ("reset", "get_reward")
_ROUTE = "environment"  # the column that chooses among several factories

Environment = Any  # an object of the user's, with `reset`
Factory = Callable[[], Environment]
Schemas = list[dict[str, Any]]


class ToolCall(NamedTuple):
    """A call that a rollout makes."""

    name: str
    arguments: dict[str, object]
    environment: Environment
    origin: str  # of its row


class ToolResult(NamedTuple):
    """The message that answers a call."""

    message: Message
    failed: bool


class _Pool(NamedTuple):
    """One factory's environments. They can be costly to make, so they are reset and used again."""

    factory: Factory
    kind: type
    schemas: Schemas
    idle: list[Environment]


class Toolbox:
    """Holds a run's tools and environments, and runs their calls."""

    def __init__(self, settings: RewardSettings) -> None:
        self._seconds = settings.tool_timeout
        tools = [load_callable("tools", code) for code in settings.tools]
        self._shared = _schemas(tools)
        self._tools = dict(zip(_names(self._shared), tools, strict=True))
        self._pools: dict[str | None, _Pool] = {}  # None: one factory serves all rows
        for code in settings.environment_factory:
            for name, factory in _factories(code).items():
                example = self._new_environment(factory)
                schemas = _schemas([*tools, *(getattr(example, method) for method in _methods(example))])
                self._pools[name] = _Pool(factory, type(example), schemas, [example])
        self._kinds = list(dict.fromkeys(pool.kind for pool in self._pools.values()))
        every = [*self._shared, *(schema for pool in self._pools.values() for schema in pool.schemas)]
        self.schemas = list(dict(zip(_names(every), every, strict=True)).values())  # of all the environments
        self.digests = {name: code_digest(tool) for name, tool in self._tools.items()}
        self.digests |= {kind.__name__: code_digest(kind) for kind in self._kinds}

    @property
    def names(self) -> list[str]:
        return _names(self.schemas)

    def schemas_for(self, row: PromptRow) -> Schemas:
        if self._pools:
            return self._pool(row).schemas
        return self._shared

    def reward_functions(self) -> list[RewardFunction]:
        """Return a function for each environment with `get_reward`. It scores its own rollouts, and no others."""
        functions = []
        for kind in self._kinds:
            if not hasattr(kind, "get_reward"):
                continue
            score = _await_own_rewards if inspect.iscoroutinefunction(kind.get_reward) else _own_rewards
            only = kind if len(self._kinds) > 1 else None
            functions.append(RewardFunction(kind.__name__, partial(score, only)))
        return functions

    def take(self, row: PromptRow) -> Environment:
        """Return an environment that is the rollout's own until it is released, or None if the run has none."""
        if not self._pools:
            return None
        pool = self._pool(row)
        if pool.idle:
            return pool.idle.pop()
        return self._new_environment(pool.factory)

    async def reset(self, row: PromptRow, environment: Environment, offload: Offload) -> str:
        """Return the text that the environment adds to the prompt."""
        if not self._pools:
            return ""
        columns = deepcopy(row.columns)  # a group's rollouts share the row
        if None not in self._pools:
            columns.pop(_ROUTE, None)
        (outcome,) = await await_all([partial(environment.reset, **columns)], self._seconds, offload)
        return self._observation(row, outcome)

    def release(self, row: PromptRow, environment: Environment) -> None:
        if self._pools:
            self._pool(row).idle.append(environment)

    async def run(self, calls: Sequence[ToolCall], offload: Offload) -> list[ToolResult]:
        """Make the calls. The model reads a failure, as it does a result."""
        outcomes = await await_all([partial(self._invoke, call) for call in calls], self._seconds, offload)
        return [self._result(call, outcome) for call, outcome in zip(calls, outcomes, strict=True)]

    def _observation(self, row: PromptRow, outcome: Outcome) -> str:
        if outcome.error is not None:
            raise RunError(f"The environment's reset {self._why(outcome.error)} on {row.origin}.") from outcome.error
        if outcome.value is None:
            return ""
        if _is_parts(outcome.value):
            text = _joined(outcome.value)
        else:
            text = outcome.value
        if not isinstance(text, str):
            raise RunError(
                f"The environment's reset returned {outcome.value!r:.60}, not text or None, on {row.origin}."
            )
        return text

    def _result(self, call: ToolCall, outcome: Outcome) -> ToolResult:
        text = outcome.value
        if isinstance(outcome.error, TimedOut):
            notice(
                "tool_timed_out",
                f"The tool {call.name} {self._why(outcome.error)} and the model got an error in its place.",
                settings=["tool_timeout"],
            )
            text = str({"error": f"No result within {self._seconds:g} seconds."})
        elif outcome.error is not None:
            text = str({"error": str(outcome.error)})
        if text is None:
            raise RunError(f"The tool {call.name} returned an image on {call.origin}, and a result must be text.")
        if len(text) > MOST_RESULT_CHARACTERS:
            notice("tool_result_cut", f"Some results of {call.name} are cut at {MOST_RESULT_CHARACTERS:,} characters.")
        message = {"role": "tool", "name": call.name, "content": text[:MOST_RESULT_CHARACTERS]}
        return ToolResult(message, failed=outcome.error is not None)

    def _pool(self, row: PromptRow) -> _Pool:
        if None in self._pools:
            return self._pools[None]
        route = row.columns.get(_ROUTE)
        if str(route) not in self._pools:
            known = ", ".join(map(str, self._pools))
            raise InputError(
                f"{row.origin}: its `{_ROUTE}` is {route!r:.60}, and environment_factory has {known}.",
                settings=["environment_factory"],
            )
        return self._pools[str(route)]

    def _invoke(self, call: ToolCall) -> str | Awaitable[str | None] | None:
        if call.name in self._tools:
            tool = self._tools[call.name]
        elif call.name in _methods(call.environment):
            tool = getattr(call.environment, call.name)
        else:
            raise ValueError(f"Tool {call.name} not found.")
        value = tool(**call.arguments)
        if inspect.isawaitable(value):
            return _awaited_text(value)
        return _result_text(value)

    def _new_environment(self, factory: Factory) -> Environment:
        ((environment, error),) = call_all([factory], self._seconds)
        if error is not None:
            raise InputError(
                f"environment_factory {self._why(error)} and made no environment.", settings=["environment_factory"]
            ) from error
        if not callable(getattr(environment, "reset", None)):
            raise InputError(
                f"environment_factory made a {type(environment).__name__}, which has no method reset.",
                settings=["environment_factory"],
            )
        return environment

    def _why(self, error: BaseException) -> str:
        if isinstance(error, TimedOut):
            return f"took more than tool_timeout, {self._seconds:g} seconds,"
        return f"raised {describe(error)}"


def _result_text(value: Any) -> str | None:
    """Return a result's text, or None for an image. A long one is cut at once, since a batch holds hundreds."""
    text = _joined(value) if _is_parts(value) else str(value)
    return text and text[: MOST_RESULT_CHARACTERS + 1]


async def _awaited_text(value: Awaitable[object]) -> str | None:
    return _result_text(await value)


def _factories(code: Code) -> dict[str | None, Factory]:
    named = load_named("environment_factory", code)
    if callable(named):
        return {None: named}
    if not isinstance(named, Mapping) or not named or not all(map(callable, named.values())):
        raise InputError(
            f"environment_factory: {code.name} is neither a callable nor a mapping of names to callables.",
            settings=["environment_factory"],
        )
    return {str(name): factory for name, factory in named.items()}


def _methods(environment: Environment) -> list[str]:
    """Return the names of its tools. They are listed on the class, since an object would evaluate its properties."""
    members = inspect.getmembers(type(environment), inspect.isfunction)
    return [name for name, _ in members if name not in _NOT_TOOLS and not name.startswith("_")]


def _own_rewards(only: type | None, environments: list[Environment]) -> list[object]:
    return [each.get_reward() if only in (None, type(each)) else None for each in environments]


async def _await_own_rewards(only: type | None, environments: list[Environment]) -> list[object]:
    return [await each.get_reward() if only in (None, type(each)) else None for each in environments]


def _is_parts(value: object) -> bool:
    """Return whether it is a message's list of parts, which TRL takes from a tool and from `reset`."""
    return isinstance(value, list) and bool(value) and all(map(_is_part, value))


def _is_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "image") and part.keys() == {"type", part["type"]}


def _joined(parts: list[dict[str, object]]) -> str | None:
    """Return the parts' text, or None if one is an image."""
    if not all("text" in part for part in parts):
        return None
    return "".join(str(part["text"]) for part in parts)


def _names(schemas: Schemas) -> list[str]:
    return [schema["function"]["name"] for schema in schemas]


def _schemas(tools: list[Callable[..., object]]) -> Schemas:
    schemas = [_schema(tool) for tool in tools]
    names = _names(schemas)
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"tools: two are named {name}. Rename one.")
    return schemas


def _schema(tool: Callable[..., object]) -> dict[str, Any]:
    try:
        return dict(get_json_schema(tool))
    except Exception as error:  # transformers has an exception for each kind of mistake
        raise InputError(
            f"tools: {getattr(tool, '__name__', tool)} needs type hints, and a docstring with an Args section, "
            f"from which the model learns to call it. {first_line(error)}"
        ) from None
