"""Rollouts that the user's agent plays: its limits, its result, and what becomes of one that fails."""

import asyncio
import json
import math
from collections import Counter
from numbers import Real
from pathlib import Path

from truetune.config import RunConfig
from truetune.data.rendering.turns import END_THINK, THINK
from truetune.data.schemas.messages import said
from truetune.errors import RunError
from truetune.inference.sampling import default_rows, sampling_of
from truetune.notices import notice
from truetune.rl.rewards.agent_programs import Agent, AgentFailed, Connection
from truetune.rl.rewards.task import Task
from truetune.rl.rollouts.agents.endpoint import AgentEndpoint
from truetune.rl.rollouts.agents.session import Session
from truetune.rl.rollouts.backends import Backend, Policy
from truetune.rl.rollouts.episodes import AGENT_REWARD, Episode
from truetune.rl.rollouts.live import Live, Play, Updates
from truetune.rl.rollouts.threads import RolloutLoop

_LEAST_WAIT = 0.05  # seconds between two looks at an agent's clock


class AgentPlayer:
    """Runs the agent once for each rollout, against an endpoint of that rollout's own."""

    has_several_turns = True

    def __init__(
        self, task: Task, config: RunConfig, policy: Policy, backend: Backend, updates: Updates, loop: RolloutLoop
    ) -> None:
        assert task.agent is not None
        self._agent: Agent = task.agent
        self._settings = config.rewards
        self._has_reward_funcs = bool(task.rewards.functions)
        self._backend = backend
        self._updates = updates
        self._places = asyncio.Semaphore(config.rewards.max_running_agents or default_rows(policy.world.device.type))
        self._kinds_said: set[str] = set()
        sampling = sampling_of(config.sampling, greedy=not config.trains)
        name = Path(str(config.model.name)).name
        encoder = task.sets.encoder
        self._endpoint = AgentEndpoint(encoder, policy.stop_token_ids, policy.context_length, sampling, name, loop)

    def start(self, group: list[Live]) -> list[Play]:
        return [self._play(live) for live in group]

    def check(self, episodes: list[Episode]) -> None:
        """Say each kind of failure once, and end the run if there are too many."""
        if any(AGENT_REWARD in episode.rewards for episode in episodes):
            for episode in episodes:
                episode.rewards.setdefault(AGENT_REWARD, None)
        failed = [episode for episode in episodes if episode.failure]
        if len(failed) > self._settings.max_agent_failures * len(episodes) or len(failed) == len(episodes):
            kind = Counter(map(_kind, failed)).most_common(1)[0][0]
            example = next(episode for episode in failed if _kind(episode) == kind)
            or_allow = ""
            if len(failed) < len(episodes):
                or_allow = ", or raise `max_agent_failures`"
            raise RunError(
                f"The agent failed in {len(failed):,} of {len(episodes):,} rollouts. {_described(example)}",
                remedy="Mend that. If such failures are the model's doing, have the agent catch them and return a "
                f"low reward{or_allow}.",
            )
        for episode in failed:
            if _kind(episode) not in self._kinds_said:
                self._kinds_said.add(_kind(episode))
                notice(
                    "agent_failed",
                    f"{_described(episode)} Such rollouts are not trained. agent_failures is their share, "
                    "and rollouts.jsonl has the causes of those in training.",
                )

    def close(self) -> None:
        self._endpoint.close()

    async def _play(self, live: Live) -> None:
        episode = live.episode
        episode.by_agent = True
        episode.finished = True
        episode.prompt = live.row.last_message or f"{json.dumps(live.row.columns, default=str):.2000}"
        async with self._places:
            session = Session(live, self._backend, self._updates, self._endpoint.text, self._settings.max_agent_calls)
            try:
                with self._endpoint.connected(session, self._agent.has_key) as connection:
                    result = await self._run_within_limits(live, session, connection)
                self._take_result(live, session, result)
            except AgentFailed as failure:
                episode.failure = str(failure).encode(errors="replace").decode()

    async def _run_within_limits(self, live: Live, session: Session, connection: Connection) -> object:
        seconds = self._settings.agent_timeout
        running = asyncio.create_task(self._agent.run(live.row.columns, connection))
        try:
            while not running.done() and not session.stopped.done():
                left = seconds - session.own_seconds()
                if left <= 0:
                    raise AgentFailed(f"took more than agent_timeout, {seconds:g} seconds")
                either: list[asyncio.Future[object] | asyncio.Future[None]] = [running, session.stopped]
                await asyncio.wait(either, timeout=max(left, _LEAST_WAIT), return_when=asyncio.FIRST_COMPLETED)
            if session.stopped.done():
                session.stopped.result()
            return running.result()
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    def _take_result(self, live: Live, session: Session, result: object) -> None:
        """A number is the reward. `reward_funcs` get a string, or else the model's last answer."""
        if not live.episode.calls:
            raise AgentFailed("made no call that the model answered")
        if hasattr(result, "tolist"):
            result = result.tolist()
        if isinstance(result, Real) and math.isfinite(result):
            live.own_reward = float(result)
        elif not isinstance(result, str | None):
            raise AgentFailed(f"returned {result!r:.60}, which is neither a finite number nor a string")
        elif not self._has_reward_funcs:
            raise AgentFailed(f"returned {result!r:.60}, which is no number, and the run has no reward_funcs")
        if isinstance(result, str):
            answer = {"content": result}
        else:
            answer = session.last_answer
        text = (answer.get("content") or "").encode(errors="replace").decode()
        live.episode.text = text
        live.messages = [said("assistant", text)]
        live.last_turn = text
        if answer.get("reasoning_content"):
            live.last_turn = THINK + answer["reasoning_content"] + END_THINK + text


def _kind(episode: Episode) -> str:
    """Return how a failure begins, such as "raised KeyError". What follows can differ in every rollout."""
    first, second, *_ = str(episode.failure).split()
    if first in ("returned", "printed"):
        return first
    return f"{first} {second}"


def _described(episode: Episode) -> str:
    return f"On {episode.origin}, the agent {str(episode.failure).rstrip('.')}."
