"""What went wrong on the page in use, where no browser is needed to show it. The rest is in tests/integration."""

import base64
import io
import json
import re
import shutil
import threading
import time
import zipfile
from dataclasses import replace
from html import unescape
from pathlib import Path
from types import SimpleNamespace

import pytest

import truetune
from tests.helpers.tiny import CHATML, pair_rows, sft_rows, write_jsonl
from tests.helpers.vision import picture, save_vision_model
from tests.unit.web.test_parts import plant, wait_for
from truetune.chat import Chat
from truetune.config import build_config, dump_config
from truetune.data.images.files import decode
from truetune.errors import InputError
from truetune.exporting import hub
from truetune.model.saved_spec import Quantization, SavedSpec, write_spec
from truetune.notices import Notice, notice, recorded_notices
from truetune.planning import planner
from truetune.runs.folder import METRICS
from truetune.web import form
from truetune.web.folders import Folders
from truetune.web.jobs import Queue, Record
from truetune.web.runs import Runs
from truetune.web.views import curves, run_views
from truetune.web.views.wording import Controls, for_page

gr = pytest.importorskip("gradio")

from truetune.web import download  # noqa: E402
from truetune.web.exports import AS_TRAINED, FORMS, MERGED, Exports  # noqa: E402
from truetune.web.models import Pair  # noqa: E402
from truetune.web.tabs import chat, setup, share  # noqa: E402
from truetune.web.tabs.parts import Page  # noqa: E402
from truetune.web.visits import Visit  # noqa: E402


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
        page = Page(Runs(Folders(workspace)), blocks)
        with page.tabs, page.tab("All", "all") as tab:
            kinds = {"setup": setup.SetupTab, "chat": chat.ChatTab, "share": share.ShareTab}
            made = {name: kind(page, tab) for name, kind in kinds.items()}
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
    return unescape(list(tabs.setup._check(values(tabs, **filled)))[-1][tabs.setup.preview])


def train(tabs, **filled):
    given = values(tabs, **filled) | {tabs.page.visit: Visit()}
    return unescape(list(tabs.setup._train(given))[-1][tabs.setup.message])


def ask(tabs, visit, name, question, file=None, system=""):
    """What Chat shows once both answers have ended."""
    tabs.chat._ask(visit, name, question, file and str(file), system, 16, 0)
    wait_for(lambda: not tabs.chat._conversation(visit).is_answering)
    drawn = tabs.chat._draw(visit)
    return SimpleNamespace(
        **{part: unescape(drawn[getattr(tabs.chat, part)]) for part in ("before", "after", "message")}
    )


def shared(tabs, name, form, folder="", repository=None):
    """What Share shows once its work has ended."""
    visit = Visit()
    tabs.share._submit(visit, name, form.label, folder, repository)
    wait_for(lambda: all(task.is_done for task in tabs.share.exports.tasks))
    return unescape(tabs.share._draw(visit)[tabs.share.outcome])


def downloaded(tabs, shown):
    """The zip behind the link in `shown`, or None if the server refuses it."""
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    download.add_route(app := FastAPI(), tabs.runs.folders)
    answer = TestClient(app).get(re.search('href="(.*?)"', shown)[1])
    return zipfile.ZipFile(io.BytesIO(answer.content)) if answer.is_success else None


def goal(objective):
    return next(label for label, found in form.GOALS.items() if found == objective)


def test_nothing_is_queued_that_would_fail_on_its_data(tabs, workspace, queued):
    lines = [json.dumps(row) for row in sft_rows(9)]
    (workspace / "cut.jsonl").write_text("\n".join([*lines[:6], lines[6][:20], *lines[7:]]))
    refusal = train(tabs, data="cut.jsonl")
    assert "cut.jsonl line 7" in refusal and "set “bad_rows” to skip" in refusal and "--" not in refusal
    for name in ("data", "eval_data"):
        with pytest.raises(InputError, match=r"absent\.jsonl does not exist"):
            tabs.runs.start(build_config(**{"model": "tiny", "data": "rows.jsonl", name: "absent.jsonl"}))
    assert not queued
    assert train(tabs, data="cut.jsonl", bad_rows="skip", name="mended") == "" and list(queued) == ["runs/mended"]


