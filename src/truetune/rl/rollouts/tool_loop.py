"""A rollout with no agent: the model answers, and goes on from its tools' results until it calls none."""

import asyncio
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future

from truetune.config import RunConfig
from truetune.inference.sampling import Completion, Prompt
from truetune.notices import notice
from truetune.rl.rewards.calls import Outcome
from truetune.rl.rewards.task import Task
from truetune.rl.rewards.tools import ToolCall, ToolResult
from truetune.rl.rollouts.backends import Backend
from truetune.rl.rollouts.episodes import Episode
from truetune.rl.rollouts.live import Live, Play, Updates
from truetune.rl.rollouts.threads import MainThread, in_new_thread
from truetune.rl.rollouts.turns import TurnReader

_SLOW_SECONDS = 1.0


class ToolLoop:
    """Plays rollouts of one turn, or with `tools` and environments. `context` is the model's number of positions."""

    def __init__(
        self, task: Task, config: RunConfig, backend: Backend, updates: Updates, main: MainThread, context: int | None
    ) -> None:
        self.has_several_turns = task.toolbox is not None
        self._task = task
        self._backend = backend
        self._updates = updates
        self._main = main
        self._context = context
        self._most_rounds = config.rewards.max_tool_calling_iterations
        self._tokenizer = task.sets.encoder.tokenizer
        self._has_tools = bool(task.toolbox and task.toolbox.schemas)
        self._turns = TurnReader(task.sets.encoder, self._has_tools)
        most_tools = config.rewards.max_running_tools
        by_staleness = most_tools is None and bool(config.value("max_staleness"))  # the main thread is training
        self._uses_threads = by_staleness or (most_tools or 1) > 1
        self._places = asyncio.Semaphore(most_tools or sys.maxsize)
        if by_staleness and task.toolbox:
            text = "With max_staleness, the sync tools of different rollouts run at the same time, in threads."
            notice("tools_in_threads", text, remedy="If they are not thread-safe, set `max_running_tools=1`.")

    def start(self, group: list[Live]) -> list[Play]:
        for live in group:
            if self._task.toolbox:
                live.environment = self._task.toolbox.take(live.row)
            if self._has_tools:
                live.episode.tool_calls = 0
        if group[0].environment is not None:
            return [self._play_in_environment(live) for live in group]
        # They have one prompt, so they are asked for together.
        prompt = self._prompt(group[0], [], len(group))
        asked = self._backend.submit(prompt, group[0].sampling)
        return [self._play(live, prompt, asked, self._updates()) for live in group]

    def check(self, episodes: list[Episode]) -> None:
        """A tool's failure is for the model to read."""

    def close(self) -> None:
        """Nothing is held."""

    def _prompt(self, live: Live, written: list[int], count: int = 1) -> Prompt:
        left = live.sampling.max_completion_length - len(written)
        return Prompt(live.row.ids + written, count, live.key, live.index, left, images=live.row.images)

    async def _play_in_environment(self, live: Live) -> None:
        assert self._task.toolbox and self._task.turns
        observation = await self._task.toolbox.reset(live.row, live.environment, self._offload)
        live.row = self._task.turns.with_observation(live.row, observation)
        prompt = self._prompt(live, [])
        await self._play(live, prompt, self._backend.submit(prompt, live.sampling), self._updates())

    async def _play(self, live: Live, prompt: Prompt, asked: Future[list[Completion]], updates: int) -> None:
        while True:
            completions = await asyncio.wrap_future(asked)
            self._add_turn(live, prompt, completions[live.index - prompt.first_index], updates)
            calls = self._tool_calls(live)
            if not calls or len(live.episode.calls) - 1 == self._most_rounds:
                return
            assert self._task.toolbox
            given = self._result_ids(live, await self._task.toolbox.run(calls, self._offload))
            if given is None:
                return
            prompt = self._prompt(live, live.episode.ids + given)
            updates = self._updates()
            asked = self._backend.submit(prompt, live.sampling)

    def _add_turn(self, live: Live, prompt: Prompt, completion: Completion, updates: int) -> None:
        episode = live.episode
        turn = self._turns.read(live.row, list(prompt.ids), completion)
        live.messages.append(turn.message)
        live.tool_calls += turn.message.get("tool_calls", ())
        live.last_turn = turn.for_built_ins
        if self._has_tools:
            episode.text = self._tokenizer.decode([*prompt.ids[len(live.row.ids) :], *completion.text_ids])
        else:
            episode.text = turn.message["content"]
        episode.add_call(prompt, completion, updates)
        episode.finished = completion.finished

    def _tool_calls(self, live: Live) -> list[ToolCall]:
        """Return those of its last turn. A turn that was cut has none."""
        if not live.episode.finished:
            return []
        functions = [call["function"] for call in live.messages[-1].get("tool_calls", ())]
        return [ToolCall(each["name"], each["arguments"], live.environment, live.row.origin) for each in functions]

    def _result_ids(self, live: Live, results: list[ToolResult]) -> list[int] | None:
        """Add the results to the rollout, and return their tokens. None if they leave no room for another turn."""
        assert self._task.turns
        episode = live.episode
        episode.tool_calls = (episode.tool_calls or 0) + len(results)
        episode.tool_failures += sum(result.failed for result in results)
        limit = live.sampling.max_completion_length
        if self._context:
            limit = min(limit, self._context - len(live.row.ids))
        messages = [result.message for result in results]
        ids = self._task.turns.result_ids(messages, room=limit - len(episode.ids))
        if ids is None:
            notice(
                "tool_result_too_long",
                "Some tool results leave no room in max_completion_length or in the model's context. "
                "Those rollouts end at the call, and count as truncated.",
                settings=["max_completion_length"],
            )
            episode.finished = False
            return None
        live.messages += messages
        return ids

    async def _offload(self, work: Callable[[], list[Outcome]]) -> list[Outcome]:
        """By default, sync tools run in turn on the main thread, as in TRL.

        Signals and sqlite3 need that. In threads, tools that share stdout or a file would get each other's results.
        """
        if self._uses_threads:
            async with self._places:
                return await in_new_thread(work)

        def timed() -> list[Outcome]:
            began = time.monotonic()
            outcomes = work()
            if time.monotonic() - began > _SLOW_SECONDS:
                notice(
                    "slow_sync_tool",
                    "Sync tools run in turn, and a slow one holds up every rollout.",
                    remedy="If your tools are thread-safe, set `max_running_tools=64`.",
                )
            return outcomes

        return await self._main.run(timed)
