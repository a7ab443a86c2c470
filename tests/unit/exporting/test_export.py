"""Merged exports, compared with peft's own forward pass on the run's folder."""

import errno
import json
import shutil
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import truetune
from tests.helpers.export_runs import EXCHANGES, TEMPLATE, conversation
from tests.helpers.notices import said_notices
from tests.helpers.tiny import make_model, make_tokenizer, save_model, sft_rows, write_jsonl
from truetune.cli.export import main

pytest_plugins = ["tests.helpers.export_runs"]

IDS = torch.arange(3, 384, 9)[None]


def logits(model, ids=IDS):
    with torch.no_grad():
        return model.eval()(input_ids=ids).logits


def exported(result):
    return AutoModelForCausalLM.from_pretrained(result.path, dtype=torch.float32)


def train_lora(folder, model, **settings):
    data = write_jsonl(folder / "rows.jsonl", sft_rows(8))
    settings = {"lora_r": 4, "max_steps": 3, "batch_size": 4, "learning_rate": 0.02, "precision": "fp32"} | settings
    truetune.train(model=model, data=data, output_dir=folder / "run", **settings)
    return folder / "run"


@pytest.mark.parametrize(
    ("options", "grow", "tied"),
    [
        ({"target_modules": "all-linear"}, 0, True),
        ({"target_modules": "all-linear", "use_dora": True, "use_rslora": True}, 0, True),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [12, 384]}, 1, True),
        ({"target_modules": ["q_proj", "lm_head"]}, 0, False),
        ({"target_modules": ["embed_tokens"]}, 0, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}, 16, False),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_merged_adapter_predicts_what_peft_does(tiny_llama, tmp_path, options, grow, tied):
    tokenizer, base = make_tokenizer(), AutoModelForCausalLM.from_pretrained(tiny_llama)
    if grow:
        tokenizer.add_tokens([f"<new{index}>" for index in range(385 - len(tokenizer))])
        base.resize_token_embeddings(384 + grow, mean_resizing=False)
    adapted = get_peft_model(base, LoraConfig(r=2, task_type="CAUSAL_LM", **options))
    for parameter in adapted.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    result = truetune.export(tmp_path / "adapter", to=tmp_path / "out")
    merged, ids = exported(result), torch.cat([IDS, torch.tensor([[383 + bool(grow)]])], dim=1)
    torch.testing.assert_close(logits(merged, ids), logits(adapted, ids), atol=1e-4, rtol=0)
    assert merged.config.tie_word_embeddings == tied
    assert result.drift.kl < 1e-6 and "adapter_config.json" not in result.files


def test_a_run_with_new_chat_tokens_merges(tmp_path):
    base = save_model(tmp_path / "base", "gpt2", chat=False, vocab_size=len(make_tokenizer()))
    run = train_lora(tmp_path, base, chat_template="chatml", new_tokens=["<tool>"])
    result = truetune.export(run, to=tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(result.path)
    ids = torch.tensor([tokenizer.encode("the <tool> runs<|im_end|>")])
    assert len(tokenizer) - 1 in ids
    expected = logits(AutoPeftModelForCausalLM.from_pretrained(run), ids)
    torch.testing.assert_close(logits(exported(result), ids), expected, atol=1e-4, rtol=0)
    assert "library_name: transformers" in (result.path / "README.md").read_text()


def test_a_small_update_is_not_rounded_away_by_a_bf16_base(tmp_path):
    make_model().bfloat16().save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    run = train_lora(tmp_path, tmp_path / "base")
    exact, rounded = truetune.export(run, to=tmp_path / "a"), truetune.export(run, to=tmp_path / "b", dtype="bf16")
    assert exact.dtype == "fp32" and exact.drift.kl < 1e-7 < rounded.drift.kl
    assert {tensor.dtype for tensor in load_file(rounded.path / "model.safetensors").values()} == {torch.bfloat16}


def with_rounded_weights(folder, bits):
    """The values that quantised layers hold, in plain layers."""
    from bitsandbytes import functional

    model = AutoModelForCausalLM.from_pretrained(folder)
    for weight in (weight.data for name, weight in model.named_parameters() if "proj" in name):
        if bits == "load_in_4bit":
            codes = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
            weight.copy_(functional.dequantize_4bit(*codes))
        else:
            codes, scales, _ = functional.int8_vectorwise_quant(weight.half())
            weight.copy_(codes * scales[:, None] / 127)
    return model


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_an_adapter_trained_on_quantised_weights(tmp_path, capsys, bits):
    pytest.importorskip("bitsandbytes")
    base = save_model(tmp_path / "base", hidden_size=64)
    run = train_lora(tmp_path, base, **{bits: True})
    with said_notices() as notices:
        result = truetune.export(run, to=tmp_path / "out", dequantize=False)
    assert "quantization_config" not in json.loads((result.path / "config.json").read_text())
    on_original = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run)
    torch.testing.assert_close(logits(exported(result)), logits(on_original), atol=1e-4, rtol=0)

    trained = PeftModel.from_pretrained(with_rounded_weights(base, bits), run)
    paths = [record["sequences"][0] for record in truetune.inspect(run / "run.yaml").records()]
    before, after = (
        torch.cat(
            [
                logits(model, torch.tensor([p["input_ids"]]))[0, :-1][torch.tensor(p["trained"][1:]).bool()]
                for p in paths
            ]
        ).log_softmax(-1)
        for model in (trained, on_original)
    )
    kl = torch.nn.functional.kl_div(after, before, log_target=True, reduction="batchmean")
    assert result.drift.kl == pytest.approx(float(kl), rel=0.01) and kl > 1e-5
    assert any("dequantize=True" in notice for notice in notices)

    assert main([str(run), "--to", str(tmp_path / "exact"), "--dequantize"]) == 0
    shown = float(capsys.readouterr().out.partition("KL ")[2].split()[0])
    assert shown < result.drift.kl / 100


