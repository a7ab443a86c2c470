"""Where a run takes place: in this process, or in workers that it starts."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from truetune.compat import scan_models_once
from truetune.config import RunConfig
from truetune.distributed.launch.cluster import find_place
from truetune.distributed.launch.launcher import Relay, launch
from truetune.distributed.rules import check_layout, check_machine, process_count
from truetune.errors import InputError, TruetuneError
from truetune.notices import notice
from truetune.reporting.report import write_report
from truetune.runs.folder import RunFolder
from truetune.training.hooks import Hooks, asks_to_stop

if TYPE_CHECKING:
    from truetune.evaluation.assessment import Assessment

_WORKER = "truetune.training.worker"  # a launcher never imports it, and so starts its workers sooner


def run_training(config: RunConfig, hooks: Hooks) -> bool:
    """Train. Returns whether this process speaks for the run, which under another launcher only the first rank does."""
    count = _workers_to_start(config)
    if count == 1:
        scan_models_once()
        from truetune.training.worker import train

        return train(config, hooks)
    try:
        _launch("train", config, hooks, count)
    except TruetuneError as error:
        _note_ending(RunFolder(str(config.output.output_dir)), error)
        raise
    return True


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


def _launch(function: str, config: RunConfig, hooks: Hooks, count: int) -> Any:
    """Workers get a copy of the loss. Callbacks stay in this process, where their effects are wanted."""
    if any(isinstance(source.rows, Iterator) for source in config.data.sources):
        raise InputError(
            f"A generator cannot be copied to {count} workers.",
            remedy="Pass an object whose __iter__ starts the rows anew, such as "
            "datasets.IterableDataset.from_generator(FUNCTION), or set `nproc=1`.",
        )
    if hooks.model is not None:
        text = "The workers load copies of the model, so the object that was passed stays as it is."
        notice("model_copied", text, settings=["nproc"])
    with Relay(partial(asks_to_stop, hooks.callbacks)) as relay:
        sent = Hooks(hooks.loss, [relay.remote] if hooks.callbacks else [], notices=hooks.notices)
        return launch(f"{_WORKER}:{function}", config, count, sent, relay=relay)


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
