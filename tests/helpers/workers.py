"""Runs a function on real gloo workers. They are forked from one server, so the imports are paid for once."""

import functools
import multiprocessing
import os
import sys
import time
import traceback
from contextlib import chdir, suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from torch import distributed

import truetune
from truetune.distributed.launch.launcher import open_store
from truetune.files import cache_dir
from truetune.training import forgetting

_ROOT = Path(__file__).parents[2]
_ENVIRONMENT = dict(os.environ)  # before any test changes it


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.helpers.warm_server"])
    environment = _ENVIRONMENT | {"TRUETUNE_CACHE": str(cache_dir())}
    with chdir(_ROOT), mock.patch.dict(os.environ, environment, clear=True):  # it imports from its working folder
        forkserver.ensure_running()
    return context


def take_turns():
    """Let no thread that wakes interrupt another. On busy cores, gloo's would spin on a lock that the other holds."""
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may refuse, which only costs time
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _work(environment, general_prompts, pipe, function, arguments):
    os.environ.update(environment)
    forgetting.PROMPTS = general_prompts
    take_turns()
    try:
        pipe.send(function(*arguments))
    except truetune.TruetuneError as error:
        if os.environ.get("TRUETUNE_DEBUG"):
            traceback.print_exc()
        pipe.send(error)
    if distributed.is_initialized():
        os._exit(0)


def on_workers(count, function, *arguments, awaited=None, timeout=300):
    """Each rank's result, its error, or else its exit status. Only the first `awaited` are waited for."""
    _store, port = open_store()
    shared = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": True, "LOCAL_WORLD_SIZE": count}
    workers = []
    for rank in range(count):
        environment = {**os.environ, **{k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}}
        receiving, sending = _context().Pipe(duplex=False)
        process = _context().Process(target=_work, args=(environment, forgetting.PROMPTS, sending, function, arguments))
        process.start()
        sending.close()
        workers.append((process, receiving))
    deadline, outcomes = time.monotonic() + timeout, []
    try:
        for process, receiving in workers[:awaited]:
            assert receiving.poll(max(deadline - time.monotonic(), 0)), "a worker hangs"
            try:
                outcomes.append(receiving.recv())
            except EOFError:
                process.join()
                outcomes.append(process.exitcode)
    finally:
        for process, _ in workers:
            process.kill()
            process.join()
    return outcomes


def _train(settings):
    return truetune.train(**settings)


def train_on(count, **settings):
    outcomes = on_workers(count, _train, settings)
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]
