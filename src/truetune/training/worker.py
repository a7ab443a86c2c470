"""A run from its settings to its saved model, as one worker sees it."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

from truetune import console, urls
from truetune.config import RunConfig, defaults
from truetune.distributed.deepspeed_config import check_agrees
from truetune.distributed.launch.signals import deferred_signals
from truetune.distributed.mesh import joined
from truetune.distributed.world import World
from truetune.errors import InputError, RunError, first_line
from truetune.evaluation.assessment import Assessment
from truetune.notices import Notice, notice, recorded_notices
from truetune.planning.memory import on_device
from truetune.reporting.card import write_card
from truetune.reporting.report import write_report
from truetune.reporting.trackers import Trackers
from truetune.runs import checkpoints, inputs, remote, resume
from truetune.runs.folder import SKIPPED, RunFolder, run_behind
from truetune.runs.given import fetched
from truetune.runs.setup import RunSetup, open_run
from truetune.runs.state import RunState
from truetune.training.assessing import Assessor, TimeLimit, timed_evaluation
from truetune.training.hooks import Callback, Hooks
from truetune.training.judging import held_against, judged_as_trained
from truetune.training.loop import Loop
from truetune.training.run import Run, benchmark_alone
from truetune.training.summary import summarize

_SECONDS_TO_APPEAR = 10  # a network file system can lag
_OWN_TO_A_MACHINE = ("data", "eval_data", "model", "tokenizer", "chat_template", "output_dir", "deepspeed", "nproc")


def train(config: RunConfig, hooks: Hooks) -> bool:
    """Train or resume the run. Returns whether this worker is the main one."""
    with recorded_notices() as notices, joined(config) as world, ExitStack() as stack:
        notices[:0] = hooks.notices
        config = fetched(config)
        folder = RunFolder(str(config.output.output_dir))
        _hold(folder, world, stack)
        resuming = folder.exists()
        per_device = defaults.step_size_per_device(config)
        planned = resume.left_to_the_planner(config, folder)
        if resuming:
            config = resume.with_first_step_size(config, folder, world.data_size)
            config = resume.with_earlier_choices(config, folder, world.size)
        setup = _open_run(config, world, hooks)
        if not config.trains:
            setup = judged_as_trained(setup, config)
        setup = on_device(setup, world)
        if setup.data.stream:
            stack.callback(setup.data.stream.close)
        _check_workers_agree(setup, world)
        if not resuming or _has_more_to_do(setup, folder, world):
            run = stack.enter_context(closing(Run(setup, world, folder.path, resuming)))
            if resuming:
                _check_loaded_alike(run, folder, notices)
            # The planner's groups suit these machines alone. Stored, they would refuse a resume on fewer.
            stored = run.setup.config.updated(fsdp_shard_size=config.layout.fsdp_shard_size)
            state = replace(_first_state(run, folder, notices, per_device), planned=planned)
            _train(run, folder, stored, state, hooks)
    return world.is_main


def evaluate(config: RunConfig, hooks: Hooks) -> dict[str, float]:
    """Evaluate `model` on `data`, or on its held-out part if the settings make one."""
    with recorded_notices(), joined(config) as world:
        config = fetched(config)
        if not config.data.sources:
            return {"step": 0} | benchmark_alone(config, world).metrics
        setup = judged_as_trained(_open_run(config, world, hooks), config)
        inputs.check_base(setup.spec)
        setup = on_device(setup, world)
        with closing(Run(setup, world)) as run:
            console.say(console.table(summarize(setup, run.trainer)))
            return {"step": 0} | run.evaluate() | run.benchmark().metrics


def assess(config: RunConfig, hooks: Hooks, reference: str | None, baseline: Assessment | None) -> Assessment:
    """Assess `model` for a comparison: as its baseline, or as a candidate against `baseline`."""
    with recorded_notices(), joined(config) as world:
        config = fetched(config)
        setup = held_against(_open_run(config, world, hooks), reference)
        inputs.check_base(setup.spec)
        with closing(Run(on_device(setup, world), world)) as run:
            assessor = Assessor(run)
            name = config.model.name
            evaluation, seconds_a_row = timed_evaluation(run)
            evaluation.update(run.benchmark())
            if baseline is None:
                return assessor.as_baseline(name, evaluation, TimeLimit(math.inf), seconds_a_row)
            is_of_its_run = run_behind(name) is not None and setup.data.eval is not None
            trained = range(len(setup.data.train)) if is_of_its_run else None
            return assessor.as_candidate(name, evaluation, baseline, TimeLimit(math.inf), trained)


def _train(run: Run, folder: RunFolder, stored: RunConfig, state: RunState, hooks: Hooks) -> None:
    world = run.world
    console.say(console.table([*state.summary, ("output", str(folder.path))]))
    with deferred_signals() as stop, ExitStack() as stack:
        callbacks: list[Callback] = []
        world.barrier()  # every rank has read the folder as it was
        if world.is_main:
            stack.enter_context(_recorded(folder, run.setup, stored, state, world))
            trackers = stack.enter_context(Trackers(run.setup.config, folder.path))
            callbacks = [trackers.log, *hooks.callbacks]
        loop = Loop(run, folder, callbacks, interrupted=lambda: world.any(stop.is_set()))
        progress = loop.train()
        if run.frozen:
            state.reference_seconds = run.frozen.seconds
        run.trainer.save(folder.path)
        state.last_step = progress.step
        loop.verdict.give(loop.ending())
        run.hand_over()


def _has_more_to_do(setup: RunSetup, folder: RunFolder, world: World) -> bool:
    """Refuse a folder that holds another run. Returns False if it holds this one, finished."""
    resume.check_same_run(setup, folder)
    if resume.is_longer(setup, folder):
        checkpoints.latest_whole(folder, world)  # while the folder still holds the shorter run
        resume.say_extended(setup, folder)
        return True
    if folder.state().status != "finished":
        return True
    world.barrier()  # every rank has read the folder as it was
    if world.is_main:
        resume.revisit_finished(setup, folder)
        _complete_report(folder)
    console.say(f"{folder.path} holds this run, already finished.")
    return False


def _check_loaded_alike(run: Run, folder: RunFolder, notices: list[Notice]) -> None:
    """Refuse those differences from the folder's run that show only once its models are at hand."""
    resume.check_same_token_rows(run.setup.config, folder, notices)
    if run.frozen and run.frozen.served:
        run.frozen.served.check_same_as(folder.state().teacher_probe)


