"""From prompts to scored completions, of one turn or several. Each rank runs the tools and rewards of its share."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import NamedTuple

from transformers import TrainerState

from truetune.config import RunConfig
from truetune.data.order import StepPlan
from truetune.data.prompt_sets import PromptTree
from truetune.data.prompts import PromptRow
from truetune.data.schemas.rows import Chat, Message
from truetune.inference.sampling import Completion, Key, Prompt, Sampling
from truetune.notices import notice
from truetune.rl.rewards.scoring import Answer
from truetune.rl.rewards.task import Task
from truetune.rl.rewards.tools import Environment, ToolCall, ToolResult
from truetune.rl.rollouts.backends import Backend, Pending, Policy
from truetune.rl.rollouts.episodes import Episode, Group, Scored
from truetune.rl.rollouts.turns import TurnReader


@dataclass(eq=False)
class _Live:
    """What an episode needs only while it runs."""

    episode: Episode
    row: PromptRow
    place: int  # of its prompt, in the batch
    key: Key
    index: int  # among the completions of its row
    environment: Environment
    messages: list[Message] = field(default_factory=list)
    last_turn: str = ""

    @property
    def calls(self) -> list[ToolCall]:
        """Those of its last turn. A turn that was cut has none."""
        if not self.episode.finished:
            return []
        functions = [call["function"] for call in self.messages[-1].get("tool_calls", ())]
        return [ToolCall(each["name"], each["arguments"], self.environment, self.row.origin) for each in functions]


class Started(NamedTuple):
    """This rank's episodes, whose first turns are being sampled."""

    own: list[_Live]
    sampling: Sampling
    first_turns: Pending