def test_resume_checks_the_data_too(tabs, workspace, queued):
    given = build_config(model="tiny", data="later.jsonl", chat_template=CHATML, output_dir="runs/later")
    job = tabs.runs.queue.job("runs/later")
    job.write(Record("runs/later", 1, True, 2))
    job.settings_file.write_text(dump_config(given))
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
        ({"eval_fraction": "100"}, "under “All other settings”: eval_fraction in"),
    ],
)
def test_a_refusal_comes_at_once_and_names_the_control_behind_it(tabs, workspace, queued, filled, words):
    (workspace / "runs/notes").mkdir(exist_ok=True)
    (workspace / "runs/notes/README.md").touch()
    assert words in check(tabs, **filled) and words in train(tabs, **filled) and not queued


def test_the_whole_model_of_a_quantised_run_is_not_its_adapter_again(tmp_path):
    write_spec(tmp_path / "rounded", SavedSpec(quantization=Quantization(4)))
    filled = {"model": "rounded", "data": "rows.jsonl"}
    configs = [form.to_config(filled | {"method": method}, Folders(tmp_path)) for method in form.METHODS]
    assert [config.adapter.load_in_4bit for config in configs] == [None, False, True]
    assert [form.from_config(config, Folders(tmp_path), "a")["method"] for config in configs] == list(form.METHODS)


def test_a_field_that_has_no_effect_is_named(tabs, queued):
    filled = {"hub_model_id": "me/x", "max_steps": "2", "num_train_epochs": 3, "method": "The whole model"}
    filled |= {"lora_r": "2", "data": "pairs.jsonl", "goal": goal("reward"), "objective": "dpo"}
    for shown in (check(tabs, **filled), train(tabs, **filled)):
        assert "Nothing is uploaded to me/x" in shown
        assert all(f"wins over “{label}" in shown for label in ("Passes over", "What to train", "What it should"))
    assert queued


def test_edit_says_which_folded_settings_it_has_filled(tabs):
    note = tabs.setup.edit(tabs.runs.get("runs/first"), list(values(tabs).values()))[tabs.setup.message]
    assert re.search(r"win over the choices in view: .*objective.*max_steps", note)


def test_a_run_that_will_not_fit_is_stopped_at_check(tabs, queued, monkeypatch):
    make_plan = planner.make_plan
    monkeypatch.setattr(planner, "make_plan", lambda config: replace(make_plan(config), available=1))
    shown = check(tabs)
    assert "It will not fit in memory" in shown and "message good" not in shown
    assert "will not fit in memory" in train(tabs) and not queued
    with plant(tabs.runs, "busy", "running").claimed():  # the memory is that run's, for now
        assert "once the runs before it have ended" in check(tabs)
        assert train(tabs) == "" and queued
    tabs.runs.remove("busy")


def test_both_sides_of_a_chat_are_prompted_as_in_training(tabs, workspace, queued, monkeypatch):
    shutil.copytree(workspace / "tiny", workspace / "moody")
    (workspace / "moody/chat_template.jinja").write_text("{{ mood }}" + CHATML)
    given = {"system_prompt": "Be brief.", "chat_template_kwargs": {"mood": "calm"}, "fast_paths": False}
    truetune.train(model="moody", data="rows.jsonl", output_dir="runs/brief", max_steps=1, lora_r=2, **given)
    asked, stream = [], Chat.stream

    def recorded(chat, messages, **options):
        asked.append(chat.tokenizer.decode(chat.encode(messages)))
        return stream(chat, messages, **options)

    monkeypatch.setattr(Chat, "stream", recorded)
    for typed in ("", "Be kind."):
        ask(tabs, Visit(), "brief", "cat", system=typed)
    openings = [prompt.partition("<|im_end|>")[0] for prompt in asked]
    assert openings == ["calm<|im_start|>system\nBe brief."] * 2 + ["calm<|im_start|>system\nBe kind."] * 2


def test_the_tuned_model_answers_where_the_starting_one_cannot(tabs, monkeypatch):
    def refusing(*_, **__):
        raise InputError("This conversation cannot be used.")

    start = SimpleNamespace(has_template=True, stream=refusing)
    tuned = SimpleNamespace(has_template=True, stream=lambda *_, **__: iter(["an answer"]))
    monkeypatch.setattr(tabs.chat.models, "pair", lambda _: Pair(start, tuned))
    shown = ask(tabs, Visit(), "first", "cat")
    assert "cannot be used" in shown.before and "an answer" in shown.after and not shown.message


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
    visit = Visit(run_name="first", form=FORMS[2])
    forms = tabs.share._choose_run(visit, "judge")[tabs.share.form]
    assert forms["value"] == visit.form.label and "GGUF" not in str(forms)
    assert "no GGUF" in tabs.share._draw(visit)[tabs.share.note]
    drawn = tabs.chat._draw(visit)
    assert "cannot chat" in drawn[tabs.chat.note] and not drawn[tabs.chat.send]["interactive"]
    offered = tabs.share._choose_run(visit, "first")[tabs.share.form]["choices"]
    assert offered == [form.label for form in FORMS if form.format != "gguf_adapter"]  # it is a whole model


