"""Pre-training and its evaluation from end to end, beside plain loops over transformers' own forward."""

import json
import math
import random
from itertools import groupby

import pytest
import torch
from transformers import AutoModelForCausalLM, get_scheduler

import truetune
from benchmarks.perplexity import plain_perplexity
from tests.helpers.tiny import WORDS, make_tokenizer, read_jsonl, sentence, step_lines, write_jsonl
from truetune.cli.main import main
from truetune.model.scratch import new_model
from truetune.optim import loss_scaling

LENGTH, BATCH = 32, 4
EXACT = {"max_length": LENGTH, "batch_size": BATCH, "precision": "fp32", "device": "cpu"}
NEW = {"from_scratch": True, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def texts():
    rng = random.Random(0)
    return [sentence(rng, 40) for _ in range(60)]


@pytest.fixture(scope="module")
def rows(tmp_path_factory, texts):
    return write_jsonl(tmp_path_factory.mktemp("text") / "rows.jsonl", [{"text": text} for text in texts])


@pytest.fixture(scope="module")
def pair(tmp_path_factory, rows, tiny_llama):
    return truetune.tokenize(
        tokenizer=tiny_llama, data=rows, output_prefix=tmp_path_factory.mktemp("pair") / "a"
    ).prefix


def plain_windows(texts, separate):
    """Each window as a list of sequences."""
    tokenizer = make_tokenizer()
    stream = [(n, token) for n, text in enumerate(texts) for token in [*tokenizer.encode(text), tokenizer.eos_token_id]]
    return [
        [[token for _, token in run] for _, run in groupby(stream[at : at + LENGTH], lambda t: separate and t[0])]
        for at in range(0, len(stream), LENGTH)
    ]


def plain_loss(model, windows):
    sequences = [torch.tensor([ids]) for window in windows for ids in window if len(ids) > 1]
    total = sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in sequences)
    return total / sum(ids.shape[1] - 1 for ids in sequences)


def plain_curve(model, windows, steps):
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95))
    scheduler = get_scheduler("cosine", optimizer, 2, steps)
    for step in range(steps):
        loss = plain_loss(model, windows[step * BATCH : (step + 1) * BATCH])
        loss.backward()
        yield loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(("family", "source", "separate"), [("llama", "rows", True), ("gpt2", "pair", False)])
