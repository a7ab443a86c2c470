"""Many batches through a model, a block at a time, so that only one block's weights are ever in memory.

The model's own forward runs once for each batch, in a thread that does nothing but the work between the blocks. At
each block it hands over the arguments, and waits. So every architecture's masks, positions and shared keys are its own.
"""

import copy
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.errors import RunError, first_line
from truetune.model.weights.lazy import value_of

_TOKENS_A_BATCH = 2048
_STOP = object()


@dataclass(frozen=True)
class Call:
    """What the model gives a block for one batch. `is_real` is False at the padding."""

    block: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_real: Tensor

    def run(self, block: nn.Module, device: torch.device) -> Any:
        """Return the block's result, on the CPU."""
        kwargs = {key: _moved(value, device) for key, value in self.kwargs.items()}
        return _moved(block(*_moved(self.args, device), **kwargs), torch.device("cpu"))

    def real_rows(self, values: Tensor) -> Tensor:
        """Return a tensor of the block as `[tokens, width]`, without the padding if it has a row for each token."""
        rows = values.flatten(0, -2)
        if len(rows) != self.is_real.numel():
            return rows
        return rows[self.is_real.flatten().to(rows.device)]


def walk(
    model: PreTrainedModel, blocks: Sequence[str], sequences: Sequence[NDArray[np.int64]], device: torch.device
) -> Generator[tuple[str, nn.Module, list[Call]], None, None]:
    """Yield each block's name, a copy of it on `device`, and its calls. Later blocks get the outputs of that copy.

    Args:
        model: A model whose weights stay in their files. Its blocks are of no more use afterwards.
        blocks: Their names.
        sequences: The tokens to run.
        device: Where the blocks compute.
    """
    passes = [_Pass(model, batch) for batch in _batches(sequences)]
    for name in blocks:
        model.get_submodule(name).forward = _handing_over(name)
    try:
        embedding = value_of(model.get_input_embeddings().weight)  # while this is held, it is read only once
        calls = [each.begin() for each in passes]
        del embedding
        done = set()
        while calls[0] is not None:
            name = calls[0].block
            waiting = [call for call in calls if call is not None and call.block == name]
            if len(waiting) < len(calls):
                raise RunError("The model cannot be calibrated: the blocks that it runs depend on its input.")
            if name in done:
                raise RunError("The model cannot be calibrated: it runs a block more than once.")
            done.add(name)
            block = copy.deepcopy(model.get_submodule(name)).to(device)
            del block.forward
            yield name, block, waiting
            del waiting
            for at, each in enumerate(passes):
                calls[at] = each.resume(_run(calls[at], block, device))
            del block
    finally:
        for each in passes:
            each.stop()


@torch.no_grad()
def _run(call: Call | None, block: nn.Module, device: torch.device) -> Any:
    assert call is not None
    return call.run(block, device)


class _Stopped(BaseException):
    """Ends a pass that nobody waits for any more."""


class _Pass(threading.Thread):
    """One batch's way through the model. It runs only while the walk waits for it."""

    def __init__(self, model: PreTrainedModel, batch: Sequence[NDArray[np.int64]]) -> None:
        super().__init__(daemon=True)
        self.requests: SimpleQueue[Call | Exception | None] = SimpleQueue()
        self.replies: SimpleQueue[Any] = SimpleQueue()
        self._model = model
        # Padding is on the right. No token sees later ones, so no mask is needed.
        longest = max(map(len, batch))
        self._ids = torch.from_numpy(np.stack([np.pad(ids, (0, longest - len(ids)), "edge") for ids in batch]))
        self.is_real = torch.arange(longest) < torch.tensor([len(ids) for ids in batch])[:, None]

    def begin(self) -> Call | None:
        self.start()
        return self._next_call()

    def resume(self, result: object) -> Call | None:
        """Give the model a block's result. Returns its next call, or None after the last block."""
        self.replies.put(result)
        return self._next_call()

    def stop(self) -> None:
        if self.is_alive():
            self.replies.put(_STOP)
            self.join()

    def run(self) -> None:
        try:
            with torch.no_grad():
                self._model.base_model(input_ids=self._ids, use_cache=False)
            self.requests.put(None)
        except _Stopped:
            return
        except Exception as error:  # a model's own code can raise anything
            self.requests.put(error)

    def _next_call(self) -> Call | None:
        request = self.requests.get()
        if isinstance(request, Exception):
            raise RunError(f"The model could not run on the calibration rows: {first_line(request)}") from request
        return request


def _handing_over(block: str) -> Callable[..., Any]:
    def forward(*args: object, **kwargs: object) -> Any:
        own = threading.current_thread()
        assert isinstance(own, _Pass)
        own.requests.put(Call(block, args, kwargs, own.is_real))
        reply = own.replies.get()
        if reply is _STOP:
            raise _Stopped
        return reply

    return forward


def _batches(sequences: Sequence[NDArray[np.int64]]) -> Iterator[list[NDArray[np.int64]]]:
    """Put sequences of like lengths together."""
    remaining = sorted(sequences, key=len, reverse=True)
    while remaining:
        count = max(_TOKENS_A_BATCH // len(remaining[0]), 1)
        yield remaining[:count]
        remaining = remaining[count:]


def _moved(value: Any, device: torch.device) -> Any:
    """A dict stays the same object, since blocks pass keys and values on in one."""
    if isinstance(value, Tensor):
        return value.to(device)
    if type(value) in (tuple, list):
        return type(value)(_moved(each, device) for each in value)
    return value
