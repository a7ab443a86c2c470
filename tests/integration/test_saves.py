"""A kill or a full disk at each stage of a save, in a folder and at a URL: a checkpoint is complete or absent.

A kill is a copy of the disk, made at that moment from inside the call. `file://` is a store that needs no server.
"""

import errno
import os
import re
import shutil
import threading
from pathlib import Path

import pytest

import truetune
from tests.helpers.tiny import sft_rows, write_jsonl
from tests.integration.test_resume import assert_same_bits
from truetune import files, storage, urls
from truetune.distributed.engines import blocks
from truetune.distributed.world import World
from truetune.runs import checkpoint_writer, checkpoints, remote, saving
from truetune.runs.folder import RunFolder
from truetune.storage import StorageError, lease, objects

# Each stage is a function, and the end of the path that it is called with there.
IN_A_FOLDER = {
    "tensors": (checkpoint_writer, "write_blocks", "step-2/rank-0.tensors"),
    "index": (files, "write_text", "step-2/tensors.json"),
    "checksums": (files, "write_text", "step-2/checksums.json"),
    "progress": (files, "write_text", "step-2/progress.json"),
    "rename": (Path, "rename", ".partial-step-2"),
    "rotation": (files, "remove", "/step-1"),
    "result": (saving, "write_model", ".partial-result"),
    "moving the result": (Path, "replace", ".partial-result/config.json"),
}
AT_A_URL = {name: stage for name, stage in IN_A_FOLDER.items() if name in ("progress",)} | {
    "sending tensors": (objects, "upload", "step-2/rank-0.tensors"),
    "commit": (objects, "upload", "step-2/progress.json"),
    "rotation": (objects, "delete", "step-1/rank-0.tensors"),
    "sending the result": (objects, "upload", "run/config.json"),
}


@pytest.fixture(scope="module")
def job(tiny_gpt2, tmp_path_factory):
    data = write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", sft_rows(6))
    sizes = {"batch_size": 2, "learning_rate": 1e-2, "sample_max_new_tokens": 1, "fast_paths": False}
    return {"model": tiny_gpt2, "data": data, "save_steps": 1, "save_total_limit": 1, **sizes}


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    return truetune.train(**job, output_dir=tmp_path_factory.mktemp("unbroken")).output_dir


def at_stage(patch, stage, action):
    owner, name, ending = stage
    original, done = getattr(owner, name), []

    def staged(path, *arguments, **options):
        if str(path).endswith(ending) and not done:
            done.append(True)
            action()
        return original(path, *arguments, **options)

    patch.setattr(owner, name, staged)


def assert_whole(folder):
    for step in folder.checkpoint_steps():
        checkpoints.verify_checkpoint(folder, step, World("cpu"))
    assert folder.checkpoint_steps() and folder.state().status != "finished"


def disks_at_each_stage(job, stages, disk, output_dir):
    """Train once, and copy the disk at each stage. Other threads go on meanwhile, so their writes are held off."""
    turn = threading.RLock()

    def copy(name):
        with turn:
            shutil.copytree(disk, disk.with_name(name), ignore=shutil.ignore_patterns("tokens", "metrics.jsonl"))
            for log in disk.rglob("metrics.jsonl"):
                shutil.copy2(log, disk.with_name(name) / log.relative_to(disk))

    def in_turn(function):
        def held_off(*arguments, **options):
            with turn:
                return function(*arguments, **options)

        return held_off

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRUETUNE_CACHE", str(disk / "cache"))
        for owner, name in [(files, "write_text"), (files, "remove"), (Path, "unlink"), (Path, "replace")]:
            patch.setattr(owner, name, in_turn(getattr(owner, name)))
        for name in ("upload", "write", "delete"):
            patch.setattr(objects, name, in_turn(getattr(objects, name)))
        for name, stage in stages.items():
            at_stage(patch, stage, lambda name=name: copy(name))
        truetune.train(**job, output_dir=output_dir)
    return disk


