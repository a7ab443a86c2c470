"""The two models that the chat compares. They give up their memory when a run wants the device."""

import gc
import sys
import threading
import time
from typing import TYPE_CHECKING

from truetune.errors import InputError
from truetune.web import confine
from truetune.web.runs import Run, Runs

if TYPE_CHECKING:
    from truetune.inference.chat import Chat

_IDLE_SECONDS = 600
_SECONDS_BETWEEN_LOOKS = 2


class Models:
    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self._lock = threading.Lock()
        self._key: object = None
        self._pair: tuple[Chat | None, Chat] | None = None
        self._used_at = 0.0

    def pair(self, run: Run) -> "tuple[Chat | None, Chat]":
        """The model that the run started from, if that is still there, and its result. On the CPU while any trains."""
        from truetune.inference.chat import Chat
        from truetune.runs.inputs import changed_start

        if run.is_reward_model:
            raise InputError(f"{run.name} is a reward model. It gives scores and not text, so it cannot chat.")
        folders, settings, busy = self.runs.folders, run.folder.settings(), self._device_is_wanted()
        key = run.result_key, busy
        with self._lock:
            self._used_at = time.monotonic()
            if self._pair is None or self._key != key:
                self._release()
                tuned = confine.model(folders, "run", run.id)
                unknown = settings.from_scratch or settings.model_revision  # a chat loads the latest revision only
                base = None if unknown else confine.model(folders, "base model", str(settings.model))
                base = None if base and changed_start(run.folder, "model") else base
                device = "cpu" if busy else None
                self._key, self._pair = key, (Chat(base, device=device) if base else None, Chat(tuned, device=device))
                threading.Thread(target=self._release_in_time, args=(key, busy), daemon=True).start()
            return self._pair

    def _device_is_wanted(self) -> bool:
        return any(run.is_busy for run in self.runs.all())

    def _release_in_time(self, key: object, was_busy: bool) -> None:
        while self._key is key:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            if time.monotonic() - self._used_at > _IDLE_SECONDS or (not was_busy and self._device_is_wanted()):
                with self._lock:
                    if self._key is key:
                        self._release()

    def _release(self) -> None:
        self._key = self._pair = None
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
