"""What went wrong on the page in use, where no browser is needed to show it. The rest is in test_web_journey.py."""

import base64
import io
import json
import re
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from html import unescape
from pathlib import Path
from types import SimpleNamespace

import pytest

import truetune
from tests.helpers.tiny import CHATML, pair_rows, sft_rows, write_jsonl
from tests.helpers.vision import picture, save_vision_model
from tests.unit.web.test_parts import plant
from truetune import console
from truetune.config import build_settings, dump_settings
from truetune.data.images.files import decode
from truetune.errors import InputError
from truetune.exporting import hub
from truetune.inference.chat import Chat
from truetune.runs.folder import METRICS
from truetune.web import form
from truetune.web.folders import Folders
from truetune.web.jobs import Queue, Record
from truetune.web.runs import Runs
from truetune.web.views import run_views
from truetune.web.views.wording import for_page

gr = pytest.importorskip("gradio")

from truetune.web import download  # noqa: E402
from truetune.web.exports import Exports  # noqa: E402
from truetune.web.tabs import chat, setup, share  # noqa: E402
from truetune.web.tabs.parts import Page  # noqa: E402

MERGED = "merged", None


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, tiny_llama):
    """With three finished runs. Two of them end in the same word."""
    folder = tmp_path_factory.mktemp("workspace")
    shutil.copytree(tiny_llama, folder / "tiny")
    rows, pairs = write_jsonl(folder / "rows.jsonl", sft_rows(8)), write_jsonl(folder / "pairs.jsonl", pair_rows(8))
    usual = {"model": folder / "tiny", "max_steps": 1, "batch_size": 2, "fast_paths": False, "save_steps": 0}
    truetune.train(data=rows, output_dir=folder / "runs/first", learning_rate=1e-2, **usual)
    truetune.train(data=rows, output_dir=folder / "first", learning_rate=1e-3, **usual)
    truetune.train(data=pairs, output_dir=folder / "runs/judge", objective="reward", **usual)
    Runs(Folders(folder)).queue.job("first").write(Record("first", 1, True, 0))
    return folder


@pytest.fixture(scope="module")
def tabs(workspace):
    with gr.Blocks(analytics_enabled=False) as blocks:
        selected = gr.State()
        with gr.Tabs() as all_tabs, gr.Tab() as tab:
            page = Page(Runs(Folders(workspace)), blocks, all_tabs, selected)
            made = {"setup": setup.SetupTab(page), "chat": chat.ChatTab(page, tab), "share": share.ShareTab(page, tab)}
    return SimpleNamespace(page=page, runs=page.runs, **made)


@pytest.fixture
def queued(workspace, monkeypatch):
    """What would have been queued, as settings by the run's folder."""
    found = {}
    monkeypatch.chdir(workspace)
    monkeypatch.setattr(Queue, "submit", lambda _, id, settings: found.update({id: settings}))
    return found


def values(tabs, **filled):
    filled = {"model": "tiny", "data": "rows.jsonl"} | filled
    return {field: filled.get(name, field.value) for name, field in tabs.setup.fields.items()}


def check(tabs, **filled):
    return unescape(list(tabs.setup._check(values(tabs, **filled)))[-1][0])


def train(tabs, **filled):
    return unescape(list(tabs.setup._train(values(tabs, **filled)))[-1][0])


def goal(objective):
    return next(label for label, found in form.GOALS.items() if found == objective)


def test_nothing_is_queued_that_would_fail_on_its_data(tabs, workspace, queued):
    lines = [json.dumps(row) for row in sft_rows(9)]
    (workspace / "cut.jsonl").write_text("\n".join([*lines[:6], lines[6][:20], *lines[7:]]))
    refusal = train(tabs, data="cut.jsonl")
    assert "cut.jsonl line 7" in refusal and "set “bad_rows” to skip" in refusal and "--" not in refusal
    for name in ("data", "eval_data"):
        with pytest.raises(InputError, match=r"absent\.jsonl does not exist"):
            tabs.runs.start(build_settings(**{"model": "tiny", "data": "rows.jsonl", name: "absent.jsonl"}))
    assert not queued
    assert train(tabs, data="cut.jsonl", bad_rows="skip", name="mended") == "" and list(queued) == ["runs/mended"]


