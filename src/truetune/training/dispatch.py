"""Where a run takes place: in this process, or in workers that it starts."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from truetune import console
from truetune.compat import shorten_imports
from truetune.config import RunConfig
from truetune.config.paths import with_urls
from truetune.distributed.launch.cluster import find_place
from truetune.distributed.launch.launcher import launch
from truetune.distributed.launch.signals import requeued_at_time_limit
from truetune.distributed.launch.workers import call_launcher
from truetune.distributed.rules import check_layout, check_machine, gpu_count, process_count
from truetune.errors import InputError, TruetuneError, require
from truetune.notices import notice
from truetune.reporting.report import write_report
from truetune.runs.folder import RunFolder
from truetune.training.hooks import Hooks, asks_to_stop

if TYPE_CHECKING:
    from truetune.evaluation.assessment import Assessment

_WORKER = "truetune.training.worker"  # a launcher never imports it, and so starts its workers sooner


def run_training(config: RunConfig, hooks: Hooks) -> bool:
    """Train. Returns whether this process speaks for the run, which under another launcher only the first rank does."""
    with requeued_at_time_limit():
        if config.layout.launcher == "ray":
            return _train_in_workers(config, hooks, None)
        if _restarts_here(config):
            return _train_in_workers(config, hooks, _workers_to_look_after(config))
        count = _workers_to_start(config)
        if count > 1:
            return _train_in_workers(config, hooks, count)
        shorten_imports()
        from truetune.training.worker import train

        return train(config, hooks)


def run_evaluation(config: RunConfig, hooks: Hooks) -> dict[str, float]:
    """Evaluate in this process or in workers, and return the metrics."""
    count = _workers_to_start(config)
    if count == 1:
        from truetune.training.worker import evaluate

        return evaluate(config, hooks)
    return dict(_launch("evaluate", config, hooks, count))


def run_assessment(config: RunConfig, reference: str | None, baseline: "Assessment | None") -> "Assessment":
    """Assess a model for a comparison, in this process or in workers."""
    count = _workers_to_start(config)
    if count == 1:
        from truetune.training.worker import assess

        return assess(config, Hooks(), reference, baseline)
    assessment: Assessment = launch(f"{_WORKER}:assess", config, count, Hooks(), reference, baseline)
    return assessment


def run_generation(config: RunConfig) -> list[dict[str, Any]]:
    """Generate in this process or in workers, and return the lines."""
    count = _workers_to_start(config)
    if count == 1:
        from truetune.training.generation import generate

        return generate(config)
    return list(launch("truetune.training.generation:generate", config, count))


def _train_in_workers(config: RunConfig, hooks: Hooks, count: int | None) -> bool:
    place = find_place()
    is_first = place is None or place.rank == 0
    console.mute(not is_first)
    try:
        is_main = bool(_launch("train", config, hooks, count))
    except TruetuneError as error:
        console.mute(place is not None and place.local_rank > 0)  # one voice on each machine
        if is_first:
            _note_ending(RunFolder(str(config.output.output_dir)), error)
        raise
    console.mute(not is_main)  # the first machine may have been lost
    return is_main


def _launch(function: str, config: RunConfig, hooks: Hooks, count: int | None) -> Any:
    """Start `count` workers here, or with None, those that Ray places.

    Workers get a copy of the loss. Callbacks stay in this process, where their effects are wanted.
    """
    if any(isinstance(source.rows, Iterator) for source in config.data.sources):
        raise InputError(
            "A generator cannot be copied to workers.",
            remedy="Pass an object whose __iter__ starts the rows anew, such as "
            "datasets.IterableDataset.from_generator(FUNCTION), or train in this process: `nproc=1`, with no restarts.",
        )
    if hooks.model is not None:
        text = "The workers load copies of the model, so the object that was passed stays as it is."
        notice("model_copied", text, settings=["nproc"])
    sent = Hooks(hooks.loss, [call_launcher] if hooks.callbacks else [], notices=hooks.notices)
    relayed = partial(asks_to_stop, hooks.callbacks)
    if count is not None:
        return launch(f"{_WORKER}:{function}", config, count, sent, relayed=relayed)
    if find_place() is not None:
        text = "launcher: Ray starts the workers, and this process is one of another launcher's."
        raise InputError(text, remedy="Start one process, or leave `launcher` out.")
    require("ray.train", "ray", "launcher: ray")
    from truetune.distributed.launch.ray_train import launch_on_ray

    return launch_on_ray(f"{_WORKER}:{function}", with_urls(config), sent, relayed=relayed)


def _restarts_here(config: RunConfig) -> bool:
    """Return whether this process is to stand by, and start its workers again when one is lost."""
    if not config.layout.max_restarts:
        return False
    if sys.platform == "win32":
        reason = "truetune cannot start workers on Windows"
    elif int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0")):
        reason = "torchrun has its own --max-restarts"
    else:
        return True
    notice("settings_unused", f"max_restarts is ignored: {reason}.", settings=["max_restarts"])
    return False


def _workers_to_look_after(config: RunConfig) -> int:
    """A cluster's launcher starts a process for each worker, or one for each machine, which then takes all its GPUs."""
    place = find_place()
    if place is None or place.size == 1:
        return _workers_to_start(config)
    count = 1
    if place.local_size == 1:
        count = config.layout.nproc or gpu_count(config.layout) or 1
        check_machine(config.layout, count)
    check_layout(config, count * place.size)
    return count


def _workers_to_start(config: RunConfig) -> int:
    """Return 1 where this process does the work itself, alone or as the worker of another launcher."""
    if find_place() is not None:
        return 1
    count = process_count(config.layout)
    check_machine(config.layout, count)
    check_layout(config, count)
    return count


def _note_ending(folder: RunFolder, error: TruetuneError) -> None:
    """Write into the run's state how it ended. The main worker does this, unless it was the one to die."""
    with suppress(OSError, TruetuneError):
        if isinstance(error, InputError) or not folder.exists() or folder.is_active():
            return
        state = folder.state()
        if state.status == "running":
            state.end_with(error)
            folder.write_state(state)
            write_report(folder)
