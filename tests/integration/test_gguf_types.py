"""llama.cpp's small types and adapters alone: made by its real programs, and run by its real server."""

import os
from pathlib import Path

import peft
import pytest
import torch
from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

import truetune
from tests.helpers.gguf_models import CHAT, EXACT_CACHE, assert_llama_cpp_follows, byte_tokenizer, gguf, saved_family
from tests.helpers.local_servers import llama_server, ollama_server, program
from tests.helpers.notices import said_notices
from tests.helpers.tiny import save_model, sft_rows, write_jsonl
from truetune.exporting.gguf_file import converter
from truetune.runs.opening import open_model
from truetune.runs.probe import read_probe


@pytest.fixture(scope="module")
def programs():
    return Path(program("llama-quantize")).parent


@pytest.fixture(scope="module")
def wide_run(tmp_path_factory):
    """A run on a model whose rows are as long as the K types' blocks."""
    folder = tmp_path_factory.mktemp("wide")
    base = save_model(folder / "base", hidden_size=256, intermediate_size=256, initializer_range=0.03)
    data = write_jsonl(folder / "rows.jsonl", sft_rows(48))
    settings = {"max_steps": 8, "batch_size": 8, "learning_rate": 0.003, "precision": "fp32", "fast_paths": False}
    truetune.train(model=base, data=data, eval_fraction=0.1, lora_r=4, output_dir=folder / "run", **settings)
    return folder / "run"


@pytest.fixture(scope="module")
def q3(wide_run, programs):
    return truetune.export(wide_run, wide_run.parent / "q3", "gguf", dtype="Q3_K_M", llama_cpp=programs)


def served_loss(file, run):
    """The mean loss of the run's held-out answers, as llama.cpp's server computes it."""
    losses = []
    with llama_server(file) as call:
        for path, _ in read_probe(run, 384).signed_paths():
            for target in path.targets:
                options = {"n_predict": 1, "n_probs": 384, "grammar": 'root ::= "a"'}
                found = call("/completion", prompt=path.tokens[:target].tolist(), **options)
                top = found["completion_probabilities"][0]["top_logprobs"]
                losses += [-entry["logprob"] for entry in top if entry["id"] == path.tokens[target]]
    return sum(losses) / len(losses)


def test_a_small_type_is_scored_as_llama_cpp_runs_it(wide_run, q3, tmp_path):
    assert q3.files == ("Modelfile", "README.md", "model-q3_k_m.gguf", "truetune_checksums.json")
    reader = gguf.GGUFReader(q3.path / "model-q3_k_m.gguf")
    assert "Q3_K" in {tensor.tensor_type.name for tensor in reader.tensors}
    assert reader.fields["quantize.imatrix.entries_count"].contents() == 14
    assert str(wide_run.parent).encode() not in (q3.path / "model-q3_k_m.gguf").read_bytes()
    base = truetune.export(wide_run.parent / "base", tmp_path / "base", "gguf", dtype="f32").path / "model-f32.gguf"
    run = truetune.export(wide_run, tmp_path / "run", "gguf", dtype="f32").path / "model-f32.gguf"
    start, trained, small = (served_loss(file, wide_run) for file in (base, run, q3.path / "model-q3_k_m.gguf"))
    assert q3.gain_kept == pytest.approx((start - small) / (start - trained), abs=0.004)
    assert abs(q3.gain_kept - 1) > 0.004  # so the figure of the 16-bit file would fail above


def test_the_importance_matrix_brings_the_file_closer(wide_run, q3, programs, tmp_path):
    plain = truetune.export(
        wide_run, tmp_path / "out", "gguf", dtype="q3_k_m", llama_cpp=programs, calibration_tokens=0
    )
    assert q3.drift.kl < 0.9 * plain.drift.kl


