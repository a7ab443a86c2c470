"""The GPU paths beside their references. Their arithmetic is tested on any machine, their kernels on a GPU."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.attention.flex_attention import flex_attention

from tests.helpers.kernel_cases import (
    FLEX_CASES,
    SHORT_RUN,
    VARLEN_CASES,
    assert_same_training,
    forest,
    inputs,
    with_gradients,
)
from tests.helpers.tiny import make_model, sft_rows
from truetune.batch import Packing, build_batch
from truetune.cli.main import main
from truetune.kernels import compiled, fast_path
from truetune.kernels.cuda import adapters
from truetune.kernels.cuda.attention import varlen_attention
from truetune.kernels.cuda.flex import flex_tree_attention
from truetune.kernels.cuda.head import fusable_softmax
from truetune.kernels.cuda.indexing import BLOCK, block_plan
from truetune.model.attention import plain_attention
from truetune.model.heads import LogitTransform, plain_softmax
from truetune.model.scorer import Scorer
from truetune.tree import TokenPath, Tree

CPU = torch.device("cpu")


def varlen_as_documented(
    query, key, value, query_starts, key_starts, most_queries, most_keys, *, scale, window_size, **_
):
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert query_starts.diff().max() <= most_queries
    assert key_starts.diff().max() <= most_keys
    assert query.shape[-1] == value.shape[-1]
    assert query.shape[-1] % 8 == 0
    left, right = window_size
    outputs = []
    sizes = key_starts.diff().tolist()
    for q, k, v in zip(query.split(query_starts.diff().tolist()), key.split(sizes), value.split(sizes), strict=True):
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        seen = (ahead <= right) & ((ahead >= -left) | (left < 0))
        heads_first = [part.transpose(0, 1) for part in (q, k, v)]
        output = torch.nn.functional.scaled_dot_product_attention(*heads_first, seen, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("options", VARLEN_CASES, ids=str)
def test_varlen_arithmetic(options):
    tensors, call = inputs(forest(1), **options)
    found = with_gradients(lambda *parts: varlen_attention(*parts, kernel=varlen_as_documented), tensors, call)
    torch.testing.assert_close(found, with_gradients(plain_attention, tensors, call), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("options", FLEX_CASES, ids=str)
def test_flex_arithmetic(options):
    tensors, call = inputs(forest(2), **options)
    with torch.no_grad():  # flex attention has no backward on a CPU
        found = flex_tree_attention(flex_attention, *(tensor.detach() for tensor in tensors), call)
        torch.testing.assert_close(found, plain_attention(*tensors, call), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("seed", range(5))
def test_no_block_that_a_query_sees_is_skipped(seed, window):
    batch = forest(seed)
    plan = block_plan(batch.segments, window, CPU)
    listed = [
        set(row[:count].tolist()) for row, count in zip(plan.key_blocks[0, 0], plan.key_block_counts[0, 0], strict=True)
    ]
    for segment in range(len(batch.segments)):
        keys = batch.segments.keys(segment)
        for position, token in enumerate(keys):
            assert plan.positions[token] == position
            assert set(keys[: position + 1][-(window or 0) :] // BLOCK) <= listed[token // BLOCK]


def test_blocks_of_other_documents_are_skipped():
    documents = [Tree((TokenPath.of([token] * (2 * BLOCK + 1)),)) for token in (1, 2)]
    plan = block_plan(build_batch(documents, Packing()).segments, None, CPU)
    assert plan.key_block_counts.flatten().tolist() == [1, 2, 1, 2]


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 3.0)])
def test_head_arithmetic(transform):
    logits, targets = 4 * torch.randn(9, 50), torch.arange(9)
    torch.testing.assert_close(
        *(kernel(logits, targets, transform, True) for kernel in (fusable_softmax, plain_softmax))
    )


def test_adapter_arithmetic():
    model = get_peft_model(make_model(), LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    scorer, batch = Scorer(model, CPU, torch.float32), replace(forest(0), segments=None, attention_mask=None)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def outcome():
        log_probs = scorer(batch).log_probs
        return log_probs, torch.autograd.grad(log_probs.mean(), trained)

    expected = outcome()
    adapters.install(scorer)
    assert sum("forward" in vars(module) for module in model.modules()) == 14
    torch.testing.assert_close(outcome(), expected, rtol=1e-4, atol=1e-5)


def test_a_kernel_that_fails_to_compile_falls_back_with_a_notice(capsys):
    def broken_backend(graph, example_inputs):
        raise RuntimeError("no such instruction")

    run = compiled.compiled_or_plain("a sine", lambda x: x.sin(), torch.sin, backend=broken_backend)
    assert run(torch.ones(2)).equal(torch.ones(2).sin())
    assert "Compiling a sine failed" in capsys.readouterr().err


def test_compiled_blocks_give_the_same_curve_and_weights(tiny_llama, tmp_path, monkeypatch, capsys):
    graphs, real_compile = [], torch.compile

    def tracing_only(function, **options):  # generating code takes minutes on a CPU
        return real_compile(function, backend=lambda graph, _: graphs.append(graph) or graph.forward)

    monkeypatch.setattr(torch, "compile", tracing_only)
    settings = SHORT_RUN | {"model": tiny_llama, "data": sft_rows(16), "precision": "fp32", "device": "cpu"}
    assert_same_training(tmp_path, settings, {"compile": True}, {})
    assert graphs
    assert "slower reference implementation" not in capsys.readouterr().err


def test_doctor_tries_each_path_and_reports_a_wrong_one(monkeypatch, capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert f"torch         {torch.__version__}"[:18] in report
    assert "llama with LoRA, fp32  ok: packed batches" in report

    def blind(scorer):
        return scorer.replan(attention=lambda query, key, value, call: query.transpose(1, 2) * 9)

    monkeypatch.setattr(
        "truetune.planning.doctor.fast_paths_for", lambda *_: [fast_path.FastPath("blind attention", blind)]
    )
    assert main(["doctor"]) == 1
    assert "FAILED: blind attention" in capsys.readouterr().out


def test_the_comparison_of_runs_sees_updates_that_are_one_percent_off(tiny_llama, tmp_path):
    settings = SHORT_RUN | {"model": tiny_llama, "data": sft_rows(8), "precision": "fp32", "device": "cpu"}
    with pytest.raises(AssertionError):
        assert_same_training(tmp_path, settings, {"learning_rate": 1.01e-3}, {})
