import pytest
from transformers import AutoTokenizer

import truetune
from tests.helpers.tiny import sft_rows, write_jsonl
from tests.unit.config.dialects.checks import assert_has, texts
from truetune import InputError
from truetune.cli.main import main
from truetune.config import Source, defaults
from truetune.settings import build_settings

CHATS = {"base_model": "m", "datasets": [{"path": "o/chats", "type": "chat_template"}], "learning_rate": 2e-4}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8}


def test_axolotls_defaults_hold(read):
    found = read(CHATS | {"lora_r": 8, "flash_attention": True, "wandb_project": None, "eval_steps": 5})
    assert_has(found, objective="sft", max_length=512, too_long="drop", lr_scheduler_type="cosine", warmup_steps=0.03)
    assert_has(found, per_device_train_batch_size=1, num_train_epochs=1, lora_r=None, eval_steps=None, report_to=())
    assert "Axolotl" in read.said[0] and read.said[1].endswith("flash_attention, lora_r, eval_steps.")


def test_a_qlora_config(read):
    more = {"adapter": "qlora", "lora_target_linear": True, "lora_target_modules": ["lm_head"], "hub_model_id": "me/x"}
    more |= {"num_epochs": 2, "val_set_size": 0.05, "evals_per_epoch": 4, "saves_per_epoch": 1, "bf16": "auto"}
    more |= {"fsdp_config": {"fsdp_offload_params": True}, "wandb_project": "p", "optimizer": "adamw_torch_8bit"}
    found = read(CHATS | LORA | more)
    assert_has(
        found, load_in_4bit=True, lora_target_modules=("all-linear", "lm_head"), push_to_hub=True, precision=None
    )
    assert_has(found, eval_fraction=0.05, eval_steps=1 / 8, save_steps=1 / 2, eval_on_start=True, optim="adamw_8bit")
    assert_has(found, fsdp=True, fsdp_cpu_offload=True, report_to=("wandb",))


def test_packing_makes_a_step_of_tokens(read):
    packed = CHATS | {"sample_packing": True, "micro_batch_size": 2, "gradient_accumulation_steps": 4}
    assert_has(read(packed), batch_tokens=8 * 512, per_device_train_batch_size=None, batch_size=None)
    assert read(packed, max_length=64, micro_batch_size=1).batch_tokens == 4 * 64
    assert defaults.for_objective(read(packed).to_config(), "sft", data_ranks=2).training.batch_tokens == 2 * 8 * 512
    assert_has(read(packed, batch_size=3), batch_tokens=None, batch_size=3)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"rl": "dpo", "rl_beta": 0.3}, {"objective": "dpo", "beta": 0.3}),
        ({"rl": "orpo", "orpo_alpha": 0.2}, {"objective": "orpo", "beta": 0.2}),
        ({"rl": "simpo"}, {"objective": "simpo", "beta": 0.1, "sft_weight": 1}),
        ({"batch_size": 8, "micro_batch_size": 2}, {"per_device_train_batch_size": 8, "batch_size": None}),
        ({"bf16": False}, {"precision": "fp32"}),
        ({"default_system_message": "Be brief."}, {"system_prompt": None}),
        ({"default_system_message": "Be brief.", "chat_template": "chatml"}, {"system_prompt": "Be brief."}),
        ({"dataset_exact_deduplication": True, "min_sample_len": 9}, {"deduplicate": True, "min_length": 9}),
        ({"dataset_exact_deduplication": True, "streaming": True, "min_sample_len": 0}, {"deduplicate": False}),
        ({"use_dft": True, "eaft_alpha": 2}, {"loss_type": "dft", "eaft_alpha": 1}),
        ({"use_eaft": True, "eaft_alpha": 2, "eaft_k": 20}, {"loss_type": "eaft", "eaft_alpha": 2}),
        (
            {"datasets": [{"path": "a", "drop_system_message": True}]},
            {"data": (Source("a", columns={"label": ""}, drop_system_message=True),)},
        ),
        ({"train_on_inputs": True, "chat_template": "chatml"}, {"train_on": "all", "chat_template": "chatml"}),
        ({"wandb_project": "p", "wandb_mode": "offline"}, {"report_to": ()}),
        (
            {"datasets": [{"path": "json", "data_files": ["a.json"], "type": "completion", "field": "body"}]},
            {"objective": "pretrain", "data": (Source("a.json", columns={"text": "body"}),)},
        ),
    ],
)
def test_a_key_keeps_axolotls_meaning(read, config, expected):
    assert_has(read(CHATS | config), **expected)


def test_what_would_change_the_result_is_refused_together(read):
    config = {"lisa_n_layers": 4, "gptq": False, "plugins": ["my.Plugin"], "optimizer": "lion_8bit"}
    config |= {"datasets": [{"path": "a", "type": "my.strategy", "train_on_eos": "none"}]}
    with pytest.raises(InputError, match="5 problems") as caught:
        read(CHATS | config)
    assert all(key in str(caught.value) for key in ("lisa", "my.Plugin", "lion", "my.strategy", "train_on_eos"))
    assert read(CHATS | {"optimizer": "lion_8bit"}, optim="sgd").optim == "sgd"


