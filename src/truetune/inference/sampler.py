"""The one sampler, behind chat, a run's samples, `generate`, `serve` and rollouts."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from truetune.errors import InputError
from truetune.inference.decoders.decoder import Decoder
from truetune.inference.decoders.stock import StockDecoder
from truetune.inference.draw import draw, seed_of
from truetune.inference.sampling import Completion, Prompt, Rollout, Sampling


def default_rows(device_type: str) -> int:
    return 256 if device_type == "cuda" else 64


def context_length(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


class Sampler:
    """Samples from `model` as it is at each call, in the mode and autocast that the caller has set."""

    def __init__(self, model: Any, stop_token_ids: Iterable[int], max_rows: int | None = None) -> None:
        self.model, self.stop_token_ids = model, frozenset(stop_token_ids)
        self.max_rows = max_rows or default_rows(next(model.parameters()).device.type)
        self.context_length = context_length(model)

    def sample(
        self, prompts: Sequence[Prompt], sampling: Sampling, on_done: Callable[[Rollout], object] | None = None
    ) -> list[list[Completion]]:
        """For each prompt, its completions."""
        queue = self.queue()
        groups = [queue.add(prompt, sampling) for prompt in prompts]
        while queue:
            for rollout in queue.step():
                if on_done and rollout.done:
                    on_done(rollout)
        return [[rollout.completion for rollout in group] for group in groups]

    def stream(self, prompts: Sequence[Prompt], sampling: Sampling) -> Iterator[Rollout]:
        """A rollout each time that it has got a token. The model runs only while the next one is asked for."""
        queue = self.queue()
        for prompt in prompts:
            queue.add(prompt, sampling)
        while queue:
            yield from queue.step()

    def queue(self) -> "Queue":
        return Queue(StockDecoder(self.model, self.max_rows), self.stop_token_ids, self.context_length)


class Queue:
    """Completions in progress, on weights that do not change. Prompts can join between any two steps."""

    def __init__(self, decoder: Decoder, stop_token_ids: frozenset[int], context: int | None) -> None:
        self._decoder, self._stops, self._context = decoder, stop_token_ids, context
        self._waiting: deque[Rollout] = deque()
        self._running: list[Rollout] = []

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, prompt: Prompt, sampling: Sampling) -> list[Rollout]:
        size, limit = len(prompt.ids), sampling.max_completion_length
        if not size:
            raise InputError("The prompt has no tokens.")
        if self._context and size >= self._context:
            raise InputError(f"The prompt has {size:,} tokens; the model's context is {self._context:,}.")
        limit = min(limit, self._context - size) if self._context else limit
        limit = limit if prompt.max_completion_length is None else min(limit, prompt.max_completion_length)
        indices = range(prompt.first_index, prompt.first_index + prompt.count)
        rollouts = [Rollout(prompt, at, sampling, limit, seed_of(prompt.key, at), done=limit < 1) for at in indices]
        self._waiting.extend(rollout for rollout in rollouts if not rollout.done)
        return rollouts

    def cancel(self, rollout: Rollout) -> None:
        if not rollout.done:
            rollout.done = True
            (self._running if rollout in self._running else self._waiting).remove(rollout)

    @torch.no_grad()
    def step(self) -> list[Rollout]:
        """One forward pass. Returns the rollouts that got a token from it."""
        running = self._running = self._running + self._decoder.admit(self._waiting, self._running)
        for rollout, (token, log_prob, *entropy) in zip(
            running, draw(self._decoder.logits(running), running), strict=True
        ):
            completion = rollout.completion
            completion.ids.append(token)
            completion.log_probs.append(log_prob)
            completion.entropies += entropy
            completion.finished = token in self._stops
            rollout.done = completion.finished or len(completion.ids) >= rollout.limit
        self._running = [rollout for rollout in running if not rollout.done]
        return running
