import pytest
import yaml

from tests.helpers.tiny import write_jsonl
from tests.unit.config.dialects.checks import assert_has, texts
from truetune import InputError
from truetune.config import Source

V1 = {"model": "m", "train_dataset": "o/chats", "model_class": "llm"}


def test_its_defaults_hold(read):
    found = read(V1 | {"kernel_config": {"name": "auto"}, "quant_config": None, "max_new_tokens": 9})
    assert_has(found, learning_rate=1e-4, lr_scheduler_type="constant", warmup_steps=0, weight_decay=0.01)
    assert_has(found, num_train_epochs=3, per_device_train_batch_size=1, lora_r=None, max_completion_length=None)
    assert found.data == (Source("o/chats"),) and "LLaMA-Factory v1" in read.said[0]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {"peft_config": {"name": "lora", "r": 4, "target_modules": "all"}, "quant_config": {"quantization_bit": 4}},
            {"lora_r": 4, "lora_alpha": 16, "lora_dropout": 0.05, "lora_target_modules": (), "load_in_4bit": True},
        ),
        ({"peft_config": {"name": "freeze", "freeze_extra_modules": None}}, {"trainable_layers": 2, "lora_r": None}),
        ({"dist_config": {"name": "fsdp2", "cp_size": 2}}, {"fsdp": True, "context_parallel_size": 2}),
        ({"dist_config": {"name": "deepspeed", "config_file": "z.json"}}, {"fsdp": False, "deepspeed": "z.json"}),
        ({"micro_batch_size": 2, "global_batch_size": 8}, {"batch_size": 8, "per_device_train_batch_size": None}),
        (
            {"micro_batch_size": 2, "batching_strategy": "dynamic_padding_free", "cutoff_len": 64},
            {"batch_tokens": 128, "batch_tokens_per_device": True},
        ),
        (
            {"global_batch_size": 8, "batching_strategy": "dynamic_batching", "cutoff_len": 64},
            {"batch_tokens": 512, "batch_tokens_per_device": False},
        ),
        ({"bf16": False, "resume_from_checkpoint": "auto"}, {"precision": "fp32"}),
    ],
)
def test_a_key_keeps_its_meaning(read, config, expected):
    assert_has(read(V1 | config), **expected)


def test_a_list_of_data_sets(read, tiny_llama, tmp_path):
    write_jsonl("a.jsonl", [{"instruction": "cat", "input": text, "output": "dog"} for text in ("red", "", "a")])
    listed = {"mine": {"path": "a.jsonl", "source": "local", "converter": "alpaca", "size": 2}}
    (tmp_path / "sets.yaml").write_text(yaml.safe_dump(listed))
    found = read(V1 | {"model": tiny_llama, "train_dataset": "sets.yaml", "cutoff_len": 64})
    assert [text.partition("<|im_end|>")[0] for text, _ in texts(found)] == [
        f"<|im_start|>user\n{prompt}" for prompt in ("catred", "cat")
    ]
    (tmp_path / "sets.yaml").write_text(yaml.safe_dump({"odd": {"path": "o/d", "converter": "own", "weight": 2}}))
    with pytest.raises(InputError, match=r"(?s)3 problems.*optim_config.*odd.converter.*odd.weight"):
        read(V1 | {"train_dataset": "sets.yaml", "optim_config": {"name": "other"}})
