"""Where trials run: one after another in this process, or side by side in workers, each on GPUs of its own."""

import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from truetune import api
from truetune.config import RunConfig
from truetune.distributed.launch.workers import call_launcher
from truetune.errors import InputError
from truetune.training.hooks import Callback, asks_to_stop

_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Place:
    """The share of the machine that one trial has."""

    workers: int
    threads: int  # of each worker
    gpus: tuple[str, ...] = ()


def places_for(config: RunConfig, parallel: int | None, trials: int) -> list[Place]:
    """Divide the machine. A trial gets `nproc` GPUs; by default the fewest that keep all of them busy."""
    import torch

    from truetune.distributed.rules import fewest_processes, gpu_count

    layout = config.layout
    if layout.launcher == "ray":
        if parallel not in (None, 1):
            raise InputError("Ray places one trial at a time.", remedy="Leave `parallel` out.")
        parallel = 1
    count = gpu_count(layout)
    gpus = (os.environ.get(_VISIBLE) or ",".join(map(str, range(count)))).split(",")[:count]
    fewest = layout.nproc or fewest_processes(layout)
    if parallel is None:
        is_sharded = bool(layout.fsdp or layout.deepspeed) and not layout.nproc  # it may need all GPUs to fit
        parallel = 1 if is_sharded else max(len(gpus) // fewest, 1)
    parallel = max(min(parallel, trials), 1)
    if gpus and parallel > 1 and parallel * fewest > len(gpus):
        text = f"{parallel} trials at a time need {parallel * fewest} GPUs, and there are {len(gpus)}."
        raise InputError(text, remedy="Lower `parallel`.")
    workers = layout.nproc or max(len(gpus) // parallel // fewest, 1) * fewest
    threads = max(torch.get_num_threads() // (parallel * workers), 1)
    return [Place(workers, threads, tuple(gpus[at * workers : (at + 1) * workers])) for at in range(parallel)]


def train_in_workers(config: RunConfig, place: Place, callback: Callback, log: Path) -> None:
    """Train at a place. The callback stays in this process, and what the run prints is added to `log`."""
    from truetune.distributed.launch.launcher import launch

    launch(f"{__name__}:work", config, place.workers, place, log, relayed=partial(asks_to_stop, [callback]))


def work(config: RunConfig, place: Place, log: Path) -> None:
    """Be one of a trial's workers. CUDA reads its variable when it is first used, which is after this."""
    if place.gpus:
        os.environ[_VISIBLE] = ",".join(place.gpus)
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    import torch

    torch.set_num_threads(place.threads)
    api.train(config.updated(max_restarts=0), callbacks=[call_launcher])  # this worker's launcher restarts it
