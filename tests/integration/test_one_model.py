"""One run, through every command: each gives the model the same prompt tokens, and gets the same answers.

The run is a ticket router with all that can be lost on the way: a system prompt, a template variable, new tokens and a
4-bit base.
"""

import json
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import truetune
from tests.helpers.datakit import system, user
from tests.helpers.local_servers import llama_server
from tests.helpers.tiny import CHATML, make_tokenizer, save_model, write_jsonl
from tests.integration.test_serve import serving
from truetune.cli.main import main
from truetune.config import build_config
from truetune.inference.sampler import Queue
from truetune.notices import recorded_notices

SYSTEM = 'Name the team. It\'s "urgent".\nBe quick.'
TEMPLATE = "{% if desk is defined %}desk: {{ desk }}\n{% endif %}" + CHATML
TEAMS = {"red cat": "<pets> quick", "the river": "<water> slow", "dog sleeps": "<pets> slow", "big hill": "<water> big"}
TICKETS = list(TEAMS)
ANSWERS = list(TEAMS.values())
PLAIN = {"precision": "fp32", "fast_paths": False, "device": "cpu"}


def tokens_of(*messages, desk="north"):
    """From the base's own tokenizer and template, which know nothing of the run."""
    return make_tokenizer().apply_chat_template(
        list(messages), chat_template=TEMPLATE, desk=desk, add_generation_prompt=True, return_dict=False
    )


PROMPTS = [tokens_of(system(SYSTEM), user(ticket)) for ticket in TICKETS]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    save_model(folder / "base", hidden_size=64, intermediate_size=128)
    (folder / "base" / "chat_template.jinja").write_text(TEMPLATE)
    write_jsonl(folder / "tickets.jsonl", [{"prompt": ticket, "completion": TEAMS[ticket]} for ticket in TICKETS])
    write_jsonl(folder / "questions.jsonl", [{"messages": [user(ticket)]} for ticket in TICKETS])
    return folder


@pytest.fixture(scope="module")
def run(workspace):
    return truetune.train(
        model=workspace / "base",
        data=workspace / "tickets.jsonl",
        eval_data=workspace / "tickets.jsonl",
        system_prompt=SYSTEM,
        chat_template_kwargs={"desk": "north"},
        new_tokens=["<pets>", "<water>"],
        lora_r=8,
        load_in_4bit=True,
        batch_size=4,
        max_steps=80,
        save_steps=80,
        learning_rate=0.01,
        sample_prompts=TICKETS,
        sample_steps=80,
        sample_max_new_tokens=6,
        output_dir=workspace / "runs" / "router",
        **PLAIN,
    )


@pytest.fixture(scope="module")
def exported(run, workspace):
    return truetune.export(run.output_dir, to=workspace / "exported").path


@pytest.fixture(scope="module")
def further(run, workspace):
    """A run on pairs that names nothing but the model, and changes no weight."""
    pairs = [{"prompt": [user(ticket)], "chosen": TEAMS[ticket], "rejected": "stone"} for ticket in TICKETS]
    with recorded_notices() as notices:
        result = truetune.train(
            model=run.output_dir,
            data=pairs,
            learning_rate=0,
            max_steps=1,
            sample_prompts=TICKETS,
            sample_max_new_tokens=6,
            output_dir=workspace / "runs" / "further",
            **PLAIN,
        )
    return result.output_dir, " ".join(each.text for each in notices if each.code == "inherited")


@pytest.fixture(params=["run", "checkpoint", "export", "further run"])
def model(request, run):
    if request.param == "run":
        return run.output_dir
    if request.param == "checkpoint":
        return run.output_dir / "checkpoints" / "step-80"
    if request.param == "export":
        return request.getfixturevalue("exported")
    return request.getfixturevalue("further")[0]


@pytest.fixture
def prompts(monkeypatch):
    """The tokens of each prompt that reaches a model, whichever command samples."""
    seen = []
    add = Queue.add

    def watched(self, prompt, *more, **named):
        seen.append(list(prompt.ids))
        return add(self, prompt, *more, **named)

    monkeypatch.setattr(Queue, "add", watched)
    return seen


def test_samples(run, further):
    for folder in (run.output_dir, further[0]):
        samples = [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]
        assert [each["prompt"] for each in samples] == [make_tokenizer().decode(ids) for ids in PROMPTS]
        assert [each["answer"] for each in samples] == ANSWERS


def test_inspect(model, workspace):
    found = truetune.inspect(model=model, data=workspace / "tickets.jsonl")
    paths = [found.train[index].paths[0] for index in range(len(found.train))]
    assert sorted(path.tokens[: path.trained.argmax()].tolist() for path in paths) == sorted(PROMPTS)


def test_eval(model, run, workspace):
    found = truetune.evaluate(model=model, data=workspace / "tickets.jsonl", **PLAIN)
    rounding = 0.2 if model.name == "exported" else 1e-4  # an export may be merged into the unrounded base
    assert found["eval_loss"] == pytest.approx(run.eval["eval_loss"], rel=rounding)


