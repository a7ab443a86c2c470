"""What a saved model brings with it, and what a further run takes from that."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import truetune
from tests.helpers.tiny import make_model, pair_rows, save_model, sft_rows, write_jsonl
from truetune.config import RunConfig, build_config
from truetune.errors import InputError
from truetune.model.loading import load_for_inference
from truetune.model.saved_spec import SPEC_FILE, Quantization
from truetune.notices import recorded_notices
from truetune.runs.models.reward_model import RewardModel
from truetune.runs.opening import open_model
from truetune.runs.setup import open_start

PLAIN = {"precision": "fp32", "fast_paths": False}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """An adapter on a 4-bit base, with a system prompt, a variable and a change to the config."""
    folder = tmp_path_factory.mktemp("spec")
    trainer = truetune.Trainer(
        model=save_model(folder / "base", hidden_size=64),
        lora_r=4,
        load_in_4bit=True,
        bnb_4bit_quant_type="fp4",
        system_prompt="be quick",
        chat_template_kwargs={"mood": "calm"},
        model_config={"rms_norm_eps": 0.01},
        **PLAIN,
    )
    return Path(trainer.save(folder / "adapter"))


def changed_copy(folder, target, name, **values):
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("checksums.json"))
    (target / name).write_text(json.dumps(json.loads((target / name).read_text()) | values))
    return target


def start(model, **settings):
    with recorded_notices() as notices:
        config, spec = open_start(build_config(model=model, **settings))
    return config, spec, " ".join(each.text for each in notices if each.code == "inherited")


def test_a_folder_with_no_run_keeps_its_spec(saved):
    spec = open_model(saved)
    assert spec.quantization == Quantization(4, "fp4")
    assert (spec.prompting.system_prompt, spec.prompting.variables) == ("be quick", {"mood": "calm"})
    assert (spec.config.rms_norm_eps, spec.precision) == (0.01, "fp32")
    assert "be quick" not in spec.tokenizer.chat_template


def test_a_further_run_inherits_and_says_so(saved):
    config, _, said = start(saved)
    adapter = config.adapter
    assert (adapter.load_in_4bit, adapter.bnb_4bit_quant_type, adapter.lora_r) == (True, "fp4", 4)
    assert (config.data.system_prompt, config.data.chat_template_kwargs) == ("be quick", {"mood": "calm"})
    for name in ("load_in_4bit", "lora_r", "system_prompt", "chat_template_kwargs", "model_config"):
        assert name in said


@pytest.mark.parametrize(
    ("given", "bits", "rank"),
    [
        ({"load_in_4bit": False}, None, None),
        ({"load_in_4bit": False, "lora_r": 4}, None, 4),
        ({"load_in_8bit": True, "lora_r": 8}, 8, 8),
        ({"load_in_8bit": False, "lora_r": 8}, 4, 8),
        ({"trainable_layers": 1}, None, None),
    ],
    ids=str,
)
def test_the_settings_choose_another_quantisation(saved, given, bits, rank):
    config, spec, _ = start(saved, **given)
    assert (spec.quantization and spec.quantization.bits, config.adapter.lora_r) == (bits, rank)
    assert config.adapter.quantized == bool(bits)


@pytest.mark.parametrize(("given", "expected"), [("sing", "sing"), ("", None)])
def test_the_settings_choose_another_system_prompt(saved, given, expected):
    _, spec, said = start(saved, system_prompt=given, chat_template_kwargs={"pace": 2})
    assert spec.prompting.system_prompt == expected
    assert spec.prompting.variables == {"mood": "calm", "pace": 2}
    assert "system_prompt" not in said
    assert "be quick" not in spec.tokenizer_to_save().chat_template


def test_an_object_is_prompted_as_its_folder_is(saved, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(truetune.export(saved, to=tmp_path / "merged").path)
    assert open_model(model).name == str(tmp_path / "merged")
    model.model.norm.weight.data += 1
    changed = open_model(model)
    assert changed.name != str(tmp_path / "merged")
    assert (changed.prompting.system_prompt, changed.quantization) == ("be quick", None)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        (SPEC_FILE, {"format_version": 2}, "format version 2"),
        (SPEC_FILE, {"quantization": {"bits": 3}}, r"model_spec.json is damaged \(quantization.bits"),
        (SPEC_FILE, {"config_changes": {"_attn_implementation": "someone/kernel"}}, "can name code"),
        ("adapter_config.json", {"layer_replication": [[0, 2], [1, 2]]}, "repeats layers"),
        ("adapter_config.json", {"megatron_config": {"a": 1}, "megatron_core": "megatron.core"}, "Megatron's layers"),
    ],
)
def test_files_that_cannot_be_used_are_named(saved, tmp_path, name, values, message):
    with pytest.raises(InputError, match=message):
        load_for_inference(open_model(changed_copy(saved, tmp_path / "copy", name, **values)), "cpu", "fp32")


def test_a_config_chooses_no_kernel_to_download(tiny_llama, tmp_path):
    folder = changed_copy(tiny_llama, tmp_path / "copy", "config.json", attn_implementation="someone/kernel")
    with recorded_notices() as notices:
        model = load_for_inference(open_model(folder), "cpu", "fp32")
    assert model.config._attn_implementation == "sdpa"
    assert [each.code for each in notices] == ["kernel_ignored"]


def test_every_embedding_that_grew_is_saved_and_exported(tmp_path):
    sizes = {"hidden_size_per_layer_input": 8, "head_dim": 8, "global_head_dim": 8, "pad_token_id": 0}
    tokenizer = AutoTokenizer.from_pretrained(save_model(tmp_path / "base"))
    rows = len(tokenizer)
    make_model("gemma4_text", vocab_size=rows, vocab_size_per_layer_input=rows, **sizes).save_pretrained(
        tmp_path / "base"
    )
    data = [row | {"prompt": "red pears"} for row in sft_rows(2)]
    folder = tmp_path / "base"
    for number, token in enumerate(["pears", "plums"]):
        trainer = truetune.Trainer(model=folder, lora_r=2, new_tokens=[token], precision="fp32")
        assert "token rows" in trainer.engine.scorer.plan.fast_paths
        trainer.forward_backward(data)
        trainer.optim_step(0.01)
        folder = trainer.save(tmp_path / f"run-{number}")
    ids = torch.tensor([trainer.tokenizer.encode("red pears and plums run")])
    assert ids.max() == rows + 1
    exported = truetune.export(folder, to=tmp_path / "merged").path
    assert len(load_file(exported / "model.safetensors")["model.embed_tokens_per_layer.weight"]) == rows + 2
    with torch.no_grad():
        expected = trainer.model.eval()(ids).logits
        for model in (
            load_for_inference(open_model(folder), "cpu", "fp32"),
            peft.AutoPeftModelForCausalLM.from_pretrained(folder),
            AutoModelForCausalLM.from_pretrained(exported),
        ):
            torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)


def test_neftune_leaves_no_hook_on_a_model_that_was_passed(tiny_llama):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    losses = []
    for alpha in (50.0, 0.0):
        trainer = truetune.Trainer(model=model, neftune_noise_alpha=alpha, **PLAIN)
        losses.append(trainer.forward_backward(sft_rows(2))["loss"])
        assert trainer.model is model
        assert not model.get_input_embeddings()._forward_hooks
    assert losses[0] != pytest.approx(losses[1], rel=1e-3)


def test_a_run_that_began_without_inheriting_resumes_without(saved, tmp_path):
    """Earlier releases inherited neither, and wrote `system_prompt: null` and `load_in_4bit: false`."""
    settings = {"model": saved, "data": sft_rows(4), "lora_r": 4, "save_steps": 1, "output_dir": tmp_path} | PLAIN
    truetune.train(**settings, system_prompt="", load_in_4bit=False, max_steps=1)
    stored = (tmp_path / "run.yaml").read_text()
    assert "system_prompt: ''" in stored
    (tmp_path / "run.yaml").write_text(stored.replace("system_prompt: ''", "system_prompt: null"))
    for model in (tmp_path / "checkpoints" / "step-1", None):
        spec = open_model(model or truetune.train(**settings, max_steps=2).output_dir)
        assert (spec.prompting.system_prompt, spec.quantization) == (None, None)


def test_each_sources_own_system_prompt_is_kept_only_if_all_agree(tiny_llama, tmp_path):
    for name, second, expected in (("same", "sing", "sing"), ("mixed", "hum", None)):
        file = write_jsonl(tmp_path / "rows.jsonl", sft_rows(2))
        data = [{"path": file, "system_prompt": "sing"}, {"path": file, "system_prompt": second}]
        result = truetune.train(model=tiny_llama, data=data, max_steps=1, output_dir=tmp_path / name, **PLAIN)
        assert open_model(result.output_dir).prompting.system_prompt == expected


def test_a_reward_model_goes_on_from_a_quantised_run_and_keeps_its_prompt(saved, tmp_path):
    truetune.train(model=saved, data=pair_rows(2), objective="reward", save_steps=1, output_dir=tmp_path, **PLAIN)
    judge = tmp_path / "checkpoints" / "step-1"
    spec = open_model(judge)
    assert (spec.head.predicts_tokens, spec.quantization.bits) == (False, 4)
    rows = [{"prompt": "red cat", "chosen": "runs", "rejected": "sleeps"}]
    expected = truetune.Trainer(model=judge, **PLAIN).log_probs(rows)[0].tolist()
    found = RewardModel(spec.name, RunConfig.of(device="cpu"))(["red cat"] * 2, ["runs", "sleeps"])
    assert found == pytest.approx(expected, abs=1e-4)
    prompts = [{"prompt": "red cat"}]
    assert "eval_reward" in truetune.evaluate(model=saved, data=prompts, reward_funcs=judge, max_completion_length=2)
