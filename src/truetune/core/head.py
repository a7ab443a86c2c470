"""A head stands in for the model's output layer: it turns hidden states into the values that a loss reads."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor, nn

from truetune.core.batch import Batch

# (logits [rows, vocabulary], those rows' places among the targets, whether a gradient is wanted)
# -> each row's loss, and its gradient by the logits. It may overwrite the logits.
DistributionLoss = Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]


class LastLayer(Protocol):
    """What a head can ask of the model's output layer."""

    @property
    def module(self) -> nn.Module: ...

    @property
    def vocabulary(self) -> int: ...

    @property
    def sharded(self) -> bool:
        """Whether the weight is whole only during this call."""

    @property
    def logits(self) -> Callable[[Tensor], Tensor]:
        """From hidden states to logits, before `transform`."""

    @property
    def transform(self) -> Callable[[Tensor], Tensor]:
        """What the model does to its logits, such as a soft cap."""

    @property
    def distribution_loss(self) -> Callable[[Tensor, DistributionLoss], Tensor]:
        """Applies a loss on whole distributions to hidden states, a chunk of logits at a time."""

    def target_log_probs(self, hidden: Tensor, batch: Batch, temperature: float = 1.0) -> Tensor: ...


# hidden states [targets, width] -> a value, or a row of values, for each target
Head = Callable[[Tensor, LastLayer, Batch], Tensor]
