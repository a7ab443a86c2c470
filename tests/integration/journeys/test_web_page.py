"""QLoRA SFT and then DPO in the page, to a download that answers as the chat did.

The browser and the runs are real, and the server is that of an installed wheel. The steps build on each other.
"""

import json
import os
import re
import signal
import subprocess
import time
import zipfile
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import truetune
from tests.helpers.browser import PATIENCE, browser, choose, expect, fill, on_a_phone, opened, press
from tests.helpers.local_servers import Hub
from tests.helpers.tiny import pair_rows, save_model, sft_rows, step_lines, write_jsonl
from tests.integration.test_package import pip
from tests.unit.web.test_parts import wait_for
from truetune.console import printable
from truetune.errors import RunError
from truetune.web.folders import Folders
from truetune.web.runs import Runs

gradio_client = pytest.importorskip("gradio_client")
pytest.importorskip("bitsandbytes")

PASSWORD = "a test's password"
MARKUP = "<img src=/x class=planted> **bold** {{7*7}} ${7*7}"
QUESTIONS = (MARKUP, "the red cat")


@contextmanager
def server(package, workspace, hub):
    """Yields its address, and a function that kills its whole process group, which no run may notice."""
    env = os.environ | {"PYTHONPATH": str(package), "TRUETUNE_UI_PASSWORD": PASSWORD, "HF_TOKEN": Hub.WRITER}
    env |= {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
    command = [package / "bin/truetune", "ui", "--workspace", workspace, "--port", "0"]

    def kill():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process.stdout.readline().split()[-1], kill
        finally:
            kill()


def client(address):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
        options = {"auth": ("me", PASSWORD), "timeout": 120}
        return gradio_client.Client(address, httpx_kwargs=options, analytics_enabled=False, verbose=False)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    package, workspace, hub = tmp_path_factory.mktemp("package"), tmp_path_factory.mktemp("workspace"), Hub()
    pip("install", "--no-compile", "--target", package, Path(__file__).parents[3])
    save_model(workspace / "tiny", hidden_size=64)
    write_jsonl(workspace / "pairs.jsonl", pair_rows(8))
    runs = Runs(Folders(workspace))
    with server(package, workspace, hub) as (address, kill):
        yield SimpleNamespace(address=address, kill=kill, workspace=workspace, hub=hub, runs=runs)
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


def test_the_api_refuses_with_the_cause(site):
    api, usual = client(site.address), {"model": "tiny", "data": "pairs.jsonl"}
    assert set(api.view_api(return_format="dict")["named_endpoints"]) == {"/train", "/status", "/stop", "/resume"}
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
    assert not site.runs.all()
    api.close()


def test_the_whole_journey(site, tmp_path):
    with browser() as chromium, opened(chromium, site.address, {"username": "me", "password": PASSWORD}) as page:
        set_up(site, page, tmp_path)
        train_stop_and_resume(site, page)
        go_on_with_pairs(site, page, tmp_path)
        see_both_runs(page)
        answers = download(site, page, tmp_path)
        chat(site, page, answers)
        push(site, page, tmp_path)
        see_a_failure(site, page)
        with site.runs.get("mine").folder.claimed():  # as a run from a terminal would, so the next one waits
            failed = edit_and_try_again(site, page)
            remove_a_run(site, page)
            page.goto("about:blank")
            site.kill()
    wait_for(lambda: not site.runs.get("steep-2").is_busy)
    assert site.runs.get("steep-2").status == "finished"
    again = site.runs.get("steep-2").folder.config()
    assert again == failed.updated(learning_rate=1e-3, output_dir=again.output.output_dir)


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
    assert not site.runs.all()

    rows = [{"prompt": f"say {MARKUP}", "completion": MARKUP}, *sft_rows(38), {"prompt": "a", "completion": "a " * 900}]
    page.locator("#upload input[type=file]").set_input_files(write_jsonl(tmp_path / "my rows.jsonl", rows))
    expect(page.get_by_label("Data", exact=True)).to_have_value("uploads/my rows.jsonl")
    page.get_by_label("An adapter, in least memory").check()
    fill(page, "Passes over the data", "30")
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
    command = "truetune train --model tiny --data 'uploads/my rows.jsonl' --eval_fraction 0.05 --lora_r 16"
    command += " --load_in_4bit true --num_train_epochs 30.0 --learning_rate 0.01 --fast_paths false"
    command += " --output_dir runs/mine"
    expect(page.locator("#command").get_by_role("textbox")).to_have_value(command)
    expect(page.locator("#yaml").get_by_role("textbox")).to_have_value(re.compile("lora_r: 16"))


def train_stop_and_resume(site, page):
    headline = page.locator("#headline")
    press(page, "Train")
    expect(headline).to_contain_text("mine")
    with held_at_its_first_steps(site, "mine"):
        expect(headline).to_contain_text("time left")
        expect(page.locator("#curves polyline").first).to_be_attached()
        queue_and_stop_by_the_api(site)
        press(page, "Stop and save")
        expect(headline.locator(".badge")).to_have_text("stopping")
    expect(headline.locator(".badge")).to_have_text("stopped")
    assert site.runs.get("mine").folder.checkpoints()

    press(page, "Resume")
    expect(headline.locator(".badge")).not_to_have_text("stopped")
    page.reload()
    expect(headline.locator(".badge")).to_have_text("finished")
    expect(page.locator("#curves")).to_contain_text("held-back data")
    assert [line["step"] for line in step_lines(site.workspace / "runs/mine")] == list(range(1, 91))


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


def queue_and_stop_by_the_api(site):
    api = client(site.address)
    settings = {"model": "tiny", "data": "pairs.jsonl", "output_dir": "runs/queued"}
    assert api.predict(settings, api_name="/train") == "runs/queued"
    assert api.predict("runs/queued", api_name="/status")["status"] == "waiting"
    api.predict("runs/queued", api_name="/stop")
    wait_for(lambda: site.runs.get("queued").status == "stopped")
    site.runs.remove("queued")
    api.close()


def go_on_with_pairs(site, page, tmp_path):
    """The reload has emptied the form. The second run takes the 4 bits from the first."""
    press(page, "1. Set up", "tab")
    page.locator("#upload input[type=file]").set_input_files(write_jsonl(tmp_path / "liked.jsonl", pair_rows(20)))
    expect(page.get_by_label("Data", exact=True)).to_have_value("uploads/liked.jsonl")
    page.get_by_role("combobox", name="Model").click()
    page.get_by_role("option", name="runs/mine").click()
    fill(page, "Passes over the data", "3")
    fill(page, "Learning rate", "1e-2")
    fill(page, "Name of this run", "pairs")
    press(page, "Train")
    expect(page.locator("#headline h2")).to_have_text("pairsfinished")
    config = site.runs.get("pairs").folder.config()
    assert (config.objective.objective, config.adapter.load_in_4bit) == ("dpo", True)
    expect(page.locator("#curves")).to_contain_text("Rewards")


def see_both_runs(page):
    with on_a_phone(page):
        for chart in page.locator("#curves svg").locator("visible=true").all():
            assert chart.locator("text").first.bounding_box()["height"] >= 10
    page.locator("#runs button", has_text="mine").click()
    expect(page.locator("#headline h2")).to_have_text("minefinished")

    press(page, "4. Share", "tab")
    expect(page.locator("#share-run input")).to_have_value("mine")
    choose(page, "#share-run", "pairs")
    press(page, "3. Chat", "tab")
    expect(page.locator("#chat-run input")).to_have_value("pairs")
    choose(page, "#chat-run", "mine")  # not the newest, which is where a lost selection would fall
    press(page, "2. Watch", "tab")
    expect(page.locator("#headline h2")).to_have_text("minefinished")

    press(page, "Compare runs", "tab")
    expect(page.locator("#comparison figure").first.locator(".key")).to_have_text(["pairs", "mine"])


def download(site, page, tmp_path):
    """Return what the whole model answers, in plain transformers. The adapter, in plain peft, answers the same."""
    press(page, "4. Share", "tab")
    expect(page.locator("#share-run input")).to_have_value("mine")
    choose(page, "#share-run", "pairs")
    fill(page, "Folder", str(tmp_path / "elsewhere"))
    press(page, "Export")
    expect(page.locator("#shared")).to_contain_text("writes only in its workspace")
    fill(page, "Folder", "")
    for form, name in (("As it was trained", "pairs"), ("One whole model", "pairs-merged")):
        page.get_by_label(form).check()
        press(page, "Export")
        with page.expect_download() as started:
            page.get_by_role("link", name=f"Download {name}.zip").click()
        zipfile.ZipFile(started.value.path()).extractall(tmp_path)
    expect(page.locator("#shared")).not_to_contain_text("original")  # no other merge was weighed

    whole = tmp_path / "pairs-merged"
    answers = conversation(AutoModelForCausalLM.from_pretrained(whole), whole)
    assert answers == conversation(on_its_base(site, tmp_path / "pairs"), tmp_path / "pairs")
    return answers


def on_its_base(site, adapter):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained(site.workspace / "tiny", quantization_config=quantization)
    return PeftModel.from_pretrained(base, adapter).train()  # else bitsandbytes computes in bf16 on some CPUs


def conversation(model, folder):
    """Each question, and then the model's answer."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(written, skip_special_tokens=True)})
    return [printable(message["content"]) for message in messages]


def chat(site, page, after):
    first_run = site.workspace / "runs/mine"
    before = conversation(on_its_base(site, first_run), first_run)
    assert before != after
    press(page, "2. Watch", "tab")
    expect(page.locator("#headline h2")).to_have_text("pairsfinished")
    press(page, "Chat with it")
    expect(page.locator("#chat-run input")).to_have_value("pairs")
    page.get_by_role("button", name="Answer settings").click()
    page.get_by_label("number input for Longest answer").fill("16")
    for number, question in enumerate(QUESTIONS, 1):
        page.get_by_placeholder("Type a message").fill(question)
        press(page, "Send")
        expect(page.locator("#before .bubble")).to_have_text(before[: 2 * number])
        expect(page.locator("#after .bubble")).to_have_text(after[: 2 * number])
        page.locator("#chat-run input").click()  # leaving the box must not lose the conversation
        page.keyboard.press("Tab")
    assert page.locator(".planted").count() == 0

    page.get_by_label("number input for Longest answer").fill("128")
    page.get_by_placeholder("Type a message").fill("more")
    press(page, "Send")
    expect(page.locator("#after .bubble.user")).to_have_text([*QUESTIONS, "more"])
    press(page, "Start again")
    expect(page.locator(".bubble")).to_have_count(0)


def push(site, page, tmp_path):
    press(page, "4. Share", "tab")
    fill(page, "Repository", "me/mine")
    site.hub.answering.clear()
    press(page, "Push")
    expect(page.locator("#shared")).to_contain_text("Pushing")
    press(page, "1. Set up", "tab")
    press(page, "Check")
    expect(page.locator("#preview")).to_contain_text("runs/pairs exists already")
    site.hub.answering.set()
    press(page, "4. Share", "tab")
    expect(page.locator("#shared")).to_contain_text(f"{site.hub.url}/me/mine")
    pushed = site.hub.repos["me/mine"]
    assert pushed["private"]
    assert pushed["files"]["model.safetensors"] == (tmp_path / "pairs-merged/model.safetensors").read_bytes()
    assert page.locator(".bubble").count() == 0  # the answer that was cut off has not come back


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
    expect(page.locator("#headline h2")).to_have_text("steep-2waiting")
    return site.runs.get("steep").folder.config()


def remove_a_run(site, page):
    page.locator('#runs [data-run="steep"]').click()
    expect(page.locator("#headline h2")).to_have_text("steepfailed")
    press(page, "Remove")
    expect(page.locator("#watch-message")).to_contain_text("This deletes runs/steep and")
    assert (site.workspace / "runs/steep").is_dir()
    press(page, "Yes, remove it")
    expect(page.locator("#runs b")).to_have_text(["steep-2", "broken", "pairs", "mine"])
    assert not (site.workspace / "runs/steep").exists()
