"""Frozen layers and LoRA+, beside a plain loop and on two ranks."""

import pytest
import torch
from peft import PeftModel
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file

import truetune
from tests.helpers import oracle
from tests.helpers.layout_runs import (
    DDP,
    FSDP,
    PIPELINE,
    TENSOR,
    Runs,
    assert_same_run,
    assert_same_updates,
    saved_weights,
)
from tests.helpers.tiny import make_model, save_model, sft_rows, write_jsonl
from tests.helpers.workers import train_on
from truetune.model.freezing import chosen_weights
from truetune.settings import Settings

pytestmark = pytest.mark.usefixtures("few_general_prompts")

PLAIN = {"batch_size": 4, "max_steps": 3, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "max_grad_norm": 0}
PLAIN |= {"precision": "fp32", "adam_epsilon": 1e-4, "device": "cpu"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("chosen"))


@pytest.fixture
def given(tmp_path):
    model, data = save_model(tmp_path / "model", num_hidden_layers=3), write_jsonl(tmp_path / "d.jsonl", sft_rows(4))
    return PLAIN | {"model": model, "data": data, "output_dir": tmp_path / "run"}


def plain_loop(model, optimizer, given):
    rows = oracle.sequences(given["model"], given["data"])
    for _ in range(3):
        optimizer.zero_grad()
        oracle.sft_loss(model, rows).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("choice", "trained"),
    [
        ({"trainable_layers": 2}, ("layers.1.", "layers.2.")),
        ({"trainable_layers": -1, "trainable_parameters": ["mlp", "embed", "lm_head"]}, ("0.mlp", "embed")),
        ({"trainable_parameters": ["k_proj", "up_proj", r"1\.input_layernorm"]}, ("k_proj", "up_proj", "1.input_")),
    ],
)
def test_chosen_weights_train_as_in_a_plain_loop(given, choice, trained):
    model, start = oracle.load(given["model"]), load_file(f"{given['model']}/model.safetensors")
    weights = [weight for name, weight in model.named_parameters() if any(part in name for part in trained)]
    plain_loop(model, torch.optim.AdamW(weights, lr=1e-3, eps=1e-4, weight_decay=0), given)
    assert truetune.plan(**given | choice).trained_parameters == sum(weight.numel() for weight in weights)
    expected = {name: weight.detach() for name, weight in model.named_parameters()}
    assert_same_updates(saved_weights(truetune.train(**given | choice)), expected, start, 2e-3)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"trainable_parameters": ["mlp", "experts"]}, "experts matches no weight"),
        ({"trainable_parameters": "lm_head"}, "tied to model.embed_tokens"),
        ({"trainable_layers": 2, "spread_trainable_layers": True}, "that divide 3 layers"),
        ({"trainable_parameters": "("}, "not a regular expression"),
        ({"trainable_parameters": ["mlp", ""]}, "empty pattern"),
        ({"trainable_layers": -4}, "has 3 layers"),
        ({"trainable_layers": 1, "lora_r": 4}, "cannot be used together"),
    ],
)
def test_a_choice_that_would_train_something_else_is_refused(given, choice, message):
    with pytest.raises(truetune.InputError, match=message):
        truetune.plan(**given | choice)


def test_tokens_that_a_frozen_table_could_not_learn_are_named(given, tmp_path, capsys):
    untied = given | {"model": save_model(tmp_path / "untied", tie_word_embeddings=False, chat=False)}
    with pytest.raises(truetune.InputError, match=r"Add lm_head\.weight to trainable_parameters"):
        truetune.train(**untied, trainable_parameters="embed_tokens", new_tokens="<x>")
    truetune.train(**untied, trainable_layers=1, chat_template="chatml")
    assert "new to the model, and cannot be learned by a frozen embedding" in capsys.readouterr().err


@pytest.mark.parametrize("dora", [False, True])
def test_loraplus_is_pefts(given, tmp_path, dora):
    adapter = {"lora_r": 4, "use_dora": dora}
    first = truetune.Trainer(model=given["model"], precision="fp32", device="cpu", **adapter).save(tmp_path / "first")
    model = PeftModel.from_pretrained(oracle.load(given["model"]), first, is_trainable=True)
    plain_loop(
        model, create_loraplus_optimizer(model, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=8, eps=1e-4), given
    )
    model.save_pretrained(tmp_path / "last")
    start, expected = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("first", "last"))
    assert_same_updates(saved_weights(truetune.train(**given | adapter, loraplus_lr_ratio=8)), expected, start, 5e-3)


def stop(line):
    assert line["step"] < 2, "stopped"


LAST = {"trainable_layers": 1}
PLUS = {"lora_r": 4, "loraplus_lr_ratio": 4}


@pytest.mark.parametrize(
    ("layout", "more"),
    [
        *((layout, LAST) for layout in (DDP, FSDP, TENSOR, PIPELINE, "zero")),
        *((layout, PLUS) for layout in (FSDP, "zero")),
        *(pytest.param(layout, PLUS, marks=pytest.mark.on_request) for layout in (DDP, TENSOR, PIPELINE)),
    ],
    ids=str,
)
def test_two_ranks_give_the_same_run(runs, layout, more):
    settings = runs.settings("llama", "sft", **more, save_steps=1)
    if layout == "zero":
        pytest.importorskip("deepspeed")
        layout = runs.zero(3)
    else:
        with pytest.raises(AssertionError, match="stopped"):
            truetune.train(**settings, callbacks=[stop])
    assert_same_run(train_on(2, **settings | layout), runs.alone("llama", "sft", **more))


def test_spread_layers_are_the_last_of_each_group():
    model = make_model(num_hidden_layers=6)
    chosen = chosen_weights(model, Settings(trainable_layers=2, spread_trainable_layers=True))
    assert chosen == {weight for at in (2, 5) for weight in model.model.layers[at].parameters()}
