"""A sharded run in a real S3 server loses a worker, and is exported on a machine that has only its URL."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.helpers.layout_runs import FP32, Runs, assert_same_run, assert_same_updates, first_weights, saved_weights
from tests.helpers.s3_server import S3Server
from truetune.cli.main import main
from truetune.results import TrainResult
from truetune.runs.folder import RunFolder

pytestmark = pytest.mark.whole_answers  # as in the processes that it starts

# As a user's script may be, it has no `__main__` guard.
SCRIPT = """
import time, fsspec, psutil, truetune

steps = []

def kill_a_worker_once(line):
    if "loss" in line:
        steps.append(line["step"])
    if steps == [1, 2]:
        steps.append("killed")
        store = fsspec.filesystem("s3", use_listings_cache=False)
        while not store.exists("runs/tune/checkpoints/step-1/progress.json"):
            time.sleep(0.05)
        main, _ = sorted(psutil.Process().children(), key=lambda worker: worker.environ()["RANK"])
        main.kill()

truetune.train(**{settings!r}, callbacks=[kill_a_worker_once])
print(*steps)
"""


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


def test_a_sharded_run_in_a_store_loses_a_worker_and_is_exported_elsewhere(server, tmp_path, monkeypatch):
    runs = Runs(tmp_path)
    settings = runs.settings("llama", "sft", nproc=2, fsdp=True, max_restarts=1, save_steps=1)
    for name, key in {"model": "runs/base", "data": "runs/rows.jsonl", "eval_data": "runs/held-out.jsonl"}.items():
        server.client().put(settings[name], key, recursive=True)
        settings[name] = f"s3://{key}"
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.format(settings=settings | {"output_dir": "s3://runs/tune"}))
    environment = os.environ | {"TRUETUNE_DEBUG": ""}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, check=False)
    assert done.stdout == "1 2 killed 2 3\n", done.stderr
    assert done.stderr.count("FSDP2 2") == 2 and "Traceback" not in done.stderr

    unbroken = runs.alone("llama", "sft")
    server.client().get("runs/tune/", f"{tmp_path}/stored/", recursive=True)
    stored = RunFolder(tmp_path / "stored")
    assert_same_run(TrainResult.read(stored), unbroken)
    assert "Worker 0 was ended by SIGKILL" in (stored.path / "report.html").read_text()

    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    monkeypatch.chdir(elsewhere)
    monkeypatch.setenv("TRUETUNE_CACHE", str(elsewhere / "cache"))
    assert main("export s3://runs/tune --to exported".split()) == 0
    assert not list(elsewhere.rglob("*.tensors"))
    exported = load_file("exported/model.safetensors")
    assert_same_updates(exported, saved_weights(unbroken), first_weights(unbroken), FP32.updates)
    ids = torch.arange(3, 20)[None]
    found, expected = (
        AutoModelForCausalLM.from_pretrained(each)(ids).logits for each in ("exported", unbroken.output_dir)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
