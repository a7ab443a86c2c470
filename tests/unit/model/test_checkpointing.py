"""Keeping fewer activations leaves the update as it is."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import truetune
from tests.helpers.tiny import make_tokenizer, pair_rows, save_model, sft_rows
from truetune.model import checkpointing
from truetune.model.scorer import Scorer

ROWS = sft_rows(4)


def step(model, **settings):
    trainer, calls = truetune.Trainer(model=model, precision="fp32", **settings), []
    for number, block in enumerate(trainer.engine.scorer.base.transformer.h):
        block.ln_1.register_forward_pre_hook(lambda *_, number=number: calls.append(number))
    trainer.forward_backward(ROWS)
    return {name: weight.grad for name, weight in trainer.model.named_parameters() if weight.requires_grad}, calls


@pytest.mark.parametrize("adapter", [{}, {"lora_r": 2, "lora_dropout": 0.2}], ids=str)
def test_some_layers_offloaded_and_tiled_give_the_same_gradients_under_dropout(adapter, tmp_path, monkeypatch):
    model, offloaded = save_model(tmp_path, "gpt2", num_hidden_layers=3), []
    expected, _ = step(model, **adapter)

    def watched(pin_memory):
        return torch.autograd.graph.saved_tensors_hooks(
            lambda x: offloaded.append(x.shape[-1:]) or x.clone(), lambda x: x
        )

    adopt = Scorer.adopt
    monkeypatch.setattr(Scorer, "adopt", lambda *a: adopt(*a) or offloaded.clear())  # the start-up check offloads too
    monkeypatch.setattr(checkpointing, "save_on_cpu", watched)
    found, calls = step(model, **adapter, checkpointed_layers=2, offload_checkpoints=True, mlp_tile_tokens=16)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    assert calls == [0, 1, 2, 1, 0] and offloaded.count((32,)) == 2


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    AutoConfig.for_model("llama", max_position_embeddings=1 << 17, **sizes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def test_the_plan_takes_only_the_savings_that_an_example_needs(llama_8b):
    def savings(tokens):
        data = [{"input_ids": [5] * tokens}]
        plan = truetune.plan(model=llama_8b, data=data, max_length=tokens, lora_r=16, load_in_4bit=True, gpu="23gb")
        assert plan.fits
        return plan.savings

    assert savings(1024) == []
    assert savings(8192)[0].endswith("of 32 layers")
    assert savings(1 << 17) == [
        "activation checkpointing",
        "checkpoints in host memory",
        "the MLP in tiles of 4,096 tokens",
    ]


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(llama_8b, tmp_path, monkeypatch):
    monkeypatch.setattr("truetune.planning.memory.device_bytes", lambda _: 20 << 30)
    with pytest.raises(truetune.InputError, match=r"whatever the data: it needs weights 29\.\d+ GiB, gradients"):
        truetune.train(model=llama_8b, data=ROWS, output_dir=tmp_path / "run")


@pytest.mark.parametrize(("asked", "layers"), [({"checkpointed_layers": 1}, 1), ({"offload_checkpoints": True}, 2)])
def test_checkpointing_that_was_asked_for_is_not_put_down_to_memory(tiny_llama, capsys, asked, layers):
    trainer = truetune.Trainer(model=tiny_llama, **asked)
    assert "To fit in" not in capsys.readouterr().err
    assert len(checkpointing.checkpointed_blocks(trainer.model)) == layers


def test_a_loaded_model_is_tiled_in_its_second_run_too(tiny_llama):
    model, widths = AutoModelForCausalLM.from_pretrained(tiny_llama), []
    model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    for tokens in 16, 8:
        trainer = truetune.Trainer(model=model, tokenizer=make_tokenizer(), precision="fp32", mlp_tile_tokens=tokens)
        widths.clear()
        trainer.forward_backward(ROWS)
        assert max(widths) == tokens


def test_modes_are_set_only_when_they_or_the_checkpointed_blocks_change(tiny_llama, monkeypatch):
    trainer, walks, calls = truetune.Trainer(model=tiny_llama, precision="fp32", objective="simpo"), [], []
    model, scorer = trainer.model, trainer.engine.scorer
    monkeypatch.setattr(model.lm_head, "train", walks.append)
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(0))
    for _ in range(2):
        trainer.forward_backward(pair_rows(1))
    assert len(walks) == 1 and len(calls) == 2
    checkpointing.save_activation_memory(scorer, checkpointing.CheckpointConfig(True))
    trainer.forward_backward(pair_rows(1))
    assert len(calls) == 4
    scorer.train()
    model.eval()
    assert all(module.training for module in scorer.train().base.model.modules())
