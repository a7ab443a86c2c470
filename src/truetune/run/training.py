"""A run from its settings to its saved model, as one worker sees it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from truetune import console
from truetune.errors import Interrupted, RunError, first_line
from truetune.parallel.world import World, join_world
from truetune.run import resume
from truetune.run.card import write_card
from truetune.run.folder import SKIPPED, RunFolder, RunState
from truetune.run.job import Job, open_job
from truetune.run.loop import Loop
from truetune.run.report import write_report
from truetune.run.result import save_result
from truetune.run.signals import deferred_signals
from truetune.run.trackers import open_trackers
from truetune.run.trainee import Trainee, on_device
from truetune.settings import Settings


def run_training(settings: Settings) -> World:
    world = join_world(settings)
    folder = RunFolder(str(settings.output_dir))
    with ExitStack() as stack:
        notices = stack.enter_context(console.recorded_notices())
        if world.is_main:
            stack.enter_context(folder.claimed())
        world.barrier()
        resuming = folder.exists()
        if resuming:
            settings = resume.with_earlier_choices(settings, folder.settings())
        job = on_device(open_job(settings, world.data_size), world)
        if resuming:
            resume.check_same_run(job, folder)
            if folder.state().status == "finished":
                console.say(f"{folder.path} holds this run, already finished.")
                return world
        trainee = Trainee(job, world, folder.path if resuming else None)
        state = RunState("running", job.plan.total_steps, None, trainee.summary(), notices, job.data.fingerprint)
        console.say(console.table([*state.summary, ("output", str(folder.path))]))

        stop = stack.enter_context(deferred_signals())
        track: Any = None
        world.barrier()  # every rank has read the folder as it was
        if world.is_main:
            stack.enter_context(_recorded(folder, job, state))
            track = stack.enter_context(open_trackers(job.settings, folder)).log
        Loop(trainee, folder, track, lambda: world.any(stop.is_set())).run()
        save_result(job, trainee.engine, folder.path)
    world.barrier()
    return world


def run_evaluation(settings: Settings) -> dict[str, Any]:
    """Evaluate `model` on `data`, or on its held-out part if the settings make one."""
    folder = RunFolder(str(settings.model))
    earlier = folder.settings() if folder.exists() else None
    if earlier is not None and not settings.quantized:
        settings = replace(settings, load_in_4bit=earlier.load_in_4bit, load_in_8bit=earlier.load_in_8bit)
    world = join_world(settings)
    job = open_job(settings, world.data_size)
    if job.objective.needs_reference and settings.ref_model is None:
        # What a run started from is what its rewards are measured against.
        started_from = None if earlier is None or earlier.from_scratch else earlier.ref_model or earlier.model
        reference = started_from or (job.source.base if job.source.adapter else None)
        job = replace(job, settings=replace(job.settings, ref_model=reference))
    trainee = Trainee(on_device(job, world), world)
    if trainee.references.missing():
        console.notice("There is no reference model, so rewards are the model's own log-probs. Set ref_model for one.")
        trainee.references.assume_none()
    console.say(console.table(trainee.summary()))
    return {"step": 0} | trainee.evaluate()


@contextmanager
def _recorded(folder: RunFolder, job: Job, state: RunState) -> Iterator[None]:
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
        stopped = isinstance(error, Interrupted | KeyboardInterrupt)
        state.status, state.error = ("stopped", None) if stopped else ("failed", str(error) or type(error).__name__)
        with suppress(OSError):  # the disk may be what failed
            folder.write_state(state)
            write_report(folder)
        if isinstance(error, OSError):
            raise RunError(
                f"Could not write to {folder.path}: {first_line(error)}. The same command resumes."
            ) from None
        raise
    state.status = "finished"
    folder.write_state(state)
    write_report(folder)