def test_alpaca_rows_get_alpacas_prompts(read, tiny_llama):
    write_jsonl("a.jsonl", [{"instruction": "cat", "input": text, "output": "dog"} for text in ("red", "")])
    config = {"base_model": tiny_llama, "datasets": [{"path": "a.jsonl", "type": "alpaca"}]}
    (first, trained), (second, _) = texts(read(config | {"special_tokens": {"eos_token": "<|im_start|>"}}))
    assert first.startswith("Below is an instruction that describes a task, paired") and "paired" not in second
    assert first.endswith("request.\n\n### Instruction:\ncat\n\n### Input:\nred\n\n### Response:\n" + trained)
    assert second.endswith("request.\n\n### Instruction:\ncat\n\n### Response:\n" + trained)
    assert trained == "dog<|im_start|>"


def test_a_format_of_ones_own(read, tiny_llama):
    write_jsonl("a.jsonl", [{"q": "cat", "a": "dog"}])
    kind = {
        "field_instruction": "q",
        "field_output": "a",
        "no_input_format": "[{instruction}]",
        "system_prompt": "Be. ",
    }
    ((text, _),) = texts(read({"base_model": tiny_llama, "datasets": [{"path": "a.jsonl", "type": kind}]}))
    assert text.startswith("Be. [cat]dog")


def test_llama_3s_format_on_a_model_without_it(read, tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    chat = [{"role": "user", "content": " cat "}, {"role": "assistant", "content": "dog"}]
    template = read(CHATS | {"chat_template": "llama3"}).chat_template
    assert tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False) == (
        tokenizer.bos_token or ""
    ) + (
        "<|start_header_id|>user<|end_header_id|>\n\ncat<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\ndog<|eot_id|>"
    )


def test_a_turn_that_a_format_cannot_print_is_not_lost_in_silence(read, tiny_llama):
    chat = [{"role": role, "content": "cat"} for role in ("system", "user", "assistant")]
    write_jsonl("a.jsonl", [{"messages": chat}, {"messages": chat[1:]}])
    found = read({"base_model": tiny_llama, "datasets": [{"path": "a.jsonl"}], "chat_template": "gemma"})
    ((text, _),) = texts(found)
    assert text.startswith("<start_of_turn>user\ncat<end_of_turn>\n<start_of_turn>model\ncat<end_of_turn>")
    assert "system" in next(truetune.inspect(found).records())["dropped"]


def test_the_config_and_its_conversion_are_one_run(read, tiny_llama, tmp_path, capsys):
    roles = {"prompt": "human", "completion": "gpt"}
    rows = [{"talk": [{"from": roles[key], "value": text} for key, text in row.items()]} for row in sft_rows(4)]
    write_jsonl("a.jsonl", rows)
    entry = {"path": "a.jsonl", "type": "chat_template", "field_messages": "talk"}
    pattern = r"model.layers.[0].self_attn.(q|v)_proj"
    found = read(CHATS | LORA | {"base_model": tiny_llama, "datasets": [entry], "lora_target_modules": pattern})
    assert main(["convert", "--config", "config.yaml"]) == 0
    (tmp_path / "ours.yaml").write_text(capsys.readouterr().out)
    assert build_settings("ours.yaml") == found and capsys.readouterr().err == ""
    assert truetune.train("config.yaml").steps == 4
    adapter = (tmp_path / "model-out/adapter_config.json").read_text()
    assert "0.self_attn.q_proj" in adapter and "1.self_attn" not in adapter


def test_conflicts_are_told_with_the_other_problems(read):
    with pytest.raises(InputError, match=r"(?s)2 problems.*lisa_n_layers.*streaming and eval_fraction"):
        read(CHATS | {"streaming": True, "val_set_size": 0.1, "lisa_n_layers": 2})
    with pytest.raises(InputError, match=r"(?s)2 problems.*streaming and eval_fraction.*seed must be"):
        read(CHATS | {"streaming": True, "val_set_size": 0.1, "seed": 2**32})


def test_unfrozen_parameters_keep_their_meaning(read):
    found = read(CHATS | {"unfrozen_parameters": ["^lm_head.weight$", "model.layers.[0-1]{1,2}.+proj"]})
    assert found.trainable_parameters == (r"^lm_head\.weight$", r"^model\.layers\.[0-1]{1,2}.+proj")
    for more in ({"unfrozen_parameters": ["^lm_head.weight$[:9]"]}, LORA | {"unfrozen_parameters": ["lm_head"]}):
        with pytest.raises(InputError, match="unfrozen_parameters"):
            read(CHATS | more)


