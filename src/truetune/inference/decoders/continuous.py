"""Continuous batching: a prompt is read once for all its completions, and one that ends makes room for the next.

A decoder that remembers keeps ended completions in the cache, so that a next turn reads only what is new.
"""

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from truetune.core.batch import Indices
from truetune.distributed.device_memory import device_bytes
from truetune.inference.decoders.cuda_graphs import GraphedStep
from truetune.inference.decoders.kv_cache import Cached, KVCache, Layer, Place, Prefixes
from truetune.inference.decoders.passes import DecoderPasses, Reading, Step
from truetune.inference.sampling import Rollout, prefill_tokens
from truetune.notices import notice

_SHARE_OF_FREE_MEMORY = 0.6
_SHARE_TO_REFILL = 8  # reading prompts holds up all the rows, so it waits until one in this many is free
_LOOK_AHEAD = 16  # batches of waiting prompts that the cache is sized for
_COPIES_A_TOKEN = 8  # so many known tokens of a prompt count as one that is computed


@dataclass(eq=False)
class _Group:
    """The completions of one prompt."""

    ids: Indices
    waiting: deque[Rollout]
    rows: int = 0  # that run, or are remembered
    slots: range | None = None
    logits: Tensor | None = None  # after the prompt, kept while some of its rollouts wait
    cached: Cached | None = None  # once it is read, in a decoder that remembers


class _Row(NamedTuple):
    group: _Group
    slots: range  # of the completion's own tokens