def _first_state(run: Run, folder: RunFolder, notices: list[Notice], step_size_per_device: int) -> RunState:
    setup = run.setup
    state = RunState(
        total_steps=setup.plan.total_steps,
        summary=summarize(setup, run.trainer),
        notices=notices,
        data_fingerprint=setup.data.fingerprint,
        data_stamps=[stamps.stored for stamps in resume.stamps_of(setup)],
        columns_fingerprint=setup.columns_fingerprint,
        step_size_per_device=step_size_per_device,
        ranks=run.world.size,
    )
    if folder.exists():
        state.last_step = folder.state().last_step
        state.step_size_per_device = step_size_per_device or folder.state().step_size_per_device
        state.teacher_probe = folder.state().teacher_probe
    if run.frozen and run.frozen.served:
        state.teacher_probe = state.teacher_probe or run.frozen.served.probe
    if setup.loss:
        state.loss = setup.loss.identity
    if setup.task:
        state.code = setup.task.digests
    return state


def _complete_report(folder: RunFolder) -> None:
    """It is written last, so a kill can leave a finished run with none, or with that of an earlier stop."""
    report = folder.path / "report.html"
    if not report.exists() or report.stat().st_mtime_ns < (folder.path / "state.json").stat().st_mtime_ns:
        write_report(folder)


def _hold(folder: RunFolder, world: World, stack: ExitStack) -> None:
    """Hold the run against others until `stack` ends. A folder must be shared; a URL has a copy on each machine."""
    if not urls.is_copy(folder.path):
        if world.is_main:
            stack.enter_context(folder.claimed())
        _check_shared(folder, world)
        return
    holder = None
    if world.is_main:
        stack.enter_context(folder.claimed(remote.leased(folder)))
        assert folder.uploads
        holder = folder.uploads.holder
    world.barrier()
    holder = world.broadcast(holder)
    if holder and not world.is_main:
        stack.enter_context(remote.followed(folder, holder))
    world.barrier()


def _check_shared(folder: RunFolder, world: World) -> None:
    """Each rank writes its part of a checkpoint, so all must see the lock that the main one has made."""
    world.barrier()
    for _ in range(_SECONDS_TO_APPEAR):
        looks_empty = not any(folder.path.glob("*"))
        if not world.any(looks_empty):
            return
        time.sleep(1)
    text = f"output_dir: not every machine sees {folder.path}."
    raise InputError(text, remedy="Choose an `output_dir` on a shared file system, or in object storage.")


def _open_run(config: RunConfig, world: World, hooks: Hooks) -> RunSetup:
    """The main rank goes first, since it shows the progress. The others find its downloads and tokens cached."""
    if not world.is_main:
        world.barrier()
    setup = replace(open_run(config, world.data_size, hooks.model), loss=hooks.loss)
    if world.is_main:
        world.barrier()
    world.barrier()  # a machine with a cache of its own prepares the data again
    return setup


def _check_workers_agree(setup: RunSetup, world: World) -> None:
    """Compare the resolved settings with DeepSpeed's config, and those and the data among the workers."""
    if setup.config.layout.deepspeed:
        check_agrees(setup.config.updated(max_steps=setup.plan.total_steps or None), world.size)
    ours = {name: value for name, value in setup.config.to_plain().items() if name not in _OWN_TO_A_MACHINE}
    ours["the data"] = setup.data.fingerprint + setup.columns_fingerprint
    first = world.broadcast(ours)
    name = next((name for name in first if ours[name] != first[name]), None)
    difference = world.agree(name and f"Workers 0 and {world.rank} differ in {name}: {first[name]} and {ours[name]}.")
    if difference:
        raise InputError(f"{difference} Start every machine with the same command and files.")


@contextmanager
def _recorded(folder: RunFolder, setup: RunSetup, stored: RunConfig, state: RunState, world: World) -> Iterator[None]:
    """Start the run's folder, with the settings that are `stored`, and note there how the run ends."""
    folder.write_state(state)
    folder.write_config(stored.updated(output_dir=str(folder.path.resolve())))
    inputs.record_inputs(folder, setup.config, setup.spec)
    if setup.data.skipped and not (setup.data.stream and (folder.path / SKIPPED).exists()):  # a stream adds to it
        folder.write_lines(SKIPPED, setup.data.skipped)
        text = f"The {len(setup.data.skipped):,} skipped rows are listed in {folder.path / SKIPPED}."
        notice("skipped_rows_listed", text, settings=["bad_rows"])
    try:
        yield
        write_card(folder)
    except BaseException as error:
        cause = error
        if isinstance(error, OSError):
            cause = RunError(f"Could not write to {folder.path}: {first_line(error)}. The same command resumes.")
        state.end_with(world.explain(cause))
        with suppress(OSError):  # the disk may be what failed
            folder.write_state(state)
            write_report(folder)
        if cause is not error:
            raise cause from None
        raise
    state.status = "finished"
    folder.write_state(state)
    write_report(folder)
