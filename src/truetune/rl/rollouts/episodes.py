"""From prompts to scored completions, of one turn or several. Each rank runs the tools and rewards of its share."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, groupby
from statistics import fmean
from typing import Any, NamedTuple

from transformers import TrainerState

from truetune import console
from truetune.core.tree import ImageSpan, TokenPath
from truetune.data.order import StepPlan
from truetune.data.prompt_sets import PromptTree
from truetune.data.prompts import PromptRow
from truetune.data.rendering.turns import END_THINK, THINK
from truetune.data.schemas.messages import said
from truetune.data.schemas.rows import Chat, Message
from truetune.errors import InputError
from truetune.inference.reasoning import ReasoningMarks
from truetune.inference.sampling import Completion, Key, Prompt, Sampling
from truetune.inference.tool_calls import ResponseParser
from truetune.rl.rewards.scoring import Answer
from truetune.rl.rewards.task import Task
from truetune.rl.rewards.tools import ToolCall
from truetune.rl.rollouts.backends import Backend, Pending
from truetune.training.trainer import Trainer

_OPENING_TOKENS = 8  # enough to see that a prompt has opened a reasoning block


@dataclass(eq=False)
class Episode:
    """One completion. Its ids are as they were sampled, with those of the tools' output between its turns."""

    row: int
    origin: str
    prompt_ids: list[int]
    ids: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)  # for each of `ids`: it was sampled
    log_probs: list[float] = field(default_factory=list)  # of the sampled ones
    entropy: float = 0.0  # summed over those
    finished: bool = False
    prompt: str = ""  # its last message
    text: str = ""
    tool_calls: int | None = None  # None where there are no tools
    failures: int = 0
    rewards: dict[str, float | None] = field(default_factory=dict)
    reward: float | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    images: tuple[ImageSpan, ...] = ()  # among `prompt_ids`

    def path(self) -> TokenPath:
        """Return the prompt and the completion, in which the sampled tokens are trained."""
        path = TokenPath.of(self.prompt_ids + self.ids, [False] * len(self.prompt_ids) + self.trained)
        return replace(path, images=self.images)

    @property
    def sampled_ids(self) -> list[int]:
        return list(compress(self.ids, self.trained))


Group = list[Episode]


class Scored(NamedTuple):
    groups: list[Group]  # one for each prompt
    logged: dict[str, list[float]]  # what the reward functions gave to `log_metric`


@dataclass(eq=False)
class _Live:
    """What an episode needs only while it runs."""

    episode: Episode
    row: PromptRow
    place: int  # of its prompt
    key: Key
    index: int
    environment: Any
    messages: list[Message] = field(default_factory=list)
    last_turn: str = ""


class Started(NamedTuple):
    own: list[_Live]
    sampling: Sampling
    step: int
    first_turns: Pending


