"""The one sampler, behind chat, a run's samples, `generate`, `serve` and rollouts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, groupby

import torch
from transformers import PreTrainedModel

from truetune import console
from truetune.errors import InputError
from truetune.inference.decoders.continuous import ContinuousDecoder
from truetune.inference.decoders.selection import Choice, Decoder, choose
from truetune.inference.decoders.stock import StockDecoder
from truetune.inference.draw import draw, seed_of
from truetune.inference.sampling import Completion, Prompt, Rollout, Sampling, default_rows
from truetune.model.capabilities import position_limit, rope_switch_length
from truetune.model.schemes.layers import KeptWeights, exact_inputs, keeping_weights
from truetune.model.vision import Vision
from truetune.model.wrappers import without_peft
from truetune.notices import notice


class Sampler:
    """Samples from `model` as it is at each call, in the mode and autocast that the caller has set.

    Without `fast` it runs the model's own cache. `packs` is False where the start-up check has ruled packing out.

    Attributes:
        kept_bytes: How much of its cache and CUDA graphs it may keep from one `sample` to the next, if any. Between
            the two, only the values of the weights may change.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        stop_token_ids: Iterable[int],
        max_rows: int | None = None,
        *,
        fast: bool = True,
        packs: bool = True,
        vision: Vision | None = None,
    ) -> None:
        self.model = without_peft(model)
        self.stop_token_ids = frozenset(stop_token_ids)
        self.max_rows = max_rows or default_rows(next(model.parameters()).device.type)
        self.context_length = position_limit(model.config)
        self.vision = vision
        self.kept_bytes: int | None = None
        self._fast = fast
        self._packs = packs
        self._kept: ContinuousDecoder | None = None
        self._kept_addresses: list[int] = []

    @cached_property
    def choice(self) -> Choice:
        if not self._fast:
            return Choice()
        with torch.no_grad(), console.quiet_libraries(), exact_inputs(self.model), keeping_weights({}):
            choice = choose(self.model, self._packs)
        torch.clear_autocast_cache()  # the comparison's copies of the weights
        return choice

    def say_if_slow(self) -> None:
        if self.choice.rejections:
            text = f"Sampling runs on {self.choice.name}, which is slower: {self.choice.rejections[0]}."
            notice("sampler_slow", text)

    def sample(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        on_done: Callable[[Rollout], object] | None = None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> list[list[Completion]]:
        """Return each prompt's completions. `on_done` hears of each as it ends. `should_stop` can cut them short."""
        with self.kept_queue() as queue:
            groups = [queue.add(prompt, sampling) for prompt in prompts]
            while queue and not should_stop():
                for rollout in queue.step():
                    if on_done and rollout.done:
                        on_done(rollout)
        return [[rollout.completion for rollout in group] for group in groups]

    def stream(self, prompts: Sequence[Prompt], sampling: Sampling) -> Iterator[Rollout]:
        """Yield a rollout each time that it has got a token. The model runs only while the next one is asked for."""
        queue = self.queue()
        for prompt in prompts:
            queue.add(prompt, sampling)
        while queue:
            yield from queue.step()

    def queue(self, remembered: int = 0) -> "Queue":
        """Return an empty batch. Its prompts reuse the keys and values of the last `remembered` completions."""
        return Queue(self, self._new_decoder(), remembered)

    @contextmanager
    def kept_queue(self, remembered: int = 0) -> Iterator["Queue"]:
        """Give an empty batch, whose memory serves the next one too, as far as `kept_bytes` allows."""
        decoder = self._take_kept() or self._new_decoder()
        yield Queue(self, decoder, remembered)
        if decoder:
            self._keep(decoder)

    def release(self) -> bool:
        """Free what is kept, and keep nothing from now on. Return whether there was any."""
        had_kept = self._kept is not None
        self._kept = None
        self.kept_bytes = None
        if had_kept:
            _say_rebuilt()
        return had_kept

    def _new_decoder(self) -> ContinuousDecoder | None:
        if not self.choice.continuous:
            return None
        return self.choice.continuous(self.max_rows)

    def _keep(self, decoder: ContinuousDecoder) -> None:
        if self.kept_bytes is None:
            return
        if decoder.held_bytes > self.kept_bytes:
            _say_rebuilt()
            return
        self._kept = decoder
        self._kept_addresses = self._addresses()

    def _take_kept(self) -> ContinuousDecoder | None:
        """A call that fails keeps nothing. Nor do graphs outlast a move of the weights, which they read by address."""
        decoder = self._kept
        self._kept = None
        if decoder is None or self._addresses() != self._kept_addresses:
            return None
        decoder.follow_weights()
        return decoder

    def _addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in chain(self.model.parameters(), self.model.buffers())]


