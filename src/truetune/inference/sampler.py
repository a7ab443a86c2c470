"""The one sampler, behind chat, a run's samples, `generate`, `serve` and rollouts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from truetune import console
from truetune.errors import InputError
from truetune.inference.decoders.decoder import Decoder
from truetune.inference.decoders.selection import Choice, choose
from truetune.inference.decoders.stock import StockDecoder
from truetune.inference.draw import draw, seed_of
from truetune.inference.sampling import Completion, Prompt, Rollout, Sampling
from truetune.model.capabilities import position_limit, rope_switch_length
from truetune.model.vision import Vision
from truetune.planning.sampler_memory import default_rows


class Sampler:
    """Samples from `model` as it is at each call, in the mode and autocast that the caller has set.

    Without `fast` it runs the model's own cache. `packs` is False where the start-up check has ruled packing out.
    """

    def __init__(
        self,
        model: Any,
        stop_token_ids: Iterable[int],
        max_rows: int | None = None,
        *,
        fast: bool = True,
        packs: bool = True,
        vision: Vision | None = None,
    ) -> None:
        self.vision = vision
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.stop_token_ids, self._fast, self._packs = frozenset(stop_token_ids), fast, packs
        self.max_rows = max_rows or default_rows(next(model.parameters()).device.type)
        self.context_length = position_limit(model.config)

    @cached_property
    def choice(self) -> Choice:
        with torch.no_grad(), console.quiet_libraries():
            return choose(self.model, self._packs) if self._fast else Choice()

    def say_if_slow(self) -> None:
        if self.choice.faults:
            console.notice(f"Sampling runs on {self.choice.name}, which is slower: {self.choice.faults[0]}.")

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
        return Queue(self)


class Queue:
    """Completions in progress, on weights that do not change. Prompts can join between any two steps."""

    def __init__(self, sampler: Sampler) -> None:
        choice, rows = sampler.choice, sampler.max_rows
        self._stops, self._context = sampler.stop_token_ids, sampler.context_length
        self._switch = rope_switch_length(sampler.model.config)
        self._stock = StockDecoder(sampler.model, rows, choice.pads and not self._switch, self._context, sampler.vision)
        self._sees = sampler.vision is not None
        self._usual = choice.continuous(rows) if choice.continuous else self._stock
        self._live: dict[Decoder, set[Rollout]] = {self._usual: set(), self._stock: set()}

    def __len__(self) -> int:
        return sum(map(len, self._live.values()))

    def add(self, prompt: Prompt, sampling: Sampling) -> list[Rollout]:
        size, limit = len(prompt.ids), sampling.max_completion_length
        if not size:
            raise InputError("The prompt has no tokens.")
        if prompt.images and not self._sees:
            raise InputError("The prompt has an image, and this model or layout takes none.")
        if self._context and size >= self._context:
            raise InputError(f"The prompt has {size:,} tokens; the model's context is {self._context:,}.")
        limit = min(limit, self._context - size) if self._context else limit
        limit = limit if prompt.max_completion_length is None else min(limit, prompt.max_completion_length)
        indices = range(prompt.first_index, prompt.first_index + prompt.count)
        rollouts = [Rollout(prompt, at, sampling, limit, seed_of(prompt.key, at), done=limit < 1) for at in indices]
        if rollouts and limit > 0:
            # Past the switch, a model rescales the positions of all the rows in its batch.
            switches = self._switch and size + limit > self._switch
            decoder = self._stock if prompt.inputs or prompt.images or switches else self._usual
            decoder.add(rollouts)
            self._live[decoder].update(rollouts)
        return rollouts

    def cancel(self, rollout: Rollout) -> None:
        rollout.done = True
        for live in self._live.values():
            live.discard(rollout)

    @torch.no_grad()
    def step(self) -> list[Rollout]:
        """Returns the rollouts that got a token."""
        advanced = []
        for decoder in [decoder for decoder, live in self._live.items() if live]:
            rollouts, logits = decoder.step()
            for rollout, (token, log_prob, *entropy) in zip(rollouts, draw(logits, rollouts), strict=True):
                completion = rollout.completion
                completion.ids.append(token)
                completion.log_probs.append(log_prob)
                completion.entropies += entropy
                completion.finished = token in self._stops
                if completion.finished or len(completion.ids) >= rollout.limit:
                    self.cancel(rollout)
            advanced += rollouts
        return advanced
