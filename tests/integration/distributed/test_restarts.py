"""Restarts, stalls and Slurm's signal. Most workers here import no ML library, and so start quickly."""

import os
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from torch import distributed

import truetune
from tests.helpers.layout_runs import Runs, assert_same_run
from tests.helpers.namespaces import wait_until
from tests.helpers.workers import on_workers
from truetune.config import RunConfig
from truetune.distributed import mesh
from truetune.distributed.launch import cluster, failures, launcher, workers
from truetune.notices import recorded_notices
from truetune.planning import memory
from truetune.runs.folder import RunFolder

SCRIPTED = """
import json, os, pathlib, signal, time, truetune

def work(config, folder, script):
    '''Do as `script` says for this attempt and rank. By default, wait for a signal or a failure.'''
    attempt, rank, size = (int(os.environ[name]) for name in ("TRUETUNE_ATTEMPT", "RANK", "WORLD_SIZE"))
    stopped = []
    signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
    history = [record["text"] for record in json.loads(os.environ["TRUETUNE_HISTORY"])]
    pathlib.Path(folder, f"{attempt}-{rank}-of-{size}").touch()
    action = script.get((attempt, rank))
    if action == "finish":
        return history
    if action == "die with the machine":
        os.kill(os.getppid(), 9)
    if action == "die":
        os.kill(os.getpid(), 9)
    if isinstance(action, Exception):
        raise action
    while not stopped:
        time.sleep(0.05)
    pathlib.Path(folder, f"{attempt}-saved").touch()
    raise truetune.Interrupted("Saved.")
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("restarts"))


@pytest.fixture
def marks(tmp_path, monkeypatch):
    """A folder in which each scripted worker leaves a file as it starts."""
    (tmp_path / "scripted.py").write_text(SCRIPTED)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(workers, "_GRACE_SECONDS", 0.2)
    monkeypatch.setenv("TRUETUNE_DEBUG", "1")  # or each worker imports transformers, to quieten it
    (tmp_path / "marks").mkdir()
    return tmp_path / "marks"


def launch_scripted(marks, script, count=1, **settings):
    return launcher.launch("scripted:work", RunConfig.of(**settings), count, str(marks), script)


def names(marks):
    return sorted(file.name for file in marks.iterdir())


def test_lost_workers_are_started_again_until_no_restart_is_left(marks):
    script = {(1, 0): "die", (2, 0): RuntimeError("NCCL error: remote process exited"), (3, 0): "finish"}
    died, lost = launch_scripted(marks, script, max_restarts=2)
    assert "Worker 0 was ended by SIGKILL" in died and "restart 1 of 2" in died
    assert "lost contact" in lost and "restart 2 of 2" in lost
    with pytest.raises(truetune.RunError, match=r"SIGKILL.* No restart is left: max_restarts is 1"):
        launch_scripted(marks, {(1, 0): "die", (2, 0): "die", (3, 0): "finish"}, max_restarts=1)


@pytest.mark.parametrize(
    ("failure", "restarts", "message"),
    [
        ("die", 0, "Worker 1 was ended by SIGKILL"),
        (truetune.InputError("a bad row"), 3, "^a bad row$"),
        (truetune.RunError("Step 3 is not finite."), 3, r"not finite\. No restart is tried"),
    ],
)
def test_what_is_not_retried_is_raised_and_leaves_no_worker(marks, failure, restarts, message):
    before = set(psutil.Process().children())
    with pytest.raises(truetune.RunError if failure == "die" else type(failure), match=message):
        launch_scripted(marks, {(1, 1): failure}, count=2, max_restarts=restarts)
    assert not list(marks.glob("2-*")) and set(psutil.Process().children()) <= before


def _be_signalled(marks, number):
    def signal_once_started():
        wait_until(lambda: len(names(marks)) == 2, "the workers")
        (marks.parent / "workers").write_text(" ".join(str(child.pid) for child in psutil.Process().children()))
        os.kill(os.getpid(), number)

    sys.path.insert(0, str(marks.parent))
    threading.Thread(target=signal_once_started).start()
    return launch_scripted(marks, {}, count=2, max_restarts=1)


def test_a_launcher_passes_a_signal_on(marks):
    (stop,) = on_workers(1, _be_signalled, marks, signal.SIGTERM)
    assert isinstance(stop, truetune.Interrupted) and names(marks) == ["1-0-of-2", "1-1-of-2", "1-saved"]


def test_workers_end_when_their_launcher_is_killed(marks):
    def has_ended(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        return True

    assert on_workers(1, _be_signalled, marks, signal.SIGKILL) == [-signal.SIGKILL]
    first, second = (marks.parent / "workers").read_text().split()
    wait_until(lambda: has_ended(first) and has_ended(second), "the workers to end", seconds=60)


@pytest.mark.parametrize(
    ("error", "retried"),
    [
        (truetune.InputError("a bad row"), False),
        (ZeroDivisionError("in the user's loss"), False),
        (torch.OutOfMemoryError("CUDA error: out of memory"), False),
        (OSError(28, "No space left on device"), False),
        (OSError(116, "Stale file handle"), True),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), True),
        (RuntimeError("NCCL error: unhandled system error"), True),
        (RuntimeError("[../gloo/pair.cc:534] Connection closed by peer"), True),
    ],
)
def test_only_the_failures_of_a_machine_may_pass(error, retried):
    assert failures.may_pass(failures.as_ours(error, 0)) == retried


def _be_a_machine(marks, script, first_size, settings):
    """The machines from `first_size` on come once the others have begun."""
    sys.path.insert(0, str(marks.parent))
    os.environ.update(WORLD_SIZE=str(first_size), LOCAL_WORLD_SIZE="1", LOCAL_RANK="0")
    launcher._LAST_CALL_SECONDS, launcher._HEARTBEAT_SECONDS, workers._GRACE_SECONDS = 2, 2, 3
    while int(os.environ["RANK"]) >= first_size and len(names(marks)) < first_size:
        time.sleep(0.1)
    return launch_scripted(marks, script, max_restarts=1, **settings)


def test_a_machine_joins_after_a_save_and_the_run_outlives_another(marks):
    """A worker that dies with its machine is missed by the others' collectives, here by a scripted error."""
    lost = RuntimeError("Connection reset by peer")
    script = {(2, 1): "die with the machine", (2, 0): lost, (3, 0): "finish", (3, 1): "finish"}
    first, second, third = on_workers(3, _be_a_machine, marks, script, 2, {})
    assert second == -signal.SIGKILL and first[0] == "The number of workers goes from 2 to 3. The steps stay the same."
    assert "restart 1 of 1" in first[1] and "from 3 to 2" in first[2] and "restart 1 of 1" in third[0]
    started = [name for name in names(marks) if name not in ("2-2-of-3", "2-saved")]  # it may be killed as it starts
    assert started == ["1-0-of-2", "1-1-of-2", "1-saved", "2-0-of-3", "2-1-of-3", "3-0-of-2", "3-1-of-2"]