def test_a_missing_quantiser_is_named_with_ways_to_get_it(wide_run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(truetune.InputError, match=r"llama-quantize, which is not on PATH.*conda install.*q8_0"):
        truetune.export(wide_run, tmp_path / "out", "gguf", dtype="q4_k_m")
    broken = tmp_path / "llama-quantize"
    broken.write_text("#!/bin/sh\necho 'failed to quantize: unknown architecture' >&2\necho bye >&2\nexit 1\n")
    broken.chmod(0o755)
    with pytest.raises(truetune.RunError, match="failed to quantize: unknown architecture"):
        truetune.export(wide_run, tmp_path / "out", "gguf", dtype="q4_k_m", calibration_tokens=0)
    with pytest.raises(truetune.InputError, match="only with rows to calibrate on"):
        truetune.export(wide_run, tmp_path / "out", "gguf", dtype="iq2_xs", calibration_tokens=0)
    assert [path.name for path in tmp_path.iterdir()] == ["llama-quantize"]


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", pytest.param("gemma4_text", marks=pytest.mark.on_request)])
def test_short_rows_get_a_wider_type_which_is_said(tmp_path, family, programs, monkeypatch):
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    saved_family(tmp_path, family)
    data = write_jsonl(tmp_path / "rows.jsonl", sft_rows(8))
    with said_notices() as notices:
        result = truetune.export(tmp_path / "model", tmp_path / "out", "gguf", dtype="q4_k_m", calibration_data=data)
    assert any("needs rows whose length is a multiple of 256" in notice for notice in notices)
    assert 1e-5 < result.drift.kl < 0.2


def test_an_unknown_architectures_file_is_scored_by_its_matrices(wide_run, q3, programs, tmp_path, monkeypatch):
    wide = truetune.export(wide_run, tmp_path / "own", "gguf").path / "model-f16.gguf"
    script = tmp_path / "convert_hf_to_gguf.py"
    script.write_text(f"import shutil, sys\nshutil.copy({str(wide)!r}, sys.argv[sys.argv.index('--outfile') + 1])\n")

    def unknown(config):
        raise truetune.InputError("unknown")

    monkeypatch.setattr(converter, "describe_architecture", unknown)
    result = truetune.export(wide_run, tmp_path / "out", "gguf", dtype="q3_k_m", llama_cpp=programs, converter=script)
    assert result.drift.kl == pytest.approx(q3.drift.kl, rel=0.02)


def saved_adapter(folder, family, **config):
    model, tokenizer = saved_family(folder, family)
    config = {"r": 2, "lora_alpha": 3, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | config
    adapted = peft.get_peft_model(model, peft.LoraConfig(**config))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    adapted.peft_config["default"].base_model_name_or_path = str(folder / "model")
    adapted.save_pretrained(folder / "adapter")
    return adapted.eval(), tokenizer


STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "llama": {"use_rslora": True, "rank_pattern": {"k_proj": 5}},
    "qwen3_5_moe_text": {
        "target_modules": ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj", "up_proj"],
        "target_parameters": STACKS,
    },
    "gemma4_text": {
        "target_modules": ["q_proj", "v_proj", "down_proj", "per_layer_input_gate", "per_layer_projection"],
        "target_parameters": STACKS,
    },
    "gemma2": {},
    "gpt2": {"fan_in_fan_out": True},
}


@pytest.mark.parametrize(
    "family", [*list(ADAPTERS)[:2], *(pytest.param(name, marks=pytest.mark.on_request) for name in list(ADAPTERS)[2:])]
)
def test_llama_cpp_puts_an_adapter_on_its_base(tmp_path, family):
    model, tokenizer = saved_adapter(tmp_path, family, **ADAPTERS[family])
    base = truetune.export(tmp_path / "model", tmp_path / "base", "gguf", dtype="f32").path / "model-f32.gguf"
    result = truetune.export(tmp_path / "adapter", tmp_path / "out", "gguf_adapter")
    assert result.drift.kl < 1e-5
    assert result.gain_kept == pytest.approx(1, abs=0.01)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    with llama_server(base, "--lora", result.path / "adapter-f16.gguf", *EXACT_CACHE) as call:
        assert_llama_cpp_follows(call, model, prompt, 0.03, steps=3)
        with model.disable_adapter(), pytest.raises(AssertionError):
            assert_llama_cpp_follows(call, model, prompt, 0.03, steps=3)


def test_an_adapter_brings_its_system_prompt_to_llama_cpp_and_ollama(tiny_llama, tmp_path):
    trainer = truetune.Trainer(model=tiny_llama, system_prompt="be quick", lora_r=2, device="cpu", fast_paths=False)
    out = truetune.export(trainer.save(tmp_path / "run"), tmp_path / "out", "gguf_adapter").path
    (truetune.export(tiny_llama, tmp_path / "base", "gguf").path / "model-f16.gguf").rename(out / "base.gguf")
    expected = open_model(tiny_llama).tokenizer.apply_chat_template(
        CHAT[:2], add_generation_prompt=True, tokenize=False
    )
    options = ["--lora", out / "adapter-f16.gguf", "--chat-template-file", out / "chat_template.jinja"]
    with llama_server(out / "base.gguf", *options) as llama, ollama_server(tmp_path) as (create, ollama):
        assert llama("/apply-template", messages=CHAT[1:2])["prompt"] == expected
        create("adapted", out)
        reply = ollama("/api/chat", model="adapted", messages=CHAT[1:2], stream=False, _debug_render_only=True)
        assert reply["_debug_info"]["rendered_template"] == expected


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"use_dora": True}, "it is DoRA"),
        ({"modules_to_save": ["norm"]}, "weights of its own"),
        ({"trainable_token_indices": [1]}, "weights of its own"),
        ({"target_modules": ["embed_tokens"]}, "it adapts model.embed_tokens"),
    ],
)
def test_an_adapter_that_llama_cpp_would_load_in_part_is_refused(tmp_path, config, said):
    saved_adapter(tmp_path, "qwen2", **config)
    with pytest.raises(truetune.InputError, match=said):
        truetune.export(tmp_path / "adapter", tmp_path / "out", "gguf_adapter")
    assert not (tmp_path / "out").exists()


def test_a_whole_model_is_no_adapter(tmp_path):
    saved_family(tmp_path, "llama", byte_tokenizer(None))
    with pytest.raises(truetune.InputError, match="is a whole model"):
        truetune.export(tmp_path / "model", tmp_path / "out", "gguf_adapter")


@pytest.mark.on_request
def test_a_model_that_sees_is_written_as_its_text_part(tmp_path):
    text, tokenizer = saved_family(tmp_path, "qwen3_5_text")
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    whole = Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text.config.to_dict(), vision_config=tower))
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    tokenizer.save_pretrained(tmp_path / "whole")
    with said_notices() as notices:
        file = truetune.export(tmp_path / "whole", tmp_path / "out", "gguf").path / "model-f16.gguf"
    assert any("text part only" in notice for notice in notices)
    with llama_server(file) as call:
        assert_llama_cpp_follows(call, whole.eval(), tokenizer.encode("the red cat"), 0.02, steps=2)