def test_resume_checks_the_data_too(tabs, workspace, queued):
    given = build_settings(model="tiny", data="later.jsonl", chat_template=CHATML, output_dir="runs/later")
    job = tabs.runs.queue.job("runs/later")
    job.write(Record("runs/later", 1, True, 2))
    job.settings_file.write_text(dump_settings(given))
    with pytest.raises(InputError, match=r"later\.jsonl does not exist"):
        tabs.runs.resume("later")
    assert not queued
    write_jsonl(workspace / "later.jsonl", sft_rows(2))
    assert tabs.runs.resume("later") in queued
    tabs.runs.remove("later")


@pytest.mark.parametrize(
    ("filled", "words"),
    [
        ({"name": "notes"}, "holds README.md, which this run would overwrite"),
        ({"trainable_layers": "1"}, "Or choose “The whole model” under “What to train”"),
        ({"method": "The whole model", "use_dora": True}, "Or choose “A small adapter (LoRA)”"),
        ({"eval_fraction": "100"}, "eval_fraction is in Set up, under"),
    ],
)
def test_a_refusal_comes_at_once_and_names_the_control_behind_it(tabs, workspace, queued, filled, words):
    (workspace / "runs/notes").mkdir(exist_ok=True)
    (workspace / "runs/notes/README.md").touch()
    assert words in check(tabs, **filled) and words in train(tabs, **filled) and not queued


def test_a_field_that_has_no_effect_is_named(tabs, queued):
    filled = {"hub_model_id": "me/x", "max_steps": "2", "num_train_epochs": 3, "method": "The whole model"}
    filled |= {"lora_r": "2", "data": "pairs.jsonl", "goal": goal("reward"), "objective": "dpo"}
    for shown in (check(tabs, **filled), train(tabs, **filled)):
        assert "Nothing is uploaded to me/x" in shown
        assert all(f"wins over “{label}" in shown for label in ("Passes over", "What to train", "What it should"))
    assert queued


def test_edit_says_which_folded_settings_it_has_filled(tabs):
    note = tabs.setup._edit("runs/first", tabs.setup._form(values(tabs)))[tabs.setup.message]
    assert re.search(r"win over the choices in view: .*objective.*max_steps", note)


def test_both_sides_of_a_chat_get_the_run_s_system_prompt(tabs, monkeypatch):
    asked = []

    def side(prompt):
        stream = lambda messages, **_: (asked.append(messages[0]["content"]) for _ in "a")  # noqa: E731
        return SimpleNamespace(system_prompt=prompt, has_template=True, stream=stream)

    monkeypatch.setattr(tabs.chat.models, "pair", lambda _: (side(None), side("Be brief.")))
    for typed in ("", "Be kind."):
        list(tabs.chat._answer(chat.Conversations(), "first", "cat", None, typed, 16, 0))
    assert asked == ["Be brief."] * 2 + ["Be kind."] * 2


def test_check_is_not_green_for_what_would_not_train(tabs, queued):
    assert 'class="message good"' in (usual := check(tabs, batch_size="2"))
    assert "Steps: 4, each of 2 examples" in usual
    taken = check(tabs, name="first")
    assert "exists already. Change “Name of this run”" in taken and "good" not in taken
    assert "learns nothing" in (idle := check(tabs, num_train_epochs=0)) and "will learn" not in idle
    assert "“Passes over the data” should be" in check(tabs, num_train_epochs=-1)
    assert "will learn" not in check(tabs, hold_out=False, eval_steps="2")