@pytest.fixture(scope="module")
def folder_disk(job, tmp_path_factory):
    disk = tmp_path_factory.mktemp("folder") / "disk"
    return disks_at_each_stage(job, IN_A_FOLDER, disk, disk / "run")


@pytest.fixture(scope="module")
def url_disk(job, tmp_path_factory):
    disk = tmp_path_factory.mktemp("url") / "disk"
    return disks_at_each_stage(job, AT_A_URL, disk, f"file://{disk}/run")


@pytest.mark.parametrize("stage", IN_A_FOLDER)
def test_a_kill_in_a_folder(folder_disk, unbroken, stage):
    folder = RunFolder(folder_disk.with_name(stage) / "run")
    assert_whole(folder)
    truetune.train(folder.path / "run.yaml")
    assert_same_bits(folder.path, unbroken)
    assert [path.name for path in (folder.path / "checkpoints").iterdir()] == ["step-3"]


@pytest.mark.parametrize("stage", ["sending tensors", "commit", "rotation", "sending the result"])
def test_a_kill_that_takes_the_machine_with_it(url_disk, unbroken, stage, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path))
    monkeypatch.setattr(lease, "SECONDS", 0.2)
    store = shutil.copytree(url_disk.with_name(stage) / "run", tmp_path / "run")  # the next test needs it as it is
    truetune.train(f"file://{store}")
    step = {"rotation": 2, "sending the result": 3}.get(stage, 1)
    assert f"Resuming after step {step}" in capsys.readouterr().err
    assert_same_bits(store, unbroken)
    assert {path.parent.name for path in store.glob("checkpoints/*/*")} == {"step-3"}


@pytest.mark.parametrize(("stage", "saved"), [("progress", 1), ("commit", 2)])
def test_a_kill_after_which_the_machine_comes_back(url_disk, unbroken, stage, saved, monkeypatch, capsys):
    shutil.rmtree(url_disk)
    shutil.copytree(url_disk.with_name(stage), url_disk)
    monkeypatch.setenv("TRUETUNE_CACHE", str(url_disk / "cache"))
    truetune.train(f"file://{url_disk}/run/run.yaml")
    assert int(re.search(r"Resuming after step (\d)", capsys.readouterr().err)[1]) >= saved
    assert_same_bits(url_disk / "run", unbroken)


@pytest.mark.parametrize(
    ("stage", "scheme"),
    [*((name, "") for name in IN_A_FOLDER if name != "rotation"), ("progress", "file://"), ("result", "file://")],
)
def test_a_full_disk(job, unbroken, stage, scheme, tmp_path):
    def fill():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(truetune.RunError, match="No space left") as failure:
        at_stage(patch, IN_A_FOLDER[stage], fill)
        truetune.train(**job, output_dir=f"{scheme}{tmp_path}")
    assert failure.value.notice.code == "disk_full"
    assert_whole(RunFolder(tmp_path))
    assert not list(tmp_path.rglob(".partial-*"))
    if stage in ("progress", "moving the result"):  # the others leave the same files
        truetune.train(**job, output_dir=f"{scheme}{tmp_path}")
        assert_same_bits(tmp_path, unbroken)


def test_what_was_not_sent_outlasts_a_start_that_fails(job, unbroken, tmp_path, monkeypatch, capsys):
    def fail():
        raise StorageError("it is down.")

    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "cache"))
    url = f"file://{tmp_path}/run"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(truetune.RunError, match="same command on this machine"):
        patch.setattr(remote, "SECONDS_OF_OUTAGE", 0)
        patch.setattr(objects, "upload", lambda *_: fail())
        truetune.train(**job, output_dir=url)
    next((tmp_path / "run" / lease.FOLDER).iterdir()).write_bytes(b"")  # as seaweedfs leaves a write that is cut off
    for _ in range(2):  # the store answers for just long enough to give the lease
        with pytest.MonkeyPatch.context() as patch, pytest.raises(StorageError):
            at_stage(patch, (objects, "listing", "/run"), fail)
            with remote.leased(RunFolder(url)):
                pass
    truetune.train(**job, output_dir=url)
    assert "Resuming after step 3" in capsys.readouterr().err
    assert_same_bits(tmp_path / "run", unbroken)


