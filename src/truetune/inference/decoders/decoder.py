"""What the sampler needs of a decoder."""

from typing import Protocol

from torch import Tensor

from truetune.inference.sampling import Rollout


class Decoder(Protocol):
    """It forgets a rollout once that is `done`."""

    def add(self, rollouts: list[Rollout]) -> None:
        """Take on the rollouts of one prompt."""

    def step(self) -> tuple[list[Rollout], Tensor]:
        """Return some of its rollouts, and the logits of each one's next token. Those last until the next step."""
