"""TrainingArguments' names and the scripts' flags in truetune's own settings, and what all dialects share."""

import shlex
from dataclasses import fields

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, TrainingArguments

import truetune
from tests.helpers.flags import settings_from_flags
from tests.helpers.notices import said_notices
from tests.helpers.tiny import read_jsonl, sft_rows, write_jsonl
from tests.unit.config.dialects.checks import assert_has, texts
from truetune import InputError
from truetune.cli.main import main
from truetune.config import Source, build_config
from truetune.config.dialects import DIALECTS
from truetune.config.dialects.spelling import canonical, meant
from truetune.config.paths import with_absolute_paths
from truetune.config.run_config import ALIASES, FIELDS
from truetune.runs.setup import open_run
from truetune.settings import Settings, build_settings, dump_settings


def flags(text):
    return settings_from_flags(shlex.split(text))


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.title)
def test_every_training_argument_has_a_rule(dialect):
    assert [field.name for field in fields(TrainingArguments) if field.init and not dialect.rule(field.name)] == []


def test_every_key_that_is_renamed_becomes_a_setting():
    renamed = {rule for dialect in DIALECTS for rule in dialect.table.values() if isinstance(rule, str)}
    assert renamed - {*FIELDS} == set()


def test_a_scripts_flags():
    with said_notices() as said:
        found = flags(
            "--local-rank=0 --load ckpt --save out --train-data a b --valid-data c --micro-batch-size 4 --num-layers 2 "
            "--num-workers 8 --logging-dir logs --enable-gradient-checkpointing --flash true --lr 1e-4 --min-lr 1e-5 "
            "--no-remove-unused-columns --fsdp 'full_shard offload auto_wrap' --do_train seed=3"
        )
    assert_has(found, model="ckpt", output_dir="out", data=(Source("a"), Source("b")), eval_data=(Source("c"),), seed=3)
    assert_has(found, per_device_train_batch_size=4, num_hidden_layers=2, gradient_checkpointing=True)
    assert_has(found, min_lr_ratio=pytest.approx(0.1), fsdp=True, fsdp_cpu_offload=True, num_train_epochs=1)
    (notice,) = said
    assert notice.endswith(": local_rank, num_workers, logging_dir, flash, remove_unused_columns.")
    assert flags("--dataset_path d --model m --load o --save o") == build_settings(data="d", model="m", output_dir="o")
    assert main(["--local_rank=1", "convert", "--seed", "1"]) == 0


@pytest.mark.parametrize(
    ("values", "objective", "loss_type"),
    [
        ({"loss_type": "sigmoid"}, "dpo", None),
        ({"loss_type": "ipo", "objective": "dpo"}, "ipo", None),
        ({"loss_type": "dr_grpo"}, None, "dr_grpo"),
    ],
)
def test_loss_type_also_takes_dpos_names(values, objective, loss_type):
    found = build_settings(model="m", **values)
    assert (found.objective, found.loss_type) == (objective, loss_type)
    with pytest.raises(InputError, match="both set objective"):
        build_settings(model="m", objective="sft", loss_type="ipo")


def test_sizes_must_agree_with_the_checkpoint(tiny_llama):
    assert truetune.plan(load=tiny_llama, data=sft_rows(4), num_layers=2).steps == 1
    with pytest.raises(InputError, match=r"num_hidden_layers is 3, but .* has 2"):
        truetune.plan(load=tiny_llama, data=sft_rows(4), num_layers=3)


def test_all_problems_come_at_once(read):
    with pytest.raises(InputError) as caught:
        read({"lerning_rate": 1, "batch_size": 0, "label_smoothing_factor": 0.1, "hub_token": "hush"}, sed=1)
    first, *lines = str(caught.value).splitlines()
    assert first == "The settings have 5 problems:" and "hush" not in str(caught.value)
    for line, cause in zip(lines, ("than 0", "HF_TOKEN", "smooth", "mean learning_rate", "mean seed"), strict=True):
        assert cause in line


@pytest.mark.parametrize("key", "min_steps max_tokens adam_beta3 lora_b top_n eval_rows warmup save_epochs".split())
def test_a_name_that_only_looks_alike_is_not_suggested(key):
    with pytest.raises(InputError, match="Unknown setting") as caught:
        build_settings(**{key: 1})
    assert "Did you mean" not in str(caught.value)


