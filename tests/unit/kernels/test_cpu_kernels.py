"""Each native kernel against plain torch, in values and gradients."""

import platform

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from truetune.core.batch import Packing, build_batch
from truetune.core.tree import TokenPath, Tree
from truetune.kernels.cpu import attention, dropout, head, native, norms, product, projection, rotary
from truetune.kernels.cpu.build import cpu_features, load
from truetune.model.layers.attention import AttentionCall, plain_attention
from truetune.model.layers.dropout import AttentionDropout, plain_drop
from truetune.model.layers.heads import HeadCall, LogitTransform, pick

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="the kernels are written for Linux")
FP32, BF16 = torch.float32, torch.bfloat16
TOLERANCE = {FP32: 1e-5, BF16: 1.5e-2}
both_precisions = pytest.mark.parametrize("dtype", [FP32, BF16], ids=["fp32", "bf16"])
BUILDS = {"this-cpu": ""}
if "avx512f" in cpu_features():
    BUILDS |= {"8-lanes": "-mno-avx512f", "4-lanes": "-mno-avx2 -mno-avx512f"}


@pytest.fixture(scope="module", params=BUILDS, autouse=True)
def build(request):
    """Narrower vectors, and no bf16 instructions, stand in for older CPUs. Three threads give uneven shares."""
    library = load(BUILDS[request.param])
    threads = torch.get_num_threads()
    torch.set_num_threads(3 if request.param == "this-cpu" else 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "library", lambda: library)
        patch.setattr(product, "beats_torch", lambda _: True)
        yield
    torch.set_num_threads(threads)


def randn(*shape, dtype=FP32):
    return torch.randn(*shape).to(dtype)


def assert_near(found, expected, dtype):
    assert found.shape == expected.shape
    assert (found.double() - expected.double()).norm() <= TOLERANCE[dtype] * expected.double().norm()


def assert_matches_reference(fast, plain, inputs, dtype, upstream=None):
    """`plain` runs in fp32 on the same numbers."""
    results = []
    for function, convert in (fast, torch.clone), (plain, lambda x: x.float().clone()):
        leaves = [convert(x).requires_grad_() for x in inputs]
        out = function(*leaves)
        upstream = randn(*out.shape, dtype=dtype) if upstream is None else upstream
        results.append([out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))])
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected, dtype)


sizes = st.sampled_from([1, 2, 5, 16, 33, 48, 65, 200])
operands = st.tuples(st.sampled_from([FP32, BF16]), st.booleans(), st.integers(0, 3))


def operand(rows, columns, kind):
    dtype, transposed, gap = kind
    if transposed:
        return operand(columns, rows, (dtype, False, gap)).T
    whole = torch.full((rows + 1, columns + 2 * gap), torch.nan, dtype=dtype)  # reading past an edge shows
    return whole[:rows, gap : gap + columns].copy_(randn(rows, columns, dtype=BF16))


@both_precisions
@settings(max_examples=30)
@given(sizes, sizes, st.lists(st.tuples(sizes, operands, operands), min_size=1, max_size=5))
@example(1201, 70, [(1701, (BF16, True, 1), (FP32, False, 0))])  # several tasks down, and several passes
@example(50, 801, [(900, (BF16, False, 0), (BF16, True, 0)), (16, (FP32, False, 0), (FP32, True, 0))] * 2)  # slabs
def test_products_of_any_shape_precision_and_orientation(dtype, rows, columns, parts):
    torch.manual_seed(0)
    terms = [(operand(rows, depth, left), operand(depth, columns, right)) for depth, left, right in parts]
    bias, around = randn(columns), torch.zeros(rows + 1, columns + 3)
    expected = bias + 0.5 * sum(a.double() @ b.double() for a, b in terms)

    out = product.product(terms, dtype, start=bias, scale=0.5, out=around[:rows, :columns])

    assert_near(out, expected, FP32)  # the operands are exact in bf16, and sums are in fp32
    assert not around[rows:].any() and not around[:, columns:].any()
    assert_near(product.plain_product(terms, FP32, torch.empty(rows, columns), bias, 0.5), expected, FP32)


@both_precisions
def test_a_row_has_the_same_bits_in_any_product(dtype):
    x, weight = randn(700, 900, dtype=dtype), randn(70, 900)
    whole = product.product([(x, weight.T)], dtype)
    assert torch.equal(product.product([(x[601:608], weight.T)], dtype), whole[601:608])


def forest(prompt):
    """A long sequence, two answers after one prompt, and two examples that share their start."""
    rng = np.random.default_rng(0)
    start, system = rng.integers(0, 99, prompt), rng.integers(100, 199, 21)
    path = lambda head, more: TokenPath.of([*head, *rng.integers(200, 9999, more)])  # noqa: E731
    return [Tree((path(start, 52), path(start, 3))), Tree((path(system, 30),)), Tree((path(system, 2),))]