def test_rejected_and_bad_answers_are_shown_as_avoided(tabs, workspace, queued):
    labelled = [{"prompt": "a", "completion": colour, "label": colour == "red"} for colour in ("red", "blue") * 4]
    for data in ("pairs.jsonl", Path(write_jsonl(workspace / "labelled.jsonl", labelled)).name):
        shown = check(tabs, data=data, hold_out=False)
        marked = set(re.findall(r'<mark( class="avoided")?>(red|blue)', shown))
        assert marked == {("", "red"), (' class="avoided"', "blue")} and "and to avoid" in shown
    assert "avoid" not in check(tabs)


@pytest.mark.parametrize(
    ("objective", "filled", "words"),
    [
        ("reward", {"data": "pairs.jsonl"}, "gives its score at the"),
        ("distill", {"teacher_model": "runs/first"}, "as its teacher does"),
        ("grpo", {"reward_funcs": ["exact_match", "regex:a,b"], "max_completion_length": "8"}, "These are the prompts"),
    ],
)
def test_each_goal_is_checked_and_queued(tabs, queued, objective, filled, words):
    filled = {"teacher_model": "left over", "reward_funcs": ["left over"], "goal": goal(objective)} | filled
    shown = check(tabs, **filled)
    assert words in shown and "message bad" not in shown and "avoid" not in shown
    assert train(tabs, **filled) == ""
    (settings,) = queued.values()
    assert f"objective: {objective}" in settings and "left over" not in settings


def test_a_goal_needs_its_field_and_takes_no_code(tabs, queued):
    assert "Fill in “Teacher”" in train(tabs, goal=goal("distill"))
    assert "outside the folders" in train(tabs, goal=goal("distill"), teacher_model="../teacher")
    assert "built-in rewards only" in train(tabs, goal=goal("grpo"), reward_funcs=["mine.py:score"])
    assert not queued


def test_a_reward_model_is_offered_no_chat_and_no_gguf(tabs):
    note, forms = tabs.share._offer("runs/judge", "GGUF at half the size (8 bits)")
    assert "no GGUF" in note and forms["value"] in forms["choices"] and "GGUF" not in str(forms["choices"])
    assert tabs.share._offer("runs/first", forms["value"]) == ("", gr.update(choices=list(share.FORMS)))
    note, question, send, *_ = tabs.chat._show("runs/judge", chat.Conversations())
    assert "cannot chat" in note and not question["interactive"] and not send["interactive"]


def test_an_export_is_always_of_the_run_that_was_asked_for(tabs, workspace):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    download.add_route(app := FastAPI(), tabs.runs.folders)
    exports, web = Exports(tabs.runs), TestClient(app)
    one, other = tabs.runs.finished("first"), tabs.runs.finished("./first")
    assert (one.id, other.id) == ("runs/first", "first") == (tabs.runs.get("runs/first").id, tabs.runs.get("first").id)

    def weights(export):
        answer = web.get(download.address(export.folder.name, export.stamp))
        return answer.is_success and zipfile.ZipFile(io.BytesIO(answer.content)).read("out/model.safetensors")

    first = exports.of(one, MERGED, "out")
    own = weights(first)
    assert own and exports.of(one, MERGED, "out") is first
    shutil.rmtree(workspace / "out")
    assert weights(exports.of(other, MERGED, "out")) not in (own, False)
    assert not weights(first)  # the link that is still on view
    refusal = list(tabs.share._export("first", next(iter(share.FORMS)), "out"))[-1]
    assert "choose another “Folder”" in refusal
    with pytest.raises(InputError, match="Nothing is overwritten"):
        exports.of(one, MERGED, "out")
    shutil.rmtree(workspace / "out")
    assert weights(exports.of(one, MERGED, "out")) == own


