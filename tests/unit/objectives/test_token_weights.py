"""DFT beside TRL's loss, and EAFT beside its formula on the model's whole logits."""

import math

import pytest
import torch
from torch.nn.functional import cross_entropy

import truetune
from tests.helpers import oracle
from tests.helpers.notices import said_notices
from tests.helpers.tiny import pair_rows, read_jsonl, save_model, sft_rows
from tests.unit.objectives.test_distill import logits, paths

ROWS = sft_rows(5)


@pytest.fixture(scope="module")
def sure(tmp_path_factory):
    """Its entropy differs from token to token, where that of a model with small weights is always the greatest."""
    return save_model(tmp_path_factory.mktemp("sure"), initializer_range=0.5)


def step(model, folder, **more):
    return truetune.train(
        model=model, data=ROWS, micro_batch_tokens=64, output_dir=folder, **oracle.ONE_SGD_STEP | more
    )


def targets(sequences):
    return torch.cat([ids[:, 1:][trained] for ids, trained in sequences])


def test_dft_is_trls(tiny_llama, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    sequences = [path for row in oracle.sequences(tiny_llama, ROWS) for path in row]
    rows = [{"input_ids": path["input_ids"], "completion_mask": path["trained"]} for path in sequences]
    config = SFTConfig(tmp_path / "trl", loss_type="dft", completion_only_loss=True, use_cpu=True, bf16=False)
    model = oracle.load(tiny_llama)
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows))
    loss = trainer.compute_loss(model, trainer.data_collator([*trainer.train_dataset]))
    oracle.assert_step_matches(step(tiny_llama, tmp_path / "run", loss_type="dft").output_dir, tiny_llama, loss, model)


@pytest.mark.parametrize("alpha", [1, 2.5])
def test_eaft_weighs_each_token_by_its_entropy(sure, tmp_path, alpha):
    model, sequences = oracle.load(sure), paths(sure)
    scored = logits(model, sequences)
    weights = (torch.distributions.Categorical(logits=scored.detach().topk(20).values).entropy() / 3) ** alpha
    assert weights.max() > 2 * weights.min()
    loss = (weights * cross_entropy(scored, targets(sequences), reduction="none")).mean()
    oracle.assert_step_matches(step(sure, tmp_path, loss_type="eaft", eaft_alpha=alpha).output_dir, sure, loss, model)


@pytest.mark.parametrize("loss_type", ["dft", "eaft"])
def test_perplexity_is_not_weighted(sure, loss_type):
    plain = oracle.sft_loss(oracle.load(sure), oracle.sequences(sure, ROWS)).item()
    found = truetune.evaluate(model=sure, data=ROWS, loss_type=loss_type, precision="fp32")
    assert math.log(found["eval_perplexity"]) == pytest.approx(plain, rel=1e-5) and found["eval_loss"] < 0.9 * plain


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eaft_alpha": 2}, "no effect without loss_type eaft"),
        ({"loss_type": "dapo"}, "With sft, loss_type should be 'dft' or 'eaft'"),
        ({"loss_type": "dft", "data": pair_rows(2)}, "this run's objective is dpo"),
        ({"loss_type": "dft", "reward_funcs": "json"}, "With grpo, loss_type"),
    ],
)
def test_another_objectives_loss_is_refused(tiny_llama, settings, message):
    with pytest.raises(truetune.InputError, match=message):
        truetune.plan(**{"model": tiny_llama, "data": ROWS} | settings)


def test_the_best_model_is_not_chosen_by_dfts_loss(tiny_llama, tmp_path):
    settings = {"data": ROWS, "eval_data": ROWS, "max_steps": 6, "eval_steps": 2, "learning_rate": 3e-3}
    best = {"early_stopping_patience": 1, "load_best_model_at_end": True, "precision": "fp32"}
    result = truetune.train(model=tiny_llama, loss_type="dft", output_dir=tmp_path, **settings | best)
    first, *_, last = (line for line in read_jsonl(tmp_path / "metrics.jsonl") if "eval_loss" in line)
    assert last["step"] == 6 and last["eval_loss"] > first["eval_loss"]
    assert result.eval["eval_perplexity"] == last["eval_perplexity"] < first["eval_perplexity"]


def test_a_trainer_says_that_pairs_take_no_such_loss(tiny_llama):
    trainer = truetune.Trainer(model=tiny_llama, loss_type="dft", fast_paths=False)
    with said_notices() as notices:
        trainer.forward_backward(pair_rows(2))
    assert "These have no effect on rows whose objective is dpo: loss_type." in notices