def test_generate(model, workspace, prompts):
    lines = truetune.generate(model=model, data=workspace / "questions.jsonl", temperature=0, **PLAIN)
    assert prompts == PROMPTS
    assert [line["completion"] for line in lines] == ANSWERS


def test_chat(model, prompts, capsys):
    assert main(["chat", str(model), "--prompt", TICKETS[0]]) == 0
    assert capsys.readouterr().out.strip() == ANSWERS[0]
    chat = truetune.Chat(model)
    assert [chat.answer([user(ticket)]) for ticket in TICKETS[1:]] == ANSWERS[1:]
    chat.answer([system("Sing."), user("cat")], max_new_tokens=1)
    assert prompts == [*PROMPTS, tokens_of(system("Sing."), user("cat"))]


def test_serve(model, prompts):
    with serving(truetune.Chat(model)) as client:
        replies = [client.chat.completions.create(model="tiny", messages=[user(t)], temperature=0) for t in TICKETS]
    assert prompts == PROMPTS
    assert [reply.choices[0].message.content for reply in replies] == ANSWERS


def test_a_trainer(model, prompts):
    trainer = truetune.Trainer(model=model, **PLAIN)
    lines = trainer.sample([{"messages": [user(ticket)]} for ticket in TICKETS], temperature=0)
    assert prompts == PROMPTS
    assert [line["completion"] for line in lines] == ANSWERS


def test_the_page(run, workspace, prompts):
    pytest.importorskip("gradio")
    from truetune.web.conversation import Conversation, Question
    from truetune.web.folders import Folders
    from truetune.web.models import Models
    from truetune.web.runs import Runs

    runs = Runs(Folders(workspace))
    conversation = Conversation()
    conversation.ask(Question(TICKETS[0], max_new_tokens=6), runs.get("runs/router"), Models(runs))
    while conversation.is_answering:
        time.sleep(0.05)
    assert conversation.failure is None
    assert conversation.after.exchanges[0].answer == ANSWERS[0]
    assert prompts == [PROMPTS[0]] * 2  # the starting model is asked in the same way, or the two would not compare


def test_transformers_needs_nothing_but_the_export(exported):
    tokenizer = AutoTokenizer.from_pretrained(exported)
    plain = AutoModelForCausalLM.from_pretrained(exported)
    for ticket, prompt, answer in zip(TICKETS, PROMPTS, ANSWERS, strict=True):
        ids = tokenizer.apply_chat_template([user(ticket)], add_generation_prompt=True, return_dict=False)
        assert ids == prompt
        written = plain.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
        assert tokenizer.decode(written, skip_special_tokens=True) == answer
    own = [system("Sing."), user("cat")]
    found = tokenizer.apply_chat_template(own, desk="south", add_generation_prompt=True, return_dict=False)
    assert found == tokens_of(*own, desk="south")
    assert "Name the team." in (exported / "README.md").read_text()


def test_llama_cpp_needs_nothing_but_the_gguf_file(run, tmp_path):
    pytest.importorskip("gguf")
    folder = truetune.export(run.output_dir, to=tmp_path / "gguf", format="gguf").path
    assert "Name the team." in (folder / "Modelfile").read_text()
    with llama_server(folder / "model-f16.gguf") as call:
        for ticket, prompt, answer in zip(TICKETS, PROMPTS, ANSWERS, strict=True):
            text = call("/apply-template", messages=[user(ticket)])["prompt"]
            assert call("/tokenize", content=text, parse_special=True)["tokens"] == prompt
            reply = call("/v1/chat/completions", messages=[user(ticket)], temperature=0, max_tokens=6)
            assert reply["choices"][0]["message"]["content"] == answer


def test_a_further_run_inherits_and_doubles_nothing(run, further):
    folder, said = further
    config = build_config(folder / "run.yaml")
    assert (config.adapter.load_in_4bit, config.data.system_prompt) == (True, SYSTEM)
    assert "load_in_4bit" in said and "system_prompt" in said
    templates = [Path(each, "chat_template.jinja").read_text() for each in (run.output_dir, folder)]
    assert templates[0] == templates[1]
    assert templates[1].count("Name the team.") == 1


def test_a_checkpoint_stands_wherever_a_model_can(run, further, workspace, tmp_path):
    checkpoint = run.output_dir / "checkpoints" / "step-80"
    pairs = [{"prompt": [user(ticket)], "chosen": TEAMS[ticket], "rejected": "stone"} for ticket in TICKETS]
    found = truetune.evaluate(model=run.output_dir, ref_model=checkpoint, tokenizer=checkpoint, data=pairs, **PLAIN)
    assert found["eval_loss"] == pytest.approx(0.693147, abs=1e-4)  # DPO's loss for a model that is its reference
    moved = truetune.export(further[0], model=checkpoint, to=tmp_path / "moved").path
    assert truetune.Chat(moved).answer([user(TICKETS[0])]) == ANSWERS[0]
