"""A run from its settings to its saved model, as one worker sees it."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from truetune import console
from truetune.distributed.deepspeed_config import check_agrees
from truetune.distributed.mesh import joined
from truetune.distributed.world import World
from truetune.errors import InputError, Interrupted, RunError, first_line
from truetune.reporting.card import write_card
from truetune.reporting.report import write_report
from truetune.reporting.trackers import open_trackers
from truetune.runs import resume
from truetune.runs.folder import SKIPPED, RunFolder, RunState
from truetune.runs.lineage import judged_as_trained
from truetune.runs.saving import save_result
from truetune.runs.setup import RunSetup, open_run
from truetune.settings import Settings, to_plain
from truetune.training.loop import Loop
from truetune.training.signals import deferred_signals
from truetune.training.trainer import Trainee, on_device

_SECONDS_TO_APPEAR = 10  # a network file system can lag
_OWN_TO_A_MACHINE = ("data", "eval_data", "model", "tokenizer", "chat_template", "output_dir", "deepspeed", "nproc")


def train(settings: Settings) -> int:
    """Returns this worker's rank."""
    with console.recorded_notices() as notices, joined(settings) as world:
        _train(_for_world(settings, world), world, notices)
    return world.rank


def evaluate(settings: Settings) -> dict[str, Any]:
    """Evaluate `model` on `data`, or on its held-out part if the settings make one."""
    with console.recorded_notices(), joined(settings) as world:
        return _evaluate(_for_world(settings, world), world)


def _train(settings: Settings, world: World, notices: list[str]) -> None:
    folder = RunFolder(str(settings.output_dir))
    with ExitStack() as stack:
        if world.is_main:
            stack.enter_context(folder.claimed())
        _check_shared(folder, world)
        resuming = folder.exists()
        if resuming:
            settings = resume.with_earlier_choices(settings, folder.settings())
        job = on_device(_open_job(settings, world), world)
        _check_job(job, world)
        if resuming:
            resume.check_same_run(job, folder)
            if folder.state().status == "finished":
                if not any(folder.path.glob("*.safetensors")):
                    raise InputError(
                        f"{folder.path} holds this run, finished, but its weights are gone. Use a new output_dir."
                    )
                console.say(f"{folder.path} holds this run, already finished.")
                return
        trainee = Trainee(job, world, folder.path if resuming else None)
        state = RunState("running", job.plan.total_steps, None, trainee.summary(), notices, job.data.fingerprint)
        state.model_fingerprint = resume.model_fingerprint(job)
        console.say(console.table([*state.summary, ("output", str(folder.path))]))

        stop = stack.enter_context(deferred_signals())
        track: Any = None
        world.barrier()  # every rank has read the folder as it was
        if world.is_main:
            stack.enter_context(_recorded(folder, job, state, world))
            track = stack.enter_context(open_trackers(job.settings, folder)).log
        Loop(trainee, folder, track, lambda: world.any(stop.is_set())).run()
        save_result(job, trainee.engine, folder.path)


def _evaluate(settings: Settings, world: World) -> dict[str, Any]:
    trainee = Trainee(on_device(_open_job(settings, world), world), world)
    console.say(console.table(trainee.summary()))
    return {"step": 0} | trainee.evaluate()


def _for_world(settings: Settings, world: World) -> Settings:
    if settings.deepspeed:  # while the batch settings are as the user gave them
        check_agrees(settings, world.size)
    return replace(settings, fixed_shapes=True) if world.device.type == "neuron" else settings


def _check_shared(folder: RunFolder, world: World) -> None:
    """Each rank writes its part of a checkpoint, so all must see the lock that the main one has made."""
    world.barrier()
    for _ in range(_SECONDS_TO_APPEAR):
        if not world.any(not any(folder.path.glob("*"))):
            return
        time.sleep(1)
    raise InputError(f"output_dir: not every machine sees {folder.path}. Choose a folder on a shared file system.")


def _open_job(settings: Settings, world: World) -> RunSetup:
    """The main rank goes first, since it shows the progress. The others find its downloads and tokens cached."""
    if not world.is_main:
        world.barrier()
    job = open_run(settings, world.data_size)
    if world.is_main:
        world.barrier()
    return job if settings.trains else judged_as_trained(job, settings)


def _check_job(job: RunSetup, world: World) -> None:
    if job.settings.deepspeed:
        check_agrees(replace(job.settings, max_steps=job.plan.total_steps or None), world.size)
    ours = {name: value for name, value in to_plain(job.settings).items() if name not in _OWN_TO_A_MACHINE}
    first, *others = world.gather(ours | {"the data": job.data.fingerprint})
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in first if theirs[name] != first[name]]:
            raise InputError(
                f"Workers 0 and {rank} differ in {differing[0]}: {first[differing[0]]} and {theirs[differing[0]]}. "
                "Start every machine with the same command and files."
            )


@contextmanager
def _recorded(folder: RunFolder, job: RunSetup, state: RunState, world: World) -> Iterator[None]:
    """Start the run's folder, and note there how the run ends."""
    folder.write_state(state)
    folder.write_settings(replace(job.settings, output_dir=str(folder.path.resolve())))
    if job.data.skipped:
        folder.write_lines(SKIPPED, job.data.skipped)
        console.notice(f"The {len(job.data.skipped):,} skipped rows are listed in {folder.path / SKIPPED}.")
    try:
        yield
        write_card(folder)
    except BaseException as error:
        cause = error
        if isinstance(error, OSError):
            cause = RunError(f"Could not write to {folder.path}: {first_line(error)}. The same command resumes.")
        told = world.explain(cause)
        stopped = isinstance(told, Interrupted | KeyboardInterrupt)
        state.status, state.error = ("stopped", None) if stopped else ("failed", str(told) or type(told).__name__)
        with suppress(OSError):  # the disk may be what failed
            folder.write_state(state)
            write_report(folder)
        if cause is not error:
            raise cause from None
        raise
    state.status = "finished"
    folder.write_state(state)
    write_report(folder)