VARIANTS = {
    "causal": {},
    "window": {"window": 19},
    "chunks": {"chunk": 40},
    "soft-cap": {"softcap": 1.5},
    "sinks": {},
    "dropout": {},
}


@both_precisions
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "value_size", "prompt"), [(4, 2, 64, 64, 410), (2, 2, 70, 9, 47)]
)
def test_attention(dtype, variant, heads, key_heads, size, value_size, prompt):
    torch.manual_seed(0)
    batch = build_batch(forest(prompt), Packing(multiple=16))
    options = dict(VARIANTS[variant])
    if variant == "dropout":
        options["dropout"] = AttentionDropout(0.3, torch.rand(5000) >= 0.3, torch.randint(4000, (heads, batch.tokens)))
    shapes = (heads, size), (key_heads, size), (key_heads, value_size)
    inputs = [randn(1, batch.tokens, *shape, dtype=dtype).transpose(1, 2) for shape in shapes]
    inputs += [randn(heads)] if variant == "sinks" else []

    def using(kernel):
        return lambda query, key, value, sinks=None: kernel(
            query, key, value, AttentionCall(batch.segments, 0.2, sinks=sinks, **options)
        )

    assert_matches_reference(using(attention.native_attention), using(plain_attention), inputs, dtype)


@both_precisions
@pytest.mark.parametrize("uniform", [True, False])
@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 4.0)], ids=["raw", "capped"])
def test_head_over_several_chunks(dtype, uniform, transform, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(head, "_CHUNK_BYTES", 0)
    targets = torch.cat([torch.tensor([0, 100]), torch.randint(101, (399,))])
    inputs = [randn(401, 24, dtype=dtype), randn(101, 24, dtype=dtype) / 4, randn(101, dtype=dtype)]

    assert_matches_reference(
        lambda *tensors: head.native_head(*tensors, HeadCall(targets, transform, uniform)),
        lambda *tensors: pick(transform(torch.nn.functional.linear(*tensors)), targets),
        inputs,
        dtype,
        upstream=torch.full((401,), -0.25) if uniform else None,
    )


def test_head_refuses_a_target_past_the_vocabulary_and_passes_nan_on():
    weight = randn(20, 8)
    with pytest.raises(IndexError, match="20 tokens"):
        head.native_head(randn(1, 8), weight, None, HeadCall(torch.tensor([20]), LogitTransform(), True))
    weight[3, 0] = torch.nan
    assert head.native_head(randn(1, 8), weight, None, HeadCall(torch.tensor([7]), LogitTransform(), True)).isnan()


@both_precisions
@pytest.mark.parametrize("make", [LlamaRMSNorm, torch.nn.LayerNorm])
def test_norms(dtype, make):
    torch.manual_seed(0)
    fast, plain = torch.nn.Sequential(make(37)), torch.nn.Sequential(make(37))
    norms.install(fast)
    names = [name for name, _ in plain.named_parameters()]

    def using(model):
        return lambda x, *weights: torch.func.functional_call(model, dict(zip(names, weights, strict=True)), x)

    assert "forward" in vars(fast[0])
    assert_matches_reference(
        using(fast), using(plain), [randn(2, 11, 37, dtype=dtype) + 1, *(randn(37) for _ in names)], dtype
    )


@both_precisions
def test_rotation(dtype):
    torch.manual_seed(0)
    cos, sin = randn(2, 9, 42), randn(2, 9, 42)
    inputs = [randn(2, 9, heads, 42, dtype=dtype).transpose(1, 2) for heads in (3, 1)]

    def using(function):
        return lambda query, key: torch.cat(function(query, key, cos, sin), dim=1)

    assert_matches_reference(using(rotary.rotate), using(apply_rotary_pos_emb), inputs, dtype)


@both_precisions
def test_dropout(dtype):
    torch.manual_seed(0)
    mask = torch.rand(500) >= 0.25, torch.randint(400, (14,)), 4 / 3
    inputs = [randn(2, 7, 37, dtype=dtype)]
    assert_matches_reference(lambda x: dropout.native_drop(x, *mask), lambda x: plain_drop(x, *mask), inputs, dtype)


@both_precisions
@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("nf4", False), ("fp4", False)])
def test_dequantising_matches_bitsandbytes(dtype, kind, nested):
    functional = pytest.importorskip("bitsandbytes.functional")
    torch.manual_seed(0)
    codes, state = functional.quantize_4bit(randn(150, 128, dtype=dtype), quant_type=kind, compress_statistics=nested)
    expected = functional.dequantize_4bit(codes, state)
    rtol = 1e-2 if dtype is BF16 else 2e-3 if kind == "fp4" else 1e-3  # bitsandbytes 0.48 writes 1/192 as 0.0052
    torch.testing.assert_close(projection.dequantize(codes, state, dtype), expected, rtol=rtol, atol=0)
