"""What rollouts need of the model that is training, and where their completions come from."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from truetune.core.head import Head
from truetune.core.step import StepBatch
from truetune.distributed.world import World
from truetune.inference.sampling import Completion, Prompt, Sampling

Pending = Callable[[], list[list[Completion]]]


class Policy(Protocol):
    """The model that is training. Every rank makes each call, with the same arguments."""

    world: World
    context_length: int | None

    @property
    def steps(self) -> int:
        """The updates made so far."""

    @property
    def stop_token_ids(self) -> list[int]: ...

    def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        """Return each prompt's completions."""

    def log_probs(self, step: StepBatch, head: Head | None) -> Sequence[Tensor]:
        """Return the log-probs of each example's trained tokens."""

    def reference_log_probs(self, step: StepBatch, head: Head | None) -> Sequence[Tensor]:
        """Return the same under the reference model."""

    def save_weights(self, folder: Path) -> None:
        """Write the weights as they are now, for another engine to load."""


class Backend(Protocol):
    """Writes completions. Every rank makes each call, with prompts of its own, or none."""

    overlaps: bool  # it samples while the model trains

    def submit(self, prompts: Sequence[Prompt], sampling: Sampling) -> Pending:
        """Return a function that waits for each prompt's completions."""

    def sync(self) -> None:
        """Take the weights as they are now."""

    def close(self) -> None: ...


class OwnSampler:
    """The backend that reads the weights that are training."""

    overlaps = False

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def submit(self, prompts: Sequence[Prompt], sampling: Sampling) -> Pending:
        world = self._policy.world
        shares = world.gather(prompts)
        start = sum(map(len, shares[: world.rank]))
        groups = self._policy.sample([prompt for share in shares for prompt in share], sampling)
        return lambda: groups[start : start + len(prompts)]

    def sync(self) -> None:
        """There is no copy to update."""

    def close(self) -> None:
        """Nothing is held."""
