"""From prompts to scored rollouts. Each rank runs the tools, agents and rewards of its share.

Every rollout is a coroutine that calls the model when it is ready to, so none waits for another's tools.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch
import transformers  # its TrainerState imports peft, which only some runs need

from truetune.config import RunConfig
from truetune.data.order import StepPlan
from truetune.data.prompt_sets import PromptTree
from truetune.data.prompts import PromptRow
from truetune.data.schemas.rows import Message
from truetune.errors import TruetuneError
from truetune.inference.sampling import Key, Sampling
from truetune.rl.rewards.scoring import Answer
from truetune.rl.rewards.task import Task
from truetune.rl.rollouts.backends import Backend, Policy
from truetune.rl.rollouts.episodes import AGENT_REWARD, Episode, Group, Scored, episodes_of
from truetune.rl.rollouts.live import Live, Play, Player
from truetune.rl.rollouts.threads import MainThread, RolloutLoop
from truetune.rl.rollouts.tool_loop import ToolLoop

_IDLE_SECONDS = 0.004  # between two looks for work
_CONTEXTS_A_ROLLOUT = 2  # that keep their keys and values


class Started(NamedTuple):
    """This rank's rollouts of one batch, which are running."""

    own: list[Live]
    ended: Future[None]


class EpisodeRunner:
    """Runs batches of rollouts, and scores them. Several batches can be under way at once.

    Attributes:
        waited_seconds: How long `finish` has waited for rollouts, in all.
    """

    def __init__(self, policy: Policy, backend: Backend, task: Task, config: RunConfig, plan: StepPlan) -> None:
        self.policy = policy
        self.backend = backend
        self.task = task
        self.config = config
        self.plan = plan
        self.tokenizer = task.sets.encoder.tokenizer
        self.waited_seconds = 0.0
        self._world = policy.world
        self._updates = 0  # of the weights that the backend has
        self._unfinished = 0  # rollouts, of all batches
        self._main = MainThread()
        self._loop = RolloutLoop()
        self._player = self._new_player()

    def start(self, prompts: Sequence[PromptTree], count: int, sampling: Sampling, step: int) -> Started:
        """Start `count` rollouts of each prompt, from the newest weights. Every rank gives the same prompts."""
        self.backend.sync()
        self._updates = self.policy.steps
        own: list[Live] = []
        plays: list[Play] = []
        seen = Counter[int]()  # a blend can give a row twice
        for place, tree in enumerate(prompts):
            row = tree.row
            indices = range(seen[row.number] * count, (seen[row.number] + 1) * count)
            seen[row.number] += 1
            if place % self._world.size == self._world.rank:
                key = Key(self.config.training.seed, step, row.number)
                group = [Live(Episode(row.number, row.origin), row, place, key, index, sampling) for index in indices]
                own += group
                plays += self._player.start(group)
        self._unfinished += len(own)
        return Started(own, self._loop.start(_play_all(plays)))

    def finish(self, started: Started) -> Scored:
        """Wait for a batch's rollouts to end, and score them. The result is the same on every rank."""
        began = time.perf_counter()
        errors = self._world.gather(self._wait_for(started))
        self.waited_seconds += time.perf_counter() - began
        self._unfinished -= len(started.own)
        for error in errors:
            if error:
                raise error
        scored = self._gathered(started.own, self._score(started.own))
        self._player.check(episodes_of(scored.groups))
        return scored

    def close(self) -> None:
        """Stop all rollouts."""
        self._player.close()
        self._loop.close()
        self.backend.close()

    def _new_player(self) -> Player:
        def updates() -> int:
            return self._updates

        if not self.task.agent:
            return ToolLoop(self.task, self.config, self.backend, updates, self._main, self.policy.context_length)
        from truetune.rl.rollouts.agents.player import AgentPlayer  # it needs the extra `serve`

        return AgentPlayer(self.task, self.config, self.policy, self.backend, updates, self._loop)

    def _wait_for(self, started: Started) -> TruetuneError | None:
        """Sample for all batches until this one has ended. An error is returned, since every rank must hear of it."""
        remembered = 0
        if self._player.has_several_turns:
            remembered = _CONTEXTS_A_ROLLOUT * self._unfinished
        with self.backend.running(remembered) as advance:
            try:
                while not started.ended.done():
                    patience = 0 if advance() else _IDLE_SECONDS
                    with torch.autocast(self._world.device.type, enabled=False), torch.enable_grad():  # as tools expect
                        self._main.do_waiting(patience)
                started.ended.result()
            except TruetuneError as error:
                return error
        return None

    def _score(self, own: list[Live]) -> dict[str, list[float]]:
        """Give the episodes their rewards, and return what the functions have logged."""
        answers = []
        to_score = []
        for live in own:
            prompt = self._prompt_for_rewards(live.row)
            episode = live.episode
            episode.prompt = episode.prompt or live.row.last_message or str(prompt)
            episode.rewards = {function.name: None for function in self.task.rewards.functions}
            if not episode.failure:
                completion = episode.text if isinstance(prompt, str) else live.messages
                answer = Answer(
                    live.row, prompt, completion, episode.ids, live.environment, live.last_turn, live.tool_calls
                )
                answers.append(answer)
                to_score.append(live)
        done = self.policy.steps
        state = transformers.TrainerState(
            epoch=self.plan.epoch(done), global_step=done, max_steps=self.plan.total_steps
        )
        state.is_world_process_zero = self._world.is_main
        scores = self.task.rewards.score(answers, state)
        for live, rewards, extra in zip(to_score, scores.rewards, scores.extra, strict=True):
            episode = live.episode
            episode.rewards = rewards
            episode.reward = self.task.rewards.total(rewards)
            episode.extra = extra
            if live.own_reward is not None:
                episode.rewards[AGENT_REWARD] = live.own_reward
                episode.reward = live.own_reward + (episode.reward or 0.0)
            if self.task.toolbox:
                self.task.toolbox.release(live.row, live.environment)
        return dict(scores.metrics)

    def _prompt_for_rewards(self, row: PromptRow) -> str | list[Message]:
        """Return it as the row gave it, and token ids as their text."""
        if self.task.toolbox:
            return row.messages
        if row.as_given is None:
            return self.tokenizer.decode(row.prompt)
        return row.as_given

    def _gathered(self, own: list[Live], logged: dict[str, list[float]]) -> Scored:
        groups: dict[int, Group] = defaultdict(list)
        all_logged: dict[str, list[float]] = defaultdict(list)
        for episodes, their_logged in self._world.gather(([(live.place, live.episode) for live in own], logged)):
            for place, episode in episodes:
                groups[place].append(episode)
            for name, values in their_logged.items():
                all_logged[name] += values
        return Scored([groups[place] for place in sorted(groups)], all_logged)


async def _play_all(plays: list[Play]) -> None:
    await asyncio.gather(*plays)
