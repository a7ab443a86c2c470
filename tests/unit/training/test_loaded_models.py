"""A model that is passed as an object is the model that trains, whatever was done to it before."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import truetune
from tests.helpers import oracle
from tests.helpers.tiny import save_model, sft_rows, step_lines

ROWS, PLAIN = sft_rows(3), {"precision": "fp32", "fast_paths": False}


def lora(**more):
    return LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **more)


def changed(folder):
    model = oracle.load(folder)
    model.model.layers[0].mlp.down_proj.weight.data *= 30
    return get_peft_model(model, lora())


def second_adapter(folder):
    model = get_peft_model(oracle.load(folder), lora())
    model.add_adapter("second", lora(lora_alpha=32))
    model.set_adapter("second")
    return model


def quantised(folder):
    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="fp4")
    return get_peft_model(AutoModelForCausalLM.from_pretrained(folder, quantization_config=bits), lora())


def with_whole_modules(folder):
    return get_peft_model(oracle.load(folder), lora(lora_dropout=0.25, modules_to_save=["norm"]))


@pytest.mark.parametrize("make", [changed, second_adapter, quantised, with_whole_modules])
def test_a_peft_model_starts_as_the_model_that_was_passed(tmp_path, make):
    folder = save_model(tmp_path / "base", hidden_size=64)
    model = make(folder).train(make is quantised)  # on some CPUs, bitsandbytes evaluates in bf16
    trainer = truetune.Trainer(model=model, **PLAIN)
    own = torch.stack([oracle.log_prob(model, path) for (path,) in oracle.sequences(folder, ROWS)]).detach()
    torch.testing.assert_close(torch.stack([each.sum() for each in trainer.log_probs(ROWS)]), own, rtol=1e-5, atol=0)
    assert (trainer.model.peft_config["default"].base_model_name_or_path == folder) == (make is not changed)
    assert trainer.config.adapter.lora_dropout == (0.25 if make is with_whole_modules else 0)


def test_a_merged_adapter_is_not_applied_twice(tiny_llama):
    (model := get_peft_model(oracle.load(tiny_llama), lora())).merge_adapter()
    with pytest.raises(truetune.InputError, match="not merged"):
        truetune.Trainer(model=model)


@pytest.mark.parametrize("packing", [True, False])
def test_the_objects_own_checkpointing_changes_no_gradient(tmp_path, packing):
    folder, norms = save_model(tmp_path, "gpt2"), []  # it has dropout
    (model := AutoModelForCausalLM.from_pretrained(folder)).gradient_checkpointing_enable({"use_reentrant": True})
    for given in (model, folder):
        trainer = truetune.Trainer(model=given, packing=packing, **PLAIN)
        trainer.forward_backward(ROWS)
        norms.append(trainer.optim_step(0)["grad_norm"])
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


def test_only_a_run_that_is_there_stands_in_for_the_object(tiny_llama, tmp_path):
    model, rows = oracle.load(tiny_llama), oracle.sequences(tiny_llama, ROWS)
    call = {"model": model, "data": ROWS, "output_dir": tmp_path / "run"} | oracle.ONE_SGD_STEP
    truetune.plan(**call)
    with pytest.raises(truetune.InputError):
        truetune.train(**call | {"data": "mistyped.jsonl"})
    for _ in range(2):
        before = oracle.sft_loss(model, rows).item()
        (line,) = step_lines(truetune.train(**call).output_dir)
        after = oracle.sft_loss(model, rows).item()
        assert line["loss"] == pytest.approx(before, rel=1e-5) and after < before - 0.01
        assert truetune.evaluate(**call)["eval_loss"] == pytest.approx(after, rel=1e-5)
        shutil.rmtree(tmp_path / "run")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": r".*1\.self_attn\.(q|v)_proj"}),
        ("llama", {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]}),
        ("llama", {"target_modules": "all-linear", "exclude_modules": ["layers.0.mlp.down_proj"]}),
        ("mixtral", {"target_modules": "all-linear"}),
    ],
)
def test_a_peft_model_trains_the_layers_that_it_has(tmp_path, family, options):
    model = get_peft_model(oracle.load(save_model(tmp_path, family)), LoraConfig(r=2, **options))
    own = [each for name, each in model.named_parameters() if each.requires_grad and ".gate." not in name]
    assert truetune.Trainer(model=model, **PLAIN).engine.parameter_counts[0] == sum(map(torch.numel, own))


def test_a_model_that_peft_has_merged_trains_whole(tiny_llama):
    merged = get_peft_model(oracle.load(tiny_llama), lora()).merge_and_unload()
    trained, total = truetune.Trainer(model=merged, **PLAIN).engine.parameter_counts
    assert trained == total
