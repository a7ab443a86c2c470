"""The Python API, beside plain loops over the model's own forward."""

import copy
import random
import runpy
import sys
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import truetune
from tests.helpers import oracle
from tests.helpers.tiny import make_model, make_tokenizer, pair_rows, save_model, sft_rows, step_lines
from truetune.objectives import Loss
from truetune.objectives.custom import CustomLoss
from truetune.objectives.likelihood import SFT

PLAIN = {"precision": "fp32", "optim": "sgd", "max_grad_norm": 0}
EXAMPLES = Path(__file__).parents[3] / "examples"


def token_rows(count, seed=0):
    """Rows that share a beginning, with a weight of either sign for each token."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        ids = [5, 6, 7, *(rng.randrange(3, 384) for _ in range(rng.randint(3, 20)))]
        labels = [token if at > 3 else -100 for at, token in enumerate(ids)]
        rows.append({"input_ids": ids, "labels": labels, "advantage": [rng.gauss(0, 1) for _ in ids]})
    return rows


def weighted(log_probs, inputs):
    return -(log_probs * inputs["advantage"]).sum()


def own_log_probs(model, row):
    ids = torch.tensor(row["input_ids"])
    each = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return each[torch.tensor(row["labels"][1:]) != -100]


def weighted_mean(model, rows):
    total = sum(-(own_log_probs(model, row) * torch.tensor(row["advantage"][4:])).sum() for row in rows)
    return total / sum(len(row["input_ids"]) - 4 for row in rows)


def assert_moved_by_gradient(trained, model, loss, metrics):
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    for before, after in zip(model.parameters(), trained.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    "layout",
    [{}, {"micro_batch_tokens": 20}, {"packing": False}, {"fast_paths": False}, {"fixed_shapes": True}],
    ids=str,
)
def test_a_loss_with_a_weight_for_each_token_over_two_calls(tiny_llama, layout):
    trainer, model, rows = truetune.Trainer(model=tiny_llama, **PLAIN, **layout), oracle.load(tiny_llama), token_rows(7)
    first = trainer.forward_backward(rows[:2], loss=weighted)
    assert first["loss"] == pytest.approx(weighted_mean(model, rows[:2]).item(), abs=1e-5)
    trainer.forward_backward(rows[2:], loss=weighted)
    metrics = trainer.optim_step(learning_rate=1.0)
    assert_moved_by_gradient(trainer.model, model, weighted_mean(model, rows), metrics)


def test_a_loss_sees_whole_examples_by_their_row(tiny_llama):
    def squared_sums(log_probs, inputs):
        sums = log_probs.new_zeros(5).index_add(0, inputs["example"], log_probs)
        return (torch.arange(1, 6) * sums.square()).sum() / 1000

    trainer, rows = truetune.Trainer(model=tiny_llama, micro_batch_tokens=30, **PLAIN), token_rows(5)
    trainer.forward_backward(rows, loss=squared_sums)
    metrics, model = trainer.optim_step(1.0), oracle.load(tiny_llama)
    loss = sum(at * own_log_probs(model, row).sum().square() for at, row in enumerate(rows, 1)) / 1000
    assert_moved_by_gradient(trainer.model, model, loss / metrics["trained_tokens"], metrics)


def test_log_probs_come_in_the_rows_order_and_a_dropped_row_is_said(tiny_llama, capsys):
    rows, model = token_rows(4), oracle.load(tiny_llama)
    rows.insert(1, {"input_ids": [4, 5], "labels": [-100, -100]})
    found = truetune.Trainer(model=tiny_llama, **PLAIN).log_probs(rows)
    torch.testing.assert_close(found, [own_log_probs(model, row) for row in rows], rtol=1e-4, atol=1e-5)
    assert "In 1 row of this call, nothing is trained" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "more"),
    [
        (sft_rows(8), {"lora_r": 4, "lora_dropout": 0.1}),
        (pair_rows(8), {}),
        (pair_rows(8), {"lora_r": 4, "beta": 0.5}),
        ([row | {"label": at % 2 > 0} for at, row in enumerate(sft_rows(4))] * 2, {"lora_r": 4}),
    ],
    ids=["sft", "dpo", "dpo-lora", "kto"],
)
def test_a_loop_of_ones_own_equals_train(tiny_llama, tmp_path, rows, more):
    settings = {"model": tiny_llama, "precision": "fp32", "learning_rate": 0.01} | more
    loop = {"batch_size": 8, "max_steps": 3, "shuffle": False, "lr_scheduler_type": "constant"}
    expected = step_lines(truetune.train(**settings, **loop, data=rows, output_dir=tmp_path).output_dir)
    trainer = truetune.Trainer(**settings)
    for line in expected:
        trainer.forward_backward(rows)
        found = trainer.optim_step()
        assert found == pytest.approx({name: line[name] for name in found}, rel=1e-4, abs=1e-5)


def test_saving_does_not_end_training_and_the_model_is_an_ordinary_one(tiny_llama, tmp_path):
    trainer, (row,) = truetune.Trainer(model=tiny_llama, precision="fp32", lora_r=4), token_rows(1)
    seen = []
    for name in ("first", "second"):
        trainer.forward_backward(sft_rows(4))
        trainer.optim_step(0.01)
        trainer.save(tmp_path / name)
        seen += trainer.log_probs([row])
        for model in (trainer.model, AutoPeftModelForCausalLM.from_pretrained(tmp_path / name)):
            torch.testing.assert_close(own_log_probs(model, row), seen[-1], rtol=1e-4, atol=1e-4)
    assert (seen[0] - seen[1]).abs().max() > 0.01


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.optim_step(), "Call forward_backward first"),
        (lambda t: t.forward_backward([*sft_rows(1), {"what": 1}]), "Row 2"),
        (lambda t: t.forward_backward([*sft_rows(1), *pair_rows(1)]), "Row 2 holds preference pairs"),
        (lambda t: t.forward_backward(sft_rows(2), loss=weighted), "asks for 'advantage'"),
        (lambda t: t.forward_backward(sft_rows(2), loss=lambda log_probs, _: -log_probs), "one number"),
        (lambda t: t.forward_backward(sft_rows(2), loss=lambda log_probs, _: log_probs.detach().sum()), "not depend"),
    ],
)
def test_a_mistake_is_named(tiny_llama, call, message):
    with pytest.raises(truetune.InputError, match=message):
        call(truetune.Trainer(model=tiny_llama, **PLAIN))


def test_unequal_weights_cannot_pass_for_equal_ones(tiny_llama):
    class Weighted(SFT):
        def loss(self, log_probs, inputs):
            return Loss(weighted(log_probs, inputs))

    with pytest.raises(RuntimeError, match="weighs its tokens unequally"):
        truetune.Trainer(model=tiny_llama, **PLAIN).forward_backward(token_rows(2), loss=Weighted())


def test_train_takes_a_loss_and_resumes_with_that_loss_alone(tiny_llama, tmp_path):
    rows, model = token_rows(5), oracle.load(tiny_llama)
    settings = {"model": tiny_llama, "data": rows, "output_dir": tmp_path} | oracle.ONE_SGD_STEP
    truetune.train(**settings, loss=weighted)
    oracle.assert_step_matches(tmp_path, tiny_llama, weighted_mean(model, rows), model)
    assert truetune.train(**settings, loss=weighted).steps == 1
    with pytest.raises(truetune.InputError, match="the loss was weighted"):
        truetune.train(**settings)


def test_a_callback_gets_every_line_and_ends_the_run(tiny_llama, tmp_path):
    lines = []
    settings = {"model": tiny_llama, "data": sft_rows(8), "eval_data": sft_rows(2, 1), "batch_size": 1}
    result = truetune.train(
        **settings, output_dir=tmp_path, callbacks=[lambda line: line["step"] == 3, lines.append, len]
    )
    assert result.steps == 3 and result.eval["step"] == 3 and lines == result.metrics
    assert oracle.load(tmp_path)


def test_a_loaded_model_trains_from_the_weights_that_it_has(tmp_path):
    folder = save_model(tmp_path / "base")
    model, rows = oracle.load(folder), token_rows(3)
    model.model.norm.weight.data *= 1.5
    start = copy.deepcopy(model)
    settings = {"tokenizer": AutoTokenizer.from_pretrained(folder), "data": rows} | oracle.ONE_SGD_STEP
    truetune.train(
        model=copy.deepcopy(model), **settings | {"learning_rate": 0}, lora_r=2, output_dir=tmp_path / "lora"
    )
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "lora")  # its base must be the changed model
    torch.testing.assert_close(own_log_probs(adapted, rows[0]), own_log_probs(start, rows[0]))
    (line,) = step_lines(truetune.train(model=model, **settings, loss=weighted, output_dir=tmp_path / "run").output_dir)
    assert_moved_by_gradient(model, start, weighted_mean(start, rows), line)


def test_a_loaded_model_is_copied_only_if_no_folder_holds_it(tiny_llama):
    assert truetune.Trainer(model=oracle.load(tiny_llama), **PLAIN).config.model.name == tiny_llama
    model = make_model(seed=3)
    assert truetune.Trainer(model=model, tokenizer=make_tokenizer(), **PLAIN).model is model
    with pytest.raises(truetune.InputError, match="Pass tokenizer="):
        truetune.Trainer(model=model)


@pytest.mark.parametrize("name", ["own_loop.py", "new_loss.py"])
def test_the_examples_are_short_and_learn(name, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, tiny_llama, str(tmp_path)])
    runpy.run_path(str(EXAMPLES / name))
    assert len((EXAMPLES / name).read_text().splitlines()) < 30
    adapter = AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert all(weight.any() for name, weight in adapter.named_parameters() if "lora_B" in name)


def test_a_step_that_is_computed_again_keeps_each_calls_own_loss(tiny_llama):
    trainer, model, rows = truetune.Trainer(model=tiny_llama, **PLAIN), oracle.load(tiny_llama), token_rows(4)
    for sign in (1, -1):
        trainer.forward_backward(rows[:3] if sign > 0 else rows[3:], loss=lambda *given: sign * weighted(*given))  # noqa: B023
    with pytest.raises(ZeroDivisionError):  # its gradients cannot be told from the earlier calls'
        trainer.forward_backward(rows, loss=lambda *_: 1 / 0)
    rows[3]["advantage"] = [-value for value in rows[3]["advantage"]]
    assert_moved_by_gradient(trainer.model, model, weighted_mean(model, rows), trainer.optim_step(1.0))


def test_example_is_the_row_even_after_a_dropped_one(tiny_llama, tmp_path):
    rows, seen = token_rows(3), set()
    rows[1]["labels"] = [-100] * len(rows[1]["labels"])
    truetune.train(
        model=tiny_llama,
        data=rows,
        output_dir=tmp_path,
        loss=lambda log_probs, inputs: seen.update(inputs["example"].tolist()) or -log_probs.sum(),
    )
    assert seen == {0, 2}


def test_losses_that_differ_in_a_constant_are_different_runs():
    def scaled(by):
        return CustomLoss(function=lambda log_probs, _: by * log_probs.sum()).identity

    assert scaled(1) == scaled(1) != scaled(5) and scaled(torch.ones(2)) != scaled(torch.zeros(2))


def test_the_callers_random_numbers_are_left_alone(tiny_llama):
    before = torch.manual_seed(7).get_state()
    truetune.Trainer(model=tiny_llama, lora_r=2).forward_backward(sft_rows(2))
    assert torch.equal(torch.get_rng_state(), before)


def test_the_same_call_with_a_loaded_model_resumes_and_a_peft_model_trains_its_adapter(tiny_llama, tmp_path):
    settings = {"model": oracle.load(tiny_llama), "data": sft_rows(4), "lora_r": 2, "output_dir": tmp_path / "run"}
    assert truetune.train(**settings).metrics == truetune.train(**settings).metrics
    with pytest.raises(truetune.InputError, match="has an adapter inside it"):
        truetune.train(**settings | {"output_dir": tmp_path / "other"})
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run", is_trainable=True)
    assert truetune.Trainer(model=adapted).config.adapter.lora_r == 2


def test_example_is_the_row_in_a_stream_too(tiny_llama, tmp_path):
    rows, seen = [{"input_ids": [5, 6], "own": [at, at]} for at in range(12)], []
    rows[1]["labels"] = [-100, -100]

    def loss(log_probs, inputs):
        seen.extend(zip(inputs["example"].tolist(), inputs["own"].tolist(), strict=True))
        return -log_probs.sum()

    stream = {"streaming": True, "stream_buffer": 5, "batch_size": 4, "max_steps": 3}
    truetune.train(model=tiny_llama, data=rows, loss=loss, output_dir=tmp_path, **stream | PLAIN)
    assert {*seen} == {(at, at) for at in range(12) if at != 1}


def test_a_sweep_over_a_dict_that_the_loss_reads_makes_two_runs(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, losses = {}, []
    for config["by"] in (1, 10):
        loss = lambda log_probs, _: -(log_probs * config["by"]).sum()  # noqa: E731
        losses.append(truetune.train(model=tiny_llama, data=token_rows(2), loss=loss, max_steps=1, **PLAIN).loss)
    assert losses[1] == pytest.approx(10 * losses[0])
