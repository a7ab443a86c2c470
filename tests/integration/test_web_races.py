"""The page in a real browser, while its long work is held up. The server is in this process, so a test can do that."""

import os
import re
import shutil
import socket
import threading
import zipfile
from contextlib import chdir
from types import SimpleNamespace
from unittest import mock

import httpx
import pytest

import truetune
from tests.helpers.browser import browser, choose, expect, fill, on_a_phone, opened, press
from tests.helpers.tiny import sft_rows, write_jsonl
from tests.unit.web.test_parts import plant
from truetune.exporting import hub
from truetune.runs.folder import METRICS
from truetune.web import conversation, server
from truetune.web.access import Access
from truetune.web.folders import Folders
from truetune.web.runs import Runs

gradio_client = pytest.importorskip("gradio_client")
uvicorn = pytest.importorskip("uvicorn")
pytestmark = pytest.mark.xdist_group("web-races")


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_llama):
    """With eight runs that only have a state, and then the real runs `a` and `a-2`."""
    folders = Folders(tmp_path_factory.mktemp("workspace"))
    runs, access = Runs(folders), Access()
    with chdir(folders.workspace), mock.patch.dict(os.environ), socket.create_server(("127.0.0.1", 0)) as listener:
        server._enter_workspace(folders)
        for number in range(8):
            plant(runs, f"old-{number}", "stopped")
        shutil.copytree(tiny_llama, "tiny")
        usual = {"model": "tiny", "data": write_jsonl(folders.workspace / "rows.jsonl", sft_rows(8)), "max_steps": 2}
        for name, rate in (("a", 1e-2), ("a-2", 1e-3)):
            truetune.train(output_dir=f"runs/{name}", learning_rate=rate, fast_paths=False, save_steps=0, **usual)
        config = uvicorn.Config(server.build_app(runs, access), log_level="error", timeout_graceful_shutdown=1)
        serving = uvicorn.Server(config)
        thread = threading.Thread(target=serving.run, args=([listener],))
        thread.start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield SimpleNamespace(address=address, access=access, runs=runs, workspace=folders.workspace)
        serving.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def page(site):
    with browser() as chromium, opened(chromium, f"{site.address}/?token={site.access.token}") as page:
        yield page


def open_share(page, name):
    press(page, "4. Share", "tab")
    expect(page.locator("#share-run input")).not_to_have_value("")
    choose(page, "#share-run", name)


def test_only_the_token_s_holder_gets_in(site):
    token = site.access.token
    with httpx.Client(base_url=site.address, trust_env=False, timeout=120) as web:
        for path in ("/", "/config", "/download/runs/a", "/?token=", f"/?token={token[:-1]}", f"/config?token={token}"):
            assert web.get(path).status_code == 401
        assert web.post("/gradio_api/call/stop", json={"data": ["a"]}).status_code == 401
        assert web.get("/config", auth=("me", token)).status_code == 200

        single_use = f"/?token={site.access.new_single_use_token()}"
        login = web.get(single_use)
        assert login.headers["location"] == "/" and "httponly" in login.headers["set-cookie"].lower()
        assert token not in web.get("/config").raise_for_status().text
        assert web.post("/gradio_api/queue/join", content=b" " * (5 << 20)).status_code == 413
        web.cookies.clear()
        assert web.get(single_use).status_code == 401

    api = gradio_client.Client(site.address, headers={"Authorization": f"Bearer {token}"}, verbose=False)
    assert api.predict("runs/a", api_name="/status")["status"] == "finished"
    api.close()


def test_enter_takes_what_was_typed(site, page):
    assert page.url == f"{site.address}/"
    press(page, "1. Set up", "tab")
    fill(page, "Data", "rows.jsonl")
    page.get_by_label("To imitate a teacher").check()
    page.get_by_role("button", name="The same run from a terminal").click()
    for label in ("Model", "Teacher"):
        box = page.get_by_role("combobox", name=label)
        box.fill("")
        box.press_sequentially("Qwen/Qwen2.5-0.5B")
        expect(page.get_by_role("option", name="Qwen/Qwen2.5-0.5B-Instruct")).to_be_visible()
        box.press("Enter")
    command = page.locator("#command").get_by_role("textbox")
    expect(command).to_have_value(re.compile(r"--model Qwen/Qwen2.5-0.5B .*--teacher_model Qwen/Qwen2.5-0.5B$"))

    box.fill("")
    box.press_sequentially("tin")
    box.press("ArrowDown")
    box.press("Enter")
    expect(command).to_have_value(re.compile("--teacher_model tiny$"))


def test_a_form_that_changes_during_its_check_is_marked(site, page):
    press(page, "1. Set up", "tab")
    page.get_by_label("What my data shows").check()
    page.get_by_role("combobox", name="Model").fill("tiny")
    fill(page, "Data", "rows.jsonl")
    with site.runs.turns.take("an export"):
        press(page, "Check")
        expect(page.locator("#preview")).to_contain_text("It waits for an export")
        fill(page, "Learning rate", "1e-5")
    expect(page.locator("#preview")).to_contain_text("will learn")
    expect(page.locator("#stale")).to_contain_text("You have changed something")


