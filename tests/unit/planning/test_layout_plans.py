"""What `truetune plan` knows of long sequences and of experts."""

import pytest
from transformers import LlamaConfig, MixtralConfig

import truetune
from tests.helpers.tiny import make_tokenizer, write_jsonl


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
