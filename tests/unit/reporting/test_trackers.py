"""The real tracker libraries, offline or against a server on loopback."""

import errno
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import truetune
from tests.helpers.tiny import sft_rows, step_lines, write_jsonl
from truetune.config import RunConfig
from truetune.errors import Interrupted
from truetune.notices import recorded_notices
from truetune.reporting import trackers
from truetune.runs.folder import RunFolder


@pytest.fixture
def settings(tiny_llama, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", sft_rows(4))
    return {"model": tiny_llama, "data": data, "eval_data": data, "output_dir": tmp_path / "run", "max_steps": 3}


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def scalars(run, tag):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return [
        (event.step, event.value) for event in reader.EventAccumulator(str(run / "tensorboard")).Reload().Scalars(tag)
    ]


def wandb_history(file):
    """A .wandb file is a header and then records, each after a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, lines = file.read_bytes(), 7, []
    assert len(data) < 32768  # one block, so no record is split
    while at < len(data):
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        items, at = Record.FromString(data[at + 7 : end]).history.item, end
        if items:
            lines.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
    return lines


def test_a_resumed_run_continues_in_both_trackers(wandb, settings, monkeypatch):
    pytest.importorskip("tensorboard")
    append, run = RunFolder.append, settings["output_dir"]
    settings |= {"max_steps": 5, "save_steps": 2, "eval_steps": 5, "report_to": "wandb,tensorboard"}

    def fail_at_step_4(folder, name, line):
        if line["step"] == 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        append(folder, name, line)

    with monkeypatch.context() as patch, pytest.raises(truetune.RunError):
        patch.setattr(RunFolder, "append", fail_at_step_4)
        truetune.train(**settings)
    truetune.train(**settings)

    losses = {line["step"]: pytest.approx(line["loss"]) for line in step_lines(run)}
    assert scalars(run, "train/loss") == [(step, losses[step]) for step in (1, 2, 3, 4, 5)]
    assert scalars(run, "eval/loss") == [(5, pytest.approx(RunFolder(run).metrics()[-1]["eval_loss"]))]
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name  # which holds the run's id
    logged = [
        (line["step"], line["train/loss"]) for file in files for line in wandb_history(file) if "train/loss" in line
    ]
    assert logged == [(step, losses[step]) for step in (1, 2, 3, 3, 4, 5)]


def test_a_failing_tracker_never_stops_training(settings, monkeypatch):
    pytest.importorskip("tensorboard")
    monkeypatch.setitem(sys.modules, "wandb", None)  # not installed
    settings["output_dir"].mkdir()
    (settings["output_dir"] / "tensorboard").write_text("a file, where its folder should be")
    with recorded_notices() as notices:
        truetune.train(**settings, report_to=["wandb", "tensorboard"])
    assert len(step_lines(settings["output_dir"])) == 3
    assert [notice.text.split()[0] for notice in notices if notice.code == "tracker_off"] == ["wandb", "tensorboard"]


class StartsRunsOnly(BaseHTTPRequestHandler):
    """Answers the queries that start a run, and is down for all else."""

    def do_POST(self):
        asked = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        project = {"id": "p", "name": "truetune", "entity": {"id": "e", "name": "me"}}
        run = {"id": "r", "name": "run", "displayName": "run", "project": project}
        data = {
            "viewer": {"id": "v", "entity": "me", "username": "me"},
            "upsertBucket": {"bucket": run, "inserted": True},
        }
        data |= {"project": {"run": {"stopped": False}}, "serverInfo": {"features": []}}
        body = json.dumps({"data": data}).encode()
        self.send_response(
            200 if "graphql" in self.path and re.search(b"(?i)viewer|upsertBucket|resume|serverInfo", asked) else 503
        )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def test_a_wandb_server_that_is_down_at_the_end_is_not_waited_for(wandb, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), StartsRunsOnly) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_RUN_ID", "run")
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        monkeypatch.setattr(trackers, "_WANDB_FINISH_SECONDS", 1)
        with (
            recorded_notices() as notices,
            trackers.Trackers(RunConfig.of(report_to=("wandb",)), tmp_path) as opened,
        ):
            opened.log({"step": 1, "loss": 1.0})
        server.shutdown()
    (notice,) = notices
    assert list(Path(notice.text.partition("wandb sync ")[2]).glob("*.wandb")), notice


def test_wandb_s_own_variables_are_respected(wandb, tmp_path, monkeypatch):
    (tmp_path / "logs").mkdir()
    monkeypatch.setenv("WANDB_NAME", "from the environment")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path / "logs"))
    init, runs = wandb.init, []
    monkeypatch.setattr(wandb, "init", lambda **options: runs.append(init(**options)) or runs[-1])
    for run_name, shown in ((None, "from the environment"), ("given", "given")):
        with trackers.Trackers(RunConfig.of(report_to=("wandb",), run_name=run_name), tmp_path / shown):
            assert runs[-1].name == shown
            assert Path(runs[-1].dir).is_relative_to(tmp_path / "logs")


@pytest.mark.parametrize(
    ("error", "status"), [(Interrupted("Stopped."), "KILLED"), (KeyboardInterrupt(), "KILLED"), (OSError(), "FAILED")]
)
def test_mlflow_has_long_parameters_and_the_true_outcome(tmp_path, monkeypatch, error, status):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    mlflow = pytest.importorskip("mlflow")
    config = RunConfig.of(report_to=("mlflow",), system_prompt="a" * 6000, chat_template="b" * 6001)
    with recorded_notices() as notices, pytest.raises(type(error)), trackers.Trackers(config, tmp_path):
        raise error
    run = mlflow.MlflowClient().get_run((tmp_path / "mlflow/run-id").read_text())
    assert run.info.status == status
    assert (run.data.params["system_prompt"], run.data.params["chat_template"]) == ("a" * 6000, "b" * 6000)
    assert [notice.settings for notice in notices] == [("chat_template",)]
