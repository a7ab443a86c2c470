"""Where completions come from. Every rank makes each call, with prompts of its own, or none."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Protocol

from truetune.inference.sampling import Completion, Prompt, Sampling
from truetune.training.trainer import Trainer

Pending = Callable[[], list[list[Completion]]]


class Backend(Protocol):
    overlaps: bool  # it samples while the model trains

    def submit(self, prompts: Sequence[Prompt], sampling: Sampling) -> Pending:
        """Returns a function that waits for each prompt's completions."""

    def sync(self) -> None:
        """Take the weights as they are now."""

    def close(self) -> None: ...


class OwnSampler:
    """The Trainer's sampler, which reads the weights that are training."""

    overlaps = False

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def submit(self, prompts: Sequence[Prompt], sampling: Sampling) -> Pending:
        world = self._trainer.world
        shares = world.gather(prompts)
        start = [0, *accumulate(map(len, shares))][world.rank]
        groups = self._trainer.sampler.sample([prompt for share in shares for prompt in share], sampling)
        return lambda: groups[start : start + len(prompts)]

    def sync(self) -> None:
        """There is no copy to update."""

    def close(self) -> None:
        """Nothing is held."""
