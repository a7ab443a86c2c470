"""Launchers and failures. Only the tests of launchers start new interpreters."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from datetime import timedelta
from unittest import mock

import psutil
import pytest
import torch
from torch import distributed
from torch.distributed import run as torchrun

import truetune
from tests.helpers.layout_runs import FSDP, PIPELINE, TENSOR, Runs, assert_same_run
from tests.helpers.workers import on_workers, train_on
from truetune import console
from truetune.config import RunConfig
from truetune.distributed import mesh
from truetune.distributed.engines.engine import Engine
from truetune.distributed.launch import cluster, failures, stalls
from truetune.kernels import cpu
from truetune.kernels.fast_path import FastPath
from truetune.model import scorer
from truetune.notices import recorded_notices
from truetune.results import TrainResult
from truetune.runs.folder import RunFolder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("failures"))


def _train_with_failure(settings, failure):
    """On the second worker, the failure comes in place of the second update."""
    failures._GRACE_SECONDS, failures._SILENT_BEATS, failures._BEAT_SECONDS = 1, 8, 0.5
    update, updates = Engine.update, []

    def failing(*arguments):
        updates.append(update(*arguments))
        if len(updates) == 2:
            if failure == "error":
                raise ValueError("a bad day")
            os.kill(os.getpid(), failure)

    if os.environ["RANK"] == "1":
        Engine.update = failing
    return truetune.train(**settings)


def test_an_error_on_one_rank_is_the_cause_on_all_and_the_same_command_resumes(runs):
    settings = runs.settings("llama", "sft", save_steps=1, **FSDP)
    for error in on_workers(2, _train_with_failure, settings, "error"):
        assert isinstance(error, truetune.RunError) and "Worker 1 failed with ValueError: a bad day" in str(error)
    state = RunFolder(settings["output_dir"]).state()
    assert state.status == "failed" and "a bad day" in state.error.text
    assert_same_run(train_on(2, **settings), runs.alone("llama", "sft"))


def test_a_dead_worker_ends_the_others(runs):
    error, status = on_workers(2, _train_with_failure, runs.settings("llama", "sft", **PIPELINE), signal.SIGKILL)
    assert status == -signal.SIGKILL
    assert isinstance(error, truetune.RunError) and "lost contact" in str(error)


def test_a_silent_worker_ends_the_others(runs):
    assert on_workers(2, _train_with_failure, runs.settings("llama", "sft"), signal.SIGSTOP, awaited=1) == [1]


def _train_with_other_paths(settings, kind):
    mesh._SECONDS_TO_FAIL_ALIKE = 1
    odd_one, plain = os.environ["RANK"] == "1", scorer.attention.plain_attention

    def attention(*arguments):
        if odd_one and kind == "raises":
            raise ValueError("no kernel")
        return plain(*arguments) * (2 if odd_one else 1)

    paths = [FastPath.kernel("trial", attention=attention)]
    cpu.fast_paths = lambda _: [] if odd_one and kind == "missing" else paths
    return truetune.train(**settings)


@pytest.mark.parametrize(("kind", "layout"), [("missing", FSDP), ("wrong", FSDP), ("wrong", PIPELINE)])
def test_a_fast_path_that_one_rank_cannot_use_is_left_out_and_said(runs, kind, layout):
    result, _ = on_workers(2, _train_with_other_paths, runs.settings("llama", "sft", **layout), kind)
    assert_same_run(result, runs.alone("llama", "sft"))
    assert any("fast path" in notice.text for notice in RunFolder(result.output_dir).state().notices)


def test_a_check_that_fails_on_one_rank_midway_does_not_hang(runs):
    for error in on_workers(2, _train_with_other_paths, runs.settings("llama", "sft", **TENSOR), "raises"):
        assert "failed on worker 1 alone" in str(error) and "no kernel" in str(error)


def _prepare_slowly(advancing):
    failures._BEAT_SECONDS, failures._SILENT_BEATS = 0.05, 1000
    with mesh.joined(RunConfig.of(device="cpu")) as world:
        mesh._PATIENCE = timedelta(seconds=1.5)
        with console.progress("preparing", None) as advance:
            for _ in range(30 * world.is_main):
                time.sleep(0.1)
                if advancing:
                    advance()
        world.barrier()
    return "done"


def test_ranks_wait_as_long_as_one_makes_progress():
    assert on_workers(2, _prepare_slowly, True) == ["done", "done"]
    for error in on_workers(2, _prepare_slowly, False):
        assert "Worker 1 has waited" in str(error)


def _dawdle_before_a_collective(late_ranks):
    failures._BEAT_SECONDS, failures._SILENT_BEATS, stalls._STALLED_BEATS = 0.05, 1000, 20
    with mesh.joined(RunConfig.of(device="cpu")) as world:
        world.barrier()
        with recorded_notices() as notices:
            deadline = time.monotonic() + 4
            while world.rank in late_ranks and time.monotonic() < deadline:
                time.sleep(0.03)
                time.sleep(0.04)  # another line, as in code that is at work
            distributed.all_reduce(torch.zeros(1), group=world.data.group)
    return [notice.text for notice in notices]


def test_a_stuck_collective_is_reported_with_the_rank_that_is_behind():
    (said,), _ = on_workers(2, _dawdle_before_a_collective, [1])
    assert "Worker 1 is behind, in _dawdle_before_a_collective (test_failures.py:" in said and "Worker 0" not in said
    assert on_workers(2, _dawdle_before_a_collective, [0, 1]) == [[], []]


def test_workers_that_all_wait_in_one_collective_are_reported():
    waiting = stalls.Position({"data 0": 7}, "tolist (passes.py:1)", is_still=True)
    assert "suspect a GPU or the network" in stalls.describe_stall([waiting, waiting])
    other_group = waiting._replace(counts={"data 1": 3}, is_still=False)
    assert stalls.describe_stall([waiting, other_group]) is None


def _groups_used_at_the_start():
    with mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as reduce:
        world = mesh.join(RunConfig.of(device="cpu", **FSDP, **TENSOR))
    used = [call.kwargs.get("group") for call in reduce.call_args_list]
    return [group in used for group in (distributed.group.WORLD, world.data.group, world.tensor.group)]


def test_each_group_communicates_before_memory_fills():
    assert on_workers(4, _groups_used_at_the_start) == [[True] * 3] * 4


def _groups_made_by_each_run():
    made = []
    for layout in (FSDP, TENSOR, FSDP, TENSOR, FSDP):
        config = RunConfig.of(device="cpu", **layout)
        with (
            mock.patch.object(distributed, "new_group", wraps=distributed.new_group) as new_group,
            suppress(truetune.InputError),
            mesh.joined(config) as world,
        ):
            assert world.in_layout(config.layout).gather(world.rank) == [0, 1]
            if len(made) == 3:
                raise truetune.InputError("This run fails.")
        made.append(new_group.call_count)
    return made


def test_a_workers_runs_share_their_groups_until_one_fails():
    assert on_workers(2, _groups_made_by_each_run) == [[5, 2, 0, 0, 5]] * 2


def _train_with_own_seed(settings):
    return truetune.train(**settings, seed=int(os.environ["RANK"]))


def test_workers_with_different_settings_are_refused(runs):
    settings = runs.settings("llama", "sft")
    for error in on_workers(2, _train_with_own_seed, settings):
        assert isinstance(error, truetune.InputError) and "differ in seed: 0 and 1" in str(error)
    assert not RunFolder(settings["output_dir"]).path.exists()


def start(*words, **environment):
    command = [sys.executable, *map(str, words)]
    environment = os.environ | environment | {"TRUETUNE_DEBUG": ""}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def wait_for_steps(process, folder, count):
    """The launcher's workers, once they have logged so many steps."""
    deadline = time.monotonic() + 400
    while len(folder.metrics()) < count:
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()
        time.sleep(0.2)
    return psutil.Process(process.pid).children()