@pytest.mark.on_request
def test_a_run_that_meets_outside_outlives_its_first_machine(marks, monkeypatch):
    """The store is then used again: by the same command, which has to wait for all its machines anew."""
    _store, port = launcher.open_store()
    monkeypatch.setenv("TRUETUNE_RENDEZVOUS", f"127.0.0.1:{port}")
    script = {(1, 0): "die with the machine", (1, 1): RuntimeError("Connection reset by peer"), (2, 0): "finish"}
    first, second = on_workers(2, _be_a_machine, marks, script, 2, {})
    assert first == -signal.SIGKILL and "restart 1 of 1" in second[0] and "from 2 to 1" in second[1]
    assert on_workers(2, _be_a_machine, marks, {(1, 0): "finish", (1, 1): "finish"}, 2, {}) == [[], []]


def test_workers_that_the_layout_cannot_use_stand_by(marks):
    script = {(1, 0): "finish", (1, 1): "finish"}
    first, _, third = on_workers(3, _be_a_machine, marks, script, 3, {"tensor_parallel_size": 2})
    assert "Only 2 of 3 workers train" in first[0] and third is None
    assert names(marks) == ["1-0-of-2", "1-1-of-2"]


def test_workers_agree_on_a_new_round_in_a_store_that_earlier_ones_have_used():
    store = distributed.HashStore()

    def agree(rank, size):
        time.sleep(0.3 * (rank == 0))  # the others first see the round before
        return cluster.agree_on_round(store, cluster.Place(rank, size))

    with ThreadPoolExecutor(3) as pool:
        rounds = [set(pool.map(agree, range(size), [size] * size)) for size in (2, 3, 2)]
    assert rounds == [{1}, {2}, {3}]


def _train_until_step_one(settings):
    def stop(line):
        os.kill(os.getpid(), signal.SIGTERM)

    return truetune.train(**settings, callbacks=[stop])


