"""A run's system_prompt goes with its result."""

import json

import pytest
from transformers import AutoTokenizer

import truetune
from tests.helpers.datakit import system, user
from tests.helpers.tiny import sft_rows, write_jsonl
from tests.integration.test_serve import serving
from truetune.chat import Chat
from truetune.cli.main import main
from truetune.config import build_config
from truetune.inference.sampler import Sampler
from truetune.runs.models.saved import shared_system_prompts

ASKED = user("red cat")


@pytest.fixture(scope="module")
def run(tiny_llama, tmp_path_factory):
    quick = {"max_steps": 1, "precision": "fp32", "fast_paths": False, "sample_max_new_tokens": 1}
    folder = tmp_path_factory.mktemp("system") / "run"
    truetune.train(model=tiny_llama, data=sft_rows(2), system_prompt="be quick", output_dir=folder, **quick)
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
