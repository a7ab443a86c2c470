"""Continuous batching: a prompt is read once for all its completions, and one that ends makes room for the next."""

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import psutil
import torch
from torch import Tensor

from truetune import console
from truetune.inference.decoders.kv_cache import KVCache, Layer, Place
from truetune.inference.decoders.passes import Passes, Step
from truetune.inference.sampling import Rollout
from truetune.planning.hardware import device_bytes
from truetune.planning.sampler_memory import prefill_tokens

_SHARE_OF_FREE_MEMORY = 0.6
_SHARE_TO_REFILL = 8  # reading prompts holds up all the rows, so it waits until one in this many is free
_LOOK_AHEAD = 16  # batches of waiting prompts that the cache is sized for


@dataclass(eq=False)
class _Group:
    ids: Sequence[int]
    waiting: deque[Rollout]
    running: int = 0
    slots: range | None = None
    logits: Tensor | None = None  # after the prompt, kept while some of its rollouts wait


class ContinuousDecoder:
    def __init__(
        self, passes: Passes, layers: Sequence[Layer], make_step: Callable[[KVCache, int], Step], max_rows: int
    ) -> None:
        self._passes, self._make_step, self._max_rows = passes, make_step, max_rows
        self._cache = KVCache(layers, passes.device)
        self._most_slots = int(_free_bytes(passes.device) * _SHARE_OF_FREE_MEMORY) // self._cache.slot_bytes
        self._groups: deque[_Group] = deque()  # that have waiting rollouts
        self._running: dict[Rollout, tuple[_Group, range]] = {}
        self._step: Step | None = None
        self._said_full = False

    def add(self, rollouts: list[Rollout]) -> None:
        self._groups.append(_Group(rollouts[0].prompt.ids, deque(rollouts)))

    def step(self) -> tuple[list[Rollout], Tensor]:
        for rollout in [rollout for rollout in self._running if rollout.done]:
            group, slots = self._running.pop(rollout)
            self._cache.release(slots)
            group.running -= 1
            self._release_if_ended(group)
        if admitted := self._admit():
            return admitted, self._first_logits([self._running[rollout][0] for rollout in admitted])
        places = [
            Place(rollout.completion.ids[-1], rollout.length - 1, group.slots.start, len(group.ids), slots.start)
            for rollout, (group, slots) in self._running.items()
            if group.slots
        ]
        self._step = self._step or self._make_step(self._cache, self._max_rows)
        return list(self._running), self._step(places)

    def _first_logits(self, groups: list[_Group]) -> Tensor:
        if unread := [group for group in dict.fromkeys(groups) if group.logits is None]:
            slots = [group.slots for group in unread if group.slots]
            read = self._passes.prefill([group.ids for group in unread], slots, self._cache)
            for group, row in zip(unread, read, strict=True):
                group.logits = row
        logits = torch.stack([group.logits for group in groups if group.logits is not None])
        for group in groups:
            group.logits = group.logits if group.waiting else None
        return logits

    def _admit(self) -> list[Rollout]:
        admitted: list[Rollout] = []
        free, tokens = self._max_rows - len(self._running), 0
        refills = free >= min(
            self._max_rows // _SHARE_TO_REFILL, sum(len(g.waiting) for g in islice(self._groups, free + 1))
        )
        while self._groups and len(admitted) < free:
            group = self._groups[0]
            if not group.waiting[0].done:
                if group.slots is None:
                    tokens += len(group.ids)
                    if not refills or (admitted and tokens > prefill_tokens(self._cache.device.type)):
                        break
                if not self._place(group, group.waiting[0]):
                    break
                admitted.append(group.waiting[0])
            group.waiting.popleft()
            if not group.waiting:
                self._release_if_ended(self._groups.popleft())
        return admitted

    def _place(self, group: _Group, rollout: Rollout) -> bool:
        prompt = group.slots or self._take(len(group.ids))
        own = prompt and self._take(rollout.limit)
        if not own:
            if prompt and not group.slots:
                self._cache.release(prompt)
            return False
        group.slots, group.running = prompt, group.running + 1
        self._running[rollout] = group, own
        return True

    def _take(self, count: int) -> range | None:
        cache = self._cache
        if slots := cache.take(count):
            return slots
        groups = list(islice(self._groups, _LOOK_AHEAD * self._max_rows))
        limits = [rollout.limit for group in groups for rollout in group.waiting]
        limits += [rollout.limit for rollout in self._running]
        lengths = [len(group.ids) for group in {*groups, *(group for group, _ in self._running.values())}]
        wanted = 1 + sum(heapq.nlargest(self._max_rows, limits)) + sum(heapq.nlargest(self._max_rows, lengths))
        if cache.slots > 1 and wanted > cache.slots:  # prompts are joining, and more may follow
            wanted = max(wanted, cache.slots * 3 // 2)
        size = max(min(wanted, self._most_slots), 0 if self._running else cache.slots + count)
        if size > cache.slots:
            self._step = None
            cache.grow(size)
        elif wanted > size and not self._said_full:
            self._said_full = True
            console.notice(
                f"Memory has room for fewer than {self._max_rows} completions at once, so sampling is slower. "
                "A lower max_completion_length makes room for more."
            )
        return cache.take(count)

    def _release_if_ended(self, group: _Group) -> None:
        if group.slots and not group.running and not group.waiting:
            self._cache.release(group.slots)
            group.slots = None


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return device_bytes(device) - torch.cuda.memory_allocated(device)
    held = torch.mps.current_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss
    return device_bytes(device) - held
