"""Runs a task on workers, under torch's elastic agent: on this machine alone, or with an agent on each of several.

The agent and its rendezvous decide who takes part and when to start again. This file adds what a run needs of them:
an error that would recur is not retried, and workers save before they regroup.
"""

import itertools
import math
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import DistError, PrefixStore, Store, TCPStore
from torch.distributed.elastic.agent.server import RunResult, SimpleElasticAgent, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, RendezvousTimeout

from truetune.compat import stop_heartbeats
from truetune.config import RunConfig
from truetune.distributed.launch import failures
from truetune.distributed.launch.cluster import LOOPBACK, Place, find_place, meet
from truetune.distributed.launch.signals import forwarded_signals
from truetune.distributed.launch.workers import Attempt, Task, Workers
from truetune.distributed.rules import fewest_processes
from truetune.errors import Interrupted, RunError, TruetuneError, first_line
from truetune.notices import Notice

_LAST_CALL_SECONDS = 3.0  # for other machines to join a start, and a little more for each
_HEARTBEAT_SECONDS = 5  # a machine that misses three is left out
_LINGER_SECONDS = 3.0  # for the other machines to read how the run ended, before its store goes
_MOST_MACHINES = 1 << 16
# Keys of the store: the first two of the whole launch, the others of one attempt.
_BEATS = "beats"
_ENDED = "ended"
_REGROUPING = "regrouping"
_FINISHED = "finished"
_launches = itertools.count()


def launch(
    function: str, config: RunConfig, count: int, *arguments: object, relayed: Callable[[Any], Any] | None = None
) -> Any:
    """Call `module:function` with the config and `arguments` in `count` workers. Returns the first one's result.

    Where a cluster's launcher has started this process as one of several, their workers run together.
    """
    place = find_place()
    if place is None or place.size == 1:
        store, port = open_store()
        place = Place(port=port)
    else:
        store = meet(place)
    # Else torch opens a second store, on every interface, and does not tell a machine that joins later where it is.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with _launch_in(store, place) as shared:
        agent = _Agent(Task(function, (config, *arguments)), config, count, place, store, shared, relayed)
        with forwarded_signals(agent.stop):
            return agent.run_task()


def open_store(address: str = "127.0.0.1", port: int = 0) -> tuple[Store, int]:
    """Start the key-value store that workers meet at, on one address alone. Returns it with its port."""
    listener = socket.create_server((address, port))  # left to itself, the store listens on every interface
    port = listener.getsockname()[1]
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()), port


@contextmanager
def _launch_in(store: Store, place: Place) -> Iterator[Store]:
    """Yield the keys of this launch's agents. A store outside outlasts launches, so there they show a sign of life."""
    if not place.meets_outside:
        yield PrefixStore(f"truetune/launch {next(_launches)}", store)
        return
    number = int(store.compare_set("truetune/launch", "", "0"))
    while _is_over(PrefixStore(f"truetune/launch {number}", store)):
        number = int(store.compare_set("truetune/launch", str(number), str(number + 1)))
    shared = PrefixStore(f"truetune/launch {number}", store)
    left = threading.Event()
    own_connection = shared.clone()  # type: ignore[attr-defined]
    threading.Thread(target=_beat, args=(own_connection, left), daemon=True).start()
    try:
        yield shared
    finally:
        left.set()


def _beat(shared: Store, left: threading.Event) -> None:
    with suppress(DistError):  # the agent reports it
        while not left.is_set():
            shared.add(_BEATS, 1)
            left.wait(_HEARTBEAT_SECONDS / 5)


def _is_over(shared: Store) -> bool:
    """Return whether a launch has had agents, and none of them is heard any more."""
    beats = shared.add(_BEATS, 0)
    deadline = time.monotonic() + 3 * _HEARTBEAT_SECONDS
    while beats and shared.add(_BEATS, 0) == beats:
        if time.monotonic() > deadline:
            return True
        time.sleep(0.1)
    return False


def _wait_for_all_machines(store: Store, place: Place) -> None:
    """A run begins with all that were asked for, since its step size may count them. Later it can do with fewer."""
    if store.add("launchers", 1) >= place.size:
        store.set("all arrived", "")
    try:
        store.wait(["all arrived"])
    except DistError:
        arrived = store.add("launchers", 0)
        raise RunError(f"Only {arrived} of {place.size} launchers came to {place.address}:{place.port}.") from None


