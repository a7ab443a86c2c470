"""A decoding step as a CUDA graph, since launching its kernels takes far longer than running them."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from truetune import console
from truetune.inference.decoders.attention import Rows
from truetune.inference.decoders.kv_cache import FILLER, KVCache, Place
from truetune.inference.decoders.passes import Passes
from truetune.kernels.cuda import capture as capturing
from truetune.kernels.cuda.capture import Uncapturable

Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]
_FEWEST_ROWS, _NARROWEST = 32, 512


def capture(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A function that does what `run` does to the same tensors, and overwrites its last result."""
    last: deque[Tensor] = deque(maxlen=1)
    (graph,) = capturing.capture([lambda: last.append(run())])

    def replay() -> Tensor:
        graph()
        return last[0]

    return replay


class GraphedStep:
    """Filler brings the rows to one of a few shapes, each with its graph. Running a step again does no harm."""

    def __init__(self, passes: Passes, cache: KVCache, max_rows: int, capture: Capture = capture) -> None:
        self._passes, self._cache, self._max_rows, self._capture = passes, cache, max_rows, capture
        self._graphs: dict[tuple[int, int], tuple[Tensor, Callable[[], Tensor]]] | None = {}

    def __call__(self, places: Sequence[Place]) -> Tensor:
        if self._graphs is not None:
            try:
                return self._replayed(places, self._graphs)
            except Uncapturable as error:
                console.notice(f"Sampling runs without CUDA graphs, which is slower: {error}.")
                self._graphs = None
        return self._passes.eager_step(self._cache, self._max_rows)(places)

    def _replayed(
        self, places: Sequence[Place], graphs: dict[tuple[int, int], tuple[Tensor, Callable[[], Tensor]]]
    ) -> Tensor:
        count = min(_power_of_two(len(places), _FEWEST_ROWS), self._max_rows)
        width = _power_of_two(max(place.position for place in places) + 1, _NARROWEST)
        values = torch.from_numpy(np.array([*places, *[FILLER] * (count - len(places))], dtype=np.int64))
        if (count, width) not in graphs:
            fixed = values.to(self._passes.device)
            graphs[count, width] = fixed, self._capture(lambda: self._passes.decode(Rows(fixed, width), self._cache))
        inputs, replay = graphs[count, width]
        inputs.copy_(values)
        return replay()[: len(places)]


def _power_of_two(number: int, least: int) -> int:
    return max(1 << (number - 1).bit_length(), least)
