"""The writer of models, against transformers' and peft's own."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import truetune
from tests.helpers.tiny import make_model, sft_rows
from truetune.model.weights import checksums, tensor_files
from truetune.model.writing.writer import weights_of, write_whole
from truetune.runs.saving import save_weights


def stored(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("llama", {}), ("gpt2", {}), ("gpt_neox", {"tie_word_embeddings": False}), ("mixtral", {"num_local_experts": 2})],
)
def test_a_new_model_is_written_as_save_pretrained_writes_it(tmp_path, monkeypatch, family, sizes):
    model = make_model(family, **sizes)
    model.save_pretrained(tmp_path / "theirs")
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 40_000)  # less than the embedding
    (ours := tmp_path / "ours").mkdir()
    written = write_whole(ours, model, weights_of(model))
    torch.testing.assert_close(stored(ours), stored(tmp_path / "theirs"), rtol=0, atol=0)
    assert json.loads((ours / "config.json").read_text()) == json.loads((tmp_path / "theirs/config.json").read_text())
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(ours).state_dict(), model.state_dict())
    assert len(written) > 1 and list(written.values()) == checksums.tensor_checksums([ours / name for name in written])


@pytest.mark.parametrize("method", [{}, {"lora_r": 2}], ids=["full", "lora"])
def test_a_sync_has_the_weights_of_a_save_and_no_more(tiny_llama, tmp_path, method):
    trainer = truetune.Trainer(model=tiny_llama, fast_paths=False, device="cpu", **method)
    trainer.forward_backward(sft_rows(2))
    trainer.optim_step(1e-2)
    save_weights(trainer.setup, trainer.engine, tmp_path / "sync")
    torch.testing.assert_close(stored(tmp_path / "sync"), stored(trainer.save(tmp_path / "save")), rtol=0, atol=0)
    assert len(list((tmp_path / "sync").iterdir())) == 2
    if method:
        trainer.model.save_pretrained(tmp_path / "peft")
        torch.testing.assert_close(stored(tmp_path / "sync"), stored(tmp_path / "peft"), rtol=0, atol=0)


def test_a_large_file_is_read_once_for_its_checksum_and_its_fingerprint(tiny_llama, tmp_path, monkeypatch):
    read, files = checksums._read_checksums, []
    monkeypatch.setattr(checksums, "_REMEMBERED_FROM_BYTES", 0)
    monkeypatch.setattr(checksums, "_read_checksums", lambda file: files.append(file) or read(file))
    base = truetune.export(tiny_llama, tmp_path / "base").path
    assert not files
    settings = {"lora_r": 2, "max_steps": 1, "fast_paths": False, "sample_max_new_tokens": 1}
    truetune.train(model=base, data=sft_rows(2), output_dir=tmp_path / "run", **settings)
    assert files == [base / "model.safetensors"]