class EpisodeRunner:
    def __init__(self, trainer: Trainer, task: Task, backend: Backend, plan: StepPlan) -> None:
        self.plan = plan
        self.task, self.backend, self._trainer, self._world = task, backend, trainer, trainer.world
        self._parser = ResponseParser(task.turns.template) if task.turns and task.turns.schemas else None
        if self._parser and not self._parser.reads_calls:
            raise InputError(
                "tools: the chat template writes calls in no form that truetune can read, so none would be run. "
                "Use a model that calls tools, or another chat_template."
            )

    @cached_property
    def _reasoning(self) -> ReasoningMarks:
        return ReasoningMarks(self.task.sets.encoder.template)

    def start(self, prompts: Sequence[PromptTree], count: int, sampling: Sampling, step: int) -> Started:
        """Ask for the first turns, from the weights as they are now. Every rank gives the same prompts."""
        self.backend.sync()
        own, seen, toolbox = [], Counter[int](), self.task.toolbox
        for place, tree in enumerate(prompts):
            row, key = tree.row, Key(self._trainer.setup.settings.seed, step, tree.row.number)
            first = seen[row.number] * count  # a blend can give a row twice
            seen[row.number] += 1
            for index in range(first, first + count) if place % self._world.size == self._world.rank else ():
                episode = Episode(
                    row.number, row.origin, row.ids, tool_calls=0 if self._parser else None, images=row.images
                )
                own.append(_Live(episode, row, place, key, index, None))
        if toolbox:
            for live, (environment, text) in zip(own, toolbox.reset([live.row for live in own]), strict=True):
                live.environment = environment
                if self.task.turns:
                    live.row = self.task.turns.with_observation(live.row, text)
                    live.episode.prompt_ids = live.row.ids
                    live.episode.images = live.row.images
        return Started(own, sampling, step, self._submit(own, sampling))

    def finish(self, started: Started) -> Scored:
        """The same on every rank."""
        running, pending, rounds = started.own, started.first_turns, 0
        while True:
            completions = [completion for group in pending() for completion in group]
            for live, completion in zip(running, completions, strict=True):
                self._add_turn(live, completion)
            if self._parser is None or rounds == self._trainer.setup.settings.max_tool_calling_iterations:
                break
            running, rounds = self._call_tools(running, started.sampling), rounds + 1
            if not self._world.any(bool(running)):
                break
            pending = self._submit(running, started.sampling)
        logged = self._score(started.own)
        groups, all_logged = defaultdict[int, Group](list), defaultdict[str, list[float]](list)
        for episodes, values in self._world.gather(([(live.place, live.episode) for live in started.own], logged)):
            for place, episode in episodes:
                groups[place].append(episode)
            for name in values:
                all_logged[name] += values[name]
        return Scored([groups[place] for place in sorted(groups)], all_logged)

    def _submit(self, running: list[_Live], sampling: Sampling) -> Pending:
        """Neighbours that have the same tokens so far go as one prompt."""

        def context(entry: tuple[int, _Live]) -> tuple[Any, ...]:
            at, live = entry
            return live.place, live.index - at, live.episode.prompt_ids, live.episode.ids

        prompts = []
        for (*_, prompt_ids, ids), entries in groupby(enumerate(running), context):
            first, *others = (live for _, live in entries)
            left = sampling.max_completion_length - len(ids)
            prompts.append(
                Prompt(prompt_ids + ids, 1 + len(others), first.key, first.index, left, images=first.episode.images)
            )
        return self.backend.submit(prompts, sampling)

    def _add_turn(self, live: _Live, completion: Completion) -> None:
        episode, tokenizer = live.episode, self._trainer.tokenizer
        before = tokenizer.decode((episode.prompt_ids + episode.ids)[-_OPENING_TOKENS:])
        written = tokenizer.decode(completion.text_ids)
        if self._parser is None:
            episode.text = tokenizer.decode(completion.text_ids, skip_special_tokens=True)
            live.messages.append(said("assistant", episode.text))
        else:
            message = self._parser.parse(written, live.row.tools, before)
            live.messages.append(message | {"content": message.get("content") or ""})
            episode.text = tokenizer.decode(episode.ids + completion.text_ids)
        if before.rstrip().endswith(THINK) and (END_THINK in written or not completion.finished):
            written = before[before.rindex(THINK) :] + written  # the template has opened the block
        tagged = self._reasoning.as_think(written) if isinstance(live.row.question, Chat) else written
        marked = (tagged != written or THINK in tagged or END_THINK in tagged) and "tool_calls" not in live.messages[-1]
        live.last_turn = tagged if marked else live.messages[-1]["content"]
        episode.ids += completion.ids
        episode.trained += [True] * len(completion.ids)
        episode.log_probs += completion.log_probs
        # A server gives no distributions. The mean of a sample's negative log-prob is their entropy too.
        episode.entropy += sum(completion.entropies) if completion.entropies else -sum(completion.log_probs)
        episode.finished = completion.finished

    def _call_tools(self, running: list[_Live], sampling: Sampling) -> list[_Live]:
        """Returns those that have results to go on from."""
        assert self.task.toolbox and self.task.turns
        calling = [live for live in running if live.episode.finished and live.messages[-1].get("tool_calls")]
        calls = [
            ToolCall(call["function"]["name"], call["function"]["arguments"], live.environment, live.row.origin)
            for live in calling
            for call in live.messages[-1]["tool_calls"]
        ]
        results, going_on = iter(self.task.toolbox.run(calls)), []
        for live in calling:
            episode, own = live.episode, [next(results) for _ in live.messages[-1]["tool_calls"]]
            episode.tool_calls = (episode.tool_calls or 0) + len(own)
            episode.failures += sum(result.failed for result in own)
            ids = self.task.turns.result_ids([result.message for result in own])
            context = self._trainer.setup.spec.position_limit
            length = len(episode.ids) + len(ids)
            if length >= sampling.max_completion_length or (context and len(episode.prompt_ids) + length >= context):
                console.notice(
                    "Some tool results leave no room in max_completion_length or in the model's context. "
                    "Those rollouts end at the call, and count as truncated."
                )
                episode.finished = False
                continue
            episode.ids += ids
            episode.trained += [False] * len(ids)
            live.messages += [result.message for result in own]
            going_on.append(live)
        return going_on

    def _score(self, own: list[_Live]) -> dict[str, list[float]]:
        plan, done, answers = self.plan, self._trainer.steps, []
        for live in own:
            prompt, episode = live.row.prompt, live.episode
            if self.task.toolbox:
                prompt = live.row.messages
            elif _is_one_string(live.row):
                prompt = live.row.last_message
            elif not live.row.messages:  # text, or tokens
                prompt = prompt if isinstance(prompt, str) else self._trainer.tokenizer.decode(prompt)
            episode.prompt = live.row.last_message or str(prompt)
            completion = episode.text if isinstance(prompt, str) else live.messages
            answers.append(Answer(live.row, prompt, completion, episode.ids, live.environment, live.last_turn))
        state = TrainerState(epoch=plan.epoch(done), global_step=done, max_steps=plan.total_steps)
        state.is_world_process_zero = self._world.is_main
        scores = self.task.rewards.score(answers, state)
        for live, rewards, extra in zip(own, scores.rewards, scores.extra, strict=True):
            episode = live.episode
            episode.rewards, episode.reward, episode.extra = rewards, self.task.rewards.total(rewards), extra
            if self.task.toolbox:
                self.task.toolbox.release(live.row, live.environment)
        return dict(scores.metrics)


