"""A rollout while it runs, and what runs it."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol

from truetune.data.prompts import PromptRow
from truetune.data.schemas.rows import Message
from truetune.inference.sampling import Key, Sampling
from truetune.rl.rewards.tools import Environment
from truetune.rl.rollouts.episodes import Episode

Play = Coroutine[Any, Any, None]
Updates = Callable[[], int]  # of the weights that the backend samples from


@dataclass(eq=False)
class Live:
    """What an episode needs only until it is scored."""

    episode: Episode
    row: PromptRow
    place: int  # of its prompt, in the batch
    key: Key
    index: int  # among the rollouts of its row
    sampling: Sampling
    environment: Environment = None
    messages: list[Message] = field(default_factory=list)  # what reward functions get as its completion
    last_turn: str = ""  # what the built-in rewards read
    tool_calls: list[Message] = field(default_factory=list)  # of all its turns, for graders and judges
    own_reward: float | None = None  # that its agent gave


class Player(Protocol):
    """Decides which calls a rollout makes: truetune's own loop over tools, or the user's agent."""

    has_several_turns: bool

    def start(self, group: list[Live]) -> list[Play]:
        """Return a coroutine for each of one row's rollouts, which runs it to its end."""

    def check(self, episodes: list[Episode]) -> None:
        """Say what went wrong in a batch of all ranks, or end the run."""

    def close(self) -> None: ...
