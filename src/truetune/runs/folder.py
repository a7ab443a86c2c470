"""A run's folder: its settings, state, metrics, checkpoints and lock. Nothing here imports torch."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from truetune import files, passed, urls
from truetune.config import RunConfig, build_config, dump_config
from truetune.config.paths import with_copies, with_urls
from truetune.errors import InputError, first_line
from truetune.notices import notice
from truetune.objectives import FROZEN_SETTINGS
from truetune.objectives.objective import BestMetric
from truetune.runs import migrations
from truetune.runs.state import RunState
from truetune.storage import StorageError, lease
from truetune.storage.waiting import Background

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
SKIPPED = "skipped_rows.jsonl"
ROLLOUTS = "rollouts.jsonl"
CHECKPOINT_MODEL = "model"  # within a checkpoint, once someone has asked for it as a model
_CHECKPOINTS = "checkpoints"
_RESULTS = "results"
TASK_METRICS = "eval_tasks/"  # how the names of benchmarks' scores begin
_LOCK = ".lock"
# What a run writes. A folder that has one of these, and no run, is somebody's work.
_OUTPUTS = (
    *("run.yaml", METRICS, SAMPLES, SKIPPED, ROLLOUTS, _CHECKPOINTS, "README.md", "report.html"),
    *("fingerprints.json", "model_spec.json", "truetune_checksums.json", "chat_template.jinja"),
    *("probe.jsonl", "calibration.jsonl", "verdict.json", "scores/start.json", "scores/result.json"),
    *("config.json", "adapter_config.json", "generation_config.json", "tokenizer*", "*.safetensors"),
)
# What goes when a later result has no file of that name, since it would load in place of that result's.
OF_AN_EARLIER_SAVE = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|chat_template\.(jinja|json)|additional_chat_templates"
    r"|(added_tokens|special_tokens_map|tokenizer)\.json|(probe|calibration)\.jsonl"
)

Line = dict[str, Any]  # of one of the run's logs; it has a `step`


class RunUploads(Protocol):
    """What a run that trains into a URL sends its files with. `runs.remote` has it."""

    jobs: Background
    holder: lease.Holder

    def send(self, names: Iterable[Path]) -> None: ...
    def send_run(self) -> None: ...
    def commit(self, step: int) -> None: ...
    def discard(self, step: int) -> None: ...
    def set_aside(self, step: int, aside: Path) -> None: ...
    def free_disk(self, step: int) -> None: ...
    def watch(self) -> None: ...


class RunFolder:
    """The files of one run. Making one reads and writes nothing, and a URL stands for its local copy as it is."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(urls.as_local(path))
        self.uploads: RunUploads | None = None

    def exists(self) -> bool:
        return (self.path / "state.json").is_file() and (self.path / "run.yaml").is_file()

    def has_result(self) -> bool:
        return any((self.path / name).is_file() for name in ("config.json", "adapter_config.json"))

    # Settings and state

    def config(self) -> RunConfig:
        """Read run.yaml, with what the run's release did that it had no setting for."""
        config = with_copies(build_config(self.path / "run.yaml"))
        try:
            state = self.state()
        except InputError:
            return migrations.upgrade_config(config, None, {})
        return migrations.upgrade_config(config, state.trained_in_format, dict(state.summary))

    def write_config(self, config: RunConfig) -> None:
        """Write run.yaml. Rows and models that were passed from Python are kept in the folder, and named there."""
        paths: dict[str, Any] = {}
        for name in config.changed("model", *FROZEN_SETTINGS, "tokenizer"):
            paths[name] = passed.kept_in(self.path, config.value(name))
        for name in ("data", "eval_data"):
            sources = config.value(name)
            paths[name] = tuple(replace(source, path=passed.kept_in(self.path, source.path)) for source in sources)
        files.write_text(self.path / "run.yaml", dump_config(with_urls(config.updated(**paths))))

    def state(self) -> RunState:
        file = self.path / "state.json"
        try:
            return RunState.from_json(json.loads(file.read_text(encoding="utf-8")), str(file))
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            if isinstance(error, KeyError):
                cause = f"it has no {error}"
            else:
                cause = first_line(error)
            raise InputError(f"{file} is not a run's state: {cause}. {self._way_past_lost_state()}") from None

    def write_state(self, state: RunState) -> None:
        files.write_text(self.path / "state.json", urls.with_urls(json.dumps(state.to_json(), indent=1)) + "\n")

    # Checkpoints and earlier results

    def checkpoint(self, step: int) -> Path:
        return self.path / _CHECKPOINTS / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        steps = _steps_in(self.path / _CHECKPOINTS)
        if urls.is_copy(self.path):  # there, a checkpoint is written in its place
            return [step for step in steps if (self.checkpoint(step) / "progress.json").exists()]
        return steps

    @cached_property
    def kept_steps(self) -> deque[int]:
        """`checkpoint_steps` for the run that writes them, which keeps it up to date and so never lists them again."""
        return deque(self.checkpoint_steps())

    def checkpoints(self) -> list[Path]:
        return [self.checkpoint(step) for step in self.checkpoint_steps()]

    def kept_result(self, step: int) -> Path:
        """Return where the result of this step outlasts an extension of the run."""
        return self.path / _RESULTS / f"step-{step}"

    def kept_results(self) -> list[Path]:
        return [self.kept_result(step) for step in _steps_in(self.path / _RESULTS)]

    # The lock

    def is_active(self) -> bool:
        """Return whether some process is training into this folder, or into the URL that it stands for."""
        if self._is_locked():
            return True
        if urls.is_copy(self.path):
            with suppress(StorageError):
                return lease.is_held_elsewhere(self.path)
        return False

    def _is_locked(self) -> bool:
        if not (self.path / _LOCK).exists():
            return False
        try:
            with FileLock(self.path / _LOCK, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # another person's folder, or a read-only one, cannot be locked
            return False

    @contextmanager
    def claimed(self, in_store: AbstractContextManager[object] | None = None) -> Iterator[None]:
        """Hold the folder against other runs, and then a URL's `in_store`. If no run gets to start, leave no trace."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0.5)  # `is_active` holds it for a moment
        except Timeout:
            remedy = "Wait for it, or choose another `output_dir`."
            raise InputError(f"Another run is using {self.path}.", remedy=remedy) from None
        except OSError as error:
            text = f"output_dir: cannot write to {self.path}: {error.strerror}."
            raise InputError(text, settings=["output_dir"]) from None
        try:
            with in_store or nullcontext():
                if not self.exists():
                    self.refuse_foreign_files(entry.name for entry in self.path.iterdir())
                self._remove_leftovers()
                yield
        finally:
            lock.release()
            if not self.exists():
                with suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    for folder in made:
                        folder.rmdir()

    # Logs

    def metrics(self) -> list[Line]:
        return self._lines(METRICS)

    def result_metrics(self) -> list[Line]:
        """Return the metrics without the steps of an unfinished extension, which the saved model does not hold."""
        with suppress(InputError):
            step = self.state().outdated_step
            if step is not None:
                return [line for line in self.metrics() if line["step"] <= step]
        return self.metrics()

    def samples(self) -> list[Line]:
        return self._lines(SAMPLES)

    def write_lines(self, name: str, lines: list[Any]) -> None:
        files.write_text(self.path / name, "".join(json.dumps(line) + "\n" for line in lines))

    def append(self, name: str, line: object) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def flush(self) -> None:
        """Put the log on disk before a checkpoint that vouches for it."""
        files.flush_to_disk(self.path / METRICS)

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step`, since those steps are about to run again."""
        self.say_missing_metrics(step)
        self.write_lines(METRICS, [line for line in self.metrics() if _is_kept(line, step)])
        if (self.path / SAMPLES).exists():
            self.write_lines(SAMPLES, [line for line in self.samples() if _is_kept(line, step)])

    def forget_samples(self, step: int) -> None:
        """Remove a step's samples, since a run that was killed after its last ones writes them again."""
        if any(line["step"] == step for line in self.samples()):
            self.write_lines(SAMPLES, [line for line in self.samples() if line["step"] != step])

    def say_missing_metrics(self, last_step: int) -> None:
        logged = {line["step"] for line in self.metrics() if "loss" in line}
        missing = [step for step in range(1, last_step + 1) if step not in logged]
        if missing:
            notice(
                "metrics_damaged",
                f"{self.path / METRICS} is cut short or damaged: it lacks {len(missing):,} of the first {last_step:,} "
                f"steps, from step {missing[0]:,}. The model is not affected, but the report's curves and totals are.",
                remedy="Restore the file from a backup to get them back.",
            )

    def _lines(self, name: str) -> list[Line]:
        lines = []
        with suppress(FileNotFoundError):
            for text in (self.path / name).read_bytes().splitlines():
                with suppress(ValueError):  # a kill can tear a line
                    lines.append(json.loads(text))
        return [line for line in lines if isinstance(line, dict) and type(line.get("step")) is int]

    def _way_past_lost_state(self) -> str:
        copies = [checkpoint / "state.json" for checkpoint in self.checkpoints()]
        copies = [copy for copy in copies if copy.is_file()]
        if copies:
            return f"Copy {copies[-1]} over it, and the same command resumes."
        if self.has_result():
            return "Remove it: the trained model is there, and can be used without it."
        return "Restore it from a backup, or start again with another output_dir."

    def refuse_foreign_files(self, names: Iterable[str]) -> None:
        """Refuse to start a run where it would overwrite one of these files."""
        names = sorted(names)
        found = [name for pattern in _OUTPUTS for name in names if fnmatch(name, pattern)]
        if found:
            raise InputError(
                f"{self.path} holds {found[0]}, which this run would overwrite, and is not a run that can be resumed.",
                remedy="Choose another `output_dir`.",
            )

    def _remove_leftovers(self) -> None:
        """Remove what a killed run had begun to write."""
        for folder in (self.path, self.path / _CHECKPOINTS):
            for leftover in list(folder.glob(f"{files.PARTIAL_PREFIX}*")):
                files.remove(leftover)


def run_behind(model: str | Path | None) -> RunFolder | None:
    """Find the run whose result, earlier result or checkpoint this is. It counts even where its state is gone."""
    folder = Path(str(model)).absolute()
    if folder.name == CHECKPOINT_MODEL and is_checkpoint(folder.parent):
        folder = folder.parents[2]
    elif folder.parent.name == _RESULTS and folder in RunFolder(folder.parent.parent).kept_results():
        run_folder = folder.parents[1]
        if RunFolder(run_folder).exists():
            folder = run_folder
    run = RunFolder(folder)
    if run.exists() or all((folder / name).is_file() for name in ("run.yaml", METRICS)):
        return run
    return None


def whole_run_behind(folder: Path) -> RunFolder | None:
    """Like `run_behind`, for a folder that a user names: it may be a checkpoint, and its run must have its state."""
    if is_checkpoint(folder):
        return RunFolder(folder.absolute().parents[1])
    run = run_behind(folder)
    if run is None or not run.exists():
        return None
    return run


def step_behind(model: str | Path) -> int | None:
    """Return the step of a checkpoint's model or of an earlier result. None for any other folder."""
    folder = Path(model).absolute()
    run = run_behind(folder)
    if run is None or run.path == folder:
        return None
    named = folder.parent if folder.name == CHECKPOINT_MODEL else folder
    return int(named.name.removeprefix("step-"))


def is_checkpoint(path: Path) -> bool:
    """Return whether the path is one of a run's checkpoints."""
    folder = path.absolute()
    run = RunFolder(folder.parent.parent)
    return folder.parent.name == _CHECKPOINTS and run.exists() and folder in run.checkpoints()


def saved_evaluation(metrics: list[Line], best: BestMetric | None) -> Line | None:
    """Return the evaluation of the model that a run saves: its best by that metric, or else its last."""
    evaluations = [line for line in metrics if "eval_loss" in line or "eval_reward" in line]
    evaluations = [line for line in evaluations if line["step"]] or evaluations  # the start is never the result
    ranked = [line for line in evaluations if best and best.name in line]
    if best and ranked:
        return _with_task_scores(best.best_of(ranked), metrics)
    return _with_task_scores(max(evaluations, key=lambda line: line["step"], default={}), metrics) or None


def _with_task_scores(evaluation: Line, metrics: list[Line]) -> Line:
    """Add those of `eval_tasks`, which have a line of their own once the run's result is chosen."""
    last_step = max((line["step"] for line in metrics), default=0)
    for line in reversed(metrics):
        if line["step"] == last_step and any(name.startswith(TASK_METRICS) for name in line):
            return line | evaluation
    return evaluation


def best_metric_of(config: RunConfig) -> BestMetric | None:
    """Return the metric by which a run picks the model that it saves. None if it saves its last."""
    if not config.evaluation.load_best_model_at_end:
        return None
    return config.objective_for().best_metric


def _steps_in(folder: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def _is_kept(line: Line, step: int) -> bool:
    return bool(step) and line["step"] <= step and "test_loss" not in line  # the test follows the last checkpoint