def test_check_runs_during_a_push_and_says_when_it_waits(tabs, queued, monkeypatch):
    pushing, checked = threading.Event(), threading.Event()

    def slow_push(*_):
        pushing.set()
        assert checked.wait(100)
        console.notice("of the push")
        return "its address"

    monkeypatch.setattr(hub, "open_repository", lambda *_: None)
    monkeypatch.setattr(hub, "push", slow_push)
    with ThreadPoolExecutor() as pool:
        push = pool.submit(list, tabs.share._push("first", "As it was trained", "", "me/first", True))
        assert pushing.wait(100)
        with console.recorded_notices() as notices:
            assert "will learn" in check(tabs)
            console.notice("of the check")
            checked.set()
            pushed = push.result()[-1]
    assert "of the push" in pushed and "of the check" not in pushed and "of the push" not in notices
    with tabs.runs.turns.take("an export"):
        assert "waits for an export" in next(tabs.setup._check(values(tabs)))[0]


def test_start_again_ends_an_answer_and_another_run_keeps_the_conversation(tabs):
    talks = chat.Conversations()
    ask = lambda question: tabs.chat._answer(talks, "first", question, None, "", 16, 0)  # noqa: E731
    assert "by “Longest answer" in list(ask("kept question"))[-1][-1]
    assert "kept question" not in tabs.chat._show("first", talks)[-1]
    assert "kept question" in tabs.chat._show("runs/first", talks)[-1]
    answer = ask("another question")
    assert all("another question" in next(answer)[-1] for _ in range(2))
    cleared = chat._start_again(talks)[-2:]
    assert [update[-2:] for update in answer] == [cleared] and cleared == chat.Conversation().panes()


def test_only_another_run_s_name_changes_the_selection(tabs):
    assert tabs.page._choose("runs/first", "first") == (gr.skip(), gr.skip())
    assert tabs.page._choose("runs/first", "./first")[0] == "first"
    selected, chooser = tabs.page._choose("runs/first", "half a na")
    assert selected == gr.skip() and chooser["value"] == "first"


@pytest.mark.parametrize(
    "given",
    [
        {"lora_r": 16, "eval_fraction": 0.05, "learning_rate": 1e9},
        {"lora_r": 4, "load_in_4bit": True, "shuffle": False, "tf32": False, "lora_target_modules": "q_proj,v_proj"},
        {"objective": "simpo", "eval_fraction": 0.1, "num_train_epochs": 0.5, "columns": "prompt=q,chosen=é"},
        {"objective": "grpo", "reward_funcs": ["math", "regex:a,b"], "reward_weights": [1, 0.5], "top_p": 0.9},
        {"chat_template": "{{ messages }}\n\n", "trainable_layers": -2, "eval_fraction": 30},
        {"objective": "sft", "reward_funcs": "json", "system_prompt": " Two\nlines ", "max_steps": 3},
        {
            "objective": "distill",
            "teacher_model": "big",
            "eval_data": {"a": "a.jsonl", "b": {"path": "b", "split": "x"}},
        },
    ],
)
def test_a_run_s_settings_go_back_into_the_form(tmp_path, given):
    settings, folders = build_settings(model="m", data=["a b.jsonl", "c.csv"], **given), Folders(tmp_path)
    filled = form.from_settings(replace(settings, model=str(tmp_path / "m")), folders, "again")
    assert form.to_settings(filled) == replace(settings, output_dir="runs/again")
    assert not form.not_carried(settings, filled, folders)


def test_what_the_form_cannot_hold_is_named(tmp_path):
    settings, folders = build_settings(model="m", data="d", sample_prompts=["a\nb"]), Folders(tmp_path)
    assert form.not_carried(settings, form.from_settings(settings, folders, "a"), folders) == ["sample_prompts"]
    with pytest.raises(InputError, match="sets trust_remote_code"):
        form.from_settings(replace(settings, trust_remote_code=True), folders, "a")