def test_the_loss_curve_equals_a_plain_loops(tmp_path, request, texts, tiny_llama, family, source, separate):
    result = truetune.train(
        **EXACT | NEW,
        model=family,
        model_config={"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0} if family == "gpt2" else None,
        tokenizer=tiny_llama,
        data=request.getfixturevalue(source),
        document_attention=separate,
        shuffle=False,
        max_steps=8,
        optim="adamw",
        learning_rate=3e-3,
        lr_scheduler_type="cosine",
        warmup_steps=2,
        output_dir=tmp_path,
    )
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    model, windows = new_model(saved.config, result.settings.seed), plain_windows(texts, separate)
    ours = [(line["loss"], line["grad_norm"]) for line in step_lines(tmp_path)]
    torch.testing.assert_close(ours, list(plain_curve(model, windows, 8)), rtol=1e-4, atol=0)
    assert plain_loss(saved, windows[-3:]).item() == pytest.approx(plain_loss(model, windows[-3:]).item(), rel=1e-5)


def test_eval_of_a_text_file_equals_a_plain_loops(tmp_path, texts, tiny_gpt2, capsys):
    file = tmp_path / "book.txt"
    file.write_text(" \n".join(texts))
    assert main(["eval", "--model", tiny_gpt2, "--data", str(file), "--max_length", "100", "--precision", "fp32"]) == 0
    line = json.loads(capsys.readouterr().out)
    perplexity, count = plain_perplexity(tiny_gpt2, file, 100)
    assert line["eval_perplexity"] == pytest.approx(perplexity, rel=1e-5)
    assert line["eval_tokens"] == count


def test_zero_epochs_evaluates_at_most_eval_max_batches(tmp_path, texts, rows, pair, tiny_llama):
    result = truetune.train(
        **EXACT, model=tiny_llama, data=rows, eval_data=pair, eval_max_batches=2, epochs=0, output_dir=tmp_path
    )
    expected = plain_loss(AutoModelForCausalLM.from_pretrained(tiny_llama), plain_windows(texts, True)[: 2 * BATCH])
    assert result.metrics == [result.eval]
    assert result.eval["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory, rows, tiny_llama):
    """A run on two windows, whose loss on other text falls and then rises."""
    return truetune.train(
        **EXACT | NEW,
        model=tiny_llama,
        data=[{"text": " ".join(WORDS * 2)}],
        eval_data=rows,
        eval_max_batches=1,
        max_steps=200,
        learning_rate=2e-2,
        lr_scheduler_type="constant",
        eval_steps=2,
        save_steps=2,
        save_total_limit=1,
        early_stopping_patience=3,
        load_best_model_at_end=True,
        sample_prompts=["red green"],
        sample_steps=4,
        sample_max_new_tokens=3,
        output_dir=tmp_path_factory.mktemp("run"),
    )


def test_early_stopping_keeps_the_best_and_the_latest(overfitted, texts):
    losses = {line["step"]: line["eval_loss"] for line in overfitted.metrics if "eval_loss" in line}
    best = min(losses, key=losses.get)
    assert 2 < best == overfitted.steps - 3 * 2
    kept = {path.name for path in (overfitted.output_dir / "checkpoints").iterdir()}
    assert kept == {f"step-{best}", f"step-{overfitted.steps}"}
    saved = AutoModelForCausalLM.from_pretrained(overfitted.output_dir)
    assert plain_loss(saved, plain_windows(texts, True)[:BATCH]).item() == pytest.approx(losses[best], rel=1e-5)


def test_samples_are_written_during_the_run_and_of_the_result(overfitted, tokenizer):
    samples = read_jsonl(overfitted.output_dir / "samples.jsonl")
    assert {sample["step"] for sample in samples} >= {*range(4, overfitted.steps, 4)}
    saved = AutoModelForCausalLM.from_pretrained(overfitted.output_dir)
    greedy = saved.generate(torch.tensor([tokenizer.encode("red green")]), max_new_tokens=3, do_sample=False)
    assert samples[-1]["prompt"] + samples[-1]["answer"] == tokenizer.decode(greedy[0])


def test_an_fp16_overflow_rescales_and_loses_no_step(tmp_path, rows, tiny_llama, monkeypatch):
    overflows = []

    def overflowed(scale, halve=loss_scaling.LossScale.overflowed):
        overflows.append(scale.value)
        halve(scale)

    def curve(precision):
        settings = EXACT | {"precision": precision, "output_dir": tmp_path / precision}
        result = truetune.train(**settings, model=tiny_llama, data=rows, max_steps=4, learning_rate=1e-3)
        return [line[name] for line in result.metrics for name in ("loss", "grad_norm")]

    monkeypatch.setattr(loss_scaling.LossScale, "overflowed", overflowed)
    monkeypatch.setattr(loss_scaling.LossScale.__init__, "__defaults__", (2.0**26, 0))
    assert curve("fp16") == pytest.approx(curve("fp32"), rel=5e-3)
    assert overflows


def test_a_blend_with_muon_learns_and_is_scored_on_its_test_split(tmp_path, pair, tiny_llama):
    other = truetune.tokenize(tokenizer=tiny_llama, data=[{"text": "red " * 30}] * 10, output_prefix=tmp_path / "b")
    result = truetune.train(
        **EXACT | NEW,
        model="llama",
        tokenizer=tiny_llama,
        data=[3, pair, 1, other.prefix],
        split="8,1,1",
        num_train_epochs=2,
        optim="muon",
        learning_rate=2e-2,
        output_dir=tmp_path / "run",
    )
    assert result.eval["eval_loss"] < math.log(len(WORDS)) + 0.5
    assert result.metrics[-1]["test_loss"] < math.log(len(WORDS)) + 0.5


def test_inspect_shows_a_pairs_documents(pair, texts, tiny_llama, tokenizer, capsys):
    assert main(["inspect", "--model", tiny_llama, "--data", pair, "--max_length", "32", "--json"]) == 0
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    found = [[token for path in record["sequences"] for token in path["input_ids"]] for record in records]
    assert found == [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
