"""One rollout's side of the endpoint: it samples for the agent's requests, and records each as a call."""

import asyncio
import hashlib
import json
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import NoReturn

from truetune.data.tokenizers.encoder import TextEncoder
from truetune.endpoint import Json
from truetune.errors import InputError, RunError
from truetune.inference.sampling import Completion, Prompt, Sampling
from truetune.inference.serving.batcher import Job, Token
from truetune.inference.serving.choices import Choice
from truetune.rl.rewards.agent_programs import AgentFailed
from truetune.rl.rollouts.agents.spelling import Spelling
from truetune.rl.rollouts.backends import Backend
from truetune.rl.rollouts.live import Live, Updates


class _Draw:
    """One completion of a request, whose tokens go to its job as they come."""

    def __init__(self, job: Job, number: int, prompt: Prompt, sampling: Sampling, backend: Backend, updates: int):
        self.prompt = prompt
        self.updates = updates
        self.sent = 0
        self.error: BaseException | None = None  # the backend's
        self._job = job
        self._number = number
        self._completion = Completion()
        self.future = backend.submit(prompt, sampling, self._send)
        self.future.add_done_callback(self._end)

    def first(self, count: int) -> Completion:
        """Return the completion as far as the agent has got it."""
        whole = self._completion
        return Completion(
            ids=whole.ids[:count],
            log_probs=whole.log_probs[:count],
            entropies=whole.entropies[:count],
            finished=whole.finished and count == len(whole.ids),
            forced=[place for place in whole.forced if place < count],
        )

    def _send(self, completion: Completion, has_ended: bool = False) -> None:
        self._completion = completion
        for at in range(self.sent, len(completion.ids)):
            last = has_ended and at == len(completion.ids) - 1
            token = Token(
                self._number, completion.ids[at], completion.log_probs[at], last and completion.finished, last
            )
            score = completion.scores[at] if completion.scores else None
            self.sent = at + 1
            self._job.emit(token._replace(forced=at in completion.forced, score=score))

    def _end(self, future: Future[list[Completion]]) -> None:
        if future.cancelled():
            return
        self.error = future.exception()
        if self.error:
            self._job.emit(RunError(str(self.error)))
        elif future.result()[0].ids:
            self._send(future.result()[0], has_ended=True)
        else:
            self._job.emit(RunError("The prompt fills the model's context."))


class Session:
    """The `Writer` of one rollout. It is used on the rollouts' event loop alone.

    Attributes:
        last_answer: The message of the latest call, or for a text completion its `content` alone.
        stopped: Fails with the reason why the rollout cannot go on: an `AgentFailed`, or an error of the run.
    """

    def __init__(self, live: Live, backend: Backend, updates: Updates, encoder: TextEncoder, most_calls: int) -> None:
        self.last_answer: Json = {}
        self.stopped: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._live = live
        self._backend = backend
        self._updates = updates
        self._most_calls = most_calls
        self._spelling = Spelling(encoder)
        self._asked = Counter[bytes]()  # how often each prompt was
        self._under_way: dict[Job, list[_Draw]] = {}
        self._own_seconds = 0.0
        self._counted_until = time.monotonic()

    def own_seconds(self) -> float:
        """Return how long the agent has run without waiting for the model."""
        now = time.monotonic()
        if not self._under_way:
            self._own_seconds += now - self._counted_until
        self._counted_until = now
        return self._own_seconds

    def respelled(self, prompt: Prompt) -> Prompt:
        if prompt.images:  # their places would move
            return prompt
        return replace(prompt, ids=self._spelling.respelled(prompt.ids))

    def submit(self, job: Job) -> None:
        if self._asked.total() + sum(prompt.count for prompt in job.prompts) > self._most_calls:
            self._stop(AgentFailed(f"made more than max_agent_calls, {self._most_calls:,} calls"))
        if self.stopped.done():
            raise InputError("This rollout has ended.")
        run = self._live.sampling
        sampling = replace(
            job.sampling,
            max_completion_length=min(job.sampling.max_completion_length, run.max_completion_length),
            temperature=run.temperature,
            top_p=run.top_p,
            top_k=run.top_k,
            entropies=run.entropies,
        )
        prompts = [self._own_prompt(prompt, index) for prompt in job.prompts for index in range(prompt.count)]
        self.own_seconds()
        self._under_way[job] = [
            _Draw(job, number, prompt, sampling, self._backend, self._updates())
            for number, prompt in enumerate(prompts)
        ]

    def cancel(self, job: Job, number: int | None = None) -> None:
        if job not in self._under_way:
            return
        if number is not None:
            self._under_way[job][number].future.cancel()
            return
        # The agent has left. It may have acted on a part of a stream.
        self._record(job, [draw.sent for draw in self._under_way[job]])

    def finished(self, job: Job, choices: Sequence[Choice]) -> None:
        if job not in self._under_way:
            return
        self._record(job, [len(choice.tokens) for choice in choices])
        own_limit = job.sampling.max_completion_length  # an agent that asks for less means its answers to end there
        has_own_limit = own_limit < self._live.sampling.max_completion_length
        for choice in choices:
            if choice.finish_reason == "length" and not (has_own_limit and len(choice.tokens) == own_limit):
                self._live.episode.finished = False
        whole = choices[0].whole()
        self.last_answer = whole.get("message") or {"content": whole["text"]}
        self._live.tool_calls += map(_with_read_arguments, self.last_answer.get("tool_calls", ()))

    def score(self, ids: Sequence[int], alternatives: int) -> NoReturn:
        raise InputError("The log-probs of a prompt are not given while a model trains.")

    def close(self) -> None:
        """End the requests that are under way, and take no more."""
        self.stopped.cancel()
        for job in list(self._under_way):
            self.cancel(job)
            job.emit(RunError("This rollout has ended."))

    def _own_prompt(self, prompt: Prompt, index: int) -> Prompt:
        """Give a completion draws of its own, which follow from what it asks and not from when."""
        asked = hashlib.blake2b(repr([list(prompt.ids), prompt.images]).encode()).digest()
        self._asked[asked] += 1
        key = self._live.key
        digest = hashlib.blake2b(repr([key.seed, self._live.index, asked, self._asked[asked]]).encode(), digest_size=7)
        own_key = key._replace(seed=int.from_bytes(digest.digest()))
        return replace(prompt, count=1, first_index=index, key=own_key)

    def _record(self, job: Job, counts: list[int]) -> None:
        self.own_seconds()
        episode = self._live.episode
        for draw, count in zip(self._under_way.pop(job), counts, strict=True):
            draw.future.cancel()
            if draw.error and not isinstance(draw.error, InputError):  # no fault of the agent's
                self._stop(draw.error)
            if count:
                episode.add_call(draw.prompt, draw.first(count), draw.updates)
                self._spelling.add(episode.calls[-1])

    def _stop(self, reason: BaseException) -> None:
        if not self.stopped.done():
            self.stopped.set_exception(reason)


def _with_read_arguments(call: Json) -> Json:
    """Return a call as a chat's message holds it. In an answer of the API, its arguments are text."""
    function = call["function"]
    return {"type": "function", "function": function | {"arguments": json.loads(function["arguments"])}}
