import json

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


@pytest.mark.parametrize(
    ("setting", "fact"), [("load_in_4bit", Fact.STORED_QUANTIZED), ("use_dora", Fact.DORA_ADAPTER)]
)
def test_a_setting_is_refused_before_the_fact_beside_it_is_known(setting, fact):
    divided = RunConfig.of(tensor_parallel_size=2, lora_r=2)
    assert combinations.refusal(divided) is None
    assert combinations.refusal(divided, {fact: True}).settings[0] == "tensor_parallel_size"
    assert combinations.refusal(divided.updated(**{setting: True})).settings[:2] == (setting, "tensor_parallel_size")


@pytest.mark.parametrize("given", [{"expert_parallel_size": 2}, {"fsdp_cpu_offload": True}])
def test_a_switch_that_a_setting_needs_is_turned_on_and_said(given):
    with recorded_notices() as said:
        config = build_config(**given)
    assert config.layout.fsdp and combinations.refusal(config) is None
    assert [(notice.code, notice.settings) for notice in said] == [("setting_turned_on", ("fsdp", *given))]


@pytest.mark.parametrize(
    ("zero", "given", "fsdp", "offload"),
    [
        ({"stage": 2, "offload_optimizer": {"device": "cpu"}}, {"load_in_4bit": True}, False, False),
        ({"stage": 3}, {"load_in_4bit": True}, True, False),
        ({"stage": 3, "offload_param": {"device": "cpu"}}, {"load_in_8bit": True}, True, True),
        ({"stage": 2, "offload_optimizer": {"device": "none"}}, {"reward_funcs": "json"}, True, False),
        ({"stage": 1, "offload_optimizer": {"device": "cpu"}}, {"optim": "muon"}, True, True),
        ({"stage": 2}, {"context_parallel_size": 2, "lora_r": 2}, False, False),
    ],
)
def test_another_engine_takes_what_deepspeeds_cannot(tiny_llama, tmp_path, zero, given, fsdp, offload):
    file = tmp_path / "zero.json"
    file.write_text(json.dumps({"zero_optimization": zero, "gradient_clipping": 1.0}))
    given = given | {"model": tiny_llama, "data": sft_rows(2), "deepspeed": file, "device": "cpu"}
    with recorded_notices() as said:
        settings = truetune.plan(**given).settings
    assert (settings.deepspeed, settings.fsdp, settings.fsdp_cpu_offload) == (None, fsdp, offload)
    assert f"In place of ZeRO {zero['stage']}" in next(each.text for each in said if each.code == "setting_set_aside")
    with pytest.raises(InputError, match="sets gradient_clipping to 1"):
        truetune.plan(**given, max_grad_norm=2)


def test_quantised_weights_get_an_adapter_only_to_train(tiny_llama):
    given = {"model": tiny_llama, "data": sft_rows(2), "load_in_4bit": True}
    with recorded_notices() as said:
        settings = truetune.plan(**given, lora_alpha=8).settings
    assert (settings.lora_r, settings.lora_alpha) == (16, 8)
    assert ("setting_turned_on", ("lora_r", "load_in_4bit")) in [(each.code, each.settings) for each in said]
    assert truetune.plan(**given, num_train_epochs=0).settings.lora_r is None


@pytest.mark.parametrize("layout", [{f"{axis}_parallel_size": 2} for axis in ("tensor", "pipeline", "context")])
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
        (sft_rows(2), {"router_aux_loss_coef": 0.1}, "a dense model has no balance loss"),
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