@pytest.mark.parametrize("merged", [False, True])
def test_every_config_has_the_trained_template_and_stop_token(talker, tmp_path, merged):
    folder = truetune.export(talker, to=tmp_path / "out").path if merged else talker
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    assert tokenizer.chat_template == TEMPLATE
    for name in ("config.json", "generation_config.json"):
        stops = json.loads((folder / name).read_text())["eos_token_id"]
        assert tokenizer.convert_tokens_to_ids("<|im_end|>") in (stops if isinstance(stops, list) else [stops]), name
    inputs = tokenizer.apply_chat_template(conversation(1), add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == f"{EXCHANGES[0][1]}<|im_end|>"


def test_nothing_is_overwritten(tiny_llama, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt", tiny_llama):
        with pytest.raises(truetune.InputError, match="Nothing is overwritten"):
            truetune.export(tiny_llama, to=target)
    with pytest.raises(truetune.InputError, match="Cannot write to"):
        truetune.export(tiny_llama, to=tmp_path / "notes.txt" / "out")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "mine")]


@pytest.mark.parametrize("exists", [False, True])
def test_a_full_disk_leaves_nothing_and_the_export_can_be_repeated(tiny_llama, tmp_path, monkeypatch, exists):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    target = tmp_path if exists else tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(truetune.RunError, match="No space left"):
        patch.setattr(shutil, "copyfile", full)
        truetune.export(tiny_llama, to=target)
    assert not list(tmp_path.iterdir())
    result = truetune.export(tiny_llama, to=target)
    assert sorted(path.name for path in target.iterdir()) == list(result.files)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "to is missing"),
        (["--to"], "needs a value"),
        (["to=out", "format=onnx"], "merged or gguf"),
        (["--to=out", "--dtype", "int8"], "one of fp32"),
        (["--to=out", "--dtype", "q8_0"], 'format="gguf" and dtype="q8_0"'),
        (["--to=out", "--format=gguf", "--quantize", "q4_k_m"], 'format="gguf" and dtype="q4_k_m"'),
        (["--to", "out", "--hub-model-id", "a/b"], "without push_to_hub"),
        (["--to", "out", "--dequantize"], "not trained on quantised"),
        (["--to", "out", "--format", "gguf", "--converter", "nowhere"], "does not exist"),
        (["--push_to_hub"], "hub_model_id is missing"),
        (["--to", "out", "--fromat", "gguf"], "--fromat"),
    ],
)
def test_bad_requests(tiny_llama, tmp_path, monkeypatch, flags, said):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(truetune.InputError, match=said):
        main([tiny_llama, *flags])
    assert not list(tmp_path.iterdir())


def test_a_broken_or_unfinished_run_is_named(talker, tmp_path):
    run = shutil.copytree(talker, tmp_path / "run")
    (run / "model.safetensors").write_bytes(b"torn")
    with pytest.raises(truetune.InputError, match="Cannot load"):
        truetune.export(run, to=tmp_path / "out")
    (run / "config.json").unlink()
    with pytest.raises(truetune.InputError, match="not finished"):
        truetune.export(run, to=tmp_path / "out")


def test_what_every_run_imports_needs_no_torch():
    code = (
        "import sys, truetune.exporting.command, truetune.exporting.hub\n"
        "import truetune.reporting.report, truetune.reporting.trackers\n"
        "assert callable(truetune.export) and not {'torch', 'transformers', 'wandb'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_template_variables_of_the_run_go_into_the_exported_template(talker, tmp_path):
    (tmp_path / "moody.jinja").write_text("{{ mood }} {{ thinks }}" + TEMPLATE)
    settings = {"chat_template": tmp_path / "moody.jinja", "chat_template_kwargs": {"mood": "it's", "thinks": False}}
    truetune.train(model=talker, data=[{"prompt": "a", "completion": "b"}], output_dir=tmp_path / "run", **settings)
    tokenizer = AutoTokenizer.from_pretrained(truetune.export(tmp_path / "run", to=tmp_path / "out").path)
    assert tokenizer.apply_chat_template(conversation(1), tokenize=False).startswith("it's False<")
    assert tokenizer.apply_chat_template(conversation(1), tokenize=False, thinks=True).startswith("it's True<")


def test_generation_settings_that_transformers_will_not_save_are_kept(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": false, "eos_token_id": 0}')
    result = truetune.export(model, to=tmp_path / "out")
    saved = json.loads((result.path / "generation_config.json").read_text())
    assert (saved["temperature"], saved["eos_token_id"]) == (0.6, [0, 2])
