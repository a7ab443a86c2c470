"""The user's agent, a function or a command, and how one run of it is started and stopped."""

import asyncio
import ctypes
import hashlib
import inspect
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Awaitable
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import psutil

from truetune.code_digest import code_digest
from truetune.compat import noting_processes
from truetune.config import RewardSettings
from truetune.config.code import Code, scripts_of
from truetune.errors import InputError, first_line, require
from truetune.rl.rewards.calls import Outcome, TimedOut, replace_loop_if_blocked, start_awaiting, start_calling
from truetune.rl.rewards.user_code import describe, load_callable

_ARGUMENTS = ("row", "base_url", "api_key", "model")
_KEPT_BYTES = 4 << 20  # of the end of a command's output
_LARGEST_SCRIPT = 1 << 20
_SECONDS_TO_DRAIN = 5
_NO_TRACES = "OPENAI_AGENTS_DISABLE_TRACING"


class AgentFailed(Exception):
    """One run of an agent went wrong. The text goes on from "The agent", as in "raised KeyError"."""


class Connection(NamedTuple):
    """Where one rollout reaches the model."""

    base_url: str
    api_key: str
    model: str


class Agent(Protocol):
    """A program that does one row's task."""

    name: str
    digest: str  # of its code
    has_key: bool  # it is given the rollout's key, and so must send it

    async def run(self, row: dict[str, Any], connection: Connection) -> object:
        """Return its result, or raise `AgentFailed`. Cancelling this stops it, with the processes that it started."""


def load_agent(settings: RewardSettings) -> Agent | None:
    """Return the agent that the settings name, if any."""
    if settings.has_agent:
        for module in ("starlette", "uvicorn"):
            require(module, "serve", "An agent's endpoint")
        _stop_traces()
    if settings.agent:
        return FunctionAgent(settings.agent[0])
    if settings.agent_command:
        return CommandAgent(settings.agent_command)
    return None


def _stop_traces() -> None:
    """The OpenAI Agents SDK would send each rollout to OpenAI. The user's own value of its variable stands."""
    is_off = os.environ.setdefault(_NO_TRACES, "1").lower() in ("1", "true")
    tracing = sys.modules.get("agents.tracing")
    if is_off and tracing and hasattr(tracing, "set_tracing_disabled"):  # it reads the variable only once
        tracing.set_tracing_disabled(True)


class FunctionAgent:
    """Runs in the training process: a sync function in a thread of its own, async ones on one event loop."""

    def __init__(self, code: Code) -> None:
        self.name = code.name.rpartition(":")[2]
        self._function = load_callable("agent", code)
        self.digest = code_digest(self._function)
        self._takes = self._arguments_taken()
        self.has_key = "api_key" in self._takes

    async def run(self, row: dict[str, Any], connection: Connection) -> object:
        offered = {"row": deepcopy(row), **connection._asdict()}
        children: list[subprocess.Popen[Any]] = []

        def call() -> object:
            with noting_processes(children):
                return self._function(**{name: offered[name] for name in self._takes})

        async def awaited(result: Awaitable[object]) -> object:
            with noting_processes(children):
                return await result

        thread, returned = start_calling(call)
        outcome = Outcome(error=TimedOut())
        try:
            begun = await asyncio.wrap_future(returned)
            if inspect.isawaitable(begun.value):
                outcome = await asyncio.wrap_future(start_awaiting(awaited(begun.value)))
            else:
                outcome = begun
        except asyncio.CancelledError:
            if returned.running():
                _interrupt(thread)
            else:
                start_calling(replace_loop_if_blocked)
            raise
        finally:
            if outcome.error is not None:
                for child in children:
                    if child.poll() is None:
                        _kill_with_children(child.pid)
        if outcome.error is not None:
            raise AgentFailed(f"raised {describe(outcome.error)}")
        return outcome.value

    def _arguments_taken(self) -> list[str]:
        parameters = inspect.signature(self._function).parameters.values()
        takes = []
        for each in parameters:
            if each.kind is each.VAR_KEYWORD:
                return list(_ARGUMENTS)
            if each.name in _ARGUMENTS and each.kind is not each.POSITIONAL_ONLY:
                takes.append(each.name)
            elif each.default is each.empty and each.kind is not each.VAR_POSITIONAL:
                text = f"agent: {self.name} needs `{each.name}`, and can be given {', '.join(_ARGUMENTS)}, by name."
                raise InputError(text, settings=["agent"])
        if "base_url" not in takes:
            raise InputError(
                f"agent: {self.name} takes no base_url, so it could not call the model that is training.",
                settings=["agent"],
                remedy="Add that argument. A program that reads OPENAI_BASE_URL can run as `agent_command`.",
            )
        return takes


