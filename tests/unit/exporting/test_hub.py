"""The real huggingface_hub client, against a server on loopback."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from huggingface_hub import HfApi, ModelCard, close_session, constants, get_session
from transformers import AutoModelForCausalLM

import truetune
from tests.helpers.local_servers import Hub
from tests.helpers.tiny import sft_rows, write_jsonl
from truetune import console
from truetune.cli.export import main
from truetune.exporting import hub as uploads
from truetune.model.weights.downloads import weight_files
from truetune.runs.folder import RunFolder

pytest_plugins = ["tests.helpers.export_runs"]

MODEL_FILES = {"README.md", "chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
MODEL_FILES |= {"model_spec.json"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = Hub()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setenv("HF_TOKEN", Hub.WRITER)
    yield server
    server.answering.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def pushing(tiny_llama, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", sft_rows(4))
    settings = {"model": tiny_llama, "data": data, "output_dir": tmp_path / "run", "lora_r": 2, "max_steps": 1}
    return settings | {"push_to_hub": True, "hub_model_id": "me/tuned"}


def test_only_the_model_leaves_the_machine(hub, talker, tmp_path):
    run = shutil.copytree(talker, tmp_path / "run")
    for name in ("train.jsonl", ".env", "data.json", "data.safetensors", "notes.txt", "optimizer.pt"):
        (run / name).write_text("private")
    assert RunFolder(run).checkpoints() and RunFolder(run).samples()
    result = truetune.export(run, push_to_hub=True, hub_model_id="tuned")
    assert result.url == f"{hub.url}/me/tuned"
    repo = hub.repos["me/tuned"]
    assert repo["private"] and set(repo["files"]) == MODEL_FILES | {"config.json", "model.safetensors"}
    (tmp_path / "copy").mkdir()
    for name, content in repo["files"].items():
        assert not any(text.encode() in content for text in ("private", "dog sleeps", Hub.WRITER, str(talker.parent)))
        (tmp_path / "copy" / name).write_bytes(content)
    assert repo["files"]["model.safetensors"] == (run / "model.safetensors").read_bytes()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "copy").config.vocab_size == 384
    assert "truetune" in ModelCard(repo["files"]["README.md"].decode()).data.tags
    assert b"'me/tuned'" in repo["files"]["README.md"]
    (run / "README.md").write_text("My own card")
    truetune.export(run, push_to_hub=True, hub_model_id="tuned")
    assert repo["files"]["README.md"] == b"My own card"


def test_a_failed_push_loses_nothing_and_its_command_repeats_it(hub, pushing, tiny_llama):
    hub.refuse_commits = True
    with pytest.raises(
        truetune.RunError, match=r"403: Private repository storage limit reached\.\nThe model is safe"
    ) as failure:
        truetune.train(**pushing)
    assert RunFolder(pushing["output_dir"]).state().status == "finished"
    hub.refuse_commits = False
    assert main(shlex.split(str(failure.value).partition("truetune export ")[2])) == 0
    files = hub.repos["me/tuned"]["files"]
    assert set(files) == MODEL_FILES | {"adapter_config.json", "adapter_model.safetensors"}
    assert "/" not in json.loads(files["adapter_config.json"])["base_model_name_or_path"]
    assert not any(tiny_llama.encode() in content for content in files.values())


def test_a_merged_model_replaces_the_adapter_that_would_load_on_top_of_it(hub, pushing, tmp_path):
    truetune.train(**pushing)
    files = hub.repos["me/tuned"]["files"]
    files["LICENSE"] = b"mine"
    for name in ("additional_chat_templates/tool_use.jinja", "special_tokens_map.json", "preprocessor_config.json"):
        files[name] = b"an earlier model's"
    assert "adapter_config.json" in files
    truetune.export(pushing["output_dir"], to=tmp_path / "out", push_to_hub=True)
    assert set(files) == MODEL_FILES | {"config.json", "model.safetensors", "LICENSE"}


@pytest.mark.parametrize(
    ("token", "changes", "said"),
    [
        ("", {}, "needs a token"),
        ("hf_wrong", {}, "token was refused"),
        (Hub.READER, {}, "may not write"),
        (Hub.READER, {"hub_model_id": "me/hidden"}, "may not write"),
        (Hub.WRITER, {"hub_model_id": "me/open"}, "is public"),
        (Hub.WRITER, {"hub_model_id": "a/b/c"}, "owner/name"),
        (Hub.WRITER, {"hub_model_id": None}, "hub_model_id"),
    ],
)
def test_access_is_checked_before_training(hub, pushing, monkeypatch, token, changes, said):
    hub.repos |= {"me/open": {"private": False, "files": {}}, "me/hidden": {"private": True, "files": {}}}
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(truetune.InputError, match=said):
        truetune.train(**pushing | changes)
    assert not pushing["output_dir"].exists()


def test_a_repository_is_public_only_when_asked(hub, tiny_llama):
    main([tiny_llama, "--push-to-hub", "--hub_model_id=me/open", "--hub_private_repo", "false"])
    assert not hub.repos["me/open"]["private"] and "model.safetensors" in hub.repos["me/open"]["files"]


def test_a_request_that_cannot_succeed_creates_and_writes_nothing(hub, tiny_llama, tmp_path, monkeypatch):
    with pytest.raises(truetune.InputError, match="holds no model"):
        truetune.export(tmp_path, push_to_hub=True, hub_model_id="me/tuned")
    monkeypatch.setenv("HF_TOKEN", Hub.READER)
    for to in (None, tmp_path / "out"):
        with pytest.raises(truetune.InputError, match="may not write"):
            truetune.export(tiny_llama, to=to, push_to_hub=True, hub_model_id="me/tuned")
    assert not hub.repos and not list(tmp_path.iterdir())


def test_a_silent_server_is_not_waited_for(hub, tiny_llama, monkeypatch):
    hub.answering.clear()
    monkeypatch.setattr(uploads, "_ANSWER_SECONDS", 0.1)
    with pytest.raises(truetune.InputError, match="did not answer within"):
        truetune.export(tiny_llama, push_to_hub=True, hub_model_id="me/tuned")


def test_the_limit_holds_after_a_connection_error(hub, tiny_llama, monkeypatch):
    """The client answers a connection error by closing its session, and making a new one."""
    commit = HfApi.create_commit
    monkeypatch.setattr(HfApi, "create_commit", lambda *given, **named: close_session() or commit(*given, **named))
    monkeypatch.setattr(uploads, "_ANSWER_SECONDS", 1)
    hub.silent_on = "/commit/"
    (late := threading.Timer(20, hub.answering.set)).start()  # so that a lost limit fails the test, and does not hang
    with pytest.raises(truetune.RunError, match="did not answer within"):
        uploads.push(tiny_llama, "me/tuned")
    late.cancel()
    assert get_session().timeout.read is None


def push_through_xet(hub, folder, tmp_path, **more):
    """In a process of its own, since hf_xet reads its settings once. Every address in them is the stand-in's."""
    pytest.importorskip("hf_xet")
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment |= {"HOME": str(tmp_path), "HF_TOKEN": Hub.WRITER, "HF_ENDPOINT": hub.url}
    environment |= {"HF_XET_DATA_DEFAULT_CAS_ENDPOINT": f"{hub.url}/xet", "HF_XET_XORB_COMPRESSION_POLICY": "none"}
    environment |= {"HF_XET_TELEMETRY_ENABLED": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", "truetune", "export", folder, "--push_to_hub", "--hub_model_id", "me/tuned"]
    return subprocess.run(command, env=environment | more, capture_output=True, text=True, timeout=40)


def test_weights_go_through_xet_as_real_uploads_do(hub, tiny_llama, tmp_path):
    done = push_through_xet(hub, tiny_llama, tmp_path)
    assert done.returncode == 0, done.stderr
    weights = Path(tiny_llama, "model.safetensors").read_bytes()
    assert hub.xorbs == [weights] and hub.xet_shards
    assert hub.repos["me/tuned"]["files"]["model.safetensors"] == weights


@pytest.mark.parametrize("stage", ["/xorbs/", "/shards"])
def test_a_silent_xet_server_is_not_waited_for(hub, tiny_llama, tmp_path, stage):
    hub.silent_on = stage
    quick = {"HF_XET_CLIENT_READ_TIMEOUT": "1s", "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "0"}
    done = push_through_xet(hub, tiny_llama, tmp_path, **quick)
    assert done.returncode == 1 and "The model is safe" in done.stderr and "Traceback" not in done.stderr
    assert not hub.answering.is_set() and not hub.repos["me/tuned"]["files"]


def test_a_download_shows_its_progress_and_a_refusal_its_reason(hub, monkeypatch):
    shards = {"a.safetensors": bytes(3 << 20), "b.safetensors": bytes(2 << 20)}
    index = json.dumps({"weight_map": {name: name for name in shards}}).encode()
    for name, refusal in (("me/large", None), ("me/closed", "Your download quota is used up")):
        hub.repos[name] = {"files": shards | {"model.safetensors.index.json": index}, "refusal": refusal}
    bars = {}

    @contextlib.contextmanager
    def progress(label, total, done):
        bars[label] = [done, total]
        yield lambda amount: bars[label].__setitem__(0, bars[label][0] + amount)

    monkeypatch.setattr(console, "progress", progress)
    with console.quiet_libraries():
        assert [file.read_bytes() for file in weight_files("me/large", None)] == list(shards.values())
    assert list(bars.values()) == [[3, 3], [2, 2]] and "b.safetensors (2 of 2)" in list(bars)[1]
    with pytest.raises(truetune.InputError, match="Your download quota is used up"):
        weight_files("me/closed", None)
