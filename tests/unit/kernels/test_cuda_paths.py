"""The GPU paths beside their plain twins. Their arithmetic is tested on any machine, their kernels on a GPU."""

import random
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.attention.flex_attention import flex_attention

import truetune
from tests.helpers.tiny import make_model, pair_rows, save_model, sft_rows, step_lines
from truetune.batch import Packing, build_batch
from truetune.cli.main import main
from truetune.distributed.engines.engine import Engine
from truetune.kernels import compiled, fast_path
from truetune.kernels.cuda import adapters
from truetune.kernels.cuda.attention import FusedAttention, varlen_attention
from truetune.kernels.cuda.flex import flex_tree_attention
from truetune.kernels.cuda.head import fusable_softmax
from truetune.kernels.cuda.indexing import BLOCK, block_plan
from truetune.model.attention import AttentionCall, plain_attention
from truetune.model.dropout import AttentionDropout
from truetune.model.heads import LogitTransform, plain_softmax
from truetune.model.scorer import Scorer
from truetune.tree import TokenPath, Tree

CPU = torch.device("cpu")


def forest(seed):
    """Forks within and between examples, over several blocks."""
    rng = random.Random(seed)

    def words(most):
        return [rng.randrange(5, 300) for _ in range(rng.randint(2, most))]

    system = words(40)
    prompts = [system * rng.randint(0, 1) + words(150) for _ in range(3)]
    trees = [Tree(tuple(TokenPath.of(prompt + words(90)) for _ in range(rng.randint(1, 3)))) for prompt in prompts]
    return build_batch(trees, Packing(multiple=64))


def inputs(batch, device=CPU, dtype=torch.float32, sizes=(16, 16, 16), **options):
    torch.manual_seed(0)
    shapes = [(1, heads, batch.tokens, size) for heads, size in zip((4, 2, 2), sizes, strict=True)]
    tensors = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    if options.get("sinks"):
        options["sinks"] = torch.randn(4, device=device, requires_grad=True)
    if options.get("dropout"):
        pool, offsets = torch.rand(2000) > 0.3, torch.randint(1000, (4, batch.tokens))
        options["dropout"] = AttentionDropout(0.3, pool.to(device), offsets.to(device))
    return tensors, AttentionCall(batch.segments, 0.3, **options)


def with_gradients(kernel, tensors, call):
    output = kernel(*tensors, call).float()
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.device)
    leaves = tensors if call.sinks is None else [*tensors, call.sinks]
    return [output, *(gradient.float() for gradient in torch.autograd.grad((output * weights).sum(), leaves))]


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


VARLEN_CASES = [{}, {"window": 20}, {"sizes": (20, 20, 12)}]
FLEX_CASES = [{"softcap": 1.5, "window": 20}, {"sinks": True}, {"chunk": 32}, {"dropout": True}]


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


def curves(folder, *variants, **settings):
    runs = [truetune.train(**settings | variant, output_dir=folder / str(at)) for at, variant in enumerate(variants)]
    return [[(line["loss"], line["grad_norm"]) for line in step_lines(run.output_dir)] for run in runs]


SHORT_RUN = {"nproc": 1, "batch_size": 8, "learning_rate": 1e-3, "sample_max_new_tokens": 2, "micro_batch_tokens": 128}


def test_compiled_blocks_give_the_same_curve(tiny_llama, tmp_path, monkeypatch, capsys):
    graphs, real_compile = [], torch.compile

    def tracing_only(function, **options):  # generating code takes minutes on a CPU
        return real_compile(function, backend=lambda graph, _: graphs.append(graph) or graph.forward)

    monkeypatch.setattr(torch, "compile", tracing_only)
    settings = SHORT_RUN | {"model": tiny_llama, "data": sft_rows(16), "precision": "fp32", "device": "cpu"}
    torch.testing.assert_close(*curves(tmp_path, {"compile": True}, {}, **settings), rtol=1e-4, atol=0)
    assert graphs
    assert "slower twin" not in capsys.readouterr().err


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


@pytest.mark.cuda
@pytest.mark.parametrize("options", VARLEN_CASES + FLEX_CASES, ids=str)
def test_attention_on_the_gpu(options, capsys):
    tensors, call = inputs(forest(3), torch.device("cuda"), torch.bfloat16, **options)
    exact = with_gradients(plain_attention, [tensor.detach().float().requires_grad_() for tensor in tensors], call)
    for found, expected in zip(with_gradients(FusedAttention(), tensors, call), exact, strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()
    assert not capsys.readouterr().err


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("family", "on_gpu", "settings"),
    [
        ("llama", {"precision": "fp32"}, {}),
        ("llama", {"precision": "fp16", "gradient_checkpointing": True}, {"lora_r": 4}),
        ("llama", {"compile": True}, {"optim": "muon"}),
        ("llama", {"compile": True, "gradient_checkpointing": True}, {"lora_r": 4, "data": pair_rows(16)}),
        ("llama", {"optim": "paged_adamw_32bit"}, {"lora_r": 4, "load_in_4bit": True}),
        ("gemma2", {}, {"data": pair_rows(16)}),
        ("gpt2", {}, {}),
        ("gpt2", {"compile": True}, {"num_train_epochs": 2}),
    ],
)
def test_a_gpu_run_follows_the_cpus(tmp_path, capsys, family, on_gpu, settings):
    if settings.get("load_in_4bit"):
        pytest.importorskip("bitsandbytes")
    model = save_model(tmp_path / "model", family, hidden_size=64)
    settings = SHORT_RUN | {"model": model, "data": sft_rows(16)} | settings
    found, expected = curves(tmp_path, on_gpu, {"device": "cpu", "precision": "fp32", "fast_paths": False}, **settings)
    torch.testing.assert_close(found, expected, rtol=1e-3 if on_gpu.get("precision") == "fp32" else 0.05, atol=0)
    report = capsys.readouterr().err
    assert "cuda:0" in report
    assert "slower twin" not in report
    assert "padded" not in report


@pytest.mark.cuda
def test_the_host_never_waits_for_the_gpu_inside_a_step(tiny_llama, tmp_path, monkeypatch):
    accumulate, steps = Engine.accumulate, []

    def watched(engine, batches, loss_of):
        steps.append(len(batches))
        torch.cuda.set_sync_debug_mode("error" if len(steps) > 1 else "default")  # the first step may compile
        try:
            accumulate(engine, batches, loss_of)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Engine, "accumulate", watched)
    truetune.train(model=tiny_llama, data=pair_rows(24), lora_r=4, output_dir=tmp_path, **SHORT_RUN)
    assert len(steps) == 3
    assert min(steps) > 1


@pytest.mark.cuda
def test_doctor_passes_on_the_gpu(capsys):
    assert main(["doctor"]) == 0
    assert "On cuda:0" in capsys.readouterr().out
