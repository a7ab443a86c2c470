"""The functions that a model can call: `tools`, and the public methods of an environment."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from truetune import console
from truetune.data.prompts import PromptRow
from truetune.data.schemas.rows import Message
from truetune.errors import InputError, RunError, first_line
from truetune.rewards.calls import TimedOut, call_all
from truetune.rewards.functions import RewardFunction
from truetune.rewards.user_code import code_digest, describe, load_callable
from truetune.settings import Settings

_NOT_TOOLS = ("reset", "get_reward")


class ToolCall(NamedTuple):
    name: str
    arguments: Any
    environment: Any


class ToolResult(NamedTuple):
    message: Message
    failed: bool


class Toolbox:
    def __init__(self, settings: Settings) -> None:
        self._seconds = settings.tool_timeout
        tools = [load_callable("tools", code) for code in settings.tools]
        factories = [load_callable("environment_factory", code) for code in settings.environment_factory]
        self._factory = factories[0] if factories else None
        self._idle: list[Any] = []
        example = self._new_environment() if factories else None
        self._idle += [example] * len(factories)
        self._kind: Any = type(example) if factories else None
        self._methods = [
            name
            for name, _ in inspect.getmembers(type(example), inspect.isfunction)
            if name not in _NOT_TOOLS and not name.startswith("_")
        ]
        self.schemas = [_schema(tool) for tool in (*tools, *(getattr(example, name) for name in self._methods))]
        names = [schema["function"]["name"] for schema in self.schemas]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"tools: two are named {twice}. Rename one.")
        self._tools = dict(zip(names, tools, strict=False))
        self.digests = {name: code_digest(tool) for name, tool in self._tools.items()}
        self.digests |= {self._kind.__name__: code_digest(self._kind)} if self._kind else {}

    @property
    def has_environments(self) -> bool:
        return self._kind is not None

    def reward_functions(self) -> list[RewardFunction]:
        """An environment with `get_reward` scores its own rollout."""
        if self._kind is None or not hasattr(self._kind, "get_reward"):
            return []
        waits = inspect.iscoroutinefunction(self._kind.get_reward)
        return [RewardFunction(self._kind.__name__, _await_own_rewards if waits else _own_rewards)]

    def reset(self, rows: Sequence[PromptRow]) -> list[tuple[Any, str]]:
        """For each row, an environment of its own, and the text that it adds to the prompt."""
        if not self.has_environments:
            return [(None, "")] * len(rows)
        environments = [self._idle.pop() if self._idle else self._new_environment() for _ in rows]
        calls = [partial(each.reset, **row.columns) for each, row in zip(environments, rows, strict=True)]
        outcomes = call_all(calls, self._seconds)
        for row, (value, error) in zip(rows, outcomes, strict=True):
            if error is not None or not isinstance(value, str | None):
                what = f"returned {value!r:.60}, not text or None," if error is None else self._why(error)
                raise RunError(f"The environment's reset {what} on {row.origin}.") from error
        return [(each, outcome.value or "") for each, outcome in zip(environments, outcomes, strict=True)]

    def release(self, environments: Sequence[Any]) -> None:
        """Environments can be costly to make, so they are reset and used again."""
        self._idle += [each for each in environments if each is not None]

    def run(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        """The model reads a failure, as it does a result."""
        results = []
        for call, (value, error) in zip(
            calls, call_all([partial(self._invoke, call) for call in calls], self._seconds), strict=True
        ):
            if isinstance(error, TimedOut):
                console.notice(f"The tool {call.name} {self._why(error)} and the model got an error in its place.")
                value = {"error": f"No result within {self._seconds:g} seconds."}
            elif error is not None:
                value = {"error": str(error)}
            results.append(ToolResult({"role": "tool", "name": call.name, "content": str(value)}, error is not None))
        return results

    def _invoke(self, call: ToolCall) -> Any:
        if call.name not in (*self._tools, *self._methods):
            raise ValueError(f"Tool {call.name} not found.")
        return (self._tools.get(call.name) or getattr(call.environment, call.name))(**call.arguments)

    def _new_environment(self) -> Any:
        assert self._factory is not None
        ((environment, error),) = call_all([self._factory], self._seconds)
        if error is not None:
            raise InputError(f"environment_factory {self._why(error)} and made no environment.") from error
        if not callable(getattr(environment, "reset", None)):
            raise InputError(f"environment_factory made a {type(environment).__name__}, which has no method reset.")
        return environment

    def _why(self, error: BaseException) -> str:
        late = isinstance(error, TimedOut)
        return f"took more than tool_timeout, {self._seconds:g} seconds," if late else f"raised {describe(error)}"


def _own_rewards(environments: list[Any]) -> list[Any]:
    return [environment.get_reward() for environment in environments]


async def _await_own_rewards(environments: list[Any]) -> list[Any]:
    return [await environment.get_reward() for environment in environments]


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return dict(get_json_schema(tool))
    except Exception as error:  # transformers has an exception for each fault
        raise InputError(
            f"tools: {getattr(tool, '__name__', tool)} needs type hints, and a docstring with an Args section, "
            f"from which the model learns to call it. {first_line(error)}"
        ) from None
