"""Where a run takes place: in this process, or in workers that it starts."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from truetune import console
from truetune.config import Settings
from truetune.distributed.launch.cluster import find_place
from truetune.distributed.launch.launcher import Relay, launch
from truetune.distributed.rules import check_layout, check_machine, process_count
from truetune.distributed.world import World
from truetune.errors import InputError, TruetuneError
from truetune.reporting.report import write_report
from truetune.runs.folder import RunFolder
from truetune.training.hooks import Hooks, asks_to_stop

_WORKER = "truetune.training.worker"  # a launcher never imports it, and so starts its workers sooner


def run_training(settings: Settings, hooks: Hooks) -> World:
    if (count := _workers_to_start(settings)) == 1:
        from truetune.training.worker import train

        rank = train(settings, hooks)
        return World(torch.device("cpu"), rank)
    try:
        _launch("train", settings, hooks, count)
    except TruetuneError as error:
        _note_ending(RunFolder(str(settings.output_dir)), error)
        raise
    return World(torch.device("cpu"))


def run_evaluation(settings: Settings, hooks: Hooks) -> dict[str, Any]:
    if (count := _workers_to_start(settings)) == 1:
        from truetune.training.worker import evaluate

        return evaluate(settings, hooks)
    return dict(_launch("evaluate", settings, hooks, count))


def run_generation(settings: Settings) -> list[dict[str, Any]]:
    if (count := _workers_to_start(settings)) == 1:
        from truetune.training.generation import generate

        return generate(settings)
    return list(launch("truetune.training.generation:generate", settings, count))


def _launch(function: str, settings: Settings, hooks: Hooks, count: int) -> Any:
    """Workers get a copy of the loss. Callbacks stay in this process, where their effects are wanted."""
    if any(isinstance(source.rows, Iterator) for source in settings.data):
        raise InputError(
            f"A generator cannot be copied to {count} workers. Pass an object whose __iter__ starts the rows anew, "
            "such as datasets.IterableDataset.from_generator(FUNCTION), or set nproc 1."
        )
    if hooks.model is not None:
        console.notice("The workers load copies of the model, so the object that was passed stays as it is.")
    with Relay(partial(asks_to_stop, hooks.callbacks)) as relay:
        sent = Hooks(hooks.loss, [relay.remote] if hooks.callbacks else [], notices=hooks.notices)
        return launch(f"{_WORKER}:{function}", settings, count, sent, relay=relay)


def _workers_to_start(settings: Settings) -> int:
    """1 where this process does the work itself, alone or as the worker of another launcher."""
    if find_place() is not None:
        return 1
    count = process_count(settings)
    check_machine(settings, count)
    check_layout(settings, count)
    return count


def _note_ending(folder: RunFolder, error: TruetuneError) -> None:
    """The main worker does this, unless it was the one to die."""
    with suppress(OSError, TruetuneError):
        if error.exit_status == 1 and folder.exists() and not folder.is_active():
            state = folder.state()
            if state.status == "running":
                state.end_with(error)
                folder.write_state(state)
                write_report(folder)
