"""One thread runs the model for all requests, which join its batch between any two steps."""

import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from truetune import console
from truetune.errors import RunError, first_line
from truetune.inference.sampling import Prompt, Rollout, Sampling

if TYPE_CHECKING:
    from truetune.inference.sampler import Sampler


class Token(NamedTuple):
    choice: int  # the completion's place among all those of its request
    id: int
    log_prob: float
    stops: bool  # it is a stop token
    last: bool


@dataclass(eq=False)
class Job:
    prompts: Sequence[Prompt]
    sampling: Sampling
    emit: Callable[[Token | RunError], object]  # called on the model's thread
    rollouts: list[Rollout] = field(default_factory=list)


class Batcher:
    def __init__(self, sampler: "Sampler") -> None:
        self._sampler, self._queue = sampler, sampler.queue()
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._owners: dict[Rollout, tuple[Job, int]] = {}
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._orders.put(None)
        self._thread.join()

    def submit(self, job: Job) -> None:
        """Its prompts must fit the model's context."""
        self._orders.put(partial(self._add, job))

    def cancel(self, job: Job, choice: int | None = None) -> None:
        self._orders.put(partial(self._cancel, job, choice))

    def _add(self, job: Job) -> None:
        job.rollouts = [rollout for prompt in job.prompts for rollout in self._queue.add(prompt, job.sampling)]
        self._owners |= {rollout: (job, choice) for choice, rollout in enumerate(job.rollouts)}

    def _cancel(self, job: Job, choice: int | None) -> None:
        for rollout in job.rollouts if choice is None else [job.rollouts[choice]]:
            self._queue.cancel(rollout)
            self._owners.pop(rollout, None)

    def _work(self) -> None:
        while True:
            while not (self._queue and self._orders.empty()):
                if (order := self._orders.get()) is None:
                    return
                order()
            try:
                self._step()
            except Exception as error:  # a model's own code can raise anything, and later requests may still work
                console.say(f"error: {(fault := RunError(f'The model could not answer: {first_line(error)}'))}")
                jobs, self._owners, self._queue = {job for job, _ in self._owners.values()}, {}, self._sampler.queue()
                for job in jobs:
                    job.emit(fault)

    def _step(self) -> None:
        for rollout in self._queue.step():
            job, choice = self._owners.pop(rollout) if rollout.done else self._owners[rollout]
            written = rollout.completion
            job.emit(Token(choice, written.ids[-1], written.log_probs[-1], written.finished, rollout.done))
