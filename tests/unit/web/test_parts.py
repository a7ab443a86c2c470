"""The page's parts that need no browser: access, the form, the states of a run, and the queue."""

import base64
import os
import shlex
import socket
import subprocess
import sys
import time
from html.parser import HTMLParser
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers.flags import settings_from_flags
from truetune import console
from truetune.cli.main import main
from truetune.config import RunConfig, build_config
from truetune.config.build import to_command
from truetune.errors import InputError
from truetune.notices import Notice
from truetune.runs.folder import METRICS, RunFolder
from truetune.runs.state import RunState
from truetune.web import form, supervisor
from truetune.web.access import PASSWORD_VARIABLE, Access
from truetune.web.folders import Folders
from truetune.web.jobs import Record
from truetune.web.runs import Runs
from truetune.web.views import curves, markup, run_views


@pytest.fixture
def runs(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "rows.jsonl").write_text("{}")
    return Runs(Folders(tmp_path))


def plant(runs, name, status, **settings):
    folder = RunFolder(runs.folders.runs / name)
    folder.write_config(RunConfig.of(model="model", **settings))
    folder.write_state(RunState(status, 10, Notice("error", "the loss is not finite") if status == "failed" else None))
    return folder


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize(
    "flags", ["--host 0.0.0.0", "--host ::", "--host=", "--host 192.0.2.1", "--hostname a.invalid"]
)
def test_any_address_but_loopback_needs_a_password(flags, monkeypatch, capsys, tmp_path):
    monkeypatch.delenv(PASSWORD_VARIABLE, raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    assert main(["ui", "--workspace", str(tmp_path), *flags.split()]) == 2
    assert f"Set {PASSWORD_VARIABLE}" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_taken_port_is_bad_input(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ), socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["ui", "--port", str(taken.getsockname()[1])]) == 2
    assert "already in use. Choose another --port" in capsys.readouterr().err


def test_hosts_and_passwords():
    local, shared = Access(), Access("0.0.0.0", "long enough", ["Box.invalid"])
    assert all(map(local.knows, ["127.0.0.1:7860", "LOCALHOST:9", "[::1]:80", "localhost"]))
    assert not any(map(local.knows, ["", "a.invalid", "localhost.a.invalid", "127.0.0.1@a.invalid", "192.0.2.1"]))
    assert shared.knows("192.0.2.1:7860") and shared.knows("box.invalid") and not shared.knows("a.invalid")
    assert shared.admits("Basic " + base64.b64encode(b"anyone:long enough").decode())
    assert shared.admits("Bearer long enough") and shared.token is None and not shared.admits_link("None")
    assert not any(map(shared.admits, ["", "Basic", "Basic é", "Basic " + base64.b64encode(b"long enough:").decode()]))
    assert "long enough" not in repr(shared)
    with pytest.raises(InputError, match="at least 8"):
        Access("0.0.0.0", "short")


def test_the_form_gives_settings_and_the_command_gives_them_back():
    filled = {"model": " m ", "data": "a b.jsonl\n\nc, d.csv\n", "method": next(iter(form.METHODS)), "hold_out": True}
    filled |= {"name": "it's $mine", "learning_rate": "1e-4", "shuffle": False, "tf32": "false", "seed": " "}
    settings = form.to_config(filled | {"packing": True, "num_train_epochs": 0})
    assert settings == build_config(
        model="m",
        data=["a b.jsonl", "c, d.csv"],
        lora_r=16,
        eval_fraction=0.05,
        output_dir="runs/it's $mine",
        learning_rate=1e-4,
        shuffle=False,
        tf32=False,
        num_train_epochs=0,
    )
    assert build_config(settings_from_flags(shlex.split(to_command(settings))[2:])) == settings
    other = form.to_config(filled | {"lora_r": "4", "eval_data": "e.jsonl"})
    assert (other.adapter.lora_r, other.value("eval_fraction")) == (4, 0)
    assert form.to_config(filled | {"from_scratch": True}).adapter.lora_r is None
    with pytest.raises(InputError, match="slash"):
        form.to_config(filled | {"name": "a/b"})


@given(st.text(st.sampled_from("<>&\"'`${}@\\/ab;#\n\x1b") | st.characters()))
def test_text_stays_text(text):
    seen = []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: pytest.fail(tag), seen.append
    parser.feed(markup.text(text))
    parser.close()
    assert "".join(seen) == console.printable(text)
    assert not set("${}`") & set(markup.text(text))


