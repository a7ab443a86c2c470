import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import truetune
from tests.helpers.datakit import assistant, prepared, system, trained_texts, user
from tests.helpers.tiny import read_jsonl, save_model, write_jsonl
from tests.helpers.workers import on_workers
from truetune.cli.main import main
from truetune.inference.answers_file import AnswersFile
from truetune.inference.sampler import Queue

CHAT = [system("be quick"), user("red"), assistant("cat"), user("the blue dog")]
ROWS = [{"question": "red cat", "answer": "#### 4"}, {"messages": [*CHAT, assistant("runs")]}, {"input_ids": [7, 8, 9]}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("stops"), eos_token_id=list(range(2, 40)), tie_word_embeddings=False)


def greedy(folder, ids):
    ids, options = torch.tensor([ids]), {"max_new_tokens": 6, "pad_token_id": 0}
    output = AutoModelForCausalLM.from_pretrained(folder).generate(ids, attention_mask=torch.ones_like(ids), **options)
    return output[0, ids.shape[1] :].tolist()


def test_the_command_answers_as_transformers_does_in_lines_that_train(tmp_path, capsys):
    model = save_model(tmp_path / "model", tie_word_embeddings=False)
    data, output = write_jsonl(tmp_path / "rows.jsonl", ROWS), tmp_path / "new" / "answers.jsonl"
    assert main(["generate", "--model", model, "--data", data, f"output_file={output}", "max_completion_length=6"]) == 0
    said, tokenizer, lines = capsys.readouterr(), AutoTokenizer.from_pretrained(model), read_jsonl(output)
    assert "3 completions" in said.out and "no loop" not in said.err
    chats = [user("red cat")], CHAT
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]
    assert [line["completion_ids"] for line in lines] == [greedy(model, ids) for ids in (*prompts, [7, 8, 9])]
    assert [(line["row"], line.get("reference")) for line in lines] == [(1, "#### 4"), (2, "runs"), (3, None)]
    assert (lines[0]["prompt"], lines[1]["messages"]) == ("red cat", CHAT)
    trees = prepared(lines[:2], tokenizer, shuffle=False)[0].train
    assert [trained_texts(trees[at], tokenizer) for at in (0, 1)] == [[f"{x['completion']}"] for x in lines[:2]]


def test_a_model_with_no_template_continues_the_text(tiny_gpt2, capsys):
    (line,) = truetune.generate(model=tiny_gpt2, data=[{"prompt": "the red"}], max_completion_length=6, batch_size=3)
    assert line["completion_ids"] == greedy(tiny_gpt2, AutoTokenizer.from_pretrained(tiny_gpt2).encode("the red"))
    said = capsys.readouterr().err
    assert all(words in said for words in ("not a chat model", "no effect on generate: batch_size", "1 of 1"))


def test_any_text_stays_on_its_line(model, tmp_path):
    rows, output = [{"prompt": "café\u2028red\x85", "answer": "half an emoji \ud83d"}], tmp_path / "answers.jsonl"
    lines = truetune.generate(model=model, data=rows, output_file=output, max_completion_length=2)
    assert read_jsonl(output) == lines and "café" in output.read_text()
    assert (lines[0]["prompt"], lines[0]["reference"]) == tuple(rows[0].values())


def test_one_prompt_is_not_taken_for_several(model):
    trainer = truetune.Trainer(model=model)
    for prompt in ([5, 6], torch.tensor([5, 6]), CHAT, None):
        with pytest.raises(truetune.InputError, match="Put a single prompt in a list"):
            trainer.sample(prompt)
    assert [line["prompt_ids"] for line in trainer.sample(torch.tensor([[5, 6]]), max_new_tokens=1)] == [[5, 6]]


def generate(settings):
    return truetune.generate(**settings)


def test_it_resumes_on_any_layout_and_keeps_what_is_not_its_own(model, tmp_path, monkeypatch):
    output = tmp_path / "answers.jsonl"
    settings = {"model": model, "data": write_jsonl(tmp_path / "rows.jsonl", ROWS), "max_completion_length": 8}
    settings |= {"num_generations": 3, "temperature": 0.9}
    expected = generate(settings)
    settings["output_file"] = str(output)

    def step(queue, own=Queue.step):
        if output.read_bytes().count(b"\n") >= 4:
            raise KeyboardInterrupt
        return own(queue)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Queue, "step", step)
        generate(settings | {"max_num_seqs": 1})
    assert read_jsonl(output) == expected[:4]
    output.write_bytes(output.read_bytes() + b'{"row": 2, "mess')
    assert on_workers(2, generate, settings, timeout=150) == [expected] * 2
    assert read_jsonl(output) == generate(settings) == expected

    for change, said in [
        ({"seed": 1}, "seed"),
        ({"data": ROWS[:2]}, "data"),
        ({"output_file": settings["data"]}, "did not"),
    ]:
        with pytest.raises(truetune.InputError, match=said):
            generate(settings | change)
    with AnswersFile(str(output)).claimed(), pytest.raises(truetune.InputError, match="Another"):
        generate(settings)
    assert read_jsonl(output) == expected and read_jsonl(settings["data"]) == ROWS
    Path(output).write_text(json.dumps(expected[-1]) + "\n")
    with pytest.raises(truetune.InputError, match="has been changed"):
        generate(settings)
