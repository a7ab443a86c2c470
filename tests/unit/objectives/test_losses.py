"""Loss and gradients against the model's own forward, and against TRL on the same tokens."""

import math

import pytest
import torch
import torch.nn.functional as F

import truetune
from tests.helpers.oracle import (
    ONE_SGD_STEP,
    assert_step_matches,
    dpo_loss,
    load,
    log_prob,
    pair_terms,
    sequences,
    sft_loss,
)
from tests.helpers.tiny import make_tokenizer, pair_rows, save_model, sft_rows, step_lines

UNEVEN = [*sft_rows(6), {"prompt": "cat", "completion": "a"}, {"prompt": "cat", "completion": "big dog " * 100}]
PAIRS = pair_rows(8)
UNPAIRED = [row | {"label": index % 3 > 0} for index, row in enumerate(sft_rows(8))]
LAYOUTS = [{"micro_batch_tokens": 1}, {"micro_batch_tokens": 90}, {"micro_batch_tokens": 4096}]
LAYOUTS += [{"packing": False, "micro_batch_tokens": 90}, {"fast_paths": False}, {"gradient_checkpointing": True}]


@pytest.fixture(scope="module")
def other_llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_sft_equals_the_models_own_forward(tiny_llama, tmp_path, layout):
    truetune.train(model=tiny_llama, data=UNEVEN, output_dir=tmp_path, **ONE_SGD_STEP, **layout)
    model = load(tiny_llama)
    assert_step_matches(tmp_path, tiny_llama, sft_loss(model, sequences(tiny_llama, UNEVEN)), model)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_dpo_equals_the_models_own_forward(tiny_llama, other_llama, tmp_path, layout):
    truetune.train(model=tiny_llama, ref_model=other_llama, data=PAIRS, output_dir=tmp_path, **ONE_SGD_STEP, **layout)
    model = load(tiny_llama)
    assert_step_matches(tmp_path, tiny_llama, dpo_loss(model, load(other_llama), sequences(tiny_llama, PAIRS)), model)


def test_dpo_keeps_its_starting_model_as_reference_over_epochs(tiny_llama, tmp_path):
    settings = ONE_SGD_STEP | {"max_steps": 5, "batch_size": 4, "learning_rate": 0.05, "max_grad_norm": 0.5}
    truetune.train(model=tiny_llama, data=PAIRS, output_dir=tmp_path, **settings)
    model, reference, rows = load(tiny_llama), load(tiny_llama), sequences(tiny_llama, PAIRS)
    optimizer, expected = torch.optim.SGD(model.parameters(), lr=0.05), []
    for step in range(5):
        loss = dpo_loss(model, reference, rows[step % 2 * 4 :][:4])
        loss.backward()
        expected.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()))
        optimizer.step()
        optimizer.zero_grad()
    assert expected[0][1] > 0.5  # so clipping is at work
    assert step_lines(tmp_path)[0]["loss"] == pytest.approx(math.log(2))
    found = [(line["loss"], line["grad_norm"]) for line in step_lines(tmp_path)]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


def smoothed_dpo(ours, theirs, lengths):
    margin = 0.3 * ((ours - theirs)[:, 0] - (ours - theirs)[:, 1])
    return (-0.8 * F.logsigmoid(margin) - 0.2 * F.logsigmoid(-margin)).mean()


def simpo(ours, theirs, lengths):
    return -F.logsigmoid(2 * ours[:, 0] / lengths[:, 0] - 2 * ours[:, 1] / lengths[:, 1] - 0.7).mean()


def orpo(ours, theirs, lengths):
    probability = (ours / lengths).exp()
    odds = probability / (1 - probability)
    return -ours[:, 0].sum() / lengths[:, 0].sum() - 0.1 * F.logsigmoid((odds[:, 0] / odds[:, 1]).log()).mean()


