"""Scored completions, and their metrics."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from statistics import fmean
from typing import NamedTuple

from truetune.core.tree import ImageSpan, TokenPath
from truetune.inference.sampling import Completion


@dataclass(eq=False)
class Episode:
    """One completion. Its ids are as they were sampled, with those of the tools' output between its turns."""

    row: int
    origin: str
    prompt_ids: list[int]
    images: tuple[ImageSpan, ...] = ()  # among `prompt_ids`
    ids: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)  # for each of `ids`: it was sampled
    log_probs: list[float] = field(default_factory=list)  # of the sampled ones
    entropy: float = 0.0  # summed over those
    finished: bool = False
    prompt: str = ""  # its last message
    text: str = ""
    tool_calls: int | None = None  # None where there are no tools
    tool_failures: int = 0
    rewards: dict[str, float | None] = field(default_factory=dict)
    reward: float | None = None
    extra: dict[str, object] = field(default_factory=dict)

    @property
    def sampled_ids(self) -> list[int]:
        return list(compress(self.ids, self.trained))

    def add_sampled(self, completion: Completion) -> None:
        self.ids += completion.ids
        self.trained += [True] * len(completion.ids)
        self.log_probs += completion.log_probs
        self.finished = completion.finished
        if completion.entropies:
            self.entropy += sum(completion.entropies)
        else:  # a server gives no distributions, but the mean of a sample's negative log-prob is their entropy too
            self.entropy -= sum(completion.log_probs)

    def add_given(self, ids: list[int]) -> None:
        self.ids += ids
        self.trained += [False] * len(ids)

    def path(self) -> TokenPath:
        """Return the prompt and the completion, in which the sampled tokens are trained."""
        path = TokenPath.of(self.prompt_ids + self.ids, [False] * len(self.prompt_ids) + self.trained)
        return replace(path, images=self.images)


Group = list[Episode]  # of one prompt


class Scored(NamedTuple):
    """A batch of scored completions, in a group for each prompt."""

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
        values["completion_length"].append(len(episode.log_probs))
        values["truncated"].append(not episode.finished)
        if episode.tool_calls is not None:
            values["tool_calls"].append(episode.tool_calls)
            values["tool_failures"].append(episode.tool_failures)
    for batch in batches:
        for name, logged in batch.logged.items():
            values[f"logged/{name}"] += logged
    given = {name: [value for value in each if value is not None] for name, each in values.items()}
    return {name: fmean(each) for name, each in given.items() if each}
