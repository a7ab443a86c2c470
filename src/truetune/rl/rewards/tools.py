"""The functions that a model can call: `tools`, and the public methods of an environment."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from truetune import console
from truetune.code_digest import code_digest
from truetune.config import Settings
from truetune.config.code import Code
from truetune.data.prompts import PromptRow
from truetune.data.schemas.rows import Message
from truetune.errors import InputError, RunError, first_line
from truetune.rl.rewards.calls import TimedOut, call_all
from truetune.rl.rewards.functions import RewardFunction
from truetune.rl.rewards.user_code import describe, load_callable, load_named

_NOT_TOOLS = ("reset", "get_reward")
_ROUTE = "environment"  # the column that chooses among several factories
Schemas = list[dict[str, Any]]


class ToolCall(NamedTuple):
    name: str
    arguments: Any
    environment: Any
    origin: str  # of its row


class ToolResult(NamedTuple):
    message: Message
    failed: bool


class _Pool(NamedTuple):
    """One factory's environments. They can be costly to make, so they are reset and used again."""

    factory: Callable[[], Any]
    kind: Any
    schemas: Schemas
    idle: list[Any]


class Toolbox:
    def __init__(self, settings: Settings) -> None:
        self._seconds = settings.tool_timeout
        tools = [load_callable("tools", code) for code in settings.tools]
        self._shared = _schemas(tools)
        self._tools = dict(zip(_names(self._shared), tools, strict=True))
        self._pools: dict[str | None, _Pool] = {}  # None: one factory serves all rows
        for name, factory in (each for code in settings.environment_factory for each in _factories(code).items()):
            example = self._new_environment(factory)
            schemas = _schemas([*tools, *(getattr(example, method) for method in _methods(example))])
            self._pools[name] = _Pool(factory, type(example), schemas, [example])
        self._kinds = list(dict.fromkeys(pool.kind for pool in self._pools.values()))
        every = [*self._shared, *(schema for pool in self._pools.values() for schema in pool.schemas)]
        self.schemas = list(dict(zip(_names(every), every, strict=True)).values())  # of all the environments
        self.digests = {name: code_digest(tool) for name, tool in self._tools.items()}
        self.digests |= {kind.__name__: code_digest(kind) for kind in self._kinds}

    def schemas_for(self, row: PromptRow) -> Schemas:
        return self._pool(row).schemas if self._pools else self._shared

    def reward_functions(self) -> list[RewardFunction]:
        """An environment with `get_reward` scores its own rollouts, and no others."""
        functions = []
        for kind in (kind for kind in self._kinds if hasattr(kind, "get_reward")):
            score = _await_own_rewards if inspect.iscoroutinefunction(kind.get_reward) else _own_rewards
            only = kind if len(self._kinds) > 1 else None
            functions.append(RewardFunction(kind.__name__, partial(score, only)))
        return functions

    def reset(self, rows: Sequence[PromptRow]) -> list[tuple[Any, str]]:
        """For each row, an environment of its own, and the text that it adds to the prompt."""
        if not self._pools:
            return [(None, "")] * len(rows)
        environments, calls, texts = [], [], []
        for row, pool in zip(rows, map(self._pool, rows), strict=True):
            environments.append(pool.idle.pop() if pool.idle else self._new_environment(pool.factory))
            columns = {name: cell for name, cell in row.columns.items() if name != _ROUTE or None in self._pools}
            calls.append(partial(environments[-1].reset, **deepcopy(columns)))  # a group's rollouts share the row
        for row, (value, error) in zip(rows, call_all(calls, self._seconds), strict=True):
            text = _joined(value) if _is_parts(value) else "" if value is None else value
            if error is not None or not isinstance(text, str):
                what = f"returned {value!r:.60}, not text or None," if error is None else self._why(error)
                raise RunError(f"The environment's reset {what} on {row.origin}.") from error
            texts.append(text)
        return list(zip(environments, texts, strict=True))

    def release(self, row: PromptRow, environment: Any) -> None:
        if self._pools:
            self._pool(row).idle.append(environment)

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
            if (text := _joined(value) if _is_parts(value) else str(value)) is None:
                raise RunError(f"The tool {call.name} returned an image on {call.origin}, and a result must be text.")
            results.append(ToolResult({"role": "tool", "name": call.name, "content": text}, error is not None))
        return results

    def _pool(self, row: PromptRow) -> _Pool:
        name = None if None in self._pools else str(row.columns.get(_ROUTE))
        if name not in self._pools:
            raise InputError(
                f"{row.origin}: its `{_ROUTE}` is {row.columns.get(_ROUTE)!r:.60}, and environment_factory has "
                f"{', '.join(map(str, self._pools))}."
            )
        return self._pools[name]

    def _invoke(self, call: ToolCall) -> Any:
        if call.name not in (*self._tools, *_methods(call.environment)):
            raise ValueError(f"Tool {call.name} not found.")
        return (self._tools.get(call.name) or getattr(call.environment, call.name))(**call.arguments)

    def _new_environment(self, factory: Callable[[], Any]) -> Any:
        ((environment, error),) = call_all([factory], self._seconds)
        if error is not None:
            raise InputError(f"environment_factory {self._why(error)} and made no environment.") from error
        if not callable(getattr(environment, "reset", None)):
            raise InputError(f"environment_factory made a {type(environment).__name__}, which has no method reset.")
        return environment

    def _why(self, error: BaseException) -> str:
        late = isinstance(error, TimedOut)
        return f"took more than tool_timeout, {self._seconds:g} seconds," if late else f"raised {describe(error)}"


def _factories(code: Code) -> dict[str | None, Callable[[], Any]]:
    named = load_named("environment_factory", code)
    if callable(named):
        return {None: named}
    if not isinstance(named, Mapping) or not named or not all(map(callable, named.values())):
        raise InputError(f"environment_factory: {code.name} is neither a callable nor a mapping of names to callables.")
    return {str(name): factory for name, factory in named.items()}


def _methods(environment: Any) -> list[str]:
    """Listed on the class, since an object would evaluate its properties."""
    members = inspect.getmembers(type(environment), inspect.isfunction)
    return [name for name, _ in members if name not in _NOT_TOOLS and not name.startswith("_")]


def _own_rewards(only: type | None, environments: list[Any]) -> list[Any]:
    return [each.get_reward() if only in (None, type(each)) else None for each in environments]


async def _await_own_rewards(only: type | None, environments: list[Any]) -> list[Any]:
    return [await each.get_reward() if only in (None, type(each)) else None for each in environments]


def _is_parts(value: Any) -> bool:
    """Content in the form of a message's parts, which TRL takes from a tool and from `reset`."""
    return isinstance(value, list) and bool(value) and all(map(_is_part, value))


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "image") and part.keys() == {"type", part["type"]}


def _joined(parts: list[dict[str, Any]]) -> str | None:
    """None if one is an image."""
    return "".join(str(part["text"]) for part in parts) if all("text" in part for part in parts) else None


def _names(schemas: Schemas) -> list[str]:
    return [schema["function"]["name"] for schema in schemas]


def _schemas(tools: list[Callable[..., Any]]) -> Schemas:
    names = _names(schemas := [_schema(tool) for tool in tools])
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"tools: two are named {twice}. Rename one.")
    return schemas


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return dict(get_json_schema(tool))
    except Exception as error:  # transformers has an exception for each fault
        raise InputError(
            f"tools: {getattr(tool, '__name__', tool)} needs type hints, and a docstring with an Args section, "
            f"from which the model learns to call it. {first_line(error)}"
        ) from None
