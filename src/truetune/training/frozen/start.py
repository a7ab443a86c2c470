"""The trained model as it started, which is the reference unless another is named."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from truetune.distributed.shards import local
from truetune.training.passes import PassRunner


class ModelAtStart:
    """An adapter is small, so its first values can be kept. Then the model stands in for its own reference."""

    def __init__(self, passes: PassRunner, keeps_adapter: bool) -> None:
        self.passes = passes
        self.is_current = True  # no weight has changed yet
        self._adapter: list[Tensor] | None = None
        if keeps_adapter:
            self._adapter = [weight.to("cpu", copy=True) for weight in self._trained_weights()]

    @property
    def can_be_restored(self) -> bool:
        return self._adapter is not None

    @contextmanager
    def restored(self) -> Iterator[PassRunner]:
        """Give the adapter its first values for the length of the block."""
        assert self._adapter is not None
        weights = self._trained_weights()
        trained = [weight.clone() for weight in weights]
        try:
            _copy(weights, self._adapter)
            yield self.passes
        finally:
            _copy(weights, trained)

    def _trained_weights(self) -> list[Tensor]:
        return [local(shard.parameter) for shard in self.passes.engine.trained]


def _copy(weights: list[Tensor], values: list[Tensor]) -> None:
    for weight, value in zip(weights, values, strict=True):
        weight.copy_(value)