class EpisodeRunner:
    """Samples episodes, runs their tools, and scores them."""

    def __init__(self, policy: Policy, backend: Backend, task: Task, config: RunConfig, plan: StepPlan) -> None:
        self.policy = policy
        self.backend = backend
        self.task = task
        self.config = config
        self.plan = plan
        self.tokenizer = task.sets.encoder.tokenizer
        self._world = policy.world
        self._has_tools = bool(task.toolbox and task.toolbox.schemas)
        self._turns = TurnReader(task.sets.encoder, self._has_tools)

    def start(self, prompts: Sequence[PromptTree], count: int, sampling: Sampling, step: int) -> Started:
        """Ask for the first turns, from the weights as they are now. Every rank gives the same prompts."""
        self.backend.sync()
        share = self._own_share(prompts, count)
        rows = [prompts[place].row for place, _ in share]
        resets = self.task.toolbox.reset(rows) if self.task.toolbox else [(None, "")] * len(rows)
        own = []
        for (place, index), row, (environment, observation) in zip(share, rows, resets, strict=True):
            if self.task.turns:
                row = self.task.turns.with_observation(row, observation)
            episode = Episode(row.number, row.origin, row.ids, row.images)
            if self._has_tools:
                episode.tool_calls = 0
            key = Key(self.config.training.seed, step, row.number)
            own.append(_Live(episode, row, place, key, index, environment))
        return Started(own, sampling, self._submit(own, sampling))

    def finish(self, started: Started) -> Scored:
        """Run the episodes to their ends, and score them. The result is the same on every rank."""
        running = started.own
        self._add_turns(running, started.first_turns)
        rounds = 0
        while self._has_tools and rounds != self.config.rewards.max_tool_calling_iterations:
            running = self._call_tools(running, started.sampling)
            if not self._world.any(bool(running)):
                break
            self._add_turns(running, self._submit(running, started.sampling))
            rounds += 1
        return self._gathered(started.own, self._score(started.own))

    def _own_share(self, prompts: Sequence[PromptTree], count: int) -> list[tuple[int, int]]:
        """Return for each of this rank's completions its prompt's place, and its index."""
        share = []
        seen = Counter[int]()  # a blend can give a row twice
        for place, tree in enumerate(prompts):
            first = seen[tree.row.number] * count
            seen[tree.row.number] += 1
            if place % self._world.size == self._world.rank:
                share += [(place, index) for index in range(first, first + count)]
        return share

    def _submit(self, running: list[_Live], sampling: Sampling) -> Pending:
        """Ask for the next turns. Neighbours that have the same tokens so far go as one prompt."""

        def context(entry: tuple[int, _Live]) -> tuple[object, ...]:
            at, live = entry
            return live.place, live.index - at, live.episode.prompt_ids, live.episode.ids

        prompts = []
        for _, entries in groupby(enumerate(running), context):
            alike = [live for _, live in entries]
            first = alike[0]
            ids = first.episode.prompt_ids + first.episode.ids
            left = sampling.max_completion_length - len(first.episode.ids)
            prompts.append(Prompt(ids, len(alike), first.key, first.index, left, images=first.episode.images))
        return self.backend.submit(prompts, sampling)

    def _add_turns(self, running: list[_Live], pending: Pending) -> None:
        completions = [completion for group in pending() for completion in group]
        for live, completion in zip(running, completions, strict=True):
            self._add_turn(live, completion)

    def _add_turn(self, live: _Live, completion: Completion) -> None:
        episode = live.episode
        turn = self._turns.read(live.row, episode.prompt_ids + episode.ids, completion)
        live.messages.append(turn.message)
        live.last_turn = turn.for_built_ins
        if self._has_tools:
            episode.text = self.tokenizer.decode(episode.ids + completion.text_ids)
        else:
            episode.text = turn.message["content"]
        episode.add_sampled(completion)

    def _call_tools(self, running: list[_Live], sampling: Sampling) -> list[_Live]:
        """Run the last turns' calls, and return the episodes that have results to go on from."""
        assert self.task.toolbox
        calling = [live for live in running if live.calls]
        results = iter(self.task.toolbox.run([call for live in calling for call in live.calls]))
        going_on = []
        for live in calling:
            if self._add_results(live, list(islice(results, len(live.calls))), sampling):
                going_on.append(live)
        return going_on

    def _add_results(self, live: _Live, results: list[ToolResult], sampling: Sampling) -> bool:
        """Return whether they leave room for another turn."""
        assert self.task.turns
        episode = live.episode
        episode.tool_calls = (episode.tool_calls or 0) + len(results)
        episode.tool_failures += sum(result.failed for result in results)
        limit = sampling.max_completion_length
        if self.policy.context_length:
            limit = min(limit, self.policy.context_length - len(episode.prompt_ids))
        messages = [result.message for result in results]
        ids = self.task.turns.result_ids(messages, room=limit - len(episode.ids))
        if ids is None:
            notice(
                "tool_result_too_long",
                "Some tool results leave no room in max_completion_length or in the model's context. "
                "Those rollouts end at the call, and count as truncated.",
                settings=["max_completion_length"],
            )
            episode.finished = False
            return False
        episode.add_given(ids)
        live.messages += messages
        return True

    def _score(self, own: list[_Live]) -> dict[str, list[float]]:
        """Give the episodes their rewards, and return what the functions have logged."""
        answers = []
        for live in own:
            prompt = self._prompt_for_rewards(live.row)
            episode = live.episode
            episode.prompt = live.row.last_message or str(prompt)
            completion = episode.text if isinstance(prompt, str) else live.messages
            answers.append(Answer(live.row, prompt, completion, episode.ids, live.environment, live.last_turn))
        done = self.policy.steps
        state = TrainerState(epoch=self.plan.epoch(done), global_step=done, max_steps=self.plan.total_steps)
        state.is_world_process_zero = self._world.is_main
        scores = self.task.rewards.score(answers, state)
        for live, rewards, extra in zip(own, scores.rewards, scores.extra, strict=True):
            live.episode.rewards = rewards
            live.episode.reward = self.task.rewards.total(rewards)
            live.episode.extra = extra
            if self.task.toolbox:
                self.task.toolbox.release(live.row, live.environment)
        return dict(scores.metrics)

    def _prompt_for_rewards(self, row: PromptRow) -> str | list[Message]:
        """Return it as the row gave it. A system message from elsewhere must not change what a function is handed."""
        if self.task.toolbox:
            return row.messages
        if not isinstance(row.question, Chat):
            if isinstance(row.prompt, str):
                return row.prompt
            return self.tokenizer.decode(row.prompt)
        given = row.columns.get("prompt")
        if row.question.bare_prompt or (isinstance(given, str) and given and given in row.last_message):
            return row.last_message
        return row.messages

    def _gathered(self, own: list[_Live], logged: dict[str, list[float]]) -> Scored:
        groups: dict[int, Group] = defaultdict(list)
        all_logged: dict[str, list[float]] = defaultdict(list)
        for episodes, their_logged in self._world.gather(([(live.place, live.episode) for live in own], logged)):
            for place, episode in episodes:
                groups[place].append(episode)
            for name, values in their_logged.items():
                all_logged[name] += values
        return Scored([groups[place] for place in sorted(groups)], all_logged)
