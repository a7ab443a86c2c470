"""A decoding step as a CUDA graph, since launching its kernels takes far longer than running them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from truetune.compat import dispatch_mode, is_copy_operator
from truetune.inference.decoders.attention import Rows
from truetune.inference.decoders.kv_cache import PADDING, KVCache, Place
from truetune.inference.decoders.passes import DecoderPasses, autocast_cache_off
from truetune.kernels.cuda.capture import GraphRecorder, Uncapturable, Work
from truetune.notices import notice

_FEWEST_ROWS = 32
_NARROWEST = 512
_LOGITS_A_GRAPH = 3  # its memory, in multiples of its result


class _WeightCasts:
    """Stands in for autocast's cache of trained weights, whose copies are freed and made anew after each update.

    A graph reads by address, so these copies stay where they are, and `refresh` writes the new values into them.
    """

    def __init__(self) -> None:
        self.casts: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}

    def in_use(self) -> AbstractContextManager[object]:
        """Inside the block, a cast of a trained weight gives its lasting copy."""
        return dispatch_mode(self._run)

    def _run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_cast = is_copy_operator(operator) and kwargs.get("dtype") is not None
        if not (is_cast and isinstance(args[0], nn.Parameter) and args[0].requires_grad):
            return operator(*args, **kwargs)
        key = (id(args[0]), kwargs["dtype"])
        if key not in self.casts:
            self.casts[key] = (args[0], operator(*args, **kwargs))
        return self.casts[key][1]

    @torch.no_grad()
    def refresh(self) -> None:
        for weight, cast in self.casts.values():
            cast.copy_(weight)


class _Graph(NamedTuple):
    places: Tensor
    replay: Work


class GraphedStep:
    """Padding brings the rows to one of a few shapes, each with its graph. Running a step again does no harm."""

    def __init__(self, passes: DecoderPasses, cache: KVCache, max_rows: int) -> None:
        self._passes = passes
        self._cache = cache
        self._max_rows = max_rows
        self._record = GraphRecorder(passes.device)
        self._graphs: dict[tuple[int, int], _Graph] = {}  # by rows and keys
        self._result_bytes: dict[tuple[int, int], int] = {}
        self._casts = _WeightCasts()
        self._can_capture = True

    def __call__(self, places: Sequence[Place]) -> Tensor:
        if self._can_capture:
            try:
                return self._replayed(places)
            except Uncapturable as error:
                notice("sampler_not_graphed", f"Sampling runs without CUDA graphs, which is slower: {error}.")
                self._can_capture = False
                self._graphs.clear()
                self._result_bytes.clear()
                self._casts = _WeightCasts()
        return self._passes.eager_step(self._cache, self._max_rows)(places)

    @property
    def held_bytes(self) -> int:
        casts = sum(cast.nbytes for _, cast in self._casts.casts.values())
        return casts + _LOGITS_A_GRAPH * sum(self._result_bytes.values())

    def follow_weights(self) -> None:
        """Call this after the weights have changed in place."""
        self._casts.refresh()

    def _replayed(self, places: Sequence[Place]) -> Tensor:
        count = min(_power_of_two(len(places), _FEWEST_ROWS), self._max_rows)
        width = _power_of_two(max(place.position for place in places) + 1, _NARROWEST)
        padded = [*places, *[PADDING] * (count - len(places))]
        values = torch.from_numpy(np.array(padded, dtype=np.int64))
        if (count, width) not in self._graphs:
            self._graphs[count, width] = self._captured(values.to(self._passes.device), width)
        graph = self._graphs[count, width]
        graph.places.copy_(values)
        logits = graph.replay()
        self._result_bytes[count, width] = logits.nbytes
        return logits[: len(places)]

    def _captured(self, places: Tensor, width: int) -> _Graph:
        passes = self._passes
        cache = self._cache
        casts = self._casts

        def decode() -> Tensor:  # it does not hold `self`, so the cache is freed with no wait for the collector
            with autocast_cache_off(), casts.in_use():
                return passes.decode(Rows(places, width), cache)

        return _Graph(places, self._record(decode))


def _power_of_two(number: int, least: int) -> int:
    return max(1 << (number - 1).bit_length(), least)
