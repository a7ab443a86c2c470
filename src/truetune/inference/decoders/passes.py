"""The model's own forward over packed tokens, with attention that fills and reads the cache."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.compat import attention_of, set_attention
from truetune.core.batch import Indices, Segments
from truetune.inference.decoders.attention import DecodeKernel, Rows
from truetune.inference.decoders.kv_cache import KVCache, Layer, Place
from truetune.model.layers import attention
from truetune.model.layers.attention import AttentionCall, Kernel
from truetune.model.layers.dropout import KeyedDropout
from truetune.model.scorer import switchable_configs

Step = Callable[[Sequence[Place]], Tensor]  # gives the logits, [rows, vocabulary]
_NO_SEGMENTS = Segments(np.zeros(1, np.int64), np.zeros(1, np.int64), np.zeros(0, np.int64))
_NO_DROPOUT = KeyedDropout(nn.Identity(), 0)


class Reading(NamedTuple):
    """A prompt that is to be read into the cache."""

    ids: Indices
    slots: range
    known: Indices  # other slots, which hold its beginning. They may be filled in the same pass.


@contextmanager
def autocast_cache_off() -> Iterator[None]:
    """Keep autocast from holding a copy of each trained weight."""
    was_on = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_on)


class DecoderPasses:
    """Runs a model over prompts, or over one new token a row."""

    def __init__(self, model: PreTrainedModel, prefill_kernel: Kernel, decode_kernel: DecodeKernel) -> None:
        self.model = model
        self._prefill_kernel = prefill_kernel
        self._decode_kernel = decode_kernel
        self.device = model.get_input_embeddings().weight.device
        self._configs = switchable_configs(model)

    def layers(self) -> list[Layer]:
        """Return what attention is called with, as seen in one short pass."""
        found = []

        def note(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
            found.append(Layer(query.shape[1], key.shape[1], key.shape[3], value.shape[3], value.dtype, call))
            return self._prefill_kernel(query, key, value, call)

        self._read([Reading(np.zeros(2, np.int64), range(0), np.zeros(0, np.int64))], note)
        return found

    def prefill(self, prompts: Sequence[Reading], cache: KVCache) -> Tensor:
        """Store the prompts' keys and values in their slots, and return the logits after each.

        What is known already is copied, since a decoding step wants a prompt in one run of slots.
        """
        new = [np.arange(prompt.slots.start + len(prompt.known), prompt.slots.stop) for prompt in prompts]
        computed = self._on_device(np.concatenate(new))
        layers = itertools.count()

        def attend(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
            cache.store(next(layers), computed, key, value)
            return self._prefill_kernel(query, key, value, call)

        if not any(len(prompt.known) for prompt in prompts):
            return self._read(prompts, attend)
        parts = [part for prompt, own in zip(prompts, new, strict=True) for part in (prompt.known, own)]
        sources = self._on_device(np.concatenate(parts))
        every = self._on_device(np.concatenate([np.arange(each.slots.start, each.slots.stop) for each in prompts]))

        def attend_to_known(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
            layer = next(layers)
            cache.store(layer, computed, key, value)
            keys, values = cache.read(layer, sources)
            cache.store(layer, every, keys, values)
            return self._prefill_kernel(query, keys.to(key.dtype), values.to(value.dtype), call)

        return self._read(prompts, attend_to_known)

    def decode(self, rows: Rows, cache: KVCache) -> Tensor:
        layers = itertools.count()

        def attend(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
            return self._decode_kernel(query, key, value, cache, next(layers), rows, call)

        return self._run(rows.token, rows.position, _NO_SEGMENTS, attend)

    def eager_step(self, cache: KVCache, max_rows: int) -> Step:
        def step(places: Sequence[Place]) -> Tensor:
            width = max(place.position for place in places) + 1
            return self.decode(Rows(torch.tensor(places, device=self.device), width), cache)

        return step

    def _read(self, prompts: Sequence[Reading], kernel: Kernel) -> Tensor:
        unknown = [prompt.ids[len(prompt.known) :] for prompt in prompts]
        starts = np.cumsum([0, *map(len, unknown)])
        key_starts = np.cumsum([0, *(len(prompt.ids) for prompt in prompts)])
        tokens = self._on_device(np.concatenate(unknown))
        positions = self._on_device(np.concatenate([np.arange(len(each.known), len(each.ids)) for each in prompts]))
        lasts = self._on_device(starts[1:] - 1)
        head = self.model.get_output_embeddings()
        only_lasts = head.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, lasts], *inputs[1:]))
        with only_lasts, autocast_cache_off():  # a graphed step has copies of its own
            return self._run(tokens, positions, Segments(starts, key_starts, np.arange(key_starts[-1])), kernel)

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.device)

    def _run(self, tokens: Tensor, positions: Tensor, segments: Segments, kernel: Kernel) -> Tensor:
        with ExitStack() as stack:
            for config in self._configs:
                stack.callback(set_attention, config, attention_of(config))
                set_attention(config, attention.IMPLEMENTATION)
            stack.enter_context(attention.attending(attention.TreeMask(segments, kernel, _NO_DROPOUT)))
            # Given no mask, transformers reads the positions back from the device to look for packed sequences.
            mask = torch.ones_like(tokens, dtype=torch.bool)
            inputs = {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": mask[None]}
            logits: Tensor = self.model(**inputs, use_cache=False, return_dict=True).logits[0]
        return logits
