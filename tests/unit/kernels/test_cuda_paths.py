"""The GPU paths beside their references. Their arithmetic is tested on any machine, their kernels on a GPU."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model

import truetune
from tests.helpers.kernel_cases import (
    SHORT_RUN,
    VARLEN_CASES,
    assert_same_training,
    forest,
    inputs,
    with_gradients,
)
from tests.helpers.tiny import make_model, save_model, sft_rows
from truetune.cli.main import main
from truetune.core.batch import Packing, build_batch
from truetune.core.tree import TokenPath, Tree
from truetune.kernels import compiled, cuda, fast_path, startup_check
from truetune.kernels.config import KernelConfig
from truetune.kernels.cuda import adapters, attention, indexing
from truetune.kernels.cuda.attention import FusedAttention, varlen_attention
from truetune.kernels.cuda.indexing import block_plan
from truetune.model.layers.attention import plain_attention
from truetune.model.scorer import Scorer
from truetune.planning import doctor

CPU, BLOCK = torch.device("cpu"), 64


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


def efficient_as_documented(query, key, value, bias, *rest, scale):
    *starts, dropout, mask_type, log_sums = rest
    assert (bias, dropout, mask_type, log_sums) == (None, 0, 2, True)
    assert len(query) == 1 and query.shape[2] == key.shape[2] and key.is_contiguous()
    return [varlen_as_documented(query[0], key[0], value[0], *starts, scale=scale, window_size=(-1, 0))[None]]


@pytest.mark.parametrize("options", [{}, {"sizes": (20, 20, 12)}, {"window": 20}], ids=str)
def test_arithmetic_before_ampere(options, monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "_efficient_attention_forward", efficient_as_documented, raising=False)
    tensors, call = inputs(forest(1), **options)
    found = with_gradients(FusedAttention(flash=False), tensors, call)
    torch.testing.assert_close(found, with_gradients(plain_attention, tensors, call), rtol=1e-4, atol=1e-4)
    assert not fast_path.forget_failures()


def windows(starts, length=30, multiple=1):
    trees = [Tree((TokenPath.of([start] + [at] * length),)) for at, start in enumerate(starts)]
    return build_batch(trees, Packing(multiple=multiple))


@pytest.mark.parametrize("multiple", [1, 64])
@pytest.mark.parametrize("starts", [[0], [0, 1, 2], [0, 1, 1]], ids=str)
def test_dense_arithmetic(starts, multiple, monkeypatch):
    monkeypatch.setattr(indexing, "_SHORTEST_WINDOW", 8)
    monkeypatch.setattr(indexing, "_SHORTEST_ALONE", 8)
    tensors, call = inputs(windows(starts, multiple=multiple))
    found = with_gradients(FusedAttention(packed=False, dense=True, tree=pytest.fail), tensors, call)
    torch.testing.assert_close(found, with_gradients(plain_attention, tensors, call), rtol=1e-4, atol=1e-4)
    assert not fast_path.forget_failures()


def test_only_long_or_recurring_shapes_are_dense():
    batches = windows([0, 1], 1024), windows([0], 20000, 64), windows([0], 4000), windows([0, 1], 100), forest(0)
    dense = [indexing.dense_plan(batch.segments, CPU) is not None for batch in batches]
    assert dense == [True, True, False, False, False]


def test_a_wrong_dense_kernel_is_turned_off_alone(monkeypatch):
    monkeypatch.setattr(attention, "_causal", lambda rows, scale, causal=attention._causal: causal(rows, scale * 1.01))
    kinds = {"tree attention": {"tree": plain_attention}, "dense attention": {"dense": True}}
    paths = [attention.fast_path(name, **kernels) for name, kernels in kinds.items()]
    monkeypatch.setattr(startup_check, "fast_paths_for", lambda *_: paths)
    plan = startup_check.build_plan(Scorer(make_model(), CPU, torch.float32), KernelConfig())
    assert plan.fast_paths == ("tree attention",) and plan.attention == FusedAttention(
        packed=False, tree=plain_attention
    )


@pytest.mark.parametrize(("capability", "dense"), [((7, 5), False), ((9, 0), True)])
def test_without_triton_torchs_kernels_stay_on_and_that_is_said(capability, dense, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(cuda, "why_no_triton", lambda: "it is not installed")
    names = [path.name for path in cuda.fast_paths(Scorer(make_model(), CPU, torch.float16))]
    assert names == ["attention", *["dense attention"] * dense, "adapters"]
    assert "The Triton kernels are off" in capsys.readouterr().err


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("seed", range(5))
def test_no_block_that_a_query_sees_is_skipped(seed, window):
    batch = forest(seed)
    plan = block_plan(batch.segments, batch.tokens + BLOCK, BLOCK, window, CPU)
    listed = [set(row[:count].tolist()) for row, count in zip(plan.key_blocks, plan.key_counts, strict=True)]
    for segment in range(len(batch.segments)):
        keys = batch.segments.keys(segment)
        for position, token in enumerate(keys):
            assert plan.positions[token] == position
            assert set(keys[: position + 1][-(window or 0) :] // BLOCK) <= listed[token // BLOCK]


def test_blocks_of_other_documents_are_skipped():
    documents = [Tree((TokenPath.of([token] * (2 * BLOCK + 1)),)) for token in (1, 2)]
    plan = block_plan(build_batch(documents, Packing()).segments, 4 * BLOCK, BLOCK, None, CPU)
    assert plan.key_counts.tolist() == [1, 2, 1, 2]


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

    run = compiled.compiled_or_plain("a sine", lambda x: x.sin(), backend=broken_backend)
    assert run(torch.ones(2)).equal(torch.ones(2).sin())
    assert "Compiling a sine failed" in capsys.readouterr().err


@pytest.mark.on_request  # the simulated GPU compares a compiled run too
def test_compiled_blocks_give_the_same_curve_and_weights(tiny_llama, tmp_path, monkeypatch, capsys):
    graphs, real_compile = [], torch.compile

    def tracing_only(function, **options):  # generating code takes minutes on a CPU
        return real_compile(function, backend=lambda graph, _: graphs.append(graph) or graph.forward)

    monkeypatch.setattr(torch, "compile", tracing_only)
    settings = SHORT_RUN | {"model": tiny_llama, "data": sft_rows(16), "precision": "fp32", "device": "cpu"}
    assert_same_training(tmp_path, settings, {"compile": True}, {})
    assert graphs
    assert "slower reference implementation" not in capsys.readouterr().err


def test_a_checkpointed_block_runs_compiled_twice(tmp_path, monkeypatch):
    products = []

    def counting(graph, _):
        count = sum("linear" in str(node.target) for node in graph.graph.nodes)
        return lambda *inputs: products.append(count) or graph(*inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    settings = {"precision": "fp32", "fast_paths": False, "compile": True, "gradient_checkpointing": True}
    trainer = truetune.Trainer(model=save_model(tmp_path, num_hidden_layers=1), **settings)
    products.clear()
    trainer.forward_backward(sft_rows(2))
    assert sum(products) == 2 * 7


def test_doctor_tries_each_path_and_reports_a_wrong_one(monkeypatch, capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert f"torch         {torch.__version__}"[:18] in report
    assert re.search(r"llama with LoRA, fp32\n  path .* gradient error\n  packed batches +kept +\d\.\de[-+]\d", report)

    def blind(query, key, value, call):
        return query.transpose(1, 2) * 9

    monkeypatch.setattr(
        "truetune.kernels.cpu.fast_paths",
        lambda *_: [fast_path.FastPath.kernel("blind attention", attention=blind)],
    )
    monkeypatch.setattr(doctor, "_MODELS", {"llama": doctor._MODELS["llama"]})
    assert main(["doctor"]) == 1
    assert re.search("blind attention +wrong +its log-probs differ", capsys.readouterr().out)


def test_the_comparison_of_runs_sees_updates_that_are_one_percent_off(tiny_llama, tmp_path):
    settings = SHORT_RUN | {"model": tiny_llama, "data": sft_rows(8), "precision": "fp32", "device": "cpu"}
    with pytest.raises(AssertionError):
        assert_same_training(tmp_path, settings, {"learning_rate": 1.01e-3}, {})
