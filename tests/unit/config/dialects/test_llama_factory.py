import json

import pytest

from tests.helpers.tiny import write_jsonl
from tests.unit.config.dialects.checks import assert_has, texts
from truetune import InputError
from truetune.settings import build_settings

SFT = {"model_name_or_path": "m", "stage": "sft", "dataset": "talk", "template": "qwen"}
INFO = {
    "talk": {"file_name": "talk.jsonl", "formatting": "sharegpt"},
    "asks": {"file_name": "asks.jsonl"},
    "pairs": {"file_name": "asks.jsonl", "ranking": True, "columns": {"prompt": "q", "chosen": "y", "rejected": "n"}},
    "web": {"hf_hub_url": "o/web", "subset": "en", "split": "big", "columns": {"prompt": "body"}},
    "odd": {"file_name": "talk.jsonl", "formatting": "sharegpt", "tags": {"user_tag": "customer"}},
}


@pytest.fixture(autouse=True)
def dataset_info(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(INFO))


def test_llama_factorys_defaults_hold(read):
    found = read(SFT | {"plot_loss": True, "eval_steps": 5, "val_size": 0.1})
    assert_has(found, lora_r=8, learning_rate=5e-5, num_train_epochs=3, per_device_train_batch_size=8, warmup_steps=0)
    assert_has(found, max_length=2048, precision="fp32", eval_steps=None, eval_fraction=0.1, chat_template=None)
    assert found.data[0].path == "data/talk.jsonl" and "stands in for qwen" in read.said[-1]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"finetuning_type": "full", "lora_rank": 4, "bf16": True}, {"lora_r": None, "precision": "bf16"}),
        ({"lora_target": "q_proj,v_proj"}, {"lora_target_modules": ("q_proj", "v_proj")}),
        ({"quantization_bit": 4, "double_quantization": False}, {"load_in_4bit": True, "bnb_4bit_use_double_quant": 0}),
        ({"stage": "dpo", "pref_loss": "simpo"}, {"objective": "simpo", "beta": 0.1}),
        ({"stage": "dpo", "pref_beta": 0.2, "pref_ftx": 0.5}, {"objective": "dpo", "beta": 0.2, "sft_weight": 0.5}),
        (
            {"pref_beta": 0.2, "mask_history": True, "max_length": 9},
            {"beta": None, "train_on": "last", "max_length": 2048},
        ),
        ({"use_dft_loss": True}, {"loss_type": "dft"}),
        ({"use_eaft_loss": True, "eaft_alpha": 2}, {"loss_type": "eaft", "eaft_alpha": 2}),
        ({"stage": "dpo", "use_eaft_loss": True, "eaft_alpha": 2}, {"loss_type": None, "eaft_alpha": 1}),
        (
            {"finetuning_type": "freeze", "use_llama_pro": True},
            {"trainable_layers": 2, "spread_trainable_layers": True},
        ),
        ({"warmup_steps": 0, "warmup_ratio": 0.1}, {"warmup_steps": 0.1}),
        ({"warmup_steps": 7, "warmup_ratio": 0.1}, {"warmup_steps": 7}),
        ({"val_size": 0.1, "eval_strategy": "steps", "logging_steps": 20}, {"eval_steps": 20}),
    ],
)
def test_a_key_keeps_llama_factorys_meaning(read, config, expected):
    assert_has(read(SFT | config), **expected)


def test_pre_training_on_a_hub_data_set(read):
    found = read(SFT | {"stage": "pt", "dataset": "web"})
    assert_has(found, objective="pretrain", document_attention=False)
    assert_has(found.data[0], path="o/web", config="en", split="big", columns={"text": "body"})


def test_only_declared_columns_are_trained(read, tiny_llama):
    write_jsonl("data/asks.jsonl", [{"q": "cat", "y": "red", "n": "dog", "system": "bird", "input": "bird"}])
    found = read(SFT | {"stage": "dpo", "template": "default"}, model=tiny_llama, dataset="pairs", max_length=64)
    assert [text for text, _ in texts(found)] == [
        f"Human: cat<|im_end|>\nAssistant:{answer}<|im_end|>" for answer in ("red", "dog")
    ]