def test_a_renewal_that_is_cut_off_is_no_takeover(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "cache"))
    run = RunFolder(f"file://{tmp_path}/run").path
    held = lease.Lease(run, None)
    held.release()
    objects.write(run / lease.FOLDER / "000001", b"")
    lease.check_held(run, held.holder)
    objects.write(run / lease.FOLDER / "000002", b"")
    with pytest.raises(truetune.RunError, match="has taken over"):
        lease.check_held(run, held.holder)


def test_a_checkpoint_is_not_committed_on_trust_in_another_machines_part(url_disk, monkeypatch):
    shutil.rmtree(url_disk)
    shutil.copytree(url_disk.with_name("commit"), url_disk)
    monkeypatch.setenv("TRUETUNE_CACHE", str(url_disk / "cache"))
    folder = RunFolder(f"file://{url_disk}/run")
    (folder.checkpoint(2) / "rank-0.tensors").unlink()
    (url_disk / "run/checkpoints/step-2/rank-0.tensors").write_bytes(b"")
    with remote.leased(folder):
        assert 2 not in folder.checkpoint_steps()


def test_other_files_beside_a_run_are_never_removed_from_the_store(job, tmp_path, monkeypatch):
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "run").mkdir()
    rows = write_jsonl(tmp_path / "run/rows.jsonl", sft_rows(2))
    storage.fetch(f"file://{rows}")
    shutil.rmtree(urls.copies_dir() / "file")
    truetune.train(**job, max_steps=1, output_dir=f"file://{tmp_path}/run")
    assert Path(rows).exists()


def test_a_folder_that_cannot_be_read_is_not_taken_for_empty(tmp_path, monkeypatch):
    def fail():
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data/more").mkdir(parents=True)
    at_stage(monkeypatch, (os, "scandir", "data/more"), fail)
    with pytest.raises(StorageError, match="Input/output error"):
        storage.fetch(f"file://{tmp_path}/data")


def test_the_next_step_runs_during_a_write_and_does_not_change_it(job, unbroken, tmp_path, monkeypatch):
    stepped = threading.Event()
    waits = []
    at_stage(
        monkeypatch,
        (checkpoint_writer, "write_blocks", "step-1/rank-0.tensors"),
        lambda: waits.append(stepped.wait(60)),
    )
    settings = job | {"save_total_limit": None, "output_dir": tmp_path}
    truetune.train(**settings, callbacks=lambda line: line["step"] == 2 and stepped.set())
    assert waits == [True]
    monkeypatch.setattr(blocks, "host_bytes_free", lambda: 0)
    waited = truetune.train(**settings | {"output_dir": tmp_path / "waited"}).output_dir
    assert "checkpoint_not_in_background" in [notice.code for notice in RunFolder(waited).state().notices]
    name = "checkpoints/step-1/rank-0.tensors"
    assert (tmp_path / name).read_bytes() == (waited / name).read_bytes()


def test_the_memory_for_the_first_copy_is_made_a_step_ahead(job, unbroken, tmp_path, monkeypatch):
    reserve, threads = blocks.HostCopy.reserve, []
    monkeypatch.setattr(blocks.HostCopy, "reserve", lambda *a: threads.append(threading.get_ident()) or reserve(*a))
    truetune.train(**job | {"save_steps": 2}, output_dir=tmp_path)
    assert len(threads) == 1 and threads[0] != threading.get_ident()
    assert_same_bits(tmp_path, unbroken)


def test_what_was_not_sent_outlasts_a_store_that_looks_empty(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "cache"))
    url = f"file://{tmp_path}/unmounted/run"
    copy = Path(urls.as_local(url))
    copy.mkdir(parents=True)
    (copy / "model.safetensors").write_text("the only copy")
    storage.records.note_writer(copy, "an earlier start")
    storage.fetch(url)
    (kept,) = (tmp_path / "cache" / "unsent").glob("*/model.safetensors")
    assert kept.read_text() == "the only copy" and str(kept.parent) in capsys.readouterr().err