def _interrupt(thread: threading.Thread) -> None:
    """Raise in a thread as soon as it runs Python again. Nothing can end one within a call of C."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimedOut))


class CommandAgent:
    """Runs as a process, with no shell. Whatever it leaves running is ended with it."""

    has_key = True

    def __init__(self, command: str) -> None:
        self.name = command
        self._words = shlex.split(command)
        if not shutil.which(self._words[0]):
            raise InputError(
                f"agent_command: {self._words[0]} is not a program that can be run. The command has no shell.",
                settings=["agent_command"],
            )
        scripts = map(Path, scripts_of(self._words))
        sources = [script.read_bytes() for script in scripts if script.stat().st_size <= _LARGEST_SCRIPT]
        self.digest = hashlib.sha256(b"".join(each for each in sources if b"\0" not in each)).hexdigest()[:16]

    async def run(self, row: dict[str, Any], connection: Connection) -> object:
        environment = {
            **os.environ,
            "OPENAI_BASE_URL": connection.base_url,
            "OPENAI_API_BASE": connection.base_url,  # the name that LangChain and LiteLLM read
            "OPENAI_API_KEY": connection.api_key,
        }
        try:
            process, output = await asyncio.get_running_loop().subprocess_exec(
                _Output, *self._words, env=environment, start_new_session=True
            )
        except OSError as error:
            raise AgentFailed(f"could not start: {first_line(error)}") from None
        try:
            try:
                stdin = cast(asyncio.WriteTransport, process.get_pipe_transport(0))
                stdin.write(json.dumps(row, default=str).encode() + b"\n")
                stdin.write_eof()
                await output.exited.wait()
            finally:
                _kill_with_children(process.get_pid())
                with suppress(TimeoutError):
                    await asyncio.wait_for(output.closed.wait(), _SECONDS_TO_DRAIN)
        finally:
            process.close()
        return _result(process.get_returncode(), output)


class _Output(asyncio.SubprocessProtocol):
    """The end of what a process prints. It has exited before its pipes close, if a child holds them."""

    def __init__(self) -> None:
        self.exited = asyncio.Event()
        self.closed = asyncio.Event()
        self._printed = {1: bytearray(), 2: bytearray()}

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._printed[fd] += data
        del self._printed[fd][:-_KEPT_BYTES]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def last_line(self, fd: int) -> str:
        return self._printed[fd].rstrip().rpartition(b"\n")[2].decode(errors="replace")


def _result(status: int | None, output: _Output) -> object:
    if status:
        if status > 0:
            how = f"exited with status {status}"
        else:
            how = f"was ended by signal {-status}"
        raise AgentFailed(f"{how}: {output.last_line(2) or 'it gave no reason on stderr':.300}")
    line = output.last_line(1)
    if not line:
        return None
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        raise AgentFailed(f"printed {line!r:.100} as its last line, which is not JSON") from None


def _kill_with_children(pid: int) -> None:
    """End a process that was started here, its descendants, and the group that it leads, which holds its orphans."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                each.kill()
    if os.name == "posix":
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