def test_max_samples_counts_each_data_set_and_an_input_follows_one_line_break(read, tiny_llama):
    write_jsonl(
        "data/asks.jsonl", [{"instruction": "cat", "input": text, "output": "dog"} for text in ("red", "", "a")]
    )
    found = read(
        SFT | {"dataset": "asks, asks", "max_samples": 2, "template": "empty"}, model=tiny_llama, max_length=64
    )
    assert [text.partition("dog")[0] for text, _ in texts(found)] == ["cat\nred", "cat"] * 2


def test_flags_alone_and_a_config_below_the_checkout(read, tmp_path, monkeypatch):
    assert read(SFT) == build_settings(**SFT)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert build_settings(tmp_path / "config.yaml").data[0].path == str(tmp_path / "data/talk.jsonl")


def test_a_remote_dataset_dir(read, tmp_path, monkeypatch):
    files = {("o/info", "dataset_info.json", "dataset"): tmp_path / "data/dataset_info.json"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *names, repo_type: files[*names, repo_type])
    assert read(SFT | {"stage": "pt", "dataset": "web", "dataset_dir": "REMOTE:o/info"}).data[0].path == "o/web"
    with pytest.raises(InputError, match="REMOTE:o/other"):
        read(SFT | {"dataset_dir": "REMOTE:o/other"})


@pytest.mark.parametrize(("stage", "kept"), [(0, None), (3, "zero.json")])
def test_zero_stage_0_needs_no_deepspeed(read, tmp_path, stage, kept):
    (tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
    assert read(SFT | {"deepspeed": "zero.json"}).deepspeed == kept


def test_problems_of_data_sets_come_with_the_others(read):
    with pytest.raises(InputError, match=r"(?s)4 problems.*use_galore.*ppo.*not define lost.*customer"):
        read(SFT | {"dataset": "lost,odd", "use_galore": True, "stage": "ppo"})
    assert read(SFT | {"dataset": "lost"}, data="mine.jsonl").data[0].path == "mine.jsonl"


def test_freeze_keeps_its_defaults(read):
    freeze = SFT | {"finetuning_type": "freeze"}
    assert_has(read(freeze), trainable_layers=2, trainable_parameters=(), lora_r=None)
    found = read(
        freeze | {"freeze_trainable_layers": -3, "freeze_trainable_modules": "mlp", "freeze_extra_modules": "norm"}
    )
    assert_has(found, trainable_layers=-3, trainable_parameters=(r"\.\d+\.mlp", "norm"))
    assert_has(
        read(SFT | {"freeze_trainable_layers": 3, "loraplus_lr_ratio": 8}), trainable_layers=0, loraplus_lr_ratio=8
    )


def test_an_earlier_adapter_keeps_its_own_settings(read, tmp_path):
    (tmp_path / "sft").mkdir()
    saved = {"r": 32, "lora_dropout": 0.1, "base_model_name_or_path": "o/base"}
    (tmp_path / "sft/adapter_config.json").write_text(json.dumps(saved))
    found = read(SFT | {"stage": "dpo", "adapter_name_or_path": "sft", "lora_alpha": 1, "lora_target": "q_proj"})
    assert_has(found, model="sft", lora_r=32, lora_dropout=0.1, lora_alpha=None, lora_target_modules=())
    assert all(words in " ".join(read.said) for words in ("o/base", "the reference model has this adapter"))
    assert read(SFT | {"adapter_name_or_path": "o/on-the-hub"}).lora_r == 8


def test_do_eval_alone_trains_nothing(read):
    evaluates = SFT | {"do_eval": True, "val_size": 0.1}
    assert not read(evaluates).trains and read(evaluates | {"do_train": True}).trains


def test_lists_are_read_as_names_with_commas_are(read):
    assert read(SFT | {"add_tokens": ["<a>", "b c"], "add_special_tokens": "<d>, <e>"}).new_tokens == (
        *("<a>", "b c", "<d>", "<e>"),
    )
    mixed = SFT | {"dataset": "talk,asks", "mix_strategy": "interleave_over"}
    assert [source.weight for source in read(mixed | {"interleave_probs": [0.25, 0.75]}).data] == [0.25, 0.75]
    with pytest.raises(InputError, match="interleave_probs has 3 shares for 2"):
        read(mixed | {"interleave_probs": "0.2,0.3,0.5"})