@pytest.mark.on_request
def test_a_signal_to_a_script_stops_and_saves_its_workers(runs, tmp_path):
    settings = runs.settings("llama", "sft", nproc=2, max_steps=100_000, **FSDP)
    script, folder = tmp_path / "script.py", RunFolder(settings["output_dir"])
    script.write_text(
        f"import truetune\ntry:\n    truetune.train(**{settings!r})\n"
        "except truetune.Interrupted as stop:\n    print(stop)\n"
    )
    with start(script) as process:
        workers = wait_for_steps(process, folder, 2)
        process.send_signal(signal.SIGTERM)
        output, errors = process.communicate(timeout=120)
    assert process.returncode == 0 and len(workers) == 2, errors
    assert output == f"Stopped after step {folder.checkpoint_steps()[-1]} and saved. The same command resumes.\n"
    assert errors.count("FSDP2 2") == 1 and "Traceback" not in errors
    assert folder.state().status == "stopped"


def _be_torchrun(folder, port, settings):
    """Run torchrun's own entry point, which needs no new interpreter here. Returns what the machine printed."""
    node = os.environ["RANK"]
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE"):
        del os.environ[name]
    printed = folder / f"printed-{node}"
    os.dup2(os.open(printed, os.O_WRONLY | os.O_CREAT), 1)
    meeting = ["--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    torchrun.main([*meeting, "-m", "truetune", "train", *flags(settings)])
    return printed.read_text()


def test_two_machines_under_torchrun(runs, tmp_path):
    settings = runs.settings("llama", "dpo", **FSDP)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    first, second = on_workers(2, _be_torchrun, tmp_path, port, settings, timeout=500)
    assert first.startswith("Trained 3 steps") and second == ""
    assert_same_run(TrainResult.read(RunFolder(settings["output_dir"])), runs.alone("llama", "dpo"))


def _train_under_slurm(settings):
    rank = os.environ.pop("RANK")
    for name in ("WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"):
        del os.environ[name]
    os.environ.update(
        SLURM_PROCID=rank, SLURM_LOCALID="0", SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NODELIST="127.0.0.[1-2]"
    )
    return truetune.train(**settings)


def test_two_machines_under_slurm(runs):
    result, _ = on_workers(2, _train_under_slurm, runs.settings("llama", "dpo"))
    assert_same_run(result, runs.alone("llama", "dpo"))
    assert "data parallel 2" in json.dumps(RunFolder(result.output_dir).state().summary)


def test_workers_that_share_a_gpu_or_differ_in_kind_are_refused():
    def problems(*devices):
        store = distributed.HashStore()
        return [cluster.claim_device(store, rank, *device) for rank, device in enumerate(devices)]

    assert problems(("cuda", "a"), ("cuda", "b")) == problems(("cpu", None), ("cpu", None)) == [None, None]
    assert "Workers 0 and 2 have the same GPU" in problems(("cuda", "a"), ("cuda", "b"), ("cuda", "a"))[2]
    assert "worker 1 a cpu" in problems(("cuda", "a"), ("cpu", None))[1]


def test_an_nccl_error_keeps_its_reason():
    told = failures.as_ours(RuntimeError("NCCL error: unhandled cuda error\nLast error:\nCuda failure 2"), 3)
    assert "Worker 3 failed with RuntimeError: NCCL error: unhandled cuda error Cuda failure 2" in str(told)
