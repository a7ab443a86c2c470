"""Screening on a GPU: a real fault kills the child's context, and the run goes on."""

from dataclasses import replace

import pytest
import torch

import truetune
from tests.helpers.tiny import save_model, sft_rows
from truetune.distributed.engines import screening
from truetune.kernels import cuda, selection
from truetune.kernels.fast_path import FastPath
from truetune.kernels.screening import first_blocks, verdicts

pytestmark = pytest.mark.cuda


def test_a_kernel_that_faults_costs_only_itself(tmp_path, monkeypatch):
    def out_of_bounds(_module, _inputs, output):
        return output + output[torch.tensor([1 << 20], device=output.device)]

    faulting = FastPath("faulting", lambda scorer: scorer.base.model.norm.register_forward_hook(out_of_bounds).remove)
    subject = first_blocks.FirstBlocks.subject
    offered = cuda.fast_paths

    def with_fault(blocks, share):
        return replace(subject(blocks, share), paths_for=lambda *given: [faulting, *selection.fast_paths_for(*given)])

    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(screening, "_SCREENED_FROM_WEIGHTS", 0)
    monkeypatch.setattr(first_blocks.FirstBlocks, "subject", with_fault)
    monkeypatch.setattr(cuda, "fast_paths", lambda scorer: [faulting, *offered(scorer)])
    model = save_model(tmp_path / "model", "llama", hidden_size=128, max_position_embeddings=2048)
    trainer = truetune.Trainer(model=model, lora_r=8, max_length=1024)

    (record,) = verdicts.latest_records(5)
    print(verdicts.table(record.verdicts))
    failed = [(verdict.path, verdict.result) for verdict in record.verdicts if verdict.result not in ("kept", "slower")]
    assert failed == [("faulting", "crashed")]
    kept = {verdict.path for verdict in record.verdicts[1:] if verdict.result == "kept"}
    assert set(trainer.engine.scorer.plan.fast_paths) == kept | {"TF32"}
    assert trainer.forward_backward(sft_rows(2))["loss"] > 0
