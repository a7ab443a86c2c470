"""What rollouts need of the model that is training, and where their completions come from."""

import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from torch import Tensor

from truetune.core.head import Head
from truetune.core.step import StepBatch
from truetune.distributed.world import World
from truetune.errors import InputError
from truetune.inference.sampler import Queue
from truetune.inference.sampling import Completion, Prompt, Rollout, Sampling

OnToken = Callable[[Completion], object]  # gets a completion each time that it has grown, on the model's thread
Advance = Callable[[], bool]  # does a little sampling, and returns whether there was any to do


class Policy(Protocol):
    """The model that is training. Every rank makes each call, with the same arguments."""

    world: World
    context_length: int | None
    vocabulary: int

    @property
    def steps(self) -> int:
        """The updates made so far."""

    @property
    def stop_token_ids(self) -> list[int]: ...

    def queue(self, remembered: int) -> AbstractContextManager[Queue]:
        """Give this rank's batch of completions, on the weights as they are now."""

    def keep_in_step(self) -> bool:
        """Within `queue`, with nothing to sample: join a pass that another rank needs. Return whether there was one."""

    def log_probs(self, step: StepBatch, head: Head | None) -> Sequence[Tensor]:
        """Return the log-probs of each example's trained tokens."""

    def reference_log_probs(self, step: StepBatch, head: Head | None) -> Sequence[Tensor]:
        """Return the same under the reference model."""

    def save_weights(self, folder: Path) -> None:
        """Write the weights as they are now, for another engine to load."""


class Backend(Protocol):
    """Writes the completions of one rank's rollouts."""

    overlaps: bool  # it samples while the model trains

    @property
    def busy_seconds(self) -> float:
        """How long it has been sampling, in all."""

    def submit(self, prompt: Prompt, sampling: Sampling, on_token: OnToken | None = None) -> Future[list[Completion]]:
        """Ask for a prompt's completions, from any thread. Cancelling the future ends them."""

    def running(self, remembered: int) -> AbstractContextManager[Advance]:
        """Every rank enters this while it waits for rollouts. So many conversations keep their keys and values."""

    def sync(self) -> None:
        """Take the weights as they are now. Every rank calls it."""

    def close(self) -> None: ...


@dataclass(eq=False)
class _Request:
    """One call of `submit`."""

    prompt: Prompt
    sampling: Sampling
    on_token: OnToken | None
    future: Future[list[Completion]] = field(default_factory=Future)
    rollouts: list[Rollout] = field(default_factory=list)


class OwnSampler:
    """The backend that reads the weights that are training. All requests share one batch, and join it as they come.

    A completion that is under way when training takes its turn goes on afterwards, under the new weights.
    """

    overlaps = False

    def __init__(self, policy: Policy) -> None:
        self.busy_seconds = 0.0
        self._policy = policy
        self._asked: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._writing: dict[Rollout, _Request] = {}

    def submit(self, prompt: Prompt, sampling: Sampling, on_token: OnToken | None = None) -> Future[list[Completion]]:
        request = _Request(prompt, sampling, on_token)
        self._asked.put(request)
        return request.future

    @contextmanager
    def running(self, remembered: int) -> Iterator[Advance]:
        with self._policy.queue(remembered) as batch:
            batch.resume(list(self._writing))
            yield partial(self._advance, batch)

    def sync(self) -> None:
        """There is no copy to update."""

    def close(self) -> None:
        """Nothing is held."""

    def _advance(self, batch: Queue) -> bool:
        while not self._asked.empty():
            self._add(self._asked.get(), batch)
        if not batch:
            return self._policy.keep_in_step()
        began = time.perf_counter()
        for rollout in batch.step():
            request = self._writing[rollout]
            if request.future.cancelled():
                batch.cancel(rollout)
            elif request.on_token and not rollout.done:
                request.on_token(rollout.completion)
            if rollout.done:
                del self._writing[rollout]
                _answer_if_done(request)
        self.busy_seconds += time.perf_counter() - began
        return True

    def _add(self, request: _Request, batch: Queue) -> None:
        try:
            request.rollouts = batch.add(request.prompt, request.sampling)
        except InputError as error:
            with suppress(InvalidStateError):
                request.future.set_exception(error)
            return
        self._writing |= {rollout: request for rollout in request.rollouts if not rollout.done}
        _answer_if_done(request)


def _answer_if_done(request: _Request) -> None:
    if all(rollout.done for rollout in request.rollouts):
        with suppress(InvalidStateError):  # it was cancelled
            request.future.set_result([rollout.completion for rollout in request.rollouts])