class ContinuousDecoder:
    """Decodes up to `max_rows` completions at once, over one cache.

    Attributes:
        remembered: How many ended completions stay in the cache, as far as memory allows. With 0, no prompt takes
            anything from another.
    """

    def __init__(
        self, passes: DecoderPasses, layers: Sequence[Layer], make_step: Callable[[KVCache, int], Step], max_rows: int
    ) -> None:
        self._passes = passes
        self._make_step = make_step
        self._max_rows = max_rows
        self._cache = KVCache(layers, passes.device)
        self._most_slots = self._slots_that_fit()
        self._groups: deque[_Group] = deque()  # that have waiting rollouts
        self._running: dict[Rollout, _Row] = {}
        self._ended: dict[Cached, _Row] = {}  # the least recently used first
        self._prefixes = Prefixes()
        self.remembered = 0
        self._step: Step | None = None
        self._said_full = False

    @property
    def held_bytes(self) -> int:
        """The memory of its cache and its graphs."""
        graphs = 0
        if isinstance(self._step, GraphedStep):
            graphs = self._step.held_bytes
        return self._cache.slots * self._cache.slot_bytes + graphs

    def follow_weights(self) -> None:
        """Forget all rollouts, and make ready for new ones after the weights have changed in place."""
        self._groups.clear()
        self._running.clear()
        self._ended.clear()
        self._prefixes = Prefixes()
        self._cache.release_all()
        self._most_slots = self._slots_that_fit()
        if isinstance(self._step, GraphedStep):
            self._step.follow_weights()
        else:
            self._step = None

    def add(self, rollouts: list[Rollout]) -> None:
        first = rollouts[0]
        self._groups.append(_Group(np.array([*first.prompt.ids, *first.completion.ids], np.int64), deque(rollouts)))

    def step(self) -> tuple[list[Rollout], Tensor]:
        for rollout in [rollout for rollout in self._running if rollout.done]:
            self._end(rollout, self._running.pop(rollout))
        admitted = self._admit()
        if admitted:
            return admitted, self._first_logits([self._running[rollout].group for rollout in admitted])
        places = [
            Place(rollout.completion.ids[-1], rollout.length - 1, group.slots.start, len(group.ids), slots.start)
            for rollout, (group, slots) in self._running.items()
            if group.slots
        ]
        if self._step is None:
            self._step = self._make_step(self._cache, self._max_rows)
        return list(self._running), self._step(places)

    def _slots_that_fit(self) -> int:
        room = _free_bytes(self._passes.device) + (self._cache.slots - 1) * self._cache.slot_bytes
        return int(room * _SHARE_OF_FREE_MEMORY) // self._cache.slot_bytes

    def _first_logits(self, groups: list[_Group]) -> Tensor:
        unread = [group for group in dict.fromkeys(groups) if group.logits is None]
        if unread:
            for group, row in zip(unread, self._read(unread), strict=True):
                group.logits = row
        logits = torch.stack([group.logits for group in groups if group.logits is not None])
        for group in groups:
            if not group.waiting:
                group.logits = None
        return logits

    def _read(self, groups: list[_Group]) -> Tensor:
        """Read prompts in one pass. Each takes its beginning from the cache, or from one before it."""
        readings = []
        outgrown = []
        for group in groups:
            assert group.slots
            source, known = self._prefixes.longest(group.ids[:-1])  # the last token gives the logits
            readings.append(Reading(group.ids, group.slots, known))
            if source and len(known) == len(source.ids):
                outgrown.append(source)
            if self.remembered:
                group.cached = Cached(group.ids, np.concatenate([known, _indices(group.slots)[len(known) :]]))
                self._prefixes.add(group.cached)
        logits = self._passes.prefill(readings, self._cache)
        for group in groups:
            if group.cached and group.slots:
                group.cached.slots = _indices(group.slots)
        for source in outgrown:  # a new prompt has a copy of all of it
            if source in self._ended:
                self._forget(source)
        return logits

    def _end(self, rollout: Rollout, row: _Row) -> None:
        """Free an ended rollout's slots, or keep those that hold its tokens. The last token has none."""
        prompt = row.group.cached
        if prompt is None:
            self._release(row)
            return
        ids = np.array([*rollout.prompt.ids, *rollout.completion.ids[:-1]], np.int64)
        used = max(len(ids) - len(prompt.ids), 1)
        self._cache.release(row.slots[used:])
        cached = Cached(ids, np.concatenate([prompt.slots, _indices(row.slots[:used])]))
        self._prefixes.add(cached)
        self._ended[cached] = _Row(row.group, row.slots[:used])
        while len(self._ended) > self.remembered:
            self._forget(next(iter(self._ended)))

    def _forget(self, cached: Cached) -> None:
        self._prefixes.remove(cached)
        self._release(self._ended.pop(cached))

    def _release(self, row: _Row) -> None:
        self._cache.release(row.slots)
        row.group.rows -= 1
        self._release_if_ended(row.group)

    def _work_to_read(self, group: _Group) -> int:
        """Return what a prompt costs, in tokens, and make what it will reuse the last to be forgotten."""
        source, known = self._prefixes.longest(group.ids[:-1])
        if source in self._ended:
            self._ended[source] = self._ended.pop(source)
        return len(group.ids) - len(known) + len(known) // _COPIES_A_TOKEN

    def _admit(self) -> list[Rollout]:
        """Start waiting rollouts, as far as rows, slots and one pass over new prompts allow."""
        free_rows = self._max_rows - len(self._running)
        waiting = sum(len(group.waiting) for group in islice(self._groups, free_rows + 1))
        reads_prompts = free_rows >= min(self._max_rows // _SHARE_TO_REFILL, waiting)
        admitted: list[Rollout] = []
        prompt_tokens = 0
        while self._groups and len(admitted) < free_rows:
            group = self._groups[0]
            rollout = group.waiting[0]
            if not rollout.done:
                if group.slots is None:
                    prompt_tokens += self._work_to_read(group)
                    if not reads_prompts or (admitted and prompt_tokens > prefill_tokens(self._cache.device.type)):
                        break
                if not self._place(group, rollout):
                    break
                admitted.append(rollout)
            group.waiting.popleft()
            if not group.waiting:
                self._release_if_ended(self._groups.popleft())
        return admitted

    def _place(self, group: _Group, rollout: Rollout) -> bool:
        prompt_slots = group.slots or self._take(len(group.ids))
        if prompt_slots is None:
            return False
        own_slots = self._take(rollout.limit)
        if own_slots is None:
            if group.slots is None:
                self._cache.release(prompt_slots)
            return False
        group.slots = prompt_slots
        group.rows += 1
        self._running[rollout] = _Row(group, own_slots)
        return True

    def _take(self, count: int) -> range | None:
        cache = self._cache
        slots = cache.take(count)
        if slots:
            return slots
        wanted = self._slots_wanted()
        size = min(wanted, self._most_slots)
        while size <= cache.slots and self._ended:
            self._forget(next(iter(self._ended)))
            slots = cache.take(count)
            if slots:
                return slots
        if not self._running:  # one completion must run, whatever it takes
            size = max(size, cache.slots + count)
        if size > cache.slots:
            self._step = None
            cache.grow(size)
        elif wanted > size and not self._said_full:
            self._said_full = True
            notice(
                "sampler_memory_full",
                f"Memory has room for fewer than {self._max_rows} completions at once, so sampling is slower.",
                remedy="A lower `max_completion_length` makes room for more.",
            )
        return cache.take(count)

    def _slots_wanted(self) -> int:
        """Return enough for a full batch of the longest prompts and completions in sight."""
        waiting = list(islice(self._groups, _LOOK_AHEAD * self._max_rows))
        limits = [rollout.limit for group in waiting for rollout in group.waiting]
        limits += [rollout.limit for rollout in self._running]
        groups = {*waiting, *(row.group for row in self._running.values())}
        lengths = [len(group.ids) for group in groups]
        wanted = 1 + sum(heapq.nlargest(self._max_rows, limits)) + sum(heapq.nlargest(self._max_rows, lengths))
        if self._ended:  # with room for the holes between them
            wanted = (wanted + sum(len(cached.ids) for cached in self._ended)) * 3 // 2
        if 1 < self._cache.slots < wanted:  # prompts are joining, and more may follow
            return max(wanted, self._cache.slots * 3 // 2)
        return wanted

    def _release_if_ended(self, group: _Group) -> None:
        if group.slots and not group.rows and not group.waiting:
            self._cache.release(group.slots)
            group.slots = None
            if group.cached:
                self._prefixes.remove(group.cached)


def _indices(slots: range) -> Indices:
    return np.arange(slots.start, slots.stop)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        held = torch.cuda.memory_allocated(device)
    elif device.type == "mps":
        held = torch.mps.current_allocated_memory()
    else:
        held = psutil.Process().memory_info().rss
    return device_bytes(device) - held