@pytest.mark.parametrize(
    ("formula", "settings"),
    [
        (smoothed_dpo, {"beta": 0.3, "label_smoothing": 0.2}),
        (simpo, {"objective": "simpo", "simpo_gamma": 0.7}),
        (orpo, {"objective": "orpo"}),
    ],
)
def test_pair_losses_equal_their_papers(tiny_llama, other_llama, tmp_path, formula, settings):
    settings = settings | ONE_SGD_STEP | ({} if "objective" in settings else {"ref_model": other_llama})
    truetune.train(model=tiny_llama, data=PAIRS, output_dir=tmp_path, micro_batch_tokens=70, **settings)
    model = load(tiny_llama)
    loss = formula(*pair_terms(model, load(other_llama), sequences(tiny_llama, PAIRS)))
    assert_step_matches(tmp_path, tiny_llama, loss, model)


@pytest.mark.parametrize("micro_batch_tokens", [1, 4096])
def test_kto_equals_its_paper(tiny_llama, tmp_path, micro_batch_tokens):
    # A flatter model finds any answer likelier than a sharp one does, so the baseline is above zero.
    sharp = save_model(tmp_path / "sharp", initializer_range=0.15)
    settings = {"ref_model": sharp, "undesirable_weight": 1.5, "micro_batch_tokens": micro_batch_tokens}
    truetune.train(model=tiny_llama, data=UNPAIRED, output_dir=tmp_path / "run", **ONE_SGD_STEP, **settings)
    model, reference = load(tiny_llama), load(sharp)
    paths = [row[0] for row in sequences(tiny_llama, UNPAIRED)]

    def ratio(path):
        return log_prob(model, path) - log_prob(reference, path).detach()

    def crossed(asked, answered):
        cut, start = asked["trained"].index(1), answered["trained"].index(1)
        return {key: asked[key][:cut] + answered[key][start:] for key in asked}

    baseline = torch.stack([ratio(crossed(path, paths[at - 4])) for at, path in enumerate(paths)]).mean().detach()
    assert baseline > 0
    losses = [
        1 - torch.sigmoid(0.1 * (ratio(path) - baseline))
        if row["label"]
        else 1.5 * (1 - torch.sigmoid(0.1 * (baseline - ratio(path))))
        for row, path in zip(UNPAIRED, paths, strict=True)
    ]
    assert_step_matches(tmp_path / "run", tiny_llama, torch.stack(losses).mean(), model)


def trl_loss(trainer_class, config_class, model, rows, folder, reference=None, **options):
    from datasets import Dataset

    config = config_class(output_dir=folder, use_cpu=True, bf16=False, per_device_train_batch_size=len(rows), **options)
    parts = {"ref_model": reference} if reference else {}
    dataset, tokenizer = Dataset.from_list(rows), make_tokenizer()
    trainer = trainer_class(model=model, args=config, train_dataset=dataset, processing_class=tokenizer, **parts)
    return trainer, lambda features: trainer.compute_loss(trainer.model.train(), trainer.data_collator(features))


def test_sft_equals_trl_on_the_same_tokens(tiny_llama, tmp_path):
    from trl import SFTConfig, SFTTrainer

    truetune.train(model=tiny_llama, data=UNEVEN, output_dir=tmp_path / "run", micro_batch_tokens=90, **ONE_SGD_STEP)
    paths = [row[0] for row in sequences(tiny_llama, UNEVEN)]
    rows = [{"input_ids": path["input_ids"], "completion_mask": path["trained"]} for path in paths]
    model = load(tiny_llama)
    trainer, loss_of = trl_loss(SFTTrainer, SFTConfig, model, rows, tmp_path / "trl", completion_only_loss=True)
    assert_step_matches(tmp_path / "run", tiny_llama, loss_of(list(trainer.train_dataset)), model)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"objective": "ipo"}, {"loss_type": ["ipo"]}),
        ({"sft_weight": 0.4}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.4]}),
    ],
)
def test_pair_losses_equal_trl_on_the_same_tokens(tiny_llama, other_llama, tmp_path, ours, theirs):
    from trl import DPOConfig, DPOTrainer

    settings = ONE_SGD_STEP | ours | {"ref_model": other_llama, "micro_batch_tokens": 70}
    truetune.train(model=tiny_llama, data=PAIRS, output_dir=tmp_path / "run", **settings)
    features = []
    for chosen, rejected in sequences(tiny_llama, PAIRS):
        cut = chosen["trained"].index(1)
        answers = [path["input_ids"][cut:][: sum(path["trained"])] for path in (chosen, rejected)]
        features.append({"prompt_ids": chosen["input_ids"][:cut], "chosen_ids": answers[0], "rejected_ids": answers[1]})
    model = load(tiny_llama)
    _, loss_of = trl_loss(DPOTrainer, DPOConfig, model, PAIRS, tmp_path / "trl", load(other_llama), **theirs)
    assert_step_matches(tmp_path / "run", tiny_llama, loss_of(features), model)