def _is_one_string(row: PromptRow) -> bool:
    """As the row gave its prompt. A system message from elsewhere must not change what a function is handed."""
    if not isinstance(row.question, Chat):
        return False
    given = row.columns.get("prompt")
    return row.question.bare_prompt or (isinstance(given, str) and bool(given) and given in row.last_message)


def episode_metrics(scored: Sequence[Scored]) -> dict[str, float]:
    """Means. A reward that is None counts in none."""
    episodes = [episode for each in scored for group in each.groups for episode in group]
    values: dict[str, list[Any]] = {"reward": [episode.reward for episode in episodes]}
    values |= {f"rewards/{name}": [episode.rewards[name] for episode in episodes] for name in episodes[0].rewards}
    values["completion_length"] = [len(episode.log_probs) for episode in episodes]
    values["truncated"] = [not episode.finished for episode in episodes]
    values["tool_calls"] = [episode.tool_calls for episode in episodes]
    values["tool_failures"] = [None if episode.tool_calls is None else episode.failures for episode in episodes]
    for name, logged in (entry for each in scored for entry in each.logged.items()):
        values.setdefault(f"logged/{name}", []).extend(logged)
    given = {name: [value for value in each if value is not None] for name, each in values.items()}
    return {name: fmean(each) for name, each in given.items() if each}
