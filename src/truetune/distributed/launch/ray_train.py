"""`launcher: ray`. Ray Train places an actor for each worker, and replaces the group when one is lost.

An actor starts the same worker process that our own launcher does, and so signals and failures work as they do there.
The workers meet at a store in the driver, which also carries stops and callbacks.
"""

import json
import math
import os
import signal
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from torch.distributed import Store, TCPStore

from truetune import urls
from truetune.config import LayoutSettings, RunConfig
from truetune.distributed.launch import failures
from truetune.distributed.launch.cluster import Place
from truetune.distributed.launch.launcher import open_store
from truetune.distributed.launch.signals import deferred_signals
from truetune.distributed.launch.workers import Attempt, Task, Workers
from truetune.distributed.rules import check_layout, fewest_processes
from truetune.errors import InputError, Interrupted, RunError, TruetuneError, first_line
from truetune.notices import Notice, notice

_POLL_SECONDS = 0.1
_PASSED_ON = ("TRUETUNE_DEBUG", "TRUETUNE_COMMAND_LINE")  # credentials are not: each node has its own
# Keys of the store.
_ATTEMPTS = "ray/attempts"
_HISTORY = "ray/history"
_STOP = "ray/stop"
_CALLS = "ray/calls"


@dataclass(frozen=True)
class _Job:
    """What the driver tells every actor."""

    name: str
    task: Task
    address: str
    port: int
    count: int
    multiple: int
    folder: Path  # the driver's working directory, which relative paths start from
    witness: str | None  # a file that the driver has made beside its output
    environment: dict[str, str]


class _SharingBackend(Backend):
    """Shows a worker all of its node's GPUs of this job, as NCCL needs. The workers make their own process groups."""

    share_cuda_visible_devices = True


@dataclass
class _SharingConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharingBackend


def launch_on_ray(
    function: str, config: RunConfig, *arguments: object, relayed: Callable[[Any], Any] | None = None
) -> Any:
    """Do as `launch` does, with workers on the Ray cluster at RAY_ADDRESS."""
    layout = config.layout
    with _connected(), _witness(config) as witness, tempfile.TemporaryDirectory() as scratch:
        count, resources = _workers_wanted(layout)
        check_layout(config, count)
        address = ray.util.get_node_ip_address()
        store, port = open_store(address)
        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        task = Task(function, (config, *arguments))
        multiple = fewest_processes(layout)
        job = _Job(uuid.uuid4().hex, task, address, port, count, multiple, Path.cwd(), witness, environment)
        trainer = DataParallelTrainer(
            partial(_work, job),
            backend_config=_SharingConfig(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=(multiple, count) if layout.max_restarts else count,
                use_gpu="GPU" in resources,
                resources_per_worker=resources,
            ),
            run_config=ray.train.RunConfig(
                name=f"truetune-{job.name[:8]}",
                storage_path=scratch,  # for Ray's own records. Checkpoints are the run's.
                failure_config=ray.train.FailureConfig(max_failures=layout.max_restarts),
                logging_config=ray.train.LoggingConfig("INFO" if "TRUETUNE_DEBUG" in environment else "CRITICAL"),
            ),
        )
        outcome = _Driver(job, store, layout.max_restarts, relayed or bool).fit(trainer)
    if isinstance(outcome, TruetuneError):
        raise outcome
    return outcome


