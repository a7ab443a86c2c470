"""The real SmolVLM, at a small image size."""

import json

import pytest
import torch
from huggingface_hub import snapshot_download

import truetune
from benchmarks.images import MODEL, one_tile, write_rows
from tests.helpers.vision import Own


@pytest.fixture
def folder():
    try:
        return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


@pytest.mark.on_request
def test_smolvlm_scores_as_its_own_forward_and_learns(folder, tmp_path):
    rows = [json.loads(line) for line in write_rows(tmp_path, "train", 2).read_text().splitlines()]
    trainer = truetune.Trainer(model=folder, processor_kwargs=one_tile(128), precision="fp32", lora_r=4, device="cpu")
    assert trainer.engine.scorer.packing.packed
    own = Own(folder, tmp_path, trainer.model, **one_tile(128))
    with torch.no_grad():
        expected = torch.cat([own.log_probs(row) for row in rows])
    before = trainer.forward_backward(rows)["loss"]
    assert before == pytest.approx(-expected.mean().item(), rel=1e-4)
    trainer.optim_step(1e-3)
    assert -torch.cat(trainer.log_probs(rows)).mean() < 0.9 * before