def test_the_page_exports_a_quantised_form_and_says_how_to_get_llama_cpp(tabs, monkeypatch):
    pytest.importorskip("compressed_tensors")
    monkeypatch.setenv("PATH", "")
    shown = {}
    for name in ("w8a8", "q4_k_m"):
        form = next(form for form in FORMS if form.short_name == name)
        visit = Visit(run_name="first")
        tabs.share._submit(visit, "first", form.label, "")
        while not all(task.is_done for task in tabs.share.exports.tasks):
            time.sleep(0.02)
        shown[name] = tabs.share._draw(visit)[tabs.share.outcome]
    assert "Download first-w8a8.zip" in shown["w8a8"] and "keeps" in shown["w8a8"]
    assert "conda install" in shown["q4_k_m"] and "machine that serves this page" in shown["q4_k_m"]


def test_an_export_is_always_of_the_run_that_was_asked_for(tabs, workspace):
    one, other = tabs.runs.named("first"), tabs.runs.named("./first")
    assert (one.id, other.id) == ("runs/first", "first") == (tabs.runs.get("runs/first").id, tabs.runs.get("first").id)

    def weights(shown):
        archive = downloaded(tabs, shown)
        return archive and archive.read("out/model.safetensors")

    first = shared(tabs, "first", MERGED, "out")
    own = weights(first)
    assert own and shared(tabs, "first", MERGED, "out") == first
    shutil.rmtree(workspace / "out")
    assert weights(shared(tabs, "./first", MERGED, "out")) not in (own, None)
    assert not weights(first)  # a link that was copied
    refusal = shared(tabs, "first", MERGED, "out")
    assert "Nothing is overwritten" in refusal and "another “Folder”" in refusal and "Download" not in refusal
    shutil.rmtree(workspace / "out")
    assert weights(shared(tabs, "first", MERGED, "out")) == own


def test_an_export_outlasts_a_restart_and_an_edit(tabs, workspace, monkeypatch):
    link = shared(tabs, "first", MERGED, "kept")
    monkeypatch.setattr(tabs.share, "exports", Exports(tabs.runs))
    shown = lambda: tabs.share._draw(Visit(run_name="first"))[tabs.share.outcome]  # noqa: E731
    assert "Download kept.zip" in shown() and "edited" not in shown()
    zipped = ", ".join(name.removeprefix("kept/") for name in downloaded(tabs, link).namelist())
    assert dict(tabs.share.exports.latest(tabs.runs.named("first"), MERGED).lines)["files"] == zipped
    (workspace / "kept/README.md").write_text("My own card")
    assert downloaded(tabs, link).read("kept/README.md") == b"My own card" and "edited" in shown()
    (workspace / "kept/model.safetensors").write_bytes(b"other weights")
    assert "were changed or removed" in shown() and "Download" not in shown()
    record = tabs.share.exports._record_file(tabs.runs.named("first"), MERGED)
    record.write_text(json.dumps(json.loads(record.read_text()) | {"lines": None}))
    assert "Nothing exported yet" in shown()
    record.write_text('{"format_version": 2}')
    assert "Upgrade truetune" in shown()
    record.unlink()


def test_what_does_not_need_a_moved_base_works_and_the_rest_says_why(tabs, workspace, queued):
    shutil.copytree(workspace / "tiny", workspace / "base")
    usual = {"model": "base", "data": "rows.jsonl", "max_steps": 1, "fast_paths": False, "save_steps": 0}
    truetune.train(output_dir="runs/whole", **usual)
    truetune.train(output_dir="runs/adapter", lora_r=2, **usual)
    shutil.copy(workspace / "first/model.safetensors", workspace / "base")
    assert "has changed since the run began" in ask(tabs, Visit(), "whole", "cat").before
    (workspace / "base").rename(workspace / "moved")
    tabs.chat.models._release()

    whole = ask(tabs, Visit(), "whole", "cat")
    assert "base does not exist" in whole.before and "bubble assistant" in whole.after and not whole.message
    refusal = ask(tabs, Visit(), "adapter", "my long question").message
    assert "base does not exist" in refusal and "my long question" in refusal
    shown = shared(tabs, "adapter", AS_TRAINED)
    assert "does not load by itself" in shown
    assert tabs.share._draw(Visit(run_name="adapter", form=AS_TRAINED))[tabs.share.merge_instead]["visible"]
    archive = downloaded(tabs, shown)
    assert "adapter/adapter_model.safetensors" in archive.namelist()
    assert not [name for name in archive.namelist() if str(workspace).encode() in archive.read(name)]


