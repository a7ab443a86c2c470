"""Classification from a file of texts and labels, to the verdict and the result's use."""

import json
import random

import pytest
import torch
from sklearn.metrics import confusion_matrix, f1_score, precision_recall_fscore_support
from transformers import AutoModelForCausalLM, AutoTokenizer

import truetune
from tests.helpers.datakit import user
from tests.helpers.judges import judge_server
from tests.helpers.notices import said_notices
from tests.helpers.tiny import sentence, write_jsonl
from truetune.training.trainer import Trainer

TOPICS = {"red": "colour", "cat": "small pet", "dog": "small pet, barks"}  # one label begins with another
QUICK = {"device": "cpu", "fast_paths": False}


def rows(count, seed):
    rng = random.Random(seed)
    words = [rng.choice(list(TOPICS)) for _ in range(count)]
    return [{"text": f"{rng.choice(['the', 'a', 'big', 'slow'])} {word}", "label": TOPICS[word]} for word in words]


def choices_by_the_models_own_forward(folder, held_out, labels):
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def log_prob(text, label):
        prompt = tokenizer.apply_chat_template([user(text)], add_generation_prompt=True, return_dict=False)
        answer = tokenizer.encode(label + "<|im_end|>")
        targets = torch.tensor([[-100] * len(prompt) + answer])
        with torch.no_grad():
            return -model(torch.tensor([prompt + answer]), labels=targets).loss * len(answer)

    return [max(labels, key=lambda label: log_prob(row["text"], label)) for row in held_out]


@pytest.fixture(scope="module")
def run(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classify")
    held_out = rows(24, seed=1)
    held_out[0] |= {"label": next(label for label in TOPICS.values() if label != held_out[0]["label"])}
    data = {"data": write_jsonl(folder / "train.jsonl", rows(48, seed=0))}
    data["eval_data"] = write_jsonl(folder / "test.jsonl", held_out)
    result = truetune.train(model=tiny_llama, **data, max_steps=60, lr=1e-2, output_dir=folder / "run", **QUICK)
    return result, held_out


def test_the_verdict_has_scikit_learns_figures(run):
    result, held_out = run
    labels = sorted(TOPICS.values())
    truth = [row["label"] for row in held_out]
    chosen = choices_by_the_models_own_forward(result.output_dir, held_out, labels)
    assert result.eval["eval_accuracy"] == pytest.approx(23 / 24)
    assert result.eval["eval_macro_f1"] == pytest.approx(f1_score(truth, chosen, average="macro"))

    verdict = json.loads((result.output_dir / "verdict.json").read_text())
    assert (verdict["verdict"], verdict["metric"]) == ("better", "accuracy")
    precision, recall, _, support = precision_recall_fscore_support(truth, chosen, labels=labels)
    for key, theirs in {"precision": precision, "recall": recall, "rows": support}.items():
        assert [verdict["labels"][label][key] for label in labels] == pytest.approx(theirs)
    matrix = [[verdict["confusion"][label].get(other, 0) for other in labels] for label in labels]
    assert matrix == confusion_matrix(truth, chosen, labels=labels).tolist()
    assert "small pet, barks" in (result.output_dir / "report.html").read_text()


def test_many_labels_are_chosen_as_the_models_own_forward_would(tiny_llama):
    rng = random.Random(0)
    labels = [f"{first}{second}" for first in "abcde" for second in "wxyz"]  # more than one tree holds
    data = [{"text": sentence(rng, 9), "label": label} for label in labels]
    chosen = choices_by_the_models_own_forward(tiny_llama, data, labels)
    assert len(set(chosen)) > 1
    agreeing = [row | {"label": label} for row, label in zip(data, chosen, strict=True)]
    metrics = truetune.evaluate(model=tiny_llama, data=data, eval_data=agreeing, micro_batch_tokens=64, **QUICK)
    assert metrics["eval_accuracy"] == 1


def test_the_labels_pass_gives_the_loss_too(tiny_llama, monkeypatch):
    data = rows(12, seed=2)
    chats = [{"messages": [user(row["text"]), {"role": "assistant", "content": row["label"]}]} for row in data]
    expected = truetune.evaluate(model=tiny_llama, data=chats, **QUICK)
    weighted = truetune.evaluate(model=tiny_llama, data=data, loss_type="dft", **QUICK)
    assert weighted["eval_cross_entropy"] == pytest.approx(expected["eval_loss"], rel=1e-4)
    monkeypatch.setattr(Trainer, "measure", None)
    found = truetune.evaluate(model=tiny_llama, data=data, **QUICK)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_the_result_is_a_chat_model_that_remembers_its_labels(run):
    folder = run[0].output_dir
    assert truetune.Chat(folder).answer([user("the dog")]) == "small pet, barks"
    assert truetune.generate(model=folder, data=[{"text": "a red"}], **QUICK)[0]["completion"] == "colour"
    mislabelled = [{"text": "the cat", "label": "colour"}, {"text": "a red", "label": "colour"}]
    metrics = truetune.evaluate(model=folder, data=mislabelled, reward_funcs="exact_match", **QUICK)
    assert metrics["eval_accuracy"] == metrics["eval_recall/colour"] == metrics["eval_reward"] == 0.5


def test_a_run_that_began_on_the_text_alone_resumes_so(tiny_llama, tmp_path):
    data = write_jsonl(tmp_path / "train.jsonl", rows(48, seed=0))
    settings = {"model": tiny_llama, "data": data, "max_length": 16, "output_dir": tmp_path / "run", **QUICK}
    truetune.train(**settings, objective="pretrain", max_steps=1)
    with said_notices() as said:
        result = truetune.train(**settings, max_steps=2)
    assert (result.steps, result.settings.objective) == (2, "pretrain")
    assert not any("classify" in line for line in said)


def test_an_endpoint_is_asked_each_text_as_a_chat(run):
    result, held_out = run
    with judge_server(lambda _: "colour") as (url, bodies):
        verdict = truetune.compare(url, result.output_dir, max_completion_length=16)
    assert [user(held_out[0]["text"])] in [body["messages"] for body in bodies]
    reward = verdict["metrics"]["reward"]
    share = sum(row["label"] == "colour" for row in held_out) / 24
    assert (reward["baseline"], reward["candidate"]) == pytest.approx((share, 23 / 24))