def test_exports_queue_and_each_is_shown_under_its_own_run_and_form(site, page):
    outcome, elsewhere = page.locator("#shared"), page.locator("#shared-elsewhere")
    open_share(page, "a")
    with site.runs.turns.take("a check"):
        press(page, "Export")
        expect(outcome).to_contain_text("Exporting a…")
        choose(page, "#share-run", "a-2")
        expect(outcome).to_contain_text("Nothing exported yet")
        press(page, "Export")
        expect(outcome).to_contain_text("Exporting a-2…")
        expect(elsewhere).to_contain_text("The export of a as")
        page.get_by_label("As it was trained").check()
    expect(elsewhere.locator("p", has_text="is done")).to_have_count(2)
    expect(outcome).to_contain_text("Nothing exported yet")

    page.get_by_label("One whole model").check()
    for name in ("a-2", "a"):
        choose(page, "#share-run", name)
        with page.expect_download() as download:
            page.get_by_role("link", name=f"Download {name}-merged.zip").click()
        archive = zipfile.ZipFile(download.value.path())
        assert f"# `{name}`" in archive.read(f"{name}-merged/README.md").decode()
    expect(elsewhere).not_to_contain_text("The export")


def test_a_push_is_shown_only_under_its_own_run(site, page, monkeypatch):
    may_end = threading.Event()
    monkeypatch.setattr(hub, "open_repository", lambda *_: None)
    monkeypatch.setattr(hub, "push", lambda folder, name, _: may_end.wait(120) and f"{folder.name} is at {name}")
    open_share(page, "a")
    page.get_by_label("As it was trained").check()
    for name in ("a", "a-2"):
        choose(page, "#share-run", name)
        fill(page, "Repository", f"me/{name}")
        press(page, "Push")
        expect(page.locator("#shared")).to_contain_text(f"Pushing {name}…")
    may_end.set()
    for name in ("a-2", "a"):
        choose(page, "#share-run", name)
        expect(page.locator("#shared .good p")).to_have_text([f"{name} is at me/{name}"])


def test_a_typed_name_works_or_says_why(page):
    open_share(page, "a-2")
    page.get_by_label("As it was trained").check()
    box = page.locator("#share-run input")
    for typed, shown in (("nonsense", "There is no run named “nonsense”"), ("a", "The model of a is ready")):
        box.fill(typed)
        press(page, "Export")
        expect(page.locator("#shared")).to_contain_text(shown)
        expect(box).to_have_value(typed)

    press(page, "Compare runs", "tab")
    expect(page.locator("#comparison figure").first).to_be_visible()
    page.locator("#compared input").press_sequentially("nonsense")
    page.locator("#compared input").press("Enter")
    expect(page.locator("#comparison [role=alert]")).to_contain_text("There is no run named nonsense")


def test_a_running_run_s_curve_grows_in_compare(site, page):
    press(page, "2. Watch", "tab")
    folder = plant(site.runs, "live", "running")
    folder.write_lines(METRICS, [{"step": 1, "loss": 7.0}])
    with folder.claimed():
        press(page, "Compare runs", "tab")
        expect(page.locator("#comparison figure").first).to_be_visible()
        choose(page, "#compared", "live")
        expect(page.locator("#comparison")).to_contain_text("step 1: 7")
        folder.append(METRICS, {"step": 2, "loss": 6.25})
        expect(page.locator("#comparison")).to_contain_text("step 2: 6.25")
    page.keyboard.press("Escape")
    site.runs.remove("live")


# Gradio applies an event's result only once its request has returned, so a slow request's comes after a later one's.
_HOLD_A_DRAWING = """() => {
    const own = window.fetch;
    window.fetch = async (...request) => {
        if (!String(request[0]).includes("queue/join")) return own(...request);
        window.fetch = own;
        const response = await own(...request);
        await new Promise(resolve => window.release = resolve);
        return response;
    };
}"""


def test_a_long_answer_stays_with_its_run_outlasts_a_reload_and_stops(page, monkeypatch):
    def endless(*_):
        while not threading.Event().wait(0.05):
            yield "more "

    monkeypatch.setattr(conversation, "_pieces", endless)
    press(page, "3. Chat", "tab")
    expect(page.locator("#chat-run input")).not_to_have_value("")
    choose(page, "#chat-run", "a")
    page.get_by_placeholder("Type a message").fill("my question")
    press(page, "Send")
    answer = page.locator("#after .bubble.assistant")
    expect(answer).to_contain_text("more")
    page.locator("#after .bubble.user").evaluate("bubble => getSelection().selectAllChildren(bubble)")
    expect(answer).not_to_have_text(answer.inner_text())
    assert page.evaluate("getSelection().toString()").strip() == "my question"  # it has not been drawn anew

    page.evaluate(_HOLD_A_DRAWING)
    page.wait_for_function("() => Boolean(window.release)")
    choose(page, "#chat-run", "a-2")
    expect(page.locator(".bubble")).to_have_count(0)
    page.evaluate("window.release()")
    page.wait_for_timeout(500)
    assert page.locator(".bubble").count() == 0
    choose(page, "#chat-run", "a")
    expect(answer).to_contain_text("more")
    page.reload()
    expect(page.locator("#chat-run input")).to_have_value("a")
    expect(page.locator("#after .bubble.user")).to_have_text("my question")
    press(page, "Stop")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(answer).to_contain_text("more")


def test_on_a_phone_the_chosen_run_and_the_export_are_in_view(page):
    open_share(page, "old-0")
    expect(page.locator("#shared")).to_contain_text("old-0 has not finished")
    press(page, "2. Watch", "tab")
    with on_a_phone(page):
        expect(page.locator("#headline h2")).to_contain_text("old-0")
        expect(page.locator("#headline h2")).to_be_in_viewport()
        expect(page.locator('#runs [aria-pressed="true"]')).to_be_in_viewport(ratio=0.9)
    open_share(page, "a-2")
    page.get_by_label("GGUF at half the size").check()
    with on_a_phone(page):
        press(page, "Export")
        expect(page.get_by_role("link", name="Download a-2-q8_0.zip")).to_be_in_viewport()
