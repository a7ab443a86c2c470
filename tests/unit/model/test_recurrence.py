"""Hybrids on packed trees, beside their own forward on one sequence at a time."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5

import truetune
from tests.helpers import oracle
from tests.helpers.architectures import save_family
from tests.helpers.notices import said_notices
from tests.helpers.tiny import pair_rows, sft_rows
from truetune.core.batch import Packing, build_batch
from truetune.core.tree import TokenPath, Tree
from truetune.kernels import cpu, cuda
from truetune.model.layers import recurrence

torch_chunk_gated_delta_rule = recurrence.in_torch(modeling_qwen3_5.torch_chunk_gated_delta_rule)
forests = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=6)


def segments_of(sequences):
    return build_batch([Tree((TokenPath.of(tokens),)) for tokens in sequences], Packing(multiple=4)).segments


@given(forests)
def test_a_run_and_its_parents_are_a_tokens_ancestors(sequences):
    segments = segments_of(sequences)
    runs = recurrence.runs_of(segments)
    assert [token for run in runs for token in range(run.start, run.stop)] == list(range(segments.query_starts[-1]))
    for at in range(len(segments)):
        run, path = next(run for run in runs if run.stop == segments.query_starts[at + 1]), []
        while run:
            path, run = [*range(run.start, run.stop), *path], None if run.parent is None else runs[run.parent]
        assert path == segments.keys(at).tolist()


def variable_length(query, key, value, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu, **options):
    """fla's calling convention, on transformers' reference implementation."""
    assert torch.equal(cu_seqlens, cu_seqlens_cpu)
    results = [
        torch_chunk_gated_delta_rule(
            *(part[:, start:stop] for part in (query, key, value, g, beta)),
            initial_state=None if initial_state is None else initial_state[at : at + 1],
            **options,
        )
        for at, (start, stop) in enumerate(pairwise(cu_seqlens_cpu.tolist()))
    ]
    return torch.cat([output for output, _ in results], 1), torch.cat([state for _, state in results])


@pytest.mark.parametrize("kernel", [None, variable_length])
def test_a_branch_starts_from_its_parents_state(kernel):
    segments = segments_of([[1] * 150, [1] * 70 + [2] * 9, [1] * 70 + [2] * 3 + [0] * 5, [0, 1, 2]])
    torch.manual_seed(0)
    tokens = int(segments.query_starts[-1])
    inputs = [*torch.randn(3, 1, tokens, 2, 8).double(), -torch.rand(1, tokens, 2) / 20, torch.rand(1, tokens, 2)]
    options = {"use_qk_l2norm_in_kernel": True}
    found, _ = recurrence.tree_delta_rule(torch_chunk_gated_delta_rule, kernel, segments, *inputs, **options)
    for path in map(segments.keys, range(len(segments))):
        expected, _ = torch_chunk_gated_delta_rule(*(part[:, path] for part in inputs), **options)
        torch.testing.assert_close(found[:, path], expected, atol=1e-5, rtol=1e-4)


def refuse(_gradient):
    raise RuntimeError("not on this card")


@pytest.mark.parametrize(
    ("backward", "packing", "notice"),
    [
        (torch.clone, True, None),
        (torch.clone, False, None),
        (refuse, True, "not on this card"),
        (lambda gradient: gradient * 1.1, True, "its gradients for"),
        (lambda gradient: gradient * 1.1, False, "its gradients for"),
    ],
    ids=["sound", "sound-padded", "refuses", "wrong", "wrong-padded"],
)
def test_fla_is_used_only_if_it_passes_the_start_up_check(backward, packing, notice, tmp_path, monkeypatch):
    calls = []

    def chunk_gated_delta_rule(query, key, value, g, beta, use_qk_l2norm_in_kernel, **options):
        calls.append(query)
        kernel = variable_length if "cu_seqlens" in options else torch_chunk_gated_delta_rule
        output, state = kernel(query, key, value, g, beta, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, **options)
        if output.requires_grad:
            output.register_hook(backward)
        return output, state

    folder, _ = save_family(tmp_path, "qwen3_5_text")
    for name in "fla", "fla.ops.gated_delta_rule", "fla_on_any_device":
        monkeypatch.setitem(sys.modules, name, package := module_from_spec(ModuleSpec(name, None)))
        package.chunk_gated_delta_rule = package.stand_in = chunk_gated_delta_rule
    as_installed = use_kernel_func_from_hub_with_fallback("stand_in", "fla_on_any_device")
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", as_installed(torch_chunk_gated_delta_rule))
    monkeypatch.setattr(cpu, "fast_paths", cuda.delta_rule_paths)
    with said_notices() as notices:
        trainer = truetune.Trainer(model=folder, precision="fp32", packing=packing)
    calls.clear()
    trainer.forward_backward(sft_rows(2))
    assert trainer.engine.scorer.packing.packed == packing and bool(calls) == (notice is None)
    assert [notice in text for text in notices if "the delta rule is off" in text] == [True] * bool(notice)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "nemotron_h"])
def test_a_dpo_step_with_checkpointing_is_the_models_own(family, tmp_path, capsys):
    folder, _ = save_family(tmp_path / "base", family)
    settings = {"model": folder, "data": pair_rows(3), "gradient_checkpointing": True} | oracle.ONE_SGD_STEP
    run = truetune.train(**settings, router_aux_loss_coef=0, output_dir=tmp_path / "run").output_dir
    assert "packed," in capsys.readouterr().err
    model, rows = oracle.load(folder), oracle.sequences(folder, settings["data"])
    loss = oracle.dpo_loss(model, oracle.load(folder), rows)
    for weight in model.parameters():  # the experts that no token reaches
        loss = loss + 0 * weight.sum()
    oracle.assert_step_matches(run, folder, loss, model)