def test_loraplus_is_refused_only_on_an_embedding(read):
    assert read(CHATS | LORA | {"loraplus_lr_ratio": 16}).loraplus_lr_ratio == 16
    with pytest.raises(InputError, match="separate learning rate"):
        read(CHATS | LORA | {"loraplus_lr_ratio": 16, "lora_target_modules": ["embed_tokens"]})


def test_the_report_has_the_translation_and_a_number_of_rows_is_held_out(read, tiny_llama, tmp_path):
    files = [str(write_jsonl(tmp_path / f"{count}.jsonl", sft_rows(count, count))) for count in (1, 5, 9)]
    config = {"base_model": str(tiny_llama), "datasets": [{"path": file} for file in files], "flash_attention": True}
    found = read(config | {"val_set_size": 7, "output_dir": "out", "micro_batch_size": 1})
    assert truetune.plan(found).steps == 15 - 7
    with pytest.raises(InputError, match=r"asks for 15 examples.* 12 can be held out"):
        truetune.plan(found, eval_fraction=15)
    assert main(["train", "config.yaml", "--max_steps", "1"]) == 0
    report = (tmp_path / "out/report.html").read_text()
    assert "Read as a config of Axolotl" in report and "flash_attention" in report


def test_a_key_with_no_value_is_as_good_as_absent(read):
    blank = dict.fromkeys(("lr_scheduler", "sequence_len", "micro_batch_size", "load_in_4bit", "dpo_beta", "newer_key"))
    found = read(CHATS | LORA | blank | {"adapter": "qlora", "sample_packing": True})
    assert_has(found, lr_scheduler_type="cosine", batch_tokens=512, load_in_4bit=True)
    assert read(CHATS | blank | {"rl": "dpo", "rl_beta": 0.3}).beta == 0.3
    with pytest.raises(InputError, match="needs lora_r"):
        read(CHATS | {"adapter": "lora", "lora_r": None})


def test_a_key_that_the_run_does_not_reach_is_named(read):
    read(CHATS | {"rl": "dpo", "sample_packing": True, "lora_target_linear": True, "rl_beta": 0.2})
    assert read.said[1].endswith(": lora_target_linear, sample_packing.")


def test_an_evaluation_set_keeps_the_split_train(read):
    sets = [{"path": "o/held", "split": "train"}, {"path": "json", "data_files": "a.json", "split": "train"}]
    assert [source.split for source in read(CHATS | {"test_datasets": sets}).eval_data] == ["train", None]


def test_other_data_does_not_get_half_of_alpacas_format(read, tiny_llama):
    write_jsonl("mine.jsonl", [{"instruction": "cat", "output": "dog"}])
    found = read({"base_model": tiny_llama, "datasets": [{"path": "o/a", "type": "alpaca"}]}, data="mine.jsonl")
    assert "read by their shape" in read.said[-1]
    assert texts(found)[0][0].startswith("<|im_start|>user\ncat<|im_end|>\n<|im_start|>assistant\ndog")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"datasets": [{"type": "alpaca"}]}, "datasets: an entry has no path"),
        ({"datasets": [{"path": "a", "type": 3}]}, r"datasets cannot be \[{'path': 'a', 'type': 3}\]"),
        ({"deepspeed": {"bf16": {}}}, "save these keys as a JSON file"),
    ],
)
def test_a_value_of_another_shape_is_named(read, config, cause):
    with pytest.raises(InputError, match=cause):
        read(CHATS | config)


def test_a_pattern_of_harmless_keys_hides_none_that_changes_the_result(read):
    with pytest.raises(InputError, match="s2_attention: truetune does not change"):
        read(CHATS | {"s2_attention": True})
    found = read(CHATS | {"sdp_attention": True, "fix_untrained_tokens": True, "noisy_embedding_alpha": 5})
    assert found.neftune_noise_alpha == 5 and read.said[1].endswith("sdp_attention.") and "embeddings" in read.said[2]


def test_qat_becomes_a_scheme_or_is_refused(read):
    assert read(CHATS | {"qat": {"weight_dtype": "int4", "group_size": 32}}).qat == "w4a16"
    assert any("size of a group" in said for said in read.said)
    assert read(CHATS | {"qat": {"weight_dtype": "float8", "activation_dtype": "fp8"}}).qat == "fp8"
    assert read({"model": "m", "qat_scheme": "fp8-fp8"}).qat == "fp8"
    mixed = CHATS | {"qat": {"weight_dtype": "int4", "activation_dtype": "int8"}}
    with pytest.raises(InputError, match="no scheme of int4 weights and int8 activations"):
        read(mixed)
    assert read(mixed, qat="w4a16").qat == "w4a16"
    with pytest.raises(InputError, match="embeddings are never rounded"):
        read(CHATS | {"qat": {"weight_dtype": "int4", "quantize_embedding": True}})
