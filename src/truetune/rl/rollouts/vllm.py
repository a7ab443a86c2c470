"""Rollouts from stock `vllm serve` servers, which read new weights from a folder that all the machines see."""

import math
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np

from truetune import files
from truetune.config import RunConfig
from truetune.core.step import StepBatch
from truetune.core.tree import TokenPath, Tree
from truetune.errors import InputError, TruetuneError
from truetune.inference.sampling import Completion, Key, Prompt, Sampling
from truetune.notices import notice
from truetune.rl.rollouts.backends import Advance, OnToken, Policy
from truetune.rl.rollouts.threads import start_thread
from truetune.rl.rollouts.vllm_api import VLLMApi, Weights
from truetune.rl.rollouts.vllm_proof import LogProbs, SyncProof

Result = TypeVar("Result")

_MOST_REQUESTS = 256  # to each server, from each rank
_REMEMBERED_PROMPTS = 1 << 14
_PROBE_TOKENS = 64  # in all the answers that prove a sync
_PROBE_TOP_K = 3  # so that they stay among the alternatives
_PROBE_ALTERNATIVES = 20  # the most that vLLM gives by default
_MOST_PROBE_ANSWERS = 8
_LONGEST_PROBE_PROMPT = 128


class VLLMServer:
    """Spreads requests over the run's servers, and keeps their weights those that are training.

    A completion comes from one set of weights. Under a new adapter, those in progress end on the old one. For all
    weights, new requests wait while those in progress end and the servers load.

    Args:
        prompt: One of the run's prompts. Answers to it prove each sync.
        quantized: Whether the trainer's base is quantised.
    """

    def __init__(self, policy: Policy, config: RunConfig, prompt: Sequence[int], quantized: bool) -> None:
        self._policy = policy
        self._world = policy.world
        self._stops = frozenset(policy.stop_token_ids)
        seconds = config.rewards.vllm_server_timeout
        self._servers = [VLLMApi(url, seconds) for url in config.rewards.vllm_server_base_url]
        self._proofs = [SyncProof(server.url, quantized) for server in self._servers]
        limits = [policy.context_length, *(server.context for server in self._servers)]
        self._context = min(filter(None, limits), default=None)
        self._parent = Path(config.output.output_dir or tempfile.gettempdir()).absolute()  # of the weights' folders
        self._prompt = list(prompt[-_LONGEST_PROBE_PROMPT:]) or [0]
        self._probe_length = min(config.sampling.max_completion_length or _PROBE_TOKENS, _PROBE_TOKENS // 2)
        self._probe: list[list[int]] = []  # answers to the prompt
        self._steps: int | None = None  # of the weights that the servers have
        self._adapter: str | None = None  # that new requests name
        self._loaded_adapters: list[str] = []
        self._slots = threading.Semaphore(_MOST_REQUESTS * len(self._servers))
        self._changed = threading.Condition()  # guards what follows
        self._held_back = False
        self._by_adapter = Counter[str | None]()  # requests in progress
        self._by_server = Counter[VLLMApi]()
        self._turns = self._world.rank
        # A row's completions and their later turns go to the server that has their beginning in its cache.
        self._server_for = lru_cache(_REMEMBERED_PROMPTS)(self._least_busy)

    def check_log_probs(self, sampling: Sampling) -> None:
        """Check which log-probs the servers give.

        A training pass applies the temperature, but not top_p or top_k. vLLM's log-probs have all three, or none.
        """
        tempered = sampling.temperature != 1
        cut = sampling.top_p < 1 or sampling.top_k > 0
        if tempered and cut:
            raise InputError("With vllm_server_base_url, change either temperature, or top_p and top_k, not both.")
        if not tempered and not cut:
            return
        for server in self._servers:
            if tempered != server.processes_log_probs(self._prompt):
                mode = "processed_logprobs" if tempered else "raw_logprobs"
                raise InputError(
                    f"The log-probs of the vLLM server at {server.url} would not be those of a training pass. "
                    f"With these sampling settings, start it with --logprobs-mode {mode}."
                )

    def complete(self, prompt: Prompt, sampling: Sampling) -> list[Completion]:
        """Return a prompt's completions. Any number of threads can call this."""
        limit = sampling.limit_for(prompt, self._context)
        if limit < 1:
            return [Completion() for _ in range(prompt.count)]
        with self._slots, self._in_progress(prompt.key) as (server, model):
            return server.complete(model, prompt, replace(sampling, max_completion_length=limit), self._stops)

    def sync(self) -> None:
        """Give the servers the weights as they are now, and prove that they have them. Every rank calls this."""
        if self._steps == self._policy.steps:
            return
        # vLLM's prefix cache tells adapters apart by name, so each gets a new one.
        name = self._world.broadcast(f"{files.PARTIAL_PREFIX}vllm-{uuid.uuid4().hex[:12]}")
        folder = self._parent / name
        self._policy.save_weights(folder)
        weights = self._on_main(lambda: Weights.read(folder))
        if weights.rank:
            self._sync_adapter(weights)
        else:
            self._sync_whole(weights)
        self._steps = self._policy.steps

    def leave_result(self) -> None:
        """After training all weights, give the servers the run's result, which no rollout has needed."""
        if self._adapter or self._steps is None:
            return
        try:
            self.sync()
        except TruetuneError as error:  # the run itself is whole
            notice("result_not_served", f"The vLLM server keeps older weights than the run's result: {error}")

    def close(self) -> None:
        """Take the run's adapters off the servers."""
        self._steps = None
        self._unload(self._loaded_adapters)

    @contextmanager
    def _in_progress(self, key: Key) -> Iterator[tuple[VLLMApi, str]]:
        with self._changed:
            self._changed.wait_for(lambda: not self._held_back)
            server = self._server_for(key)
            adapter = self._adapter
            self._by_adapter[adapter] += 1
            self._by_server[server] += 1
        try:
            yield server, adapter or server.base
        finally:
            with self._changed:
                self._by_adapter[adapter] -= 1
                self._by_server[server] -= 1
                self._changed.notify_all()

    def _least_busy(self, key: Key) -> VLLMApi:
        first = self._turns % len(self._servers)  # idle servers take turns
        self._turns += 1
        return min([*self._servers[first:], *self._servers[:first]], key=self._by_server.__getitem__)

    def _sync_adapter(self, weights: Weights) -> None:
        name = weights.folder.name
        self._loaded_adapters.append(name)
        self._load_and_prove(weights, name)
        with self._changed:
            self._adapter = name
            self._by_adapter = +self._by_adapter
            own = {name, *self._by_adapter}
        in_use = set().union(*self._world.gather(own))
        self._unload([adapter for adapter in self._loaded_adapters if adapter not in in_use])

    def _sync_whole(self, weights: Weights) -> None:
        with self._changed:
            self._held_back = True
            self._changed.wait_for(lambda: not self._by_server.total())
        try:
            self._world.barrier()
            self._load_and_prove(weights, None)
        finally:
            with self._changed:
                self._held_back = False
                self._changed.notify_all()
            if self._world.is_main:
                files.remove(weights.folder)

    def _unload(self, adapters: list[str]) -> None:
        """A server reads an adapter again if it has had to drop it, so its folder stays as long as its name."""
        self._loaded_adapters = [name for name in self._loaded_adapters if name not in adapters]
        if not self._world.is_main:
            return
        for name in adapters:
            self._on_each(partial(VLLMApi.unload, adapter=name))
            files.remove(self._parent / name)

    def _load_and_prove(self, weights: Weights, adapter: str | None) -> None:
        self._on_main(lambda: self._on_each(lambda server: server.load(weights)))
        if not self._probe:
            self._probe = self._on_main(lambda: self._sample_probe(adapter))
        own = self._own_log_probs()

        def prove() -> None:
            served = self._on_each(lambda server: self._served_log_probs(server, adapter or server.base, own))
            for proof, log_probs in zip(self._proofs, served, strict=True):
                proof.check(own, log_probs, self._policy.steps)

        self._on_main(prove)

    def _sample_probe(self, adapter: str | None) -> list[list[int]]:
        """The model's own answers are likely ones, whose log-probs rounding moves least."""
        server = self._servers[0]
        count = min(math.ceil(_PROBE_TOKENS / self._probe_length), _MOST_PROBE_ANSWERS)
        prompt = Prompt(self._prompt, count)
        length = Sampling(self._probe_length).limit_for(prompt, self._context and self._context - 1)
        sampling = Sampling(max(length, 1), temperature=1, top_k=_PROBE_TOP_K, stop_token_ids=frozenset())
        answers = [each.ids for each in server.complete(adapter or server.base, prompt, sampling, self._stops)]
        if max(map(max, answers)) >= self._policy.vocabulary:
            raise InputError(f"The vLLM server at {server.url} has another vocabulary. Start it with the same model.")
        return answers

    def _own_log_probs(self) -> LogProbs:
        read = [False] * len(self._prompt)
        trees = [Tree((TokenPath.of(self._prompt + ids, read + [True] * len(ids)),)) for ids in self._probe]
        step = StepBatch.of(trees, ["an answer that proves the server's weights"] * len(trees))
        return np.concatenate(self._policy.log_probs(step, None), dtype=np.float64)

    def _served_log_probs(self, server: VLLMApi, model: str, own: LogProbs) -> LogProbs:
        """Ask as a rollout does, for one token at each place. That goes through the prefix cache too.

        `prompt_logprobs` would pass the cache by, and it ends some builds that were started with --enable-lora.
        """
        sampling = Sampling(1, temperature=1, alternatives=_PROBE_ALTERNATIVES)
        prompts = [Prompt(self._prompt + ids[:place]) for ids in self._probe for place in range(len(ids))]
        asked = [server.endpoint.submit(server.complete, model, prompt, sampling, self._stops) for prompt in prompts]
        values = []
        for future, token, expected in zip(asked, chain(*self._probe), own, strict=True):
            likeliest = dict(future.result()[0].scores[0].alternatives)
            # Of a token that is no longer among them, it is known only that it is less likely than they are.
            values.append(likeliest.get(token, min(expected, *likeliest.values())))
        return np.array(values)

    def _on_each(self, work: Callable[[VLLMApi], Result]) -> list[Result]:
        futures = [server.endpoint.submit(work, server) for server in self._servers]
        return [future.result() for future in futures]

    def _on_main(self, work: Callable[[], Result]) -> Result:
        """Return on every rank what `work` gives on the main one, or raise its error on every rank."""
        outcome: Result | TruetuneError | None = None
        if self._world.is_main:
            try:
                outcome = work()
            except TruetuneError as error:
                outcome = error
        result: Result | TruetuneError = self._world.broadcast(outcome)  # type: ignore[assignment]
        if isinstance(result, TruetuneError):
            raise result
        return result


class ServerSampler:
    """The servers sample by themselves, while the model trains too. They are busy while any request is under way."""

    overlaps = True

    def __init__(self, server: VLLMServer) -> None:
        self.server = server
        self._lock = threading.Lock()
        self._under_way = 0
        self._busy_seconds = 0.0
        self._counted_until = time.perf_counter()

    @property
    def busy_seconds(self) -> float:
        self._count(0)
        return self._busy_seconds

    def submit(self, prompt: Prompt, sampling: Sampling, on_token: OnToken | None = None) -> Future[list[Completion]]:
        return start_thread(partial(self._complete, prompt, sampling))[1]

    def running(self, remembered: int) -> AbstractContextManager[Advance]:
        return nullcontext(lambda: False)

    def sync(self) -> None:
        self.server.sync()

    def close(self) -> None:
        self.server.close()

    def _complete(self, prompt: Prompt, sampling: Sampling) -> list[Completion]:
        self._count(1)
        try:
            return self.server.complete(prompt, sampling)
        finally:
            self._count(-1)

    def _count(self, more_requests: int) -> None:
        with self._lock:
            now = time.perf_counter()
            if self._under_way:
                self._busy_seconds += now - self._counted_until
            self._counted_until = now
            self._under_way += more_requests
