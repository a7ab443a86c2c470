import json
from dataclasses import fields

import pytest

import truetune
from tests.helpers.tiny import write_jsonl
from tests.unit.config.dialects.checks import assert_has, texts
from truetune.config import Source
from truetune.config.code import Code
from truetune.config.dialects.trl import DIALECT

SFT = {"model_name_or_path": "m", "dataset_name": "o/d", "logging_steps": 1}


def test_every_name_of_the_installed_trl_has_a_rule():
    trl = pytest.importorskip("trl")
    classes = (trl.ModelConfig, trl.ScriptArguments, trl.SFTConfig, trl.DPOConfig, trl.GRPOConfig, trl.RewardConfig)
    assert {
        field.name for each in classes for field in fields(each) if field.init and not DIALECT.rule(field.name)
    } == set()


def test_the_defaults_are_those_of_the_installed_trl(read):
    trl = pytest.importorskip("trl")
    theirs = {field.name: field.default for each in (trl.ModelConfig, trl.SFTConfig) for field in fields(each)}
    names = "lora_r lora_alpha lora_dropout learning_rate max_length num_train_epochs per_device_train_batch_size"
    found = read(SFT | {"use_peft": True, "load_in_4bit": True})
    assert_has(found, **{name: theirs[name] for name in (*names.split(), "warmup_steps", "lr_scheduler_type")})
    assert found.bnb_4bit_use_double_quant == theirs["use_bnb_nested_quant"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"lora_r": 8}, {"lora_r": None}),
        ({"loss_type": "ipo"}, {"objective": "ipo", "learning_rate": 1e-6, "train_on": "answers"}),
        ({"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.2]}, {"objective": "dpo", "sft_weight": 0.2}),
        (
            {"eval_strategy": "epoch", "eval_steps": 9},
            {"eval_data": (Source("o/d", split="test"),), "eval_steps": None},
        ),
        ({"save_strategy": "no", "save_steps": 9}, {"save_steps": 0}),
        ({"push_to_hub": True, "output_dir": "out/tuned"}, {"hub_model_id": "tuned"}),
        ({"report_to": ["trackio", "wandb"]}, {"report_to": ("wandb",)}),
        ({"lr_scheduler_kwargs": {"min_lr": 1e-5}}, {"min_lr_ratio": 0.5}),
        ({"datasets": [{"path": "o/e", "name": "en"}]}, {"data": (Source("o/e", config="en"),)}),
    ],
)
def test_a_key_keeps_trls_meaning(read, config, expected):
    assert_has(read(SFT | config), **expected)


def test_grpo_counts_prompts(read):
    config = {"reward_funcs": ["my.rewards.short"], "num_generations": 4, "gradient_accumulation_steps": 2}
    found = read(SFT | config | {"use_vllm": True, "vllm_gpu_memory_utilization": 0.5})
    assert_has(found, objective="grpo", per_device_train_batch_size=4, gradient_accumulation_steps=None)
    assert_has(found, reward_funcs=(Code("my.rewards:short"),), vllm_server_base_url=())


def test_a_chat_is_trained_whole_and_a_completion_alone(read, tiny_llama):
    asked, answer = {"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}
    write_jsonl("a.jsonl", [{"messages": [asked, answer]}, {"prompt": [asked], "completion": [answer]}])
    flags = {"model": tiny_llama, "data": "a.jsonl", "max_length": 64}
    for config, prompts_trained in (
        ({}, [True, False]),
        ({"assistant_only_loss": True}, [False, False]),
        ({"completion_only_loss": False}, [True, True]),
    ):
        assert ["cat" in trained for _, trained in texts(read(SFT | config, **flags))] == prompts_trained


def test_lora_goes_where_peft_puts_it(read, tiny_llama, tmp_path):
    found = read(SFT | {"use_peft": True, "max_steps": 1, "max_length": 64, "output_dir": "out"}, model=tiny_llama)
    truetune.train(found, data=[{"prompt": "cat", "completion": "dog"}])
    assert set(json.loads((tmp_path / "out/adapter_config.json").read_text())["target_modules"]) == {"q_proj", "v_proj"}


def test_null_has_trls_meaning(read):
    assert read(SFT | {"use_peft": True, "lora_target_modules": None}).lora_target_modules == ("peft-default",)
    assert read(SFT | {"max_length": None}).max_length is None and "rows are cut" in read.said[-1]
    with pytest.raises(truetune.InputError, match="max_length: with packing"):
        read(SFT | {"max_length": None, "packing": True})
