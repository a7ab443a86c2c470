"""Weights & Biases, TensorBoard and MLflow. A tracker that fails is dropped with a notice; training goes on."""

import os
import shlex
import time
import uuid
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol, Self

from truetune import console, files
from truetune.config import Settings, to_plain
from truetune.errors import first_line, require
from truetune.runs.folder import RunFolder

_WANDB_START_SECONDS, _WANDB_FINISH_SECONDS = 30, 60
_MLFLOW_SECONDS = 30


class _Tracker(Protocol):
    def log(self, step: int, values: dict[str, float]) -> None: ...
    def close(self, failed: bool) -> None: ...


class Trackers:
    """Sends lines of metrics.jsonl to every tracker that still works."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings, self._folder = settings, folder
        self._open: dict[str, _Tracker] = {}

    def __enter__(self) -> Self:
        for name in dict.fromkeys(self._settings.report_to):
            if name in _TRACKERS:
                self._guarded(name, self._start, name)
        return self

    def log(self, line: Mapping[str, Any]) -> None:
        for name, tracker in list(self._open.items()):
            self._guarded(name, tracker.log, line["step"], _scalars(line))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for name, tracker in list(self._open.items()):
            self._guarded(name, tracker.close, error is not None)
        self._open.clear()

    def _start(self, name: str) -> None:
        self._open[name] = _TRACKERS[name](self._settings, self._folder)

    def _guarded(self, name: str, call: Callable[..., None], *arguments: Any) -> None:
        try:
            call(*arguments)
        except Exception as error:
            self._open.pop(name, None)
            console.notice(f"{name} is off for the rest of this run: {first_line(error)} (metrics.jsonl has it all)")


def open_trackers(settings: Settings, folder: RunFolder) -> Trackers:
    return Trackers(settings, folder.path)


def _scalars(line: Mapping[str, Any]) -> dict[str, float]:
    """Named as transformers names them, so that existing dashboards work: `train/loss`, `eval/loss`."""
    numbers = {key: value for key, value in line.items() if key != "step" and isinstance(value, int | float)}
    group = "train" if "loss" in line else "eval"
    return {
        f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"{group}/{key}": value
        for key, value in numbers.items()
    }


class _TensorBoard:
    def __init__(self, settings: Settings, folder: Path) -> None:
        require("tensorboard", "tensorboard", "report_to tensorboard")
        self._folder = folder / "tensorboard"
        self._writer: Any = None

    def log(self, step: int, values: dict[str, float]) -> None:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # Hides the steps that an earlier attempt logged after its last checkpoint.
            redone_from = step if "train/loss" in values else step + 1
            self._writer = SummaryWriter(str(self._folder), purge_step=redone_from, flush_secs=10, max_queue=1000)
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, step)

    def close(self, failed: bool) -> None:
        if self._writer is not None:
            self._writer.close()


class _WeightsAndBiases:
    def __init__(self, settings: Settings, folder: Path) -> None:
        wandb = require("wandb", "wandb", "report_to wandb")
        self._run = wandb.init(
            id=_wandb_id(folder),
            resume="allow",
            reinit="create_new",
            name=settings.run_name or folder.resolve().name,
            project=os.environ.get("WANDB_PROJECT") or "truetune",
            dir=folder,
            config=to_plain(settings),
            settings=wandb.Settings(
                console="off",
                silent=True,
                init_timeout=_WANDB_START_SECONDS,
                finish_timeout=_WANDB_FINISH_SECONDS,  # else it waits for ever on a server that is down
                finish_timeout_raises=True,
            ),
        )
        self._stored = Path(self._run.dir).parent
        # wandb drops a line whose own step is not the highest so far, as happens after a resume.
        self._run.define_metric("*", step_metric="step")
        console.say(f"wandb: {self._run.url or f'offline, in {folder}/wandb'}")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values | {"step": step})

    def close(self, failed: bool) -> None:
        try:
            self._run.finish(exit_code=int(failed))
        except TimeoutError:
            console.notice(
                f"wandb did not take the last metrics within {_WANDB_FINISH_SECONDS} seconds. "
                f"To send them later: wandb sync {shlex.quote(str(self._stored))}"
            )


class _MLflow:
    """It logs to MLFLOW_TRACKING_URI, or else to MLflow's usual database, or without that library, to mlruns."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # its own 7 would hold a step for minutes
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", str(_MLFLOW_SECONDS))
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        self._mlflow = require("mlflow", "mlflow", "report_to mlflow")
        has_store = self._mlflow.is_tracking_uri_set() or find_spec("sqlalchemy")
        client = self._client = self._mlflow.MlflowClient(None if has_store else Path("mlruns").absolute().as_uri())
        if not self._knows(file := folder / "mlflow" / "run-id"):  # kept, so that a resumed run continues the same one
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "truetune"
            experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or (
                found.experiment_id
                if (found := client.get_experiment_by_name(name))
                else client.create_experiment(name)
            )
            run = client.create_run(experiment, run_name=settings.run_name or folder.resolve().name).info.run_id
            changed = to_plain(settings, only_changed=True).items()
            client.log_batch(run, params=[self._mlflow.entities.Param(key, str(value)[:500]) for key, value in changed])
            files.write_text(file, run)
        self._run = file.read_text(encoding="utf-8").strip()
        client.update_run(self._run, "RUNNING")

    def _knows(self, file: Path) -> bool:
        try:
            return file.is_file() and bool(self._client.get_run(file.read_text(encoding="utf-8").strip()))
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # as in another store
                raise
            return False

    def log(self, step: int, values: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        self._client.log_batch(self._run, [self._mlflow.entities.Metric(*entry, now, step) for entry in values.items()])

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._run, "FAILED" if failed else "FINISHED")


def _wandb_id(folder: Path) -> str:
    """Kept in the run's folder, so that a resumed run continues the same wandb run, even from another place."""
    file = folder / "wandb" / "run-id"
    if not file.is_file():
        files.write_text(file, os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
    return file.read_text(encoding="utf-8").strip()


_TRACKERS: dict[str, Callable[[Settings, Path], _Tracker]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WeightsAndBiases,
    "mlflow": _MLflow,
}