def test_on_fewer_devices_a_step_stays_as_it_began_and_only_what_was_planned_is_planned_anew(runs, monkeypatch):
    sizes = {"batch_size": None, "per_device_train_batch_size": 2, "micro_batch_tokens": None, "mlp_tile_tokens": 16}
    settings = runs.settings("llama", "sft", **sizes)
    assert isinstance(on_workers(2, _train_until_step_one, settings)[0], truetune.Interrupted)
    with pytest.raises(truetune.InputError, match="batch_size was 4, and is now 1"):
        truetune.train(**settings | {"per_device_train_batch_size": 1})
    with pytest.raises(truetune.Interrupted), monkeypatch.context() as patch:
        patch.setitem(memory._USUAL_TOKENS, "cpu", 512)
        copy = shutil.copytree(settings["output_dir"], runs.folder())
        truetune.train(copy / "run.yaml", callbacks=[lambda _: os.kill(os.getpid(), signal.SIGTERM)])
    layouts = [RunFolder(folder).config().layout for folder in (settings["output_dir"], copy)]
    assert [(each.micro_batch_tokens, each.mlp_tile_tokens) for each in layouts] == [(1024, 16), (512, 16)]
    result = truetune.train(**settings)
    assert_same_run(result, runs.alone("llama", "sft"))
    assert "step_size_kept" in [notice.code for notice in RunFolder(result.output_dir).state().notices]


def _stick(reads, marks):
    """Rank 1 never comes to the collective, or comes late because it is reading."""
    failures._BEAT_SECONDS, failures._SILENT_BEATS, failures._GRACE_SECONDS = 0.05, 1000, 0.5
    os.dup2(os.open(marks / f"said-{os.environ['RANK']}", os.O_WRONLY | os.O_CREAT), 2)
    with mesh.joined(RunConfig.of(device="cpu", ddp_timeout=1)) as world, recorded_notices():
        world.barrier()
        for _ in range(60 * world.rank if reads else 0):
            with Path("/dev/zero").open("rb") as file:
                file.read(1 << 20)
            time.sleep(0.05)
        if world.rank and not reads:
            time.sleep(600)
        distributed.all_reduce(torch.zeros(1), group=world.data.group)
    return "done"


def test_a_stuck_collective_is_reported_and_then_ends_every_worker(marks):
    assert on_workers(2, _stick, False, marks) == [1, 1]
    note, error = (line for line in (marks / "said-0").read_text().splitlines() if "No worker" in line)
    assert note.startswith("note:") and "Worker 1 is behind, in _stick (test_restarts.py:" in note
    assert error.startswith("error:") and "Worker 1 is behind" in error and "ddp_timeout" in error
    assert failures.may_pass(truetune.RunError(code="workers_stalled"))


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs the kernel's counts of bytes read")
def test_a_worker_that_moves_data_is_not_stuck(marks):
    assert on_workers(2, _stick, True, marks) == ["done", "done"]


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """Stands in for Slurm's command. Returns the file in which it notes its arguments, and the run's checkpoints."""
    program = tmp_path / "bin" / "scontrol"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\necho "$@" $(ls "$RUN/checkpoints") > "{tmp_path}/called"\nexit ${{FAILS:-0}}\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "417")
    return tmp_path / "called"


def test_slurms_signal_saves_and_then_requeues(runs, scontrol, monkeypatch):
    settings = runs.settings("llama", "sft")
    monkeypatch.setenv("RUN", settings["output_dir"])

    def train_until(number):
        truetune.train(**settings, callbacks=[lambda _: os.kill(os.getpid(), number)])

    with pytest.raises(truetune.Interrupted):
        train_until(signal.SIGTERM)  # as scancel sends
    assert not scontrol.exists()
    with pytest.raises(truetune.Interrupted, match="after step 2"):
        train_until(signal.SIGUSR1)
    assert scontrol.read_text().split() == ["requeue", "417", "step-1", "step-2"]
    assert_same_run(truetune.train(**settings), runs.alone("llama", "sft"))


def test_a_job_that_cannot_be_requeued_says_so(runs, scontrol, monkeypatch):
    monkeypatch.setenv("FAILS", "1")
    with pytest.raises(truetune.RunError, match=r"saved.* Job 417 could not be requeued"):
        truetune.train(**runs.settings("llama", "sft"), callbacks=[lambda _: os.kill(os.getpid(), signal.SIGUSR1)])
