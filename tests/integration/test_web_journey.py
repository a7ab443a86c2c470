"""From data to a shared model, in a real browser, with a real server and real runs. The steps build on each other."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import chdir, contextmanager
from types import SimpleNamespace

import httpx
import psutil
import pytest
from transformers import AutoModelForCausalLM

import truetune
from tests.helpers.browser import PATIENCE, browser, choose, expect, fill, on_a_phone, opened, press
from tests.helpers.local_servers import Hub
from tests.helpers.tiny import pair_rows, sft_rows, step_lines, write_jsonl
from truetune.chat import Chat
from truetune.console import printable
from truetune.errors import RunError
from truetune.web.folders import Folders
from truetune.web.runs import Runs

gradio_client = pytest.importorskip("gradio_client")

PASSWORD = "a test's password"
MARKUP = "<img src=/x class=planted> **bold** {{7*7}} ${7*7}"
pytestmark = pytest.mark.xdist_group("web")


@contextmanager
def server(workspace, hub):
    """Ends by killing the server's whole process group, which no run may notice."""
    secrets = {"TRUETUNE_UI_PASSWORD": PASSWORD, "HF_TOKEN": Hub.WRITER}
    env = os.environ | secrets | {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
    command = [sys.executable, "-m", "truetune", "ui", "--workspace", workspace, "--port", "0"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def client(address):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
        options = {"auth": ("me", PASSWORD), "timeout": 120}
        return gradio_client.Client(address, httpx_kwargs=options, analytics_enabled=False, verbose=False)


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_llama):
    """A server, in a workspace where an earlier one queued a run through its API and was then killed."""
    workspace, hub = tmp_path_factory.mktemp("workspace"), Hub()
    shutil.copytree(tiny_llama, workspace / "tiny")
    write_jsonl(workspace / "pairs.jsonl", pair_rows(8))
    settings = {"model": "tiny", "data": "pairs.jsonl", "max_steps": 3, "batch_size": 2, "output_dir": "runs/pairs"}
    with server(workspace, hub) as address:
        first = client(address)
        assert first.predict(settings | {"fast_paths": False}, api_name="/train") == "runs/pairs"
        first.close()
    runs = Runs(Folders(workspace))
    with server(workspace, hub) as address:
        yield SimpleNamespace(address=address, workspace=workspace, hub=hub, runs=runs)
    for job, _ in runs.queue.records():
        job.stop_file.touch()
    hub.answering.set()
    hub.shutdown()
    hub.server_close()


def test_the_server_refuses_strangers_and_keeps_its_files(site):
    with httpx.Client(base_url=site.address, auth=("me", PASSWORD), trust_env=False, timeout=120) as web:
        assert web.get("/config", auth=None).status_code == 401
        assert web.get("/config", auth=("me", "a wrong password")).status_code == 401
        config = web.get("/config", headers={"x-forwarded-host": "other.invalid"})
        assert config.json()["analytics_enabled"] is False and "other.invalid" not in config.text
        for headers in (
            {"host": "other.invalid"},
            {"origin": "http://other.invalid"},
            {"origin": "null"},
            {"origin": "http://127.0.0.1:1"},
            {"sec-fetch-site": "cross-site"},
            {"sec-fetch-site": "same-site"},
        ):
            assert web.get("/config", headers=headers).status_code == 403
            assert web.post("/gradio_api/call/stop", json={"data": ["pairs"]}, headers=headers).status_code == 403
        link = web.get("/", headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"})
        assert link.status_code == 200 and "frame-ancestors 'none'" in link.headers["content-security-policy"]

        for route in (f"file={site.workspace}/pairs.jsonl", f"file={site.hub.url}/", f"proxy={site.hub.url}/"):
            assert web.get(f"/gradio_api/{route}").status_code == 404
        by_url = {"path": f"{site.hub.url}/rows.jsonl", "meta": {"_type": "gradio.FileData"}}
        assert web.post("/gradio_api/queue/join", json={"data": [by_url], "fn_index": 0}).status_code == 400
        assert web.get("/download/%2e%2e/other").status_code == 403
        assert web.get("/download/uploads").status_code == 404


def test_the_api_refuses_with_the_cause_and_reports_a_run(site):
    api, usual = client(site.address), {"model": "tiny", "data": "pairs.jsonl"}
    assert set(api.view_api(return_format="dict")["named_endpoints"]) == {"/train", "/status", "/stop", "/resume"}
    before = [run.id for run in site.runs.all()]
    for wrong, cause in (
        ({"trust_remote_code": True}, "cannot be turned on"),
        ({"validation_file": str(site.workspace.parent / "rows.jsonl")}, "outside the folders"),
        ({"lora_rnk": 4}, "Did you mean lora_r"),
        ({"data": "absent.jsonl"}, "absent.jsonl does not exist"),
    ):
        with pytest.raises(Exception, match=cause):
            api.predict(usual | wrong, api_name="/train")
    for endpoint in ("/status", "/stop", "/resume"):
        with pytest.raises(Exception, match="no run named"):
            api.predict("../pairs", api_name=endpoint)
    assert api.predict("pairs", api_name="/status")["status"] in ("starting", "training", "finished")
    assert [run.id for run in site.runs.all()] == before
    api.close()


@pytest.fixture
def page(site):
    with browser() as chromium, opened(chromium, site.address, {"username": "me", "password": PASSWORD}) as page:
        yield page


def test_the_whole_journey(site, page, tmp_path):
    set_up(site, page, tmp_path)
    train_stop_and_resume(site, page)
    see_the_other_runs(page)
    chat(site, page)
    share(site, page, tmp_path)
    see_a_failure(site, page)
    edit_and_try_again(site, page)
    remove_a_run(site, page)


def set_up(site, page, tmp_path):
    press(page, "Check")
    expect(page.locator("#preview")).to_contain_text("Add your data")
    page.get_by_role("combobox", name="Model").click()
    page.get_by_role("option", name="tiny").click()
    fill(page, "Data", str(tmp_path / "elsewhere.jsonl"))
    press(page, "Train")
    expect(page.locator("#setup-message")).to_contain_text("outside the folders")

    lines = [json.dumps(row) for row in sft_rows(9)]
    (tmp_path / "cut.jsonl").write_text("\n".join([*lines[:6], lines[6][:20], *lines[7:]]))
    page.locator("#upload input[type=file]").set_input_files(tmp_path / "cut.jsonl")
    expect(page.get_by_label("Data", exact=True)).to_have_value("uploads/cut.jsonl")
    press(page, "Train")
    expect(page.locator("#setup-message [role=alert]")).to_contain_text(re.compile("line 7.*All other settings", re.S))
    assert [run.name for run in site.runs.all()] == ["pairs"]

    rows = [{"prompt": f"say {MARKUP}", "completion": MARKUP}, *sft_rows(38), {"prompt": "a", "completion": "a " * 900}]
    page.locator("#upload input[type=file]").set_input_files(write_jsonl(tmp_path / "my rows.jsonl", rows))
    expect(page.get_by_label("Data", exact=True)).to_have_value("uploads/my rows.jsonl")
    fill(page, "Passes over the data", "40")
    fill(page, "Learning rate", "1e-2")
    page.get_by_role("button", name="All other settings").click()
    page.get_by_role("button", name="Speed, memory and devices").click()
    page.get_by_label("fast_paths").uncheck()
    press(page, "Check")
    preview = page.locator("#preview")
    expect(preview.locator(".tokens mark").first).to_have_text(f"{MARKUP}<|im_end|>")
    expect(preview.locator(".metrics div", has_text="cut short").locator("b")).to_have_text("1")
    expect(preview.locator(".warn")).to_contain_text("line 40")
    expect(preview).to_contain_text("It should fit in memory")
    assert page.locator(".planted").count() == 0

    fill(page, "Name of this run", "mine")
    page.get_by_role("button", name="The same run from a terminal").click()
    flags = "--data 'uploads/my rows.jsonl' --eval_fraction 0.05 --lora_r 16 --num_train_epochs 40.0"
    command = f"truetune train --model tiny {flags} --learning_rate 0.01 --fast_paths false --output_dir runs/mine"
    expect(page.locator("#command").get_by_role("textbox")).to_have_value(command)
    expect(page.locator("#yaml").get_by_role("textbox")).to_have_value(re.compile("lora_r: 16"))


def train_stop_and_resume(site, page):
    headline = page.locator("#headline")
    press(page, "Train")
    expect(headline).to_contain_text("mine")
    with held_at_its_first_steps(site, "mine"):
        expect(headline).to_contain_text("time left")
        expect(page.locator("#curves polyline").first).to_be_attached()
        press(page, "Stop and save")
        expect(headline.locator(".badge")).to_have_text("stopping")
    expect(headline.locator(".badge")).to_have_text("stopped")
    assert site.runs.get("mine").folder.checkpoints()

    press(page, "Resume")
    expect(headline.locator(".badge")).not_to_have_text("stopped")
    page.reload()
    expect(headline.locator(".badge")).to_have_text("finished")
    expect(page.locator("#curves")).to_contain_text("held-back data")
    assert [line["step"] for line in step_lines(site.workspace / "runs/mine")] == list(range(1, 121))


@contextmanager
def held_at_its_first_steps(site, name):
    """A tiny run could end before the page next looks, so it is paused, by its own process id."""
    deadline = time.monotonic() + PATIENCE / 1000
    while not (run := site.runs.get(name)).step():
        assert run.is_busy and time.monotonic() < deadline, run.cause
        time.sleep(0.1)
    (training,) = (
        one for one in psutil.process_iter(["cmdline"]) if str(run.job.settings_file) in (one.info["cmdline"] or ())
    )
    training.suspend()
    try:
        yield
        time.sleep(1)  # for the supervisor to pass the request on
    finally:
        training.resume()


def see_the_other_runs(page):
    page.locator("#runs button", has_text="pairs").click()
    expect(page.locator("#headline h2")).to_have_text("pairsfinished")
    expect(page.locator("#curves")).to_contain_text("Rewards")
    with on_a_phone(page):
        for chart in page.locator("#curves svg").locator("visible=true").all():
            assert chart.locator("text").first.bounding_box()["height"] >= 10

    press(page, "4. Share", "tab")
    expect(page.locator("#share-run input")).to_have_value("pairs")
    choose(page, "#share-run", "mine")
    press(page, "3. Chat", "tab")
    expect(page.locator("#chat-run input")).to_have_value("mine")
    choose(page, "#chat-run", "pairs")  # not the newest, which is where a lost selection would fall
    press(page, "2. Watch", "tab")
    expect(page.locator("#headline h2")).to_have_text("pairsfinished")
    press(page, "4. Share", "tab")
    expect(page.locator("#share-run input")).to_have_value("pairs")

    press(page, "Compare runs", "tab")
    expect(page.locator("#comparison figure").first.locator(".key")).to_have_text(["mine", "pairs"])

    press(page, "2. Watch", "tab")
    page.locator("#runs button", has_text="mine").click()
    expect(page.locator("#headline h2")).to_contain_text("mine")


def chat(site, page):
    press(page, "Chat with it")
    expect(page.locator("#chat-run input")).to_have_value("mine")
    page.get_by_role("button", name="Answer settings").click()
    page.get_by_label("number input for Longest answer").fill("16")
    page.get_by_placeholder("Type a message").fill(MARKUP)
    press(page, "Send")
    question = [{"role": "user", "content": MARKUP}]
    answers = [Chat(site.workspace / name).answer(question, max_new_tokens=16) for name in ("tiny", "runs/mine")]
    assert answers[0] != answers[1]
    for side, answer in zip(("#before", "#after"), answers, strict=True):
        expect(page.locator(f"{side} .bubble")).to_have_text([MARKUP, printable(answer)])
    assert page.locator(".planted").count() == 0

    page.locator("#chat-run input").click()
    page.keyboard.press("Tab")
    page.get_by_label("number input for Longest answer").fill("128")
    page.get_by_placeholder("Type a message").fill("more")
    press(page, "Send")
    expect(page.locator("#after .bubble.user")).to_have_text([MARKUP, "more"])
    press(page, "Start again")
    expect(page.locator(".bubble")).to_have_count(0)


def share(site, page, tmp_path):
    press(page, "4. Share", "tab")
    expect(page.locator("#share-run input")).to_have_value("mine")
    fill(page, "Folder", str(tmp_path / "elsewhere"))
    press(page, "Export")
    expect(page.locator("#shared")).to_contain_text("writes only in its workspace")
    fill(page, "Folder", "")
    press(page, "Export")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download mine-merged.zip").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "mine-merged").config.vocab_size == 384

    assert page.locator(".bubble").count() == 0  # the answer that was cut off has not come back

    fill(page, "Repository", "me/mine")
    site.hub.answering.clear()
    press(page, "Push")
    expect(page.locator("#shared")).to_contain_text("Pushing")
    press(page, "1. Set up", "tab")
    press(page, "Check")
    expect(page.locator("#preview")).to_contain_text("Add your data")
    site.hub.answering.set()
    press(page, "4. Share", "tab")
    expect(page.locator("#shared")).to_contain_text(f"{site.hub.url}/me/mine")
    pushed = site.hub.repos["me/mine"]
    assert pushed["private"]
    assert pushed["files"]["model.safetensors"] == (tmp_path / "mine-merged/model.safetensors").read_bytes()


def see_a_failure(site, page):
    """A setting that is wrong fails at once. Any other fault shows in the same way, after torch is imported."""
    site.runs.queue.submit("runs/broken", f"model: tiny\nlora_r: '{MARKUP}'")
    press(page, "2. Watch", "tab")
    page.locator("#runs button", has_text="broken").click()
    expect(page.locator("#headline [role=alert]")).to_contain_text(f"lora_r should be a valid integer; got '{MARKUP}'")
    assert page.locator(".planted").count() == 0


def edit_and_try_again(site, page):
    given = {"model": "tiny", "data": "pairs.jsonl", "learning_rate": 1e30, "max_steps": 3, "fast_paths": False}
    given |= {"objective": "distill", "teacher_model": "runs/pairs", "batch_size": 2, "output_dir": "runs/steep"}
    with chdir(site.workspace), pytest.raises(RunError):
        truetune.train(**given)
    page.locator("#runs button", has_text="steep").click()
    expect(page.locator("#headline [role=alert]")).to_contain_text("“Learning rate”")
    press(page, "Edit and try again")
    expect(page.locator("#setup-message")).to_contain_text("These are the settings of steep")
    expect(page.get_by_role("combobox", name="Teacher")).to_have_value("runs/pairs")
    page.get_by_role("button", name="The same run from a terminal").click()
    expect(page.locator("#command").get_by_role("textbox")).to_have_value(re.compile("--teacher_model runs/pairs"))
    fill(page, "Learning rate", "1e-3")
    press(page, "Train")
    expect(page.locator("#headline h2")).to_have_text("steep-2finished")
    failed, again = (site.runs.get(name).folder.config() for name in ("steep", "steep-2"))
    assert again == failed.updated(learning_rate=1e-3, output_dir=again.output.output_dir)


def remove_a_run(site, page):
    page.locator('#runs [data-run="steep"]').click()
    expect(page.locator("#headline h2")).to_have_text("steepfailed")
    press(page, "Remove")
    expect(page.locator("#watch-message")).to_contain_text("This deletes runs/steep and")
    assert (site.workspace / "runs/steep").is_dir()
    press(page, "Yes, remove it")
    expect(page.locator("#runs b")).to_have_text(["steep-2", "broken", "mine", "pairs"])
    assert not (site.workspace / "runs/steep").exists()
