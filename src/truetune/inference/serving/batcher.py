"""One thread runs the model for all requests, which join its batch between any two steps and share its rows evenly."""

import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

from truetune import console
from truetune.errors import RunError, first_line
from truetune.inference.sampler import Sampler
from truetune.inference.sampling import Prompt, Rollout, Sampling, TokenScore

Result = TypeVar("Result")


class Token(NamedTuple):
    """One sampled token, on its way to a request."""

    choice: int  # the completion's place among all those of its request
    id: int
    log_prob: float
    stops: bool  # it is a stop token
    last: bool
    forced: bool = False  # a grammar left no other choice
    score: TokenScore | None = None

    @classmethod
    def newest(cls, choice: int, rollout: Rollout) -> "Token":
        """Return the token that a rollout has just got."""
        written = rollout.completion
        forced = written.forced[-1:] == [len(written.ids) - 1]
        score = written.scores[-1] if written.scores else None
        return cls(choice, written.ids[-1], written.log_probs[-1], written.finished, rollout.done, forced, score)


@dataclass(eq=False)
class Job:
    """One request's work for the model."""

    prompts: Sequence[Prompt]
    sampling: Sampling
    emit: Callable[[Token | RunError], object]  # called on the model's thread


class _Choice(NamedTuple):
    """One completion of a job."""

    job: Job
    number: int  # among those of its job
    prompt: Prompt
    draw_index: int  # among those of its prompt


class Batcher:
    """A request with many completions gives up rows to one that comes later. Draws go by position, so none changes."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._queue = sampler.queue()
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._waiting: dict[Job, deque[_Choice]] = {}  # in the order of their turns
        self._running: dict[Rollout, _Choice] = {}
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._orders.put(None)
        self._thread.join()

    def submit(self, job: Job) -> None:
        """Start a job, whose prompts must fit the model's context."""
        self._orders.put(partial(self._add, job))

    def cancel(self, job: Job, number: int | None = None) -> None:
        """End one of a job's completions, or all."""
        self._orders.put(partial(self._cancel, job, number))

    def between_steps(self, call: Callable[[], Result]) -> Future[Result]:
        """Run a function that uses the model, on the model's thread."""
        future: Future[Result] = Future()

        def order() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(call())
            except Exception as error:  # a model's own code can raise anything
                future.set_exception(RunError(f"The model could not answer: {first_line(error)}"))

        self._orders.put(order)
        return future

    def _add(self, job: Job) -> None:
        draws = [(prompt, prompt.first_index + at) for prompt in job.prompts for at in range(prompt.count)]
        self._waiting[job] = deque(_Choice(job, number, *draw) for number, draw in enumerate(draws))

    def _cancel(self, job: Job, number: int | None) -> None:
        for rollout, choice in list(self._running.items()):
            if choice.job is job and number in (None, choice.number):
                self._queue.cancel(rollout)
                del self._running[rollout]
        left = deque(choice for choice in self._waiting.pop(job, ()) if number not in (None, choice.number))
        if left:
            self._waiting[job] = left

    def _work(self) -> None:
        while True:
            while not self._orders.empty() or not (self._running or self._waiting):
                order = self._orders.get()
                if order is None:
                    return
                order()
            try:
                if self._waiting:
                    self._start(self._next_turns())
                self._step()
            except Exception as error:  # a model's own code can raise anything, and later requests may still work
                self._fail(RunError(f"The model could not answer: {first_line(error)}"))

    def _next_turns(self) -> list[_Choice]:
        """Give each free row to the job that has the fewest. With none free, take from one that has two more."""
        rows = Counter(choice.job for choice in self._running.values())
        chosen = []
        while self._waiting:
            job = min(self._waiting, key=rows.__getitem__)
            if rows.total() >= self._sampler.max_rows:
                ((busiest, most),) = rows.most_common(1)
                if most < rows[job] + 2:
                    break
                self._pause_newest(busiest)
                rows[busiest] -= 1
            waiting = self._waiting.pop(job)
            chosen.append(waiting.popleft())
            rows[job] += 1
            if waiting:
                self._waiting[job] = waiting
        return chosen

    def _pause_newest(self, job: Job) -> None:
        """What it has written joins its prompt, which is read again when its turn comes."""
        rollout = next(rollout for rollout, choice in reversed(self._running.items()) if choice.job is job)
        choice = self._running.pop(rollout)
        self._queue.cancel(rollout)
        written = rollout.completion.ids
        left = rollout.limit - len(written)
        prompt = replace(choice.prompt, ids=[*choice.prompt.ids, *written], max_completion_length=left)
        self._waiting.setdefault(job, deque()).appendleft(choice._replace(prompt=prompt))

    def _start(self, choices: list[_Choice]) -> None:
        """Those of one prompt go together, so that it is read once."""
        choices.sort(key=lambda choice: (id(choice.job), choice.number))
        for _, group in groupby(choices, lambda choice: id(choice.prompt)):
            together = list(group)
            first = together[0]
            prompt = replace(first.prompt, count=len(together), first_index=first.draw_index)
            self._running.update(zip(self._queue.add(prompt, first.job.sampling), together, strict=True))

    def _step(self) -> None:
        for rollout in self._queue.step():
            choice = self._running[rollout]
            if rollout.done:
                del self._running[rollout]
            choice.job.emit(Token.newest(choice.number, rollout))

    def _fail(self, error: RunError) -> None:
        console.say(f"error: {error}")
        jobs = {*self._waiting, *(choice.job for choice in self._running.values())}
        self._waiting = {}
        self._running = {}
        self._queue = self._sampler.queue()
        for job in jobs:
            job.emit(error)
