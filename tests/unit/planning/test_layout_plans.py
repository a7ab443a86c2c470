"""What `truetune plan` knows of long sequences, of experts and of many machines."""

import re

import pytest
from transformers import LlamaConfig, MixtralConfig

import truetune
from tests.helpers.tiny import make_tokenizer, write_jsonl
from truetune.cli.main import main


def plan(folder, config, tokens, **settings):
    config.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    data = write_jsonl(folder / "rows.jsonl", [{"input_ids": [5] * tokens}] * 2)
    given = {"model": str(folder), "data": data, "max_length": tokens, "gpu": "h100", "fsdp": True, "nproc": 8}
    given |= {"gradient_checkpointing": True, "offload_checkpoints": False}
    return truetune.plan(**given | {"mlp_tile_tokens": tokens, "micro_batch_tokens": tokens} | settings)


def test_context_parallel_divides_the_activations_and_is_advised(tmp_path):
    config = LlamaConfig(max_position_embeddings=2**20)
    whole, divided = (plan(tmp_path, config, 2**17, context_parallel_size=size) for size in (1, 8))
    assert divided.parts["activations"] == pytest.approx(whole.parts["activations"] / 8, rel=0.01)
    assert divided.parts["weights"] == whole.parts["weights"]
    assert divided.fits and not whole.fits
    assert any("context_parallel_size" in change.settings for change in plan(tmp_path, config, 2**20).changes)


def test_expert_parallel_gathers_fewer_weights(tmp_path):
    whole, divided = (plan(tmp_path, MixtralConfig(), 64, expert_parallel_size=size).parts for size in (1, 8))
    layer = 8 * 3 * 4096 * 14336  # two layers' experts are gathered at once, with their gradients
    assert whole["gathered weights"] - divided["gathered weights"] == pytest.approx(2 * 8 * layer * 7 / 8)
    assert divided["weights"] == whole["weights"]


def test_the_forecast_for_1024_gpus_is_printed(tmp_path, capsys):
    LlamaConfig().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [5] * 1024}] * 2)
    assert main(["plan", "--model", str(tmp_path), "--data", data, *"--gpu h100 --nproc 1024 --fsdp".split()]) == 0
    printed = capsys.readouterr().out
    weights = 6.738e9  # of Llama 2 7B
    assert f"checkpoints of {12 * weights / 1e9:.1f} GB" in printed  # with both of Adam's moments
    assert re.search(rf"host memory +{12 * weights / 1024 / 2**30:.2f} GiB", printed)
    assert re.search(r"time, on paper +[\d.]+ s a step", printed)
    # In one pass, a GPU passes on its group's bf16 weights twice, and fp32 gradients once.
    sent = float(re.search(r"a GPU sends ([\d.]+) GB", printed)[1])
    assert sent == pytest.approx(8 * weights / 1e9, rel=0.1)
    assert "sharded within groups of" in printed
