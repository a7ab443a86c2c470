"""The two models that the chat compares. They give up their memory when a run wants the device."""

import gc
import sys
import threading
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from truetune import console
from truetune.errors import InputError, TruetuneError
from truetune.notices import Notice
from truetune.runs.moved import with_models_found
from truetune.runs.opening import open_model
from truetune.web import confine
from truetune.web.run import ResultKey, Run
from truetune.web.runs import Runs

if TYPE_CHECKING:
    from truetune.chat import Chat
    from truetune.model.spec import ModelSpec

_IDLE_SECONDS = 600
_SECONDS_BETWEEN_LOOKS = 2


@dataclass(frozen=True)
class Pair:
    """A run's model before and after training."""

    start: "Chat | Notice"  # the model that the run started from, or why it cannot be shown
    tuned: "Chat"


@dataclass(frozen=True)
class _Loaded:
    """What the pair in memory is of."""

    result: ResultKey
    beside_a_run: bool  # and so on the CPU


class Models:
    """Loads one run's pair of models at a time."""

    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self._lock = threading.Lock()
        self._loaded: _Loaded | None = None
        self._pair: Pair | None = None
        self._used_at = 0.0

    def pair(self, run: Run) -> Pair:
        """Load a run's models, unless they are in memory. While any run trains, they go on the CPU."""
        if run.is_reward_model:
            raise InputError(f"{run.name} is a reward model. It gives scores and not text, so it cannot chat.")
        wanted = _Loaded(run.result_key, self.runs.device_is_wanted())
        with self._lock:
            self._used_at = time.monotonic()
            if self._pair is None or self._loaded != wanted:
                self._release()
                self._pair = self._load(run, "cpu" if wanted.beside_a_run else None)
                self._loaded = wanted
                threading.Thread(target=self._release_in_time, args=(wanted,), daemon=True).start()
            return self._pair

    def _load(self, run: Run, device: str | None) -> Pair:
        from truetune.chat import Chat

        with console.quiet_libraries():
            spec = open_model(confine.model(self.runs.folders, "run", run.id))
            tuned = Chat(spec, device=device)
            try:
                return Pair(Chat(self._starting_model(run, spec), device=device), tuned)
            except TruetuneError as error:  # a whole model does not need it
                text = f"The starting model cannot be shown. {error.notice.text}"
                return Pair(Notice("no_starting_model", text), tuned)

    def _starting_model(self, run: Run, tuned: "ModelSpec") -> "ModelSpec":
        """Open it prompted and rounded as the tuned model is, or the effect of that would pass for that of training."""
        from truetune.runs.inputs import as_started, changed_start

        config = with_models_found(run.folder.config(), run.folder)
        if config.model.from_scratch:
            raise InputError("This run began from scratch.")
        confine.model(self.runs.folders, "model", config.model.name, config.model.model_revision)
        config = as_started(config, run.folder)
        change = changed_start(run.folder, "model", config)
        if change:
            raise InputError(f"It has changed since the run began: {change}.")
        spec = open_model(config.model.name, revision=config.model.model_revision)
        spec = replace(spec, quantization=tuned.quantization or spec.quantization)
        return spec.prompted(system_prompt=tuned.prompting.system_prompt, variables=tuned.prompting.variables)

    def _release_in_time(self, loaded: _Loaded) -> None:
        while self._loaded is loaded:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            is_idle = time.monotonic() - self._used_at > _IDLE_SECONDS
            if is_idle or (not loaded.beside_a_run and self.runs.device_is_wanted()):
                with self._lock:
                    if self._loaded is loaded:
                        self._release()

    def _release(self) -> None:
        self._loaded = None
        self._pair = None
        gc.collect()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()