@contextmanager
def _connected() -> Iterator[None]:
    """Join a cluster that runs already. Given no address, Ray would start one of its own."""
    if ray.is_initialized():
        yield
        return
    try:
        ray.init(address="auto")  # RAY_ADDRESS, if that is set
    except (ConnectionError, ValueError) as error:
        address = os.environ.get("RAY_ADDRESS", "this machine")
        raise InputError(
            f"launcher: no Ray cluster answers at {address} ({first_line(error).partition('. ')[0]}).",
            settings=["launcher"],
            remedy="Run this on one of the cluster's nodes, with RAY_ADDRESS set to HEAD:6379, or by ray job submit.",
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _witness(config: RunConfig) -> Iterator[str | None]:
    """Make a file that a worker sees only if it shares the driver's `output_dir`."""
    output = config.output.output_dir
    if not config.trains or output is None or urls.looks_like_url(urls.as_url(output)):
        yield None
        return
    nearest = next(folder for folder in Path(output).resolve().parents if folder.is_dir())
    with tempfile.NamedTemporaryFile(dir=nearest, prefix=".truetune-") as file:
        yield file.name


def _workers_wanted(layout: LayoutSettings) -> tuple[int, dict[str, float]]:
    """Return the number of workers and what each holds: by default every GPU, or else every node's CPUs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    cpus = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
    device = str(layout.device or "auto").lower()
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"Ray chooses each worker's device, so it cannot be {device}.", remedy="Leave `device` out.")
    if device == "cuda" or (device == "auto" and gpus):
        count = layout.nproc or max(gpus, fewest_processes(layout))
        resources = {"GPU": 1.0}
        room = gpus
    else:
        count = layout.nproc or max(len(cpus), fewest_processes(layout))
        share = max(min(cpus) // math.ceil(count / len(cpus)), 1)
        resources = {"CPU": float(share)}
        room = sum(each // share for each in cpus)
    if room < count:
        text = f"The cluster has room for {room:,} of {count:,} workers. The run waits for it to grow."
        notice("waiting_for_ray", text, remedy="If it will not, lower `nproc`.")
    return count, resources


class _Driver:
    """Waits for Ray Train, and meanwhile passes on stops and answers callbacks."""

    def __init__(self, job: _Job, store: Store, max_restarts: int, relayed: Callable[[Any], Any]) -> None:
        self._job = job
        self._store = store
        self._max_restarts = max_restarts
        self._relayed = relayed

    def fit(self, trainer: DataParallelTrainer) -> Any:
        """Ray's own handler of Ctrl-C would end the workers unsaved, and it sets none from another thread."""
        fitted: Future[Any] = Future()
        Thread(target=_fit, args=(trainer, fitted), daemon=True).start()
        with deferred_signals() as stop:
            while not fitted.done():
                if stop.is_set():
                    self._store.set(_STOP, "")
                    if not self._store.add(_ATTEMPTS, 0):
                        raise Interrupted("Stopped before Ray had placed the workers.")
                self._answer_call()
        try:
            return fitted.result().return_value
        except ray.train.TrainingFailedError as error:
            attempt = Attempt(self._job.name, self._store.add(_ATTEMPTS, 0))
            cause = failures.posted(attempt.keys_in(self._store)) or _lost(error)
            raise failures.last_word(cause, self._max_restarts) from None

    def _answer_call(self) -> None:
        if not self._store.queue_len(_CALLS):
            time.sleep(_POLL_SECONDS / 10)
            return
        key, argument = json.loads(self._store.queue_pop(_CALLS))
        self._store.set(key, json.dumps(self._relayed(argument)))


def _fit(trainer: DataParallelTrainer, fitted: Future[Any]) -> None:
    try:
        fitted.set_result(trainer.fit())
    except BaseException as error:
        fitted.set_exception(error)


def _lost(error: Exception) -> RunError:
    errors = list(getattr(error, "worker_failures", {}).values()) or [getattr(error, "controller_failure", error)]
    return RunError(f"Ray lost a worker: {first_line(errors[0])} {failures.RESUMES}", code=failures.WORKER_LOST)


def _work(job: _Job) -> Any:
    """Be one actor. An error that a restart may mend is raised, and any other is returned, so Ray does not retry it."""
    context = ray.train.get_context()
    store = TCPStore(job.address, job.port, timeout=timedelta(hours=6))
    rank = context.get_world_rank()
    offered = context.get_world_size()
    size = offered - offered % job.multiple
    attempt = broadcast_from_rank_zero(_begin(job, store, size) if rank == 0 else None)
    if attempt is None:
        return Interrupted(f"Stopped. {failures.RESUMES}")
    if rank >= size:  # the layout has no use for it
        return None
    keys = attempt.keys_in(store)
    if job.witness and not Path(job.witness).exists():
        text = f"output_dir: the node of worker {rank} does not see {Path(job.witness).parent} as the driver does."
        refusal = InputError(text, remedy="Choose an `output_dir` on a shared file system, or a URL such as s3://.")
        return failures.post(keys, refusal, rank).cause
    with suppress(OSError):
        os.chdir(job.folder)
    os.environ.update(job.environment)
    place = Place(rank, size, context.get_local_rank(), job.address, job.port, context.get_local_world_size())
    workers = Workers(job.task, [place], attempt, keys, partial(_call_driver, store))
    try:
        _follow(workers, store, keys)
        if workers.cause is not None and failures.may_pass(workers.cause):
            raise workers.cause
        return workers.cause or workers.result
    finally:
        workers.close()


def _begin(job: _Job, store: Store, size: int) -> Attempt | None:
    """On the first actor, number this start and say why there is another. Returns None if the run is to stop."""
    # A run begins with all its workers, since its step size may count them. Ray regroups as more nodes come.
    while size < job.count and not store.add(_ATTEMPTS, 0):
        time.sleep(1)
    if store.check([_STOP]):
        return None
    number = store.add(_ATTEMPTS, 1)
    history = json.loads(store.compare_set(_HISTORY, "", "[]"))
    if number > 1:
        cause = failures.posted(Attempt(job.name, number - 1).keys_in(store))
        reason = "The cluster's nodes have changed."
        if cause:
            reason = failures.gist(cause)
        text = f"{reason} Ray starts the run again from its last checkpoint, on {size:,} of {job.count:,} workers."
        history.append(Notice("restarted", text, ("max_restarts",)).to_json())
        store.set(_HISTORY, json.dumps(history))
    return Attempt(job.name, number, tuple(map(Notice.from_json, history)))


def _follow(workers: Workers, store: Store, keys: Store) -> None:
    is_stopping = False
    while not workers.have_ended(_POLL_SECONDS):
        if not is_stopping and store.check([_STOP]):
            is_stopping = True
            workers.send_signal(signal.SIGTERM)
        cause = failures.posted(keys)
        if cause is not None:
            workers.give_up_soon(cause)


def _call_driver(store: Store, argument: object) -> Any:
    key = f"ray/answers/{uuid.uuid4().hex}"
    store.queue_push(_CALLS, json.dumps([key, argument]))
    answer = json.loads(store.get(key))
    store.delete_key(key)
    return answer
