"""What the sampler needs of a decoder."""

from collections import deque
from typing import Protocol

from torch import Tensor

from truetune.inference.sampling import Rollout


class Decoder(Protocol):
    def admit(self, waiting: deque[Rollout], running: list[Rollout]) -> list[Rollout]:
        """Take from the front of `waiting` what there is room for. What is no longer in `running` has ended."""

    def logits(self, running: list[Rollout]) -> Tensor:
        """`[rollouts, vocabulary]`, for the token after each one's last, from one forward pass."""
