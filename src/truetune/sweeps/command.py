"""truetune.sweep: train many times with other values for some settings, and name the best run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from filelock import FileLock, Timeout

from truetune import console, storage
from truetune.config import RunConfig, build_config
from truetune.config.build import Base
from truetune.config.defaults import default_output_dir
from truetune.config.editors import takes_settings
from truetune.config.keywords import SettingKeywords
from truetune.errors import InputError, RunError, require
from truetune.notices import notice, recorded_notices
from truetune.runs.folder import RunFolder
from truetune.runs.given import read_given
from truetune.sweeps.places import places_for
from truetune.sweeps.record import FILE, SweepRecord, Trial
from truetune.sweeps.report import conclusion, write_sweep_report
from truetune.sweeps.space import Dimension, Over, Value, read_space

_EVALUATION_SHARE = 0.25  # of a trial's steps between evaluations, so that there are moments to prune it


@dataclass(frozen=True)
class SweepResult:
    """A finished sweep.

    Attributes:
        output_dir: The sweep's folder, with report.html and a run's folder for each trial.
        best: The best run's folder.
        settings: Its values for the settings that varied.
        metric: What ranked the trials.
        value: The best run's.
        conclusion: A few sentences, which say too whether the runner-up is really worse.
        trials: Each has its `settings`, `status` and `value`.
    """

    output_dir: Path
    best: Path
    settings: dict[str, Value]
    metric: str
    value: float
    conclusion: list[str] = field(repr=False)
    trials: list[Trial] = field(repr=False)


@takes_settings
def sweep(
    file: Base = None,
    /,
    *,
    over: Over,
    trials: int = 12,
    metric: str | None = None,
    parallel: int | None = None,
    prune: bool = True,
    **settings: Unpack[SettingKeywords],
) -> SweepResult:
    """Search for the best values of some settings with Optuna, or resume that search. Each trial is an ordinary run.

    Args:
        file: A YAML file, truetune's or another trainer's, or a `Settings`.
        over: For each setting, a range such as "1e-5..1e-3", or a list of choices. A range that spans a factor of ten
            is searched on a log scale.
        trials: How many runs in all. A finished sweep goes on with a larger number.
        metric: What ranks them, such as "eval_accuracy". By default the reward, or else the objective's own.
        parallel: Trials at a time. By default one for each GPU, or for each `nproc` GPUs.
        prune: Whether to stop a trial that is behind the median of the finished ones.
        **settings: Settings, which override those of `file`. They must hold rows out.

    Returns:
        The best run, with its settings.

    Examples:
        >>> result = truetune.sweep("run.yaml", over={"learning_rate": "1e-5..1e-3", "lora_r": [8, 32]})
        >>> truetune.export(result.best, to="merged")
    """
    require("optuna", "sweep", "A sweep")
    from truetune.sweeps.runner import SweepRunner

    for name, count in (("trials", trials), ("parallel", parallel)):
        if count is not None and (not isinstance(count, int) or count < 1):
            raise InputError(f"{name} must be a whole number, 1 or more; got {count!r}.")
    with recorded_notices():
        base = _base(file, settings)
        space = read_space(over, base)
    folder = _folder(base, space)
    with _claimed(folder):
        record = _record(folder, base, space, _full_name(metric))
        with console.quiet_libraries():
            places = places_for(base, parallel, trials)
        try:
            SweepRunner(base, record, folder, trials, prune).run(places)
        except InputError:
            _forget_if_unused(record, folder)
            raise
        if not record.ranked():
            raise RunError(f"Every trial failed. The first: {record.trials[0].error}")
        lines = conclusion(record, folder)
        write_sweep_report(record, folder, lines)
    best = record.ranked()[0]
    assert record.metric is not None and best.value is not None
    return SweepResult(folder, folder / best.name, best.settings, record.metric, best.value, lines, record.trials)


def _base(file: Base, settings: SettingKeywords) -> RunConfig:
    """Return the settings that all trials share."""
    config, _ = read_given(file, settings, resumes=True)
    if not config.data.holds_rows_out:
        text = "A sweep ranks its trials on held-out rows, and there are none."
        raise InputError(text, remedy="Set `eval_fraction=0.1`, or `eval_data`.")
    if not config.trains:
        raise InputError("A sweep trains, and these settings take no step.", settings=["num_train_epochs"])
    if config.output.push_to_hub:
        notice(
            "setting_ignored", "A sweep pushes no trial. Push the best with truetune export.", settings=["push_to_hub"]
        )
    return config.updated(push_to_hub=False).with_defaults(eval_steps=_EVALUATION_SHARE)


def _first_trial(base: RunConfig, space: list[Dimension]) -> RunConfig:
    """Return the settings with each first value, whatever the file says of those that vary."""
    with recorded_notices():
        config = build_config(base, **{each.name: each.values[0] for each in space})
    config.need("model", "data")
    return config


def _folder(base: RunConfig, space: list[Dimension]) -> Path:
    if not base.output.output_dir:
        return Path(f"{default_output_dir(_first_trial(base, space), repr(space))}-sweep").absolute()
    folder = Path(storage.fetch(base.output.output_dir, weights=False)).expanduser().absolute()
    if RunFolder(folder).exists():
        notice("sweep_beside_run", f"{folder} holds a run, so the sweep goes beside it.", settings=["output_dir"])
        return Path(storage.fetch(folder.with_name(f"{folder.name}-sweep"), weights=False))
    return folder


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / ".sweep-lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another sweep is using {folder}.", remedy="Wait, or choose another `output_dir`.") from None
    except OSError as error:
        raise InputError(f"output_dir: cannot write to {folder}: {error.strerror}.", settings=["output_dir"]) from None
    try:
        yield
    finally:
        lock.release()


def _record(folder: Path, base: RunConfig, space: list[Dimension], metric: str | None) -> SweepRecord:
    """Return the record of the sweep that the folder holds, if it is this one, or else a new one."""
    digest = default_output_dir(_first_trial(base, space)).rpartition("-")[2]
    remedy = "Choose another `output_dir`."
    if not (folder / FILE).exists():
        if (folder / "report.html").exists():
            raise InputError(f"{folder} holds report.html, which this sweep would overwrite.", remedy=remedy)
        return SweepRecord(digest, space, metric)
    record = SweepRecord.read(folder)
    for what, differs in (
        ("settings", record.base != digest),
        ("ranges or choices", record.space != space),
        ("metric", metric not in (None, record.metric) and bool(record.ranked())),
    ):
        if differs:
            raise InputError(f"{folder} holds a sweep that differs in its {what}.", remedy=remedy)
    if not record.ranked():  # an earlier start may have failed on its metric
        record.metric = metric
    console.say(f"Resuming after {sum(trial.status != 'running' for trial in record.trials)} trials.")
    return record


def _forget_if_unused(record: SweepRecord, folder: Path) -> None:
    """After bad input, let the corrected command start afresh."""
    if not any(RunFolder(folder / trial.name).exists() for trial in record.trials):
        with suppress(OSError):
            (folder / FILE).unlink()


def _full_name(metric: str | None) -> str | None:
    if metric is None or metric.startswith("eval_"):
        return metric
    return f"eval_{metric}"