def test_runs_from_a_terminal_are_found_with_their_states(runs):
    for status in ("running", "stopped", "failed", "finished"):
        plant(runs, status, status)
    (plant(runs, "newer", "finished").path / "state.json").write_text('{"format_version": 99}')
    found = {run.name: (run.status, run.cause and run.cause.text) for run in runs.all()}
    assert found["stopped"] == ("stopped", None) and found["finished"] == ("finished", None)
    assert found["failed"] == ("failed", "the loss is not finite")
    assert found["running"][0] == "failed" and "ended from outside" in found["running"][1]
    assert "Upgrade truetune" in found["newer"][1]
    with RunFolder(runs.folders.runs / "running").claimed():
        assert runs.get("running").status == "training"
        with pytest.raises(InputError, match="not started from this page"):
            runs.stop("running")
    with pytest.raises(InputError, match="exists already"):
        runs.start(build_config(model="model", data="rows.jsonl", output_dir="runs/finished"))


def test_a_run_that_trusts_remote_code_is_not_resumed(runs):
    plant(runs, "old", "stopped", data=build_config(data="rows.jsonl").data.data, trust_remote_code=True)
    with pytest.raises(InputError, match="cannot be turned on"):
        runs.resume("old")


def test_progress_time_left_and_rewards(runs):
    folder = plant(runs, "<b>", "running")
    lines = [{"step": step, "loss": 1 / step, "seconds": 15.0, "reward_margin": step / 2} for step in range(1, 5)]
    folder.write_lines(METRICS, [*lines, {"step": 4, "eval_loss": 0.75}])
    with folder.claimed():
        run = runs.get("<b>")
    headline = run_views.headline(run, runs.folders)
    assert all(part in headline for part in ("&lt;b&gt;", "4 of 10", "time left<b>1:30", "<b>0.75"))
    assert "step 4: 2<" in curves.of_run(run).partition("Reward margin")[2]
    plant(runs, "other", "stopped").write_lines(METRICS, [{"step": 1, "loss": 2.0}])
    margins = curves.comparison([runs.get("other"), run]).partition("Reward margin: &lt;b&gt;")[2]
    assert "series-1" in margins and "series-0" not in margins


def test_a_sweep_s_trials_are_listed_and_hold_the_device(runs):
    trials = [plant(runs, f"search/trial-{number}", status) for number, status in ((1, "finished"), (2, "running"))]
    (runs.folders.runs / "search/sweep.json").write_text("{}")
    with trials[1].claimed():
        assert {run.name: run.status for run in runs.all()} == {
            "search/trial-1": "finished",
            "search/trial-2": "training",
        }
        assert supervisor._device_in_use(runs.queue)
    assert not supervisor._device_in_use(runs.queue)
    with pytest.raises(InputError, match="delete runs/search"):
        runs.remove("search/trial-1")
    assert trials[0].exists()


def test_a_job_of_a_newer_version_is_refused(runs):
    job = runs.queue.job("runs/a")
    job.write(Record("runs/a", 1))
    (job.path / "job.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade truetune"):
        job.record()


def test_the_queue_keeps_its_order_with_no_server(runs):
    """Each job fails at once, on its settings, so the order of their ends is the order of their turns."""
    script = "import sys, pathlib, truetune.web.jobs as j; q = j.Queue(*map(pathlib.Path, sys.argv[1:]))\n"
    script += "for name in 'abc': q.submit(f'runs/{name}', f'wrong_{name}: 1')"
    with plant(runs, "terminal", "running").claimed():
        subprocess.run([sys.executable, "-c", script, runs.queue.path, runs.folders.workspace], check=True)
        assert [(runs.get(name).status, runs.get(name).ahead) for name in "abc"] == [("waiting", n) for n in range(3)]
        with pytest.raises(InputError, match="already training or waiting"):
            runs.queue.submit("runs/a", "")
        runs.stop("b")
        wait_for(lambda: runs.get("b").status == "stopped")
        assert (runs.get("a").status, runs.get("c").ahead) == ("waiting", 1)
    wait_for(lambda: not runs.get("c").is_busy)
    first, second, third = (runs.get(name) for name in "abc")
    assert (first.status, third.status) == ("failed", "failed") and "Unknown setting 'wrong_c'" in third.cause.text
    assert (first.job.path / "job.json").stat().st_mtime <= third.job.log_file.stat().st_mtime
    assert not second.job.record().started

    runs.remove("b")
    plant(runs, "a", "finished")  # as if from a terminal, after the failure
    assert [(run.name, run.cause) for run in runs.all() if run.name in "ab"] == [("a", None)]
