"""vLLM servers as the backend of rollouts."""

import threading
import time
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from truetune.inference.sampling import Completion, Prompt, Sampling
from truetune.rl.rollouts.backends import Advance, OnToken
from truetune.rl.rollouts.threads import start_thread
from truetune.rl.rollouts.vllm import VLLMServer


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