def test_a_push_with_no_token_gets_its_remedy_once(tabs, monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    shown = shared(tabs, "first", AS_TRAINED, repository="me/first")
    assert "Nothing was pushed" in shown and shown.count("HF_TOKEN") == 1 and "Set up" not in shown
    assert "Fill in “Repository”" in shared(tabs, "first", AS_TRAINED, repository="")


def test_check_runs_during_a_push_and_says_when_it_waits(tabs, queued, monkeypatch):
    pushing, checked = threading.Event(), threading.Event()

    def slow_push(*_):
        pushing.set()
        assert checked.wait(100)
        notice("test", "of the push")
        return "its address"

    monkeypatch.setattr(hub, "open_repository", lambda *_: None)
    monkeypatch.setattr(hub, "push", slow_push)
    visit = Visit()
    tabs.share._push(visit, "first", AS_TRAINED.label, "", "me/first", True)
    assert pushing.wait(100)
    with recorded_notices() as notices:
        assert "will learn" in check(tabs)
        notice("test", "of the check")
        checked.set()
        wait_for(lambda: tabs.share.exports.tasks[-1].is_done)
    pushed = tabs.share._draw(visit)[tabs.share.outcome]
    assert "of the push" in pushed and "of the check" not in pushed and "of the push" not in str(notices)
    with tabs.runs.turns.take("an export"):
        assert "waits for an export" in next(tabs.setup._check(values(tabs)))[tabs.setup.preview]


def test_start_again_ends_an_answer_and_another_run_keeps_the_conversation(tabs):
    visit = Visit()
    after = lambda: tabs.chat._draw(visit)[tabs.chat.after]  # noqa: E731
    assert "“Longest answer" in ask(tabs, visit, "first", "kept question").after
    tabs.page.choose_run(visit, "./first")
    assert "kept question" not in after()
    tabs.page.choose_run(visit, "first")
    assert "kept question" in after()
    with tabs.runs.turns.take("an export"):
        tabs.chat._ask(visit, "first", "another question", None, "", 16, 0)
        conversation = tabs.chat._conversation(visit)
        assert "another question" in after()
        tabs.chat._start_again(visit)
    wait_for(lambda: not conversation.is_answering)
    assert "bubble" not in after() and len(conversation.after.exchanges) == 1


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
    settings, folders = build_config(model="m", data=["a b.jsonl", "c.csv"], **given), Folders(tmp_path)
    filled = form.from_config(settings.updated(model=str(tmp_path / "m")), folders, "again")
    assert form.to_config(filled) == settings.updated(output_dir="runs/again")
    assert not form.not_carried(settings, filled, folders)


def test_what_the_form_cannot_hold_is_named(tmp_path):
    settings, folders = build_config(model="m", data="d", sample_prompts=["a\nb"]), Folders(tmp_path)
    assert form.not_carried(settings, form.from_config(settings, folders, "a"), folders) == ["sample_prompts"]
    with pytest.raises(InputError, match="sets trust_remote_code"):
        form.from_config(settings.updated(trust_remote_code=True), folders, "a")


def test_removing_a_run_deletes_its_folder_and_nothing_else(tmp_path):
    runs = Runs(Folders(tmp_path))
    base, tuned = plant(runs, "base", "finished"), plant(runs, "base-2", "failed", teacher_model="runs/base")
    elsewhere = plant(runs, "../project", "finished")
    for id in ("project", "runs/never"):
        runs.queue.job(id).write(Record(id, 1, True, 2))
        runs.queue.job(id).settings_file.write_text(dump_config(build_config(model="model")))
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
        (Notice("a", "Too steep.", remedy="Lower `learning_rate`."), ["Too steep. Lower “Learning rate”."]),
        (Notice("a", "learning_rate is 0.", ("learning_rate",)), ["“Learning rate” is 0."]),
        (
            Notice("a", "Bad.", remedy="Set `bad_rows=skip`."),
            ["Bad. Set “bad_rows” to skip.", "In Set up, under “All other settings”: bad_rows in “Data”."],
        ),
        (
            Notice("a", "No.", remedy="Pass `converter`."),
            ["No. Pass “converter”.", "The page has no control for converter: that needs a terminal."],
        ),
        (Notice("a", "got '--data', in `learning_rate` of a/learning_rate.csv", ("learning_rate",)), None),
        (Notice("a", "The row says: lower learning_rate."), None),
    ],
)
def test_messages_name_the_page_s_controls(tmp_path, said, shown):
    assert for_page([said], Folders(tmp_path)) == (shown or [said.text])


