"""A run's folder: its settings, state, metrics, checkpoints and lock. Nothing here imports torch."""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from truetune import console, files
from truetune.config import RunConfig, Settings, build_settings, dump_config
from truetune.errors import InputError, check_version, first_line

FORMAT_VERSION = 2  # 1 had no `loss`
METRICS, SAMPLES, SKIPPED = "metrics.jsonl", "samples.jsonl", "skipped_rows.jsonl"
ROLLOUTS = "rollouts.jsonl"
CHECKPOINT_MODEL = "model"  # within a checkpoint, once someone has asked for it as a model
_LOCK = ".lock"
_UNUSED_REASONING = re.compile(r"not used:[^)]*\breasoning(_content)?\b", re.IGNORECASE)
# What a run writes. A folder that has one of these, and no run, is somebody's work.
_OUTPUTS = (
    *("run.yaml", METRICS, SAMPLES, SKIPPED, "checkpoints", "README.md", "report.html", "chat_template.jinja"),
    *("fingerprints.json", "model_spec.json", ROLLOUTS),
    *("config.json", "adapter_config.json", "generation_config.json", "tokenizer*", "*.safetensors"),
)


@dataclass
class RunState:
    status: Literal["running", "stopped", "failed", "finished"] = "running"
    total_steps: int = 0
    error: str | None = None
    summary: list[tuple[str, str]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    data_fingerprint: str = ""
    model_fingerprint: str = ""  # format 1's; fingerprints.json has taken its place
    columns_fingerprint: str = ""
    reference_seconds: float = 0.0  # of the pass before the steps, in the latest start
    loss: str = ""  # the identity of the user's own
    last_step: int | None = None  # of the result, once there is one
    code: dict[str, str] = field(default_factory=dict)  # a digest of each reward function and tool
    format_version: int = FORMAT_VERSION  # of the version that last trained it

    @property
    def result_step(self) -> int | None:
        """Format 1 has no `last_step`, so a finished run's is taken to be its last planned one."""
        return self.total_steps if self.last_step is None and self.status == "finished" else self.last_step

    @property
    def outdated_step(self) -> int | None:
        """The result's step, while an extension of the run has not finished."""
        return None if self.status == "finished" else self.last_step


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def exists(self) -> bool:
        return (self.path / "state.json").is_file() and (self.path / "run.yaml").is_file()

    def has_result(self) -> bool:
        return any((self.path / name).is_file() for name in ("config.json", "adapter_config.json"))

    def result_metrics(self) -> list[dict[str, Any]]:
        """Without the steps of an extension that has not finished, which the saved model does not hold."""
        with suppress(InputError):
            if (step := self.state().outdated_step) is not None:
                return [line for line in self.metrics() if line["step"] <= step]
        return self.metrics()

    def config(self) -> RunConfig:
        return self.settings().to_config()

    def settings(self) -> Settings:
        settings = build_settings(self.path / "run.yaml")
        older = settings.quantized and settings.quantize_experts is None  # such a run left its experts as they were
        settings = replace(settings, quantize_experts=False) if older else settings
        with suppress(InputError):
            state = self.state()
            if state.format_version == 1 and _UNUSED_REASONING.search(dict(state.summary).get("shape", "")):
                return without_reasoning(settings)  # which that version never read
        return settings

    def state(self) -> RunState:
        file = self.path / "state.json"
        try:
            values = json.loads(file.read_text(encoding="utf-8"))
            check_version(str(file), values["format_version"], FORMAT_VERSION)
            state = RunState(**values | {"summary": [tuple(line) for line in values["summary"]]})
            if state.status not in ("running", "stopped", "failed", "finished"):
                raise ValueError(f"its status is {state.status!r}")
            return state
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
            raise InputError(f"{file} is not a run's state: {cause}. {self._state_remedy()}") from None

    def _state_remedy(self) -> str:
        copies = [copy for checkpoint in self.checkpoints() if (copy := checkpoint / "state.json").is_file()]
        if copies:
            return f"Copy {copies[-1]} over it, and the same command resumes."
        if self.has_result():
            return "Remove it: the trained model is there, and can be used without it."
        return "Restore it from a backup, or start again with another output_dir."

    def metrics(self) -> list[dict[str, Any]]:
        return self._lines(METRICS)

    def samples(self) -> list[dict[str, Any]]:
        return self._lines(SAMPLES)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.path.glob("checkpoints/step-*"))
        return sorted(int(name[1]) for name in names if name)

    @cached_property
    def kept_steps(self) -> deque[int]:
        """`checkpoint_steps` for the run that writes them, which keeps it up to date and so never lists them again."""
        return deque(self.checkpoint_steps())

    def checkpoints(self) -> list[Path]:
        return [self.checkpoint(step) for step in self.checkpoint_steps()]

    def is_active(self) -> bool:
        """Whether some process is training into this folder."""
        if not (self.path / _LOCK).exists():
            return False
        try:
            with FileLock(self.path / _LOCK, timeout=0):
                return False
        except Timeout:
            return True

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other runs. If no run gets to start, leave no trace."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0.5)  # `is_active` holds it for a moment
        except Timeout:
            raise InputError(f"Another run is using {self.path}. Wait for it, or choose another output_dir.") from None
        except OSError as error:
            raise InputError(f"output_dir: cannot write to {self.path}: {error.strerror}.") from None
        try:
            self._refuse_foreign_files()
            for pattern in (f"{files.PARTIAL_PREFIX}*", f"checkpoints/{files.PARTIAL_PREFIX}*"):
                for leftover in list(self.path.glob(pattern)):
                    files.remove(leftover)
            yield
        finally:
            lock.release()
            if not self.exists():
                with suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    for folder in made:
                        folder.rmdir()

    def write_config(self, config: RunConfig) -> None:
        files.write_text(self.path / "run.yaml", dump_config(config))

    def write_settings(self, settings: Settings) -> None:
        self.write_config(settings.to_config())

    def write_state(self, state: RunState) -> None:
        values = {"format_version": FORMAT_VERSION} | asdict(state)
        files.write_text(self.path / "state.json", json.dumps(values, indent=1) + "\n")

    def write_lines(self, name: str, lines: list[dict[str, Any]]) -> None:
        files.write_text(self.path / name, "".join(json.dumps(line) + "\n" for line in lines))

    def append(self, name: str, line: dict[str, Any]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def flush(self) -> None:
        """Put the log on disk before a checkpoint that vouches for it."""
        files.flush_to_disk(self.path / METRICS)

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step`, since those steps are about to run again."""
        self.say_missing_metrics(step)
        for name in (METRICS, SAMPLES):
            if name == METRICS or (self.path / name).exists():
                self.write_lines(name, [line for line in self._lines(name) if _is_kept(line, step)])

    def forget_samples(self, step: int) -> None:
        """A run that was killed after its last samples writes them again."""
        if any(line["step"] == step for line in self.samples()):
            self.write_lines(SAMPLES, [line for line in self.samples() if line["step"] != step])

    def say_missing_metrics(self, last_step: int) -> None:
        logged = {line["step"] for line in self.metrics() if "loss" in line}
        if missing := [step for step in range(1, last_step + 1) if step not in logged]:
            console.notice(
                f"{self.path / METRICS} is cut short or damaged: it lacks {len(missing):,} of the first {last_step:,} "
                f"steps, from step {missing[0]:,}. The model is not affected, but the report's curves and totals are. "
                "Restore the file from a backup to get them back."
            )

    def _lines(self, name: str) -> list[dict[str, Any]]:
        lines = []
        with suppress(FileNotFoundError):
            for text in (self.path / name).read_bytes().splitlines():
                with suppress(ValueError):  # a kill can tear a line
                    lines.append(json.loads(text))
        return [line for line in lines if isinstance(line, dict) and type(line.get("step")) is int]

    def _refuse_foreign_files(self) -> None:
        found = [path.name for pattern in _OUTPUTS for path in self.path.glob(pattern)]
        if found and not self.exists():
            raise InputError(
                f"{self.path} holds {found[0]}, which this run would overwrite, and is not a run that can be resumed. "
                "Choose another output_dir."
            )


def run_behind(model: str | Path | None) -> RunFolder | None:
    """Find the run whose result or checkpoint this is. Its settings count even where its state is gone."""
    folder = Path(str(model)).absolute()
    if folder.name == CHECKPOINT_MODEL and is_checkpoint(folder.parent):
        folder = folder.parents[2]
    run = RunFolder(folder)
    if run.exists() or all((folder / name).is_file() for name in ("run.yaml", METRICS)):
        return run
    return None


def is_checkpoint(path: Path) -> bool:
    folder = path.absolute()
    run = RunFolder(folder.parent.parent)
    return folder.parent.name == "checkpoints" and run.exists() and folder in run.checkpoints()


def without_reasoning(settings: Settings) -> Settings:
    """With the `reasoning` column hidden, wherever the settings do not name one."""
    hidden = {"reasoning": ""}
    data, eval_data = (
        tuple(each if each.columns is None else replace(each, columns=hidden | each.columns) for each in sources)
        for sources in (settings.data, settings.eval_data)
    )
    return replace(settings, columns=hidden | (settings.columns or {}), data=data, eval_data=eval_data)


def _is_kept(line: dict[str, Any], step: int) -> bool:
    return bool(step) and line["step"] <= step and "test_loss" not in line  # the test follows the last checkpoint


def saved_evaluation(metrics: list[dict[str, Any]], best: bool) -> dict[str, Any] | None:
    """The evaluation of the model that a run saves: its best, or its last."""
    evaluations = [line for line in metrics if "eval_loss" in line or "eval_reward" in line]
    evaluations = [line for line in evaluations if line["step"]] or evaluations  # the start is never the result
    return min(evaluations, key=lambda line: evaluation_loss(line) if best else -line["step"], default=None)


def evaluation_loss(line: dict[str, Any]) -> float:
    """What the best evaluation has least of. Prompts alone give no loss, and DFT's can rise as the model learns."""
    return float(line.get("eval_cross_entropy", line["eval_loss"]) if "eval_loss" in line else -line["eval_reward"])
