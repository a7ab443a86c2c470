"""A run from its settings to its saved model, as one worker sees it."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from truetune import console
from truetune.config import Settings, to_plain
from truetune.distributed.deepspeed_config import check_agrees
from truetune.distributed.mesh import joined
from truetune.distributed.world import World
from truetune.errors import InputError, RunError, first_line
from truetune.notices import Notice, recorded_notices
from truetune.planning.memory import on_device
from truetune.reporting.card import write_card
from truetune.reporting.report import write_report
from truetune.reporting.trackers import open_trackers
from truetune.runs import checkpoints, inputs, resume
from truetune.runs.folder import SKIPPED, RunFolder
from truetune.runs.setup import RunSetup, open_run
from truetune.runs.state import RunState
from truetune.training.hooks import Callback, Hooks
from truetune.training.judging import judged_as_trained
from truetune.training.loop import Loop
from truetune.training.run import Run
from truetune.training.signals import deferred_signals
from truetune.training.summary import summarize

_SECONDS_TO_APPEAR = 10  # a network file system can lag
_OWN_TO_A_MACHINE = ("data", "eval_data", "model", "tokenizer", "chat_template", "output_dir", "deepspeed", "nproc")


def train(settings: Settings, hooks: Hooks) -> int:
    """Returns this worker's rank."""
    with recorded_notices() as notices, joined(settings) as world:
        _check_deepspeed(settings, world)
        notices[:0] = hooks.notices
        _train(settings, world, hooks, notices)
    return world.rank


def evaluate(settings: Settings, hooks: Hooks) -> dict[str, Any]:
    """Evaluate `model` on `data`, or on its held-out part if the settings make one."""
    with recorded_notices(), joined(settings) as world:
        _check_deepspeed(settings, world)
        return _evaluate(settings, world, hooks)


def _train(settings: Settings, world: World, hooks: Hooks, notices: list[Notice]) -> None:
    folder = RunFolder(str(settings.output_dir))
    with ExitStack() as stack:
        if world.is_main:
            stack.enter_context(folder.claimed())
        _check_shared(folder, world)
        resuming = folder.exists()
        if resuming:
            settings = resume.with_earlier_choices(settings.to_config(), folder).flat()
        setup = on_device(_open_run(settings, world, hooks), world)
        if setup.data.stream:
            stack.callback(setup.data.stream.close)
        _check_setup(setup, world)
        if resuming:
            resume.check_same_run(setup, folder)
            if resume.is_longer(setup, folder):
                checkpoints.latest_whole(folder, world)  # while the folder still holds the shorter run
                resume.say_extended(setup, folder)
            elif folder.state().status == "finished":
                world.barrier()  # every rank has read the folder as it was
                if world.is_main:
                    resume.revisit_finished(setup, folder)
                    _complete_report(folder)
                console.say(f"{folder.path} holds this run, already finished.")
                return
        run = stack.enter_context(closing(Run(setup, world, folder.path, resuming)))
        state = RunState(
            "running", setup.plan.total_steps, None, summarize(setup, run.trainer), notices, setup.data.fingerprint
        )
        if resuming:
            state.last_step = folder.state().last_step
        state.loss = setup.loss.identity if setup.loss else ""
        state.columns_fingerprint = setup.columns_fingerprint
        state.code = setup.task.digests if setup.task else {}
        console.say(console.table([*state.summary, ("output", str(folder.path))]))

        stop = stack.enter_context(deferred_signals())
        callbacks: list[Callback] = []
        world.barrier()  # every rank has read the folder as it was
        if world.is_main:
            stack.enter_context(_recorded(folder, setup, state, world))
            callbacks = [stack.enter_context(open_trackers(setup.settings, folder)).log, *hooks.callbacks]
        last_step = Loop(run, folder, callbacks, lambda: world.any(stop.is_set())).train().step
        state.reference_seconds = run.frozen.seconds if run.frozen else 0.0
        run.trainer.save(folder.path)
        state.last_step = last_step


def _evaluate(settings: Settings, world: World, hooks: Hooks) -> dict[str, Any]:
    setup = _open_run(settings, world, hooks)
    inputs.check_base(setup.spec)
    setup = on_device(setup, world)
    with closing(Run(setup, world)) as run:
        console.say(console.table(summarize(setup, run.trainer)))
        return {"step": 0} | run.evaluate()


def _complete_report(folder: RunFolder) -> None:
    """It is written last, so a kill can leave a finished run with none, or with that of an earlier stop."""
    report = folder.path / "report.html"
    if not report.exists() or report.stat().st_mtime_ns < (folder.path / "state.json").stat().st_mtime_ns:
        write_report(folder)


def _check_deepspeed(settings: Settings, world: World) -> None:
    if settings.deepspeed:  # while the batch settings are as the user gave them
        check_agrees(settings, world.size)


def _check_shared(folder: RunFolder, world: World) -> None:
    """Each rank writes its part of a checkpoint, so all must see the lock that the main one has made."""
    world.barrier()
    for _ in range(_SECONDS_TO_APPEAR):
        if not world.any(not any(folder.path.glob("*"))):
            return
        time.sleep(1)
    raise InputError(f"output_dir: not every machine sees {folder.path}. Choose a folder on a shared file system.")


def _open_run(settings: Settings, world: World, hooks: Hooks) -> RunSetup:
    """The main rank goes first, since it shows the progress. The others find its downloads and tokens cached."""
    if not world.is_main:
        world.barrier()
    setup = replace(open_run(settings, world.data_size, hooks.model), loss=hooks.loss)
    if world.is_main:
        world.barrier()
    world.barrier()  # a machine with a cache of its own prepares the data again
    return setup if settings.trains else judged_as_trained(setup, settings.to_config())


def _check_setup(setup: RunSetup, world: World) -> None:
    if setup.settings.deepspeed:
        check_agrees(replace(setup.settings, max_steps=setup.plan.total_steps or None), world.size)
    ours = {name: value for name, value in to_plain(setup.settings).items() if name not in _OWN_TO_A_MACHINE}
    first, *others = world.gather(ours | {"the data": setup.data.fingerprint + setup.columns_fingerprint})
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in first if theirs[name] != first[name]]:
            raise InputError(
                f"Workers 0 and {rank} differ in {differing[0]}: {first[differing[0]]} and {theirs[differing[0]]}. "
                "Start every machine with the same command and files."
            )


@contextmanager
def _recorded(folder: RunFolder, setup: RunSetup, state: RunState, world: World) -> Iterator[None]:
    """Start the run's folder, and note there how the run ends."""
    folder.write_state(state)
    folder.write_settings(replace(setup.settings, output_dir=str(folder.path.resolve())))
    inputs.record_inputs(folder, setup.config, setup.spec)
    if setup.data.skipped and not (setup.data.stream and (folder.path / SKIPPED).exists()):  # a stream adds to it
        folder.write_lines(SKIPPED, setup.data.skipped)
        console.notice(f"The {len(setup.data.skipped):,} skipped rows are listed in {folder.path / SKIPPED}.")
    try:
        yield
        write_card(folder)
    except BaseException as error:
        cause = error
        if isinstance(error, OSError):
            cause = RunError(f"Could not write to {folder.path}: {first_line(error)}. The same command resumes.")
        told = world.explain(cause)
        state.end_with(told)
        with suppress(OSError):  # the disk may be what failed
            folder.write_state(state)
            write_report(folder)
        if cause is not error:
            raise cause from None
        raise
    state.status = "finished"
    folder.write_state(state)
    write_report(folder)