def test_a_control_s_place_is_said_once_and_only_where_it_helps(tmp_path):
    said = [Notice("cut", f"{count} rows are cut.", remedy="Raise `max_length`.") for count in (1, 2, 3)]
    assert "".join(for_page(said, Folders(tmp_path))).count("All other settings") == 1
    assert "Set up" not in "".join(for_page(said, Folders(tmp_path), Controls({"to": "Folder"})))


def test_every_setting_that_a_remedy_names_can_be_found(tmp_path):
    for name in truetune.config.FIELDS:
        shown = " ".join(for_page([Notice("a", "", remedy=f"Try `{name}`.")], Folders(tmp_path)))
        assert any(words in shown for words in (f"“{form.LABELS.get(name)}”", "In Set up", "needs a terminal")), name


def test_a_run_with_rewards_leads_with_them_and_says_if_it_learned_nothing(tmp_path):
    runs = Runs(Folders(tmp_path))
    for norm in (0.0, 0.5):
        lines = [{"step": step, "loss": 0.0, "reward": step / 4, "grad_norm": norm * (step - 1)} for step in (1, 2)]
        plant(runs, f"rl{norm}", "finished").write_lines(METRICS, lines)
        run = runs.get(f"rl{norm}")
        first = curves.of_run(run).partition("</figure>")[0]
        assert "Reward (higher is better)" in first and "step 2: 0.5<" in first and "Loss" not in curves.of_run(run)
        headline = run_views.headline(run, runs.folders)
        assert ("Nothing was learned" in headline, "Ready to try" in headline) == (norm == 0, norm != 0)
        assert "reward<b>" in headline and "loss" not in headline


def test_grpo_with_no_better_answer_is_not_ready_to_try(tabs, queued):
    sampling = {"reward_funcs": "regex:never said", "num_generations": 2, "max_completion_length": 4, "beta": 0.1}
    truetune.train(model="tiny", data="rows.jsonl", objective="grpo", output_dir="runs/flat", max_steps=2, **sampling)
    headline = run_views.headline(tabs.runs.get("flat"), tabs.runs.folders)
    assert "Nothing was learned" in headline and "message good" not in headline


def test_damaged_weights_are_not_handed_out(tabs, workspace):
    shutil.copytree(workspace / "runs/first", workspace / "runs/damaged")
    link = 'href="/download/runs/damaged"'
    assert downloaded(tabs, link)
    weights = workspace / "runs/damaged/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4000] + bytes(4000))
    assert "does not match the checksum" in shared(tabs, "damaged", AS_TRAINED) and not downloaded(tabs, link)


def test_named_evaluation_sets_are_charted(tabs, workspace, queued):
    sets = {"easy": "rows.jsonl", "hard": write_jsonl(workspace / "hard.jsonl", sft_rows(12)[8:])}
    result = truetune.train(model="tiny", data="rows.jsonl", eval_data=sets, output_dir="runs/sets", fast_paths=False)
    run = tabs.runs.get("sets")
    for shown in (curves.of_run(run), curves.comparison([run])):
        assert all(name in shown and f"{result.eval[f'eval_{name}_loss']:.5g}<" in shown for name in sets)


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
    drawn = [tabs.chat._draw(Visit(run_name=name))[tabs.chat.image_box]["visible"] for name in ("first", "seen")]
    assert drawn == [False, True]
    visit = Visit()
    assert "not uploaded here" in ask(tabs, visit, "seen", "what", workspace / "a.png").message
    assert "data:image/jpeg" in ask(tabs, visit, "seen", "what", upload).after
    question = [{"type": "image", "image": picture(0)}, {"type": "text", "text": "what"}]
    seen, unseen = (
        Chat("runs/seen").answer([{"role": "user", "content": content}], max_new_tokens=16)
        for content in (question, "what")
    )
    assert tabs.chat._conversation(visit).after.exchanges[-1].answer == seen != unseen
