"""A run's system_prompt goes with its result."""

import json

import pytest
from transformers import AutoTokenizer

import truetune
from tests.helpers.datakit import assistant, system, user
from tests.helpers.tiny import sft_rows, write_jsonl
from tests.integration.test_serve import serving
from truetune.chat import Chat
from truetune.cli.main import main
from truetune.config import build_config
from truetune.inference.sampler import Sampler
from truetune.notices import recorded_notices
from truetune.runs.models.saved import as_begun, shared_system_prompts
from truetune.runs.setup import open_run
from truetune.training.assessing import TimeLimit

ASKED = user("red cat")
QUICK = {"max_steps": 1, "precision": "fp32", "fast_paths": False, "sample_max_new_tokens": 1}


@pytest.fixture(scope="module")
def run(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("system") / "run"
    truetune.train(model=tiny_llama, data=sft_rows(2), system_prompt="be quick", output_dir=folder, **QUICK)
    return folder


def ids(run, *messages):
    return AutoTokenizer.from_pretrained(run).apply_chat_template(
        list(messages), add_generation_prompt=True, return_dict=False, default_system_prompt=""
    )


@pytest.mark.parametrize(
    ("flags", "opening"), [([], [system("be quick")]), (["--system", "sing"], [system("sing")]), (["--system", ""], [])]
)
def test_chat(run, monkeypatch, flags, opening):
    seen, stream = [], Sampler.stream
    monkeypatch.setattr(Sampler, "stream", lambda self, asked, *rest: seen.extend(asked) or stream(self, asked, *rest))
    assert main(["chat", str(run), "--prompt", "red cat", "--max_new_tokens", "1", *flags]) == 0
    assert [prompt.ids for prompt in seen] == [ids(run, *opening, ASKED)]


def test_generate(run, tmp_path):
    def opening(data, **more):
        lines = truetune.generate(model=run, data=data, max_completion_length=1, fast_paths=False, **more)
        return [json.dumps(line.get("messages", "")) for line in lines]

    rows = write_jsonl(tmp_path / "rows.jsonl", [{"messages": [ASKED]}, {"messages": [system("sing"), ASKED]}])
    assert opening(rows) == [json.dumps([system(text), ASKED]) for text in ("be quick", "sing")]
    assert opening(rows, system_prompt="run")[0] == json.dumps([system("run"), ASKED])
    assert opening({"path": rows, "system_prompt": ""})[0] == json.dumps([ASKED])


def test_serve(run):
    with serving(Chat(run)) as client:
        for sent, read in [([], [system("be quick")]), ([system("a")], [system("a")])]:
            answer = client.chat.completions.create(model="tiny", messages=[*sent, ASKED], max_tokens=1)
            assert answer.usage.prompt_tokens == len(ids(run, *read, ASKED))


def test_sources_must_agree():
    own = {"path": "a.jsonl", "system_prompt": "sing"}
    assert shared_system_prompts(build_config(data=[own], system_prompt="run").data) == {"sing"}
    assert shared_system_prompts(build_config(data=[own, "b.jsonl"], system_prompt="run").data) == {"sing", "run"}


def with_systems(*texts):
    """Return chats, each with one of these system messages, or with none."""
    return [
        {"messages": [*([system(text)] if text else []), user(row["prompt"]), assistant(row["completion"])]}
        for text, row in zip(texts, sft_rows(len(texts)), strict=True)
    ]


def opened(model, tmp_path, rows, **settings):
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    with recorded_notices() as notices:
        setup = open_run(build_config(model=str(model), data=data, **settings))
    return setup, {each.code for each in notices}


@pytest.mark.parametrize(
    ("texts", "settings", "default"),
    [
        (["sing", "sing"], {}, "sing"),
        (["sing", "sing"], {"system_prompt": "never used"}, "sing"),
        (["sing", "sing"], {"objective": "grpo", "reward_funcs": ["exact_match"]}, "sing"),
        (["sing", "sing"], {"system_prompt": ""}, None),
        (["sing", "sing"], {"drop_system_message": True}, None),
        (["sing", "sing"], {"streaming": True, "max_steps": 1}, None),  # later rows may have others
        (["sing", "run", "sleep"], {}, None),
        (["sing", None], {}, None),
        (["sing", None], {"system_prompt": "run"}, "run"),
    ],
)
def test_the_default_is_the_system_message_that_the_rows_had(tiny_llama, tmp_path, texts, settings, default):
    setup, codes = opened(tiny_llama, tmp_path, with_systems(*texts), **settings)
    assert setup.spec.prompting.system_prompt == default
    assert ("system_prompt_of_rows" in codes) == (default == "sing")


def test_the_rows_own_system_message_replaces_an_inherited_one_in_the_result(run, tmp_path):
    result = truetune.train(model=run, data=with_systems("sing", "sing"), output_dir=tmp_path / "next", **QUICK)
    exported = AutoTokenizer.from_pretrained(truetune.export(result.output_dir, tmp_path / "out").path)
    found = exported.apply_chat_template([ASKED], add_generation_prompt=True, return_dict=False)
    assert found == ids(run, system("sing"), ASKED)
    rows = write_jsonl(tmp_path / "rows.jsonl", sft_rows(2))
    with_its_own = truetune.evaluate(result.output_dir, data=rows, system_prompt="sing")
    assert truetune.evaluate(result.output_dir, data=rows) == with_its_own


def test_held_out_rows_get_the_system_prompt_that_all_sources_have(run, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", sft_rows(2))
    config = build_config(model=str(run), data=[{"path": rows, "system_prompt": "sing"}], eval_data=rows)
    data = open_run(config).data
    assert data.eval[0].paths[0].tokens.tolist() == data.train[0].paths[0].tokens.tolist()


def test_a_released_run_resumes_with_the_held_out_rows_that_it_had(tiny_llama, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", sft_rows(2))
    config = build_config(model=tiny_llama, data=[{"path": rows, "system_prompt": "sing"}], eval_data=rows)
    setup = open_run(as_begun(config, earlier=config))
    assert "sing" not in setup.tokenizer.decode(setup.data.eval[0].paths[0].tokens).split("<|im_start|>user")[0]
    assert setup.spec.prompting.system_prompt == "sing"


@pytest.mark.parametrize(("settings", "default"), [({}, "be quick"), ({"system_prompt": ""}, None)])
def test_a_template_file_brings_its_default_as_a_setting(run, tiny_llama, tmp_path, settings, default):
    setup, _ = opened(tiny_llama, tmp_path, sft_rows(2), chat_template=str(run / "chat_template.jinja"), **settings)
    assert setup.spec.prompting.system_prompt == default
    assert ("be quick" in setup.tokenizer.decode(setup.data.train[0].paths[0].tokens)) == bool(default)


def test_a_prompt_format_is_named_wherever_it_is_not_applied(tiny_llama, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", sft_rows(2))
    folder = tmp_path / "run"
    truetune.train(model=tiny_llama, data=rows, prompt_format="Ticket: {prompt}", output_dir=folder, **QUICK)
    exported = truetune.export(folder, tmp_path / "out").path
    assert "Ticket: {prompt}" in (exported / "README.md").read_text()

    def is_said(command, *arguments, **settings):
        with recorded_notices() as notices:
            command(*arguments, **settings)
        return any(each.code == "prompt_format_unused" and "Ticket: {prompt}" in each.text for each in notices)

    assert is_said(Chat, exported)
    assert is_said(truetune.generate, model=folder, data=rows, max_completion_length=1, fast_paths=False)
    assert not is_said(truetune.evaluate, folder)
    assert is_said(open_run, build_config(model=folder, data=rows, prompt_format="Mail: {prompt}"))
    formatted = [{"path": str(rows), "prompt_format": "Ticket: {prompt}"}]
    assert is_said(open_run, build_config(model=tiny_llama, data=formatted, eval_data=rows))
    assert not is_said(open_run, build_config(model=folder, data=formatted, eval_data=formatted))


def test_two_runs_on_the_same_rows_are_compared_each_in_its_own_prompt_format(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(TimeLimit, "is_over", lambda _: True)  # no answers are needed
    rows = {"data": write_jsonl(tmp_path / "rows.jsonl", sft_rows(4)), "eval_fraction": 0.5}
    first, second = (
        truetune.train(model=tiny_llama, **rows, prompt_format=form, output_dir=tmp_path / form[:3], **QUICK)
        for form in ("red {prompt}", "dog sleeps {prompt} cat")
    )
    loss = truetune.compare(first.output_dir, second.output_dir)["metrics"]["loss"]
    assert [loss["baseline"], loss["candidate"]] == pytest.approx([first.eval["eval_loss"], second.eval["eval_loss"]])
