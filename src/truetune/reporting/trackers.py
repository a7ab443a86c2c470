"""Weights & Biases, TensorBoard and MLflow. A tracker that fails is dropped with a notice; training goes on."""

import os
import shlex
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, Self

from truetune import console, files
from truetune.config import RunConfig
from truetune.errors import Interrupted, first_line, require
from truetune.notices import notice
from truetune.runs.folder import Line

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

Outcome = Literal["finished", "stopped", "failed"]

_WANDB_START_SECONDS = 30
_WANDB_FINISH_SECONDS = 60
_WANDB_EXIT_CODES: dict[Outcome, int] = {"finished": 0, "stopped": 255, "failed": 1}  # 255 is its own for Ctrl-C
_MLFLOW_SECONDS = 30
_MLFLOW_LONGEST_PARAMETER = 6000
_MLFLOW_STATUSES: dict[Outcome, str] = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class _Tracker(Protocol):
    def log(self, step: int, values: dict[str, float]) -> None: ...
    def close(self, outcome: Outcome) -> None: ...


class Trackers:
    """A context manager that sends lines of metrics.jsonl to each tracker in `report_to` that still works."""

    def __init__(self, config: RunConfig, folder: Path) -> None:
        self._config = config
        self._folder = folder
        self._open: dict[str, _Tracker] = {}

    def __enter__(self) -> Self:
        for name in dict.fromkeys(self._config.output.report_to):
            if name in _TRACKERS:
                with self._dropped_if_it_fails(name):
                    self._open[name] = _TRACKERS[name](self._config, self._folder)
        return self

    def log(self, line: Line) -> None:
        for name, tracker in list(self._open.items()):
            with self._dropped_if_it_fails(name):
                tracker.log(line["step"], _scalars(line))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for name, tracker in list(self._open.items()):
            with self._dropped_if_it_fails(name):
                tracker.close(_outcome(error))
        self._open.clear()

    @contextmanager
    def _dropped_if_it_fails(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            notice(
                "tracker_off", f"{name} is off for the rest of this run: {first_line(error)} (metrics.jsonl has it all)"
            )


def _outcome(error: BaseException | None) -> Outcome:
    if error is None:
        return "finished"
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return "stopped"
    return "failed"


def _scalars(line: Mapping[str, object]) -> dict[str, float]:
    """Name the numbers as transformers does, so that existing dashboards work: `train/loss`, `eval/loss`."""
    group = "train" if "loss" in line else "eval"
    scalars = {}
    for key, value in line.items():
        if key == "step" or not isinstance(value, int | float):
            continue
        if key.startswith("eval_"):
            scalars[f"eval/{key.removeprefix('eval_')}"] = value
        else:
            scalars[f"{group}/{key}"] = value
    return scalars


class _TensorBoard:
    def __init__(self, config: RunConfig, folder: Path) -> None:
        require("tensorboard", "tensorboard", "report_to tensorboard")
        self._folder = folder / "tensorboard"
        self._writer: SummaryWriter | None = None

    def log(self, step: int, values: dict[str, float]) -> None:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # Hides the steps that an earlier attempt logged after its last checkpoint.
            redone_from = step if "train/loss" in values else step + 1
            self._writer = SummaryWriter(str(self._folder), purge_step=redone_from, flush_secs=10, max_queue=1000)
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, step)

    def close(self, outcome: Outcome) -> None:
        if self._writer is not None:
            self._writer.close()