def _say_rebuilt() -> None:
    notice(
        "sampler_rebuilt",
        "Training leaves no room to keep the sampler's cache, so it is built again for some steps, which is slower.",
        remedy="A lower `max_num_seqs` or `micro_batch_tokens` makes room.",
    )


class Queue:
    """Completions in progress, on weights that do not change. Prompts can join between any two steps."""

    def __init__(self, sampler: Sampler, continuous: ContinuousDecoder | None, remembered: int) -> None:
        if continuous:
            continuous.remembered = remembered
        self._stops = sampler.stop_token_ids
        self._context = sampler.context_length
        self._takes_images = sampler.vision is not None
        self._rope_switch = rope_switch_length(sampler.model.config)
        pads = sampler.choice.pads and not self._rope_switch
        self._stock = StockDecoder(sampler.model, sampler.max_rows, pads, self._context, sampler.vision)
        self._usual: Decoder = continuous or self._stock
        self._live: dict[Decoder, set[Rollout]] = {self._usual: set(), self._stock: set()}
        self._rounded: KeptWeights = {}  # under qat

    def __len__(self) -> int:
        return sum(map(len, self._live.values()))

    def add(self, prompt: Prompt, sampling: Sampling) -> list[Rollout]:
        self._check(prompt)
        limit = sampling.limit_for(prompt, self._context)
        indices = range(prompt.first_index, prompt.first_index + prompt.count)
        rollouts = [Rollout(prompt, at, sampling, limit, seed_of(prompt.key, at), done=limit < 1) for at in indices]
        if rollouts and limit > 0:
            self._start(rollouts)
        return rollouts

    def resume(self, rollouts: Iterable[Rollout]) -> None:
        """Go on with rollouts that another queue has left unfinished. What they have written is read again."""
        for _, alike in groupby(rollouts, lambda rollout: (id(rollout.prompt), rollout.completion.ids)):
            self._start(list(alike))

    def cancel(self, rollout: Rollout) -> None:
        rollout.done = True
        for live in self._live.values():
            live.discard(rollout)

    @torch.no_grad()
    def step(self) -> list[Rollout]:
        """Run the model once, and return the rollouts that got a token."""
        advanced = []
        for decoder in [decoder for decoder, live in self._live.items() if live]:
            with keeping_weights(self._rounded):
                rollouts, logits = decoder.step()
            for rollout, drawn in zip(rollouts, draw(logits, rollouts), strict=True):
                if rollout.append(drawn, self._stops):
                    self.cancel(rollout)
            advanced += rollouts
        return advanced

    def _start(self, rollouts: list[Rollout]) -> None:
        prompt = rollouts[0].prompt
        # Past the switch, a model rescales the positions of all the rows in its batch.
        switches = self._rope_switch and len(prompt.ids) + rollouts[0].limit > self._rope_switch
        decoder = self._stock if prompt.inputs or prompt.images or switches else self._usual
        decoder.add(rollouts)
        self._live[decoder].update(rollouts)

    def _check(self, prompt: Prompt) -> None:
        size = len(prompt.ids)
        if not size:
            raise InputError("The prompt has no tokens.")
        if prompt.images and not self._takes_images:
            raise InputError("The prompt has an image, and this model or layout takes none.")
        if self._context and size >= self._context:
            raise InputError(f"The prompt has {size:,} tokens; the model's context is {self._context:,}.")
