"""What a plain run does before and after its steps, in counts: the modules it imports and its requests to the Hub."""

import hashlib
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

import truetune
from tests.helpers.tiny import save_model, sft_rows, write_jsonl
from truetune.runs.opening import open_model

NAME = "local/tiny"
FIRST = "a" * 40
SECOND = "b" * 40
NOT_NEEDED = {
    *("torchao", "scipy", "bitsandbytes", "deepspeed", "datasets", "pandas", "pyarrow", "sklearn", "datasketch"),
    *("gradio", "starlette", "llguidance", "ray", "s3fs", "wandb", "mlflow", "tensorboard", "lm_eval", "optuna"),
}
PROGRAM = """
import sys
from truetune.cli.main import program

assert program() == 0
print(*sys.modules)

import torch
from transformers.loss import loss_for_object_detection
from transformers.quantizers import quantizer_torchao

assert loss_for_object_detection.linear_sum_assignment([[2, 1], [1, 2]])[1].tolist() == [1, 0]
assert list(quantizer_torchao.flatten_tensor_state_dict({"weight": torch.ones(2)})[0]) == ["weight"]
"""


@pytest.fixture
def settings(tmp_path):
    return {"data": write_jsonl(tmp_path / "rows.jsonl", sft_rows(4)), "lora_r": 2, "max_steps": 1, "device": "cpu"}


def test_a_plain_run_imports_no_library_of_another_feature_and_transformers_still_can(tiny_llama, settings, tmp_path):
    flags = [f"--{name}={value}" for name, value in settings.items()]
    command = [sys.executable, "-c", PROGRAM, "train", "--model", tiny_llama, "--output_dir", tmp_path / "run", *flags]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    imported = set(ended.stdout.splitlines()[-1].split())
    assert "peft" in imported and not imported & NOT_NEEDED


class Hub(BaseHTTPRequestHandler):
    """One model, whose commits are folders."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        if NAME not in path:
            return self.reply(404, b"")
        self.server.requests.append(path)
        kind, revision, file = [*path.partition(NAME)[2].split("/", 3)[1:], "", "", ""][:3]
        commit = revision if revision in self.server.commits else self.server.main
        folder = self.server.commits[commit]
        if kind not in ("tree", "resolve"):
            siblings = [{"rfilename": each.name} for each in folder.iterdir()]
            return self.reply(200, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode())
        if not (folder / file).exists():
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if kind == "tree":
            entries = [{"type": "file", "path": each.name, "size": 1, "oid": commit} for each in folder.iterdir()]
            return self.reply(200, json.dumps(entries).encode())
        content = (folder / file).read_bytes()
        return self.reply(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, content, headers=()):
        self.send_response(status)
        for key, value in dict(headers, **{"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tiny_llama, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {FIRST: Path(tiny_llama)}
        server.main = FIRST
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it keeps its first endpoint
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()


def test_a_cached_model_is_asked_for_once_and_serves_offline(hub, settings, tmp_path, monkeypatch):
    first = truetune.train(model=NAME, output_dir=tmp_path / "first", **settings)
    assert json.loads((first.output_dir / "adapter_config.json").read_text())["revision"] is None

    hub.requests.clear()
    truetune.train(model=NAME, output_dir=tmp_path / "second", **settings)
    assert hub.requests[0] == f"/{NAME}/resolve/main/config.json"
    assert len(hub.requests) <= 3 and all(f"/tree/{FIRST}" in path for path in hub.requests[1:])  # the tokenizer's

    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert truetune.train(model=NAME, output_dir=tmp_path / "third", **settings).loss == first.loss
    assert open_model(first.output_dir).revision == FIRST and not hub.requests


def test_a_run_keeps_to_its_commit_and_the_next_one_follows_main(hub, settings, tmp_path):
    hub.commits[SECOND] = Path(save_model(tmp_path / "newer", chat=False, hidden_size=16))

    def move_main(*_):
        hub.main = SECOND

    whole = settings | {"lora_r": None}
    result = truetune.train(model=NAME, output_dir=tmp_path / "run", callbacks=[move_main], **whole)
    assert hub.main == SECOND and not any(SECOND in path for path in hub.requests)
    for name in ("config.json", "tokenizer_config.json"):
        saved = json.loads((result.output_dir / name).read_text())
        original = json.loads((hub.commits[FIRST] / name).read_text())
        assert [saved.get(key) for key in ("hidden_size", "eos_token")] == [
            original.get(key) for key in ("hidden_size", "eos_token")
        ]
    assert open_model(NAME).config.hidden_size == 16


def test_an_adapter_on_the_hub_keeps_to_its_commit(hub, tiny_llama, settings, tmp_path):
    run = truetune.train(model=tiny_llama, output_dir=tmp_path / "run", **settings).output_dir
    hub.commits[FIRST] = shutil.copytree(run, tmp_path / "adapter", ignore=shutil.ignore_patterns("checkpoints"))
    spec = open_model(NAME)
    assert (spec.base, spec.revision, spec.adapter, spec.adapter_revision) == (tiny_llama, None, NAME, FIRST)