class _Agent(SimpleElasticAgent):
    """Looks after this machine's workers. The methods with an underscore are those that torch asks a subclass for."""

    def __init__(
        self,
        task: Task,
        config: RunConfig,
        count: int,
        place: Place,
        store: Store,
        shared: Store,
        relayed: Callable[[Any], Any] | None,
    ) -> None:
        self.task = task
        self.place = place
        self.store = store
        self.shared = shared  # the agents' own keys
        _wait_for_all_machines(self.shared, place)
        self.relayed = relayed
        self.max_restarts = config.layout.max_restarts if config.trains else 0
        self.restarts = 0
        self.multiple = fewest_processes(config.layout)
        self.job = self.shared.compare_set("job", "", uuid.uuid4().hex).decode()
        self.keys = store  # those of the attempt in hand
        self.workers: Workers | None = None
        self.world_size = 0
        self.cause: TruetuneError | None = None
        self.history: list[Notice] = []
        self.is_idle = False  # the layout has no use for this machine's workers
        self.is_stopping = False
        self.result: Any = None
        last_call = timedelta(seconds=_LAST_CALL_SECONDS + place.size / 4)
        self.rendezvous = DynamicRendezvousHandler.from_backend(
            self.job,
            store,
            C10dRendezvousBackend(store, self.job),
            min_nodes=math.ceil(self.multiple / count),
            max_nodes=_MOST_MACHINES if place.size > 1 else 1,
            local_addr=f"{place.rank:06}",  # only ranks are sorted by it, so the first machine stays first
            keep_alive_interval=_HEARTBEAT_SECONDS,
            timeout=RendezvousTimeout(last_call=last_call),
        )
        spec = WorkerSpec(
            "worker",
            count,
            self.rendezvous,
            entrypoint="truetune",
            max_restarts=self.max_restarts,
            monitor_interval=0.01,
        )
        super().__init__(spec, exit_barrier_timeout=60)

    def run_task(self) -> Any:
        """Return the result of this machine's first worker, or raise what ended the run."""
        try:
            self.run()
        except (RendezvousError, DistError) as error:
            if isinstance(self.cause, Interrupted):
                raise self.cause from None
            reason = first_line(error.__cause__ or error)
            text = f"This machine could not go on with the others at {self.place.address} ({reason})."
            raise RunError(f"{text} {failures.RESUMES}", code=failures.LOST_CONTACT) from None
        except TruetuneError:
            if self.place.is_host and self.place.size > 1:
                self.shared.set(_ENDED, "")
                time.sleep(_LINGER_SECONDS)
            raise
        finally:
            stop_heartbeats(self.rendezvous)
        return self.result

    def stop(self, number: int) -> None:
        """Serve as the handler of a signal."""
        self.is_stopping = True
        if self.workers is None:
            raise Interrupted(f"Stopped. {failures.RESUMES}")
        self.workers.send_signal(number)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        group_store = worker_group.store
        assert group_store is not None
        if worker_group.group_rank == 0:
            group_store.set("attempt", str(self.shared.add("attempts", 1)))
        offered = worker_group.workers[0].world_size
        size = offered - offered % self.multiple
        self._note_size(size, offered)
        attempt = Attempt(self.job, int(group_store.get("attempt")), tuple(self.history))
        self.keys = attempt.keys_in(self.store)

        count = len(worker_group.workers)
        places = []
        for worker in worker_group.workers:
            local_rank = self.place.local_rank * count + worker.local_rank
            local_size = self.place.local_size * count
            if worker.global_rank < size:
                places.append(
                    replace(
                        self.place, rank=worker.global_rank, size=size, local_rank=local_rank, local_size=local_size
                    )
                )
        defaults = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // (count * self.place.local_size)))}
        if self.place.size == 1:
            defaults |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
        self.workers = Workers(self.task, places, attempt, self.keys, self.relayed, defaults)
        self.is_idle = not places
        return {worker.local_rank: worker.global_rank for worker in worker_group.workers}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        workers = self.workers
        assert workers is not None
        cause = self._follow(workers)
        if cause is None and not self._has_finished(workers):
            return RunResult(WorkerState.HEALTHY)
        if cause is None:
            self.result = workers.result
            self.keys.set(_FINISHED, "")
            return RunResult(WorkerState.SUCCEEDED, {worker.global_rank: None for worker in worker_group.workers})
        self.cause = cause
        if self.is_stopping or self.shared.check([_ENDED]):
            raise cause
        if isinstance(cause, Interrupted) and self.keys.check([_REGROUPING]):
            return RunResult(WorkerState.HEALTHY)  # torch sees the machine that waits, and counts no restart
        self.restarts += 1
        is_lost = isinstance(cause, Interrupted) or failures.may_pass(cause)  # another machine was told to stop
        if not is_lost or self.restarts > self.max_restarts:
            raise failures.last_word(cause, self.max_restarts)
        if isinstance(cause, Interrupted):
            reason = "A machine was told to stop."
        else:
            reason = failures.gist(cause)
        text = f"{reason} This is restart {self.restarts} of {self.max_restarts}, from the last checkpoint."
        self.history.append(Notice("restarted", text, ("max_restarts",)))
        return RunResult(WorkerState.FAILED)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        """After a failure they have ended. Where a machine has come to join, they save first."""
        workers = self.workers
        if workers is not None and worker_group.state == WorkerState.HEALTHY:
            self.keys.set(_REGROUPING, "")
            workers.send_signal(signal.SIGTERM)
            while not workers.have_ended():
                self._follow(workers)
        if self.is_stopping:
            raise Interrupted(f"Stopped. {failures.RESUMES}")
        self._shutdown()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 30) -> None:
        workers = self.workers
        self.workers = None
        if workers is not None:
            workers.close()

    def _follow(self, workers: Workers) -> TruetuneError | None:
        """Look at the workers once. After a failure on any machine, wait for them to end, and return its cause."""
        if self.is_stopping and self.place.is_host:
            self.shared.set(_ENDED, "")
        workers.have_ended()
        cause = workers.cause
        if cause is None and self.is_idle and self.is_stopping:
            cause = Interrupted("Stopped.")
        with suppress(DistError):
            cause = cause or failures.posted(self.keys)
        if cause is None:
            return None
        workers.give_up_soon(cause)
        while not workers.have_ended():
            pass
        return cause

    def _has_finished(self, workers: Workers) -> bool:
        if self.is_idle:
            return bool(self.keys.check([_FINISHED]))
        return workers.have_ended(0) and workers.cause is None

    def _note_size(self, size: int, offered: int) -> None:
        if self.world_size and size != self.world_size:
            text = f"The number of workers goes from {self.world_size:,} to {size:,}. The steps stay the same."
            self.history.append(Notice("workers_changed", text))
        if size < offered:
            text = f"Only {size:,} of {offered:,} workers train, since the layout takes {self.multiple} at a time."
            self.history.append(Notice("workers_idle", text))
        self.world_size = size
