import pytest

import truetune
from tests.helpers.tiny import pair_rows, sft_rows, write_jsonl
from truetune import InputError
from truetune.config import FIELDS, RunConfig, build_config, combinations
from truetune.config.rules import Fact
from truetune.config.values import convert
from truetune.notices import recorded_notices


def test_the_table_names_only_settings_and_values_that_exist():
    for rule in combinations.TABLE:
        for feature in rule.features:
            if isinstance(feature, str):
                name, _, value = feature.partition("=")
                assert name in FIELDS
                if value:
                    convert(name, value)


@pytest.mark.parametrize("given", [{"expert_parallel_size": 2}, {"fsdp_cpu_offload": True}])
def test_a_switch_that_a_setting_needs_is_turned_on_and_said(given):
    with recorded_notices() as said:
        config = build_config(**given)
    assert config.layout.fsdp and combinations.refusal(config) is None
    assert [(notice.code, notice.settings) for notice in said] == [("setting_turned_on", ("fsdp", *given))]


def test_a_refusal_names_what_was_given_and_not_what_was_turned_on():
    refusal = combinations.refusal(build_config(expert_parallel_size=2, deepspeed="zero.json"))
    assert refusal.text.startswith("deepspeed cannot be used with expert_parallel_size")


@pytest.mark.parametrize(
    "layout",
    [{f"{axis}_parallel_size": 2} for axis in ("tensor", "pipeline", "context", "expert")] + [{"deepspeed": "z.json"}],
)
def test_all_that_samples_is_refused_on_the_same_layouts(layout):
    (name,) = layout
    config = build_config(**layout)
    assert combinations.refusal(config) is None
    assert name in combinations.why_not(Fact.SAMPLING, config).settings
    assert name in combinations.refusal(build_config(config, teacher_model="t", lmbda=0.5)).settings
    rewarded = build_config(config, reward_funcs="json")
    assert name in combinations.refusal(rewarded).settings
    assert combinations.refusal(build_config(rewarded, vllm_server_base_url="http://localhost:8000")) is None


def test_sharding_alone_can_sample():
    assert combinations.why_not(Fact.SAMPLING, RunConfig.of(fsdp=True, nproc=2)) is None


def test_a_rule_waits_for_its_fact():
    config = build_config(eval_steps=5)
    assert combinations.refusal(config) is None
    assert combinations.refusal(config, {Fact.HELD_OUT: True}) is None
    assert "eval_data" in combinations.refusal(config, {Fact.HELD_OUT: False}).settings
    assert combinations.refusal(config.updated(num_train_epochs=0), {Fact.HELD_OUT: False}) is None


@pytest.mark.parametrize("command", [truetune.plan, truetune.train])
def test_plan_refuses_what_training_does(command, tiny_llama, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", sft_rows(2))
    with pytest.raises(InputError, match="only FSDP2 divides quantised weights") as refused:
        command(
            model=tiny_llama,
            data=data,
            load_in_4bit=True,
            lora_r=2,
            tensor_parallel_size=2,
            output_dir=tmp_path / "run",
        )
    assert refused.value.settings == ("load_in_4bit", "tensor_parallel_size", "nproc", "fsdp")


PROMPTS = [{"prompt": "the red cat"}, {"prompt": "a dog"}]


@pytest.mark.parametrize(
    ("rows", "given", "words"),
    [
        (pair_rows(2), {"train_on": "all"}, "train_on all cannot be used with objective dpo"),
        (sft_rows(2), {"eval_steps": 1}, "eval_steps needs data to evaluate on"),
        (sft_rows(2), {"streaming": True}, "streaming needs max_steps"),
        (sft_rows(2), {"objective": "sft", "reward_funcs": "json"}, "rewards only score evaluations"),
        (sft_rows(2), {"objective": "distill"}, "objective distill needs teacher_model"),
        (sft_rows(2), {"load_in_8bit": True}, "load_in_8bit needs lora_r"),
        (pair_rows(2), {"objective": "reward", "reward_funcs": "json"}, "a reward model writes none"),
        (PROMPTS, {"reward_funcs": "json", "num_generations": 1}, "compares a prompt's completions"),
        (PROMPTS, {"reward_funcs": "json", "top_k": 1}, "completions that differ"),
        (PROMPTS, {"reward_funcs": "json", "batch_tokens": 64}, "yet to be sampled"),
        (PROMPTS, {"reward_funcs": "json", "ref_model": "other"}, "ref_model has no effect without beta"),
    ],
)
def test_rules_on_what_the_data_settles_are_applied_before_weights_load(tiny_llama, rows, given, words):
    with pytest.raises(InputError, match=words):
        truetune.plan(model=tiny_llama, data=rows, **given)


@pytest.mark.parametrize("model", ["model", "model_name_or_path"])
def test_steps_per_generation_may_be_that_of_one_update(model):
    given = {model: "m", "reward_funcs": "json", "gradient_accumulation_steps": 4}
    assert build_config(**given, steps_per_generation=4) == build_config(**given)
    with pytest.raises(InputError, match="must equal gradient_accumulation_steps, 4"):
        build_config(**given, steps_per_generation=8)