def test_no_trainers_key_is_taken_for_a_misspelt_setting():
    foreign = {key for dialect in DIALECTS for key in dialect.table if canonical(key) not in FIELDS}
    offered = {key: name for key in foreign if (name := meant(key, [*FIELDS, *ALIASES]))}
    assert offered == {"datasets": "data"}


def test_a_released_file_keeps_truetunes_defaults(read):
    found = read({"model_name_or_path": "m", "dataset_name": "d", "lora_r": 4, "packing": True}, logging_steps=1)
    assert found == build_settings(model="m", data="d", lora_r=4)
    assert "set batch_tokens" in read.said[-1]


def test_a_hub_id_alone_gets_a_notice_but_a_stored_run_does_not(read, tmp_path):
    (tmp_path / "run.yaml").write_text(dump_settings(read({"hub_model_id": "me/x"})))
    assert "without push_to_hub" in read.said[0]
    with said_notices() as said:
        build_settings("run.yaml")
        build_settings(hub_model_id="me/x", push_to_hub=True)
    assert said == []


@pytest.mark.parametrize(
    ("given", "used_with"),
    [
        ({"eval_max_batches": 2}, {"eval_fraction": 0.5}),
        ({"hub_private_repo": False}, {"push_to_hub": True, "hub_model_id": "me/x"}),
        ({"adam_beta1": 0.5, "optim": "adafactor"}, {"optim": "adamw"}),
        ({"output_prefix": "corpus"}, {"output_prefix": None}),
    ],
)
def test_a_setting_that_a_run_cannot_use_is_named(tiny_llama, tmp_path, given, used_with):
    data = write_jsonl(tmp_path / "rows.jsonl", sft_rows(4))
    for more in ({}, used_with):
        with said_notices() as said:
            open_run(build_config(model=tiny_llama, data=data, **given | more))
        assert (f"{next(iter(given))} is ignored" in " ".join(said)) == (not more)


def test_a_sample_is_as_long_as_asked(tiny_gpt2, tmp_path):
    def sample(folder, **more):
        rows = [{"text": "the red cat sleeps " * 20}]
        truetune.train(model=tiny_gpt2, data=rows, max_length=16, max_steps=1, lr=0, output_dir=folder, **more)
        return read_jsonl(folder / "samples.jsonl")[-1]

    short, long = sample(tmp_path / "a"), sample(tmp_path / "b", sample_max_new_tokens=40)
    assert len(str(long)) > len(str(short))


@pytest.mark.parametrize("padding", [0, 5000])
def test_a_template_given_as_text_is_not_made_a_path(tiny_llama, padding):
    template = "{#" + "x" * padding + "#}{% for m in messages %}{{ m['content'] }}{{ eos_token }}{% endfor %}"
    found = build_settings(model=tiny_llama, chat_template=template, data=[{"prompt": "cat", "completion": "dog"}])
    eos = AutoTokenizer.from_pretrained(tiny_llama).eos_token
    assert texts(found) == [(f"cat{eos}dog{eos}", f"dog{eos}")]


def test_only_what_exists_or_is_a_glob_of_data_is_made_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = Settings.from_config(
        with_absolute_paths(build_config(model="a[1]", data=["*.json", "hf://datasets/a/b/*.json"]))
    )
    assert_has(found, model="a[1]", data=(Source(str(tmp_path / "*.json")), Source("hf://datasets/a/b/*.json")))


MARKS = [
    {},
    {"base_model": "m", "strict": False},
    {"stage": "sft"},
    {"train_dataset": "d", "template": "a"},
    {"use_peft": True},
]
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from(["", "a", "{", "lora", "steps", "1e-3", "nan"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["path", "type", "a"]), inner),
    max_leaves=4,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], derandomize=True, max_examples=150)
@given(st.data())
def test_any_value_gives_settings_or_an_input_error(read, data):
    dialect, marks = data.draw(st.sampled_from(list(zip(DIALECTS, MARKS, strict=True))))
    names = sorted(key for key, rule in dialect.table.items() if getattr(rule, "__name__", "") != "ignored")
    try:
        found = read(marks | data.draw(st.dictionaries(st.sampled_from(names), values, max_size=4)) | {"seed": 7})
    except InputError as error:
        assert str(error).strip()
    else:
        assert found.seed == 7