class _WeightsAndBiases:
    """Arguments win over wandb's variables, so each of our defaults is left out where its variable is set."""

    def __init__(self, config: RunConfig, folder: Path) -> None:
        wandb = require("wandb", "wandb", "report_to wandb")
        defaults = {
            "console": "off",
            "silent": True,
            "init_timeout": _WANDB_START_SECONDS,
            "finish_timeout": _WANDB_FINISH_SECONDS,  # else it waits for ever on a server that is down
        }
        options = {name: value for name, value in defaults.items() if f"WANDB_{name.upper()}" not in os.environ}
        self._run = wandb.init(
            id=_wandb_id(folder),
            resume="allow",
            reinit="create_new",
            name=config.output.run_name or os.environ.get("WANDB_NAME") or folder.resolve().name,
            project=os.environ.get("WANDB_PROJECT") or "truetune",
            dir=os.environ.get("WANDB_DIR") or folder,
            config=config.to_plain(),
            settings=wandb.Settings(finish_timeout_raises=True, **options),
        )
        self._stored = Path(self._run.dir).parent
        # wandb drops a line whose own step is not the highest so far, as happens after a resume.
        self._run.define_metric("*", step_metric="step")
        console.say(f"wandb: {self._run.url or f'offline, in {self._stored.parent}'}")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values | {"step": step})

    def close(self, outcome: Outcome) -> None:
        try:
            self._run.finish(exit_code=_WANDB_EXIT_CODES[outcome])
        except TimeoutError:
            command = f"wandb sync {shlex.quote(str(self._stored))}"
            notice("wandb_unsent", f"wandb did not take the last metrics in time. To send them later: {command}")


def _wandb_id(folder: Path) -> str:
    """Return the id that the run's folder keeps, so that a resumed run continues the same wandb run."""
    file = folder / "wandb" / "run-id"
    if not file.is_file():
        files.write_text(file, os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
    return file.read_text(encoding="utf-8").strip()


class _MLflow:
    """Logs to MLFLOW_TRACKING_URI, or else to MLflow's usual database, or without SQLAlchemy, to mlruns."""

    def __init__(self, config: RunConfig, folder: Path) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # its own 7 would hold a step for minutes
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", str(_MLFLOW_SECONDS))
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        self._mlflow = require("mlflow", "mlflow", "report_to mlflow")
        if self._mlflow.is_tracking_uri_set() or find_spec("sqlalchemy"):
            self._client = self._mlflow.MlflowClient()
        else:
            self._client = self._mlflow.MlflowClient(Path("mlruns").absolute().as_uri())
        id_file = folder / "mlflow" / "run-id"  # kept, so that a resumed run continues the same one
        if not self._knows_run(id_file):
            files.write_text(id_file, self._start_run(config, folder))
        self._run_id = id_file.read_text(encoding="utf-8").strip()
        self._client.update_run(self._run_id, "RUNNING")

    def log(self, step: int, values: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        metrics = [self._mlflow.entities.Metric(key, value, now, step) for key, value in values.items()]
        self._client.log_batch(self._run_id, metrics)

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._run_id, _MLFLOW_STATUSES[outcome])

    def _knows_run(self, id_file: Path) -> bool:
        if not id_file.is_file():
            return False
        try:
            self._client.get_run(id_file.read_text(encoding="utf-8").strip())
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # as in another store
                raise
            return False
        return True

    def _start_run(self, config: RunConfig, folder: Path) -> str:
        """Log the settings to a new run, or to the one that `mlflow run` has made, and return its id."""
        run_id = os.environ.get("MLFLOW_RUN_ID")
        if not run_id:
            name = config.output.run_name or folder.resolve().name
            run_id = self._client.create_run(self._experiment_id(), run_name=name).info.run_id
        logged = self._client.get_run(run_id).data.params  # a parameter cannot be changed
        parameters = []
        for key, value in config.to_plain(only_changed=True).items():
            if key in logged:
                continue
            if len(str(value)) > _MLFLOW_LONGEST_PARAMETER:
                text = f"MLflow takes only the first {_MLFLOW_LONGEST_PARAMETER:,} characters of {key}."
                notice("mlflow_parameter_cut", text, settings=[key])
            parameters.append(self._mlflow.entities.Param(key, str(value)[:_MLFLOW_LONGEST_PARAMETER]))
        self._client.log_batch(run_id, params=parameters)
        return str(run_id)

    def _experiment_id(self) -> str:
        if os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return os.environ["MLFLOW_EXPERIMENT_ID"]
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "truetune"
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            return str(self._client.create_experiment(name))
        return str(experiment.experiment_id)


_TRACKERS: dict[str, Callable[[RunConfig, Path], _Tracker]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WeightsAndBiases,
    "mlflow": _MLflow,
}
