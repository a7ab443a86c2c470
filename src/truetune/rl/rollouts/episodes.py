"""Rollouts: their calls of the model, the tree that those make, their metrics, and their lines in rollouts.jsonl."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from truetune.core.tree import ImageSpan, TokenPath, Tree, shared_length
from truetune.inference.sampling import Completion, Prompt

AGENT_REWARD = "agent"  # the name of the reward that an agent gives itself


@dataclass(eq=False)
class Context:
    """A token sequence, which grows as long as each call goes on from the one before."""

    ids: list[int] = field(default_factory=list)
    images: tuple[ImageSpan, ...] = ()

    def leads_to(self, prompt: Prompt) -> bool:
        same_images = prompt.images[: len(self.images)] == self.images
        return same_images and list(prompt.ids[: len(self.ids)]) == self.ids


class ModelCall(NamedTuple):
    """One completion. Its prompt is the first `start` tokens of its context."""

    context: Context
    start: int
    completion: Completion
    updates: int  # that the weights had had when it was asked for

    @property
    def prompt_ids(self) -> list[int]:
        return self.context.ids[: self.start]

    @property
    def end(self) -> int:
        return self.start + len(self.completion.ids)


@dataclass(eq=False)
class Episode:
    """One rollout. `prompt_ids`, `ids` and `trained` are those of the context of its last call."""

    row: int
    origin: str
    calls: list[ModelCall] = field(default_factory=list)
    finished: bool = False
    prompt: str = ""  # its last message
    text: str = ""
    tool_calls: int | None = None  # None where there are no tools
    tool_failures: int = 0
    by_agent: bool = False
    failure: str | None = None  # what its agent did in place of ending well. It then has no reward, and is not trained.
    rewards: dict[str, float | None] = field(default_factory=dict)
    reward: float | None = None
    extra: dict[str, object] = field(default_factory=dict)

    def add_call(self, prompt: Prompt, completion: Completion, updates: int) -> None:
        """Record a completion. One that goes on from no earlier call starts a new context."""
        earlier = [context for context in self.contexts if context.leads_to(prompt)]
        context = max(earlier, key=lambda context: len(context.ids), default=Context())
        context.ids = [*prompt.ids, *completion.ids]
        context.images = prompt.images
        self.calls.append(ModelCall(context, len(prompt.ids), completion, updates))

    @property
    def contexts(self) -> list[Context]:
        return list(dict.fromkeys(call.context for call in self.calls))

    @property
    def prompt_ids(self) -> list[int]:
        if not self.calls:
            return []
        return self._calls_in(self.calls[-1].context)[0].prompt_ids

    @property
    def ids(self) -> list[int]:
        """What follows the prompt: the sampled tokens, with those that came between its turns."""
        if not self.calls:
            return []
        return self.calls[-1].context.ids[len(self.prompt_ids) :]

    @property
    def trained(self) -> list[bool]:
        """For each of `ids`, whether the model chose it."""
        if not self.calls:
            return []
        marks: list[bool] = self._path(self.calls[-1].context).trained[len(self.prompt_ids) :].tolist()
        return marks

    @property
    def sampled_ids(self) -> list[int]:
        return [token for call in self.calls for token in call.completion.ids]

    @property
    def entropy(self) -> float:
        """Summed over the sampled tokens. A server gives none, but a sample's negative log-prob estimates it."""
        completions = [call.completion for call in self.calls]
        return sum(sum(each.entropies) if each.entropies else -sum(each.log_probs) for each in completions)

    def tree(self) -> Tree:
        """Return a path for each context. Each token that the model chose is trained once, where it was sampled.

        The column `sampled` has the log-probs that it was drawn with.
        """
        return Tree(tuple(map(self._path, self.contexts)))

    def _calls_in(self, context: Context) -> list[ModelCall]:
        return [call for call in self.calls if call.context is context]

    def _path(self, context: Context) -> TokenPath:
        trained = np.zeros(len(context.ids), bool)
        sampled = np.zeros(len(context.ids), np.float32)
        for call in self._calls_in(context):
            trained[call.start : call.end] = True
            trained[[call.start + place for place in call.completion.forced]] = False
            sampled[call.start : call.end] = call.completion.log_probs
        return replace(TokenPath.of(context.ids, trained), columns={"sampled": sampled}, images=context.images)


Group = list[Episode]  # of one prompt


class Scored(NamedTuple):
    """A batch of scored rollouts, in a group for each prompt."""

    groups: list[Group]
    logged: dict[str, list[float]]  # what the reward functions gave to `log_metric`


def episodes_of(groups: Sequence[Group]) -> list[Episode]:
    """Return the groups' episodes as one list."""
    return [episode for group in groups for episode in group]


def rewards_of(group: Group) -> list[float | None]:
    """Return the reward of each episode in a group."""
    return [episode.reward for episode in group]


def episode_metrics(batches: Sequence[Scored]) -> dict[str, float]:
    """Return means over the episodes. A reward that is None counts in none."""
    episodes = [episode for batch in batches for episode in episodes_of(batch.groups)]
    values: dict[str, list[float | None]] = defaultdict(list)
    for episode in episodes:
        values["reward"].append(episode.reward)
        for name, reward in episode.rewards.items():
            values[f"rewards/{name}"].append(reward)
        values["completion_length"].append(len(episode.sampled_ids))
        values["truncated"].append(not episode.finished)
        if episode.tool_calls is not None:
            values["tool_calls"].append(episode.tool_calls)
            values["tool_failures"].append(episode.tool_failures)
        if episode.by_agent:
            values["agent_calls"].append(len(episode.calls))
            values["agent_failures"].append(episode.failure is not None)
    for batch in batches:
        for name, logged in batch.logged.items():
            values[f"logged/{name}"] += logged
    given = {name: [value for value in each if value is not None] for name, each in values.items()}
    return {name: fmean(each) for name, each in given.items() if each}


def log_line(step: int, episode: Episode, advantage: float, tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
    """Return the line of a rollout that was sampled for this step."""
    line: dict[str, object] = {
        "step": step,
        "row": episode.row,
        "prompt": episode.prompt,
        "prompt_ids": episode.prompt_ids,
        "completion_ids": episode.ids,
        "completion": episode.text,
        "finished": episode.finished,
        "rewards": episode.rewards,
        "reward": episode.reward,
        "advantage": advantage,
    }
    if episode.tool_calls is not None or episode.by_agent:
        line["trained"] = [int(mark) for mark in episode.trained]
    if episode.by_agent:
        line["calls"] = _calls(episode, tokenizer)
    if episode.failure:
        line["failure"] = episode.failure
    if episode.extra:
        line["extra"] = episode.extra
    return line


def _calls(episode: Episode, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, object]]:
    """A call's `prompt` is the text after its first `shared` tokens, which an earlier call has shown already."""
    arrays = {context: np.array(context.ids) for context in episode.contexts}
    shown: dict[Context, np.ndarray] = {}
    calls: list[dict[str, object]] = []
    for call in episode.calls:
        prompt = arrays[call.context][: call.start]
        shared = max((shared_length(prompt, earlier) for earlier in shown.values()), default=0)
        shown[call.context] = arrays[call.context][: call.end]
        completion = call.completion
        calls.append(
            {
                "prompt_ids": call.prompt_ids,
                "completion_ids": completion.ids,
                "log_probs": completion.log_probs,
                "forced": completion.forced,
                "shared": shared,
                "prompt": tokenizer.decode(call.prompt_ids[shared:]),
                "completion": tokenizer.decode(completion.ids),
            }
        )
    return calls