@pytest.mark.parametrize("layout", [{"batch_size": 3, "micro_batch_tokens": 1}, {"batch_size": 16}], ids=str)
def test_evaluation_has_one_denominator(tiny_llama, layout):
    line = truetune.evaluate(model=tiny_llama, data=UNEVEN, **layout)
    expected = sft_loss(load(tiny_llama), sequences(tiny_llama, UNEVEN)).item()
    assert line["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert line["eval_perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [(UNPAIRED, {"objective": "kto"}), (PAIRS, {"objective": "orpo"}), (PAIRS, {"objective": "dpo", "sft_weight": 1})],
    ids=["kto", "orpo", "sft_weight"],
)
def test_evaluation_does_not_depend_on_the_batch_size(tiny_llama, tmp_path, rows, settings):
    if settings["objective"] != "orpo":  # a sharp reference puts KTO's baseline above zero
        settings = settings | {"ref_model": save_model(tmp_path, initializer_range=0.15)}
    whole, in_threes = (truetune.evaluate(model=tiny_llama, data=rows, batch_size=size, **settings) for size in (8, 3))
    assert whole.get("eval_kl", 1) > 0
    assert in_threes == pytest.approx(whole, rel=1e-5)


def test_a_dpo_run_is_evaluated_against_the_model_it_started_from(tiny_llama, tmp_path):
    truetune.train(model=tiny_llama, data=PAIRS, output_dir=tmp_path, **ONE_SGD_STEP | {"learning_rate": 0.02})
    line = truetune.evaluate(model=tmp_path, data=PAIRS, precision="fp32")
    ours, theirs, _ = pair_terms(load(tmp_path), load(tiny_llama), sequences(tiny_llama, PAIRS))
    rewards = 0.1 * (ours - theirs).detach()
    assert line["eval_reward_chosen"] == pytest.approx(rewards[:, 0].mean().item(), abs=1e-5)
    assert line["eval_reward_margin"] == pytest.approx((rewards[:, 0] - rewards[:, 1]).mean().item(), abs=1e-5)
    assert line["eval_accuracy"] == (rewards[:, 0] > rewards[:, 1]).float().mean().item() > 0.5


def test_dropout_masks_do_not_depend_on_the_micro_batch(tiny_gpt2, tmp_path):
    lines = []
    for tokens in (1, 4096):
        settings = ONE_SGD_STEP | {"micro_batch_tokens": tokens, "output_dir": tmp_path / str(tokens)}
        lines += truetune.train(model=tiny_gpt2, data=UNEVEN, **settings).metrics
    assert lines[0]["grad_norm"] == pytest.approx(lines[1]["grad_norm"], rel=1e-4)
    assert lines[0]["loss"] == pytest.approx(lines[1]["loss"], rel=1e-5)
    without_dropout = sft_loss(load(tiny_gpt2), sequences(tiny_gpt2, UNEVEN)).item()
    assert lines[0]["loss"] != pytest.approx(without_dropout, rel=1e-4)


def test_a_reference_with_another_vocabulary_is_refused(tiny_llama, tmp_path):
    stranger = save_model(tmp_path / "stranger")
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(stranger)
    with pytest.raises(truetune.InputError, match="another vocabulary"):
        truetune.train(model=tiny_llama, ref_model=stranger, data=PAIRS, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
