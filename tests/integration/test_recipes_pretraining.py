"""Each pre-training recipe, shrunk by overrides."""

from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

import truetune
from tests.helpers.tiny import read_jsonl, sft_rows, step_lines
from truetune.config import build_config
from truetune.distributed.deepspeed_config import check_agrees
from truetune.model.scratch import scratch_config
from truetune.settings import build_settings

RECIPES = Path(__file__).parents[2] / "recipes"
SHRUNK = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}


def test_gpt2_on_megatron_files(tmp_path, shared_data):
    recipe = RECIPES / "gpt2_124m_megatron.yaml"
    given = build_settings(recipe)
    full = scratch_config(given, given.max_length)
    assert (full.n_layer, full.n_head, full.n_embd, full.n_positions, full.resid_pdrop) == (12, 12, 768, 1024, 0.1)
    result = truetune.train(
        recipe,
        **SHRUNK,
        data=shared_data / "megatron" / "meg-gpt2-openwebtext_text_document",
        tokenizer=shared_data / "megatron" / "gpt2-tiny-vocab.json",
        max_length=64,
        max_steps=4,
        eval_steps=2,
        eval_max_batches=2,
        save_steps=2,
        output_dir=tmp_path,
    )
    evaluations = [(line["step"], line["eval_examples"]) for line in result.metrics if "eval_perplexity" in line]
    assert evaluations == [(2, 8), (4, 8)]
    assert result.metrics[0]["tokens"] == 4 * 64
    assert [line["learning_rate"] for line in step_lines(tmp_path)] == [5e-5] * 4
    assert (tmp_path / "checkpoints" / "step-2").is_dir()
    assert AutoConfig.from_pretrained(tmp_path).vocab_size == len(AutoTokenizer.from_pretrained(tmp_path)) == 5000


@pytest.mark.parametrize("size", [{}, {"from_scratch": True, **SHRUNK}])
def test_llama_on_instructions(tmp_path, tiny_llama, size):
    rows = [{"instruction": row["prompt"], "content": row["completion"]} for row in sft_rows(16)]
    settings = {"model": tiny_llama, "data": rows, "max_length": 128, "learning_rate": 3e-3, "output_dir": tmp_path}
    result = truetune.train(RECIPES / "llama_instructions.yaml", **settings, **size)
    assert (result.settings.objective, result.settings.adam_beta2, result.settings.weight_decay) == ("sft", 0.95, 0.1)
    assert result.loss < result.metrics[0]["loss"]
    assert AutoConfig.from_pretrained(tmp_path).num_hidden_layers == size.get("num_hidden_layers", 2)
    assert [line["learning_rate"] for line in step_lines(tmp_path)] == pytest.approx([3e-3, 2e-3, 1e-3])
    tokenizer, (sequence,) = (
        AutoTokenizer.from_pretrained(tmp_path),
        next(truetune.inspect(result.settings).records())["sequences"],
    )
    text = tokenizer.decode(sequence["input_ids"]).removeprefix(tokenizer.bos_token or "")
    assert text == rows[0]["instruction"] + rows[0]["content"] + tokenizer.eos_token
    check_agrees(build_config(result.settings, deepspeed=RECIPES / "llama_instructions_deepspeed.json"), processes=2)


def test_shakespeare(tmp_path, shared_data, tiny_gpt2):
    text = tmp_path / "start.txt"
    text.write_text((shared_data / "tinyshakespeare.txt").read_text()[:20_000])
    settings = {"data": text, "tokenizer": tiny_gpt2, "max_length": 32, "max_steps": 8, "sample_max_new_tokens": 4}
    result = truetune.train(RECIPES / "shakespeare.yaml", **SHRUNK, **settings, output_dir=tmp_path / "run")
    assert result.eval["eval_loss"] < result.metrics[0]["loss"] - 0.3
    assert read_jsonl(tmp_path / "run" / "samples.jsonl")[-1]["prompt"] == "ROMEO:\n"