def test_removing_a_run_deletes_its_folder_and_nothing_else(tmp_path):
    runs = Runs(Folders(tmp_path))
    base, tuned = plant(runs, "base", "finished"), plant(runs, "base-2", "failed", teacher_model="runs/base")
    elsewhere = plant(runs, "../project", "finished")
    for id in ("project", "runs/never"):
        runs.queue.job(id).write(Record(id, 1, True, 2))
        runs.queue.job(id).settings_file.write_text(dump_settings(build_settings(model="model")))
    assert [runs.name_for_retry(runs.get(name)) for name in ("base", "base-2", "never")] == [
        "base-3",
        "base-3",
        "never",
    ]
    with pytest.raises(InputError, match="teacher_model of base-2 is in runs/base"):
        runs.remove("base")
    with tuned.claimed(), pytest.raises(InputError, match="Stop it first"):
        runs.remove("base-2")
    for name in ("base-2", "base", "project", "never"):
        runs.remove(name)
    assert not runs.all() and not list(base.path.parent.iterdir()) and elsewhere.exists()


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("Lower learning_rate.", "Lower “Learning rate”."),
        ("Raise --max_length.", "Raise “max_length”.\nmax_length is in Set up, under “All other settings”, in “Data”."),
        ("Pass --converter DIR.", "Pass --converter DIR.\nThe page has no control for converter: it needs a terminal."),
        ("got '--data', in `learning_rate` of output_dir/learning_rate.csv", None),
        ("Merge it (truetune export RUN --model A --to DIR), and go on", None),
    ],
)
def test_messages_name_the_page_s_controls(tmp_path, said, shown):
    assert for_page(said, Folders(tmp_path)) == (shown or said)


def test_every_setting_that_a_message_names_can_be_found(tmp_path):
    for name in truetune.config.schema.FIELDS:
        shown = for_page(f"Try --{name}.", Folders(tmp_path))
        assert any(words in shown for words in (f"“{form.LABELS.get(name)}”", "is in Set up", "needs a terminal")), name


def test_a_run_with_rewards_leads_with_them(tmp_path):
    runs = Runs(Folders(tmp_path))
    lines = [{"step": step, "loss": 0.0, "reward": step / 4} for step in (1, 2)]
    plant(runs, "rl", "finished").write_lines(METRICS, lines)
    first = run_views.curves(runs.get("rl"), runs.folders).partition("</figure>")[0]
    assert "Reward (higher is better)" in first and "step 2: 0.5<" in first


def test_check_shows_images_and_chat_takes_one(tabs, workspace, queued):
    save_vision_model(workspace / "seeing", "gemma3")
    upload = tabs.runs.folders.private / "incoming/1/a.png"
    upload.parent.mkdir(parents=True)
    for file in (upload, workspace / "a.png"):
        picture(0).save(file)
    write_jsonl(workspace / "seen.jsonl", [{"prompt": "a", "completion": "b", "image": "a.png"}])
    shown = check(tabs, model="seeing", data="seen.jsonl", hold_out=False)
    (encoded,) = re.findall(r'src="data:image/jpeg;base64,([^"]+)', shown)
    assert decode(base64.b64decode(encoded), "it").size == picture(0).size

    truetune.train(model="seeing", data="seen.jsonl", lora_r=2, output_dir="runs/seen", fast_paths=False)
    talks = chat.Conversations()
    assert [tabs.chat._show(id, talks)[3]["visible"] for id in ("runs/first", "runs/seen")] == [False, True]
    ask = lambda file: list(tabs.chat._answer(talks, "seen", "what", str(file), "", 16, 0))[-1]  # noqa: E731
    assert "not uploaded here" in ask(workspace / "a.png")[2]
    assert "data:image/jpeg" in ask(upload)[-1]
    question = [{"type": "image", "image": picture(0)}, {"type": "text", "text": "what"}]
    seen, unseen = (
        Chat("runs/seen").answer([{"role": "user", "content": content}], max_new_tokens=16)
        for content in (question, "what")
    )
    assert talks.by_run[talks.shown].sides[1][-1]["content"] == seen != unseen
