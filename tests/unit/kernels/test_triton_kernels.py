"""Each Triton kernel against plain torch, in values and gradients: on a GPU, or else under Triton's interpreter."""

import pytest
import torch
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

pytest.importorskip("triton")

from tests.helpers.notices import said_notices
from truetune.kernels import matching
from truetune.kernels.cuda import feed_forward, head, norms, projection, rotary
from truetune.kernels.cuda.jit.launch import DEVICE
from truetune.kernels.fast_path import forget_failures
from truetune.model.layers.heads import HeadCall, LogitTransform, pick
from truetune.model.quantization import import_bitsandbytes

HALF = torch.bfloat16 if DEVICE == "cuda" and torch.cuda.get_device_capability()[0] >= 8 else torch.float16
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
MODULES = feed_forward, head, norms, projection, rotary


@pytest.fixture(params=["fp32", "half", "fallback"])
def dtype(request, monkeypatch):
    """As `fallback`, no kernel can be built, so that each one's reference implementation meets the same test."""

    def broken(*_, **__):
        raise RuntimeError("no such instruction")

    for module in MODULES if request.param == "fallback" else ():
        monkeypatch.setattr(module, "launch", broken)
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")
    forget_failures()
    with said_notices() as notices:
        yield HALF if request.param == "half" else torch.float32
    assert forget_failures() == notices and bool(notices) == (request.param == "fallback"), notices


def randn(*shape, dtype):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(found, expected, dtype):
    for at, (ours, truth) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == truth.shape and (ours.float() - truth).norm() <= TOLERANCE[dtype] * truth.norm(), at


def assert_matches(fast, plain, tensors, dtype):
    def run(function, leaves):
        outputs = [out.float() for out in function(*leaves)]
        generator = torch.Generator().manual_seed(1)
        loss = sum((out * torch.randn(out.shape, generator=generator).to(DEVICE)).sum() for out in outputs)
        return *outputs, *torch.autograd.grad(loss, leaves)

    expected = run(plain, [tensor.detach().float().requires_grad_() for tensor in tensors])
    assert_close(run(fast, [tensor.detach().requires_grad_() for tensor in tensors]), expected, dtype)


@pytest.mark.parametrize("kind", [LlamaRMSNorm, GemmaRMSNorm, torch.nn.LayerNorm])
@pytest.mark.parametrize("residual", [False, True])
def test_norms(kind, residual, dtype, monkeypatch):
    monkeypatch.setattr(norms, "_MOST_SUMS", 2)  # so that a program takes several tiles
    module = kind(600, eps=0.1)
    names = [name for name, _ in module.named_parameters()]

    def fast(x, *rest):
        update, weight, bias = rest[-1] if residual else None, rest[0], rest[1] if len(names) > 1 else None
        return norms._Norm.apply(x, update, weight, bias, matching.read_norm(module), dtype)

    def plain(x, *rest):
        total = x + rest[-1] if residual else x
        return torch.func.functional_call(module, dict(zip(names, rest, strict=False)), total), total

    rows = [randn(7, 3, 600, dtype=dtype).transpose(0, 1) + 1 for _ in range(1 + residual)]
    assert_matches(fast, plain, [rows[0], *(randn(600, dtype=dtype) for _ in names), *rows[1:]], dtype)


@pytest.mark.parametrize(("family", "turned"), [("llama", 24), ("phi3", 12), ("glm", 20)])
def test_rotary_embeddings(family, turned, dtype):
    style = matching._read_rotary(vars(getattr(matching, family)))
    cos, sin = (randn(1 if family == "glm" else 2, 19, turned, dtype=dtype) for _ in range(2))

    def using(rotate, *angles):  # from one projection's output, as Phi-3 has it
        return lambda both: rotate(*(part.transpose(1, 2) for part in both.split([3, 2], 2)), *angles)

    fast = using(lambda *parts: rotary.rotate(style._replace(own=None), *parts), cos, sin)
    assert_matches(fast, using(style.own, cos.float(), sin.float()), [randn(2, 19, 5, 24, dtype=dtype)], dtype)


@pytest.mark.parametrize(
    ("name", "widths"), [("silu", [300, 300]), ("gelu_pytorch_tanh", [600]), ("gelu_new", [300]), ("gelu", [300, 300])]
)
def test_activations(name, widths, dtype):
    from transformers.activations import ACT2FN

    activation, joined = ACT2FN[name], widths == [600]

    def plain(*parts):
        gate, *up = parts[0].chunk(2, -1) if joined else parts
        return [activation(gate) * up[0] if up else activation(gate)]

    def fast(*parts):
        return [feed_forward._Activate.apply(matching.activation_kind(activation), joined, *parts)]

    assert_matches(fast, plain, [3 * randn(2, 5, width, dtype=dtype) for width in widths], dtype)


@pytest.mark.parametrize(("vocabulary", "transform"), [(301, LogitTransform(0.5, 3.0)), (264, LogitTransform())])
def test_the_head(vocabulary, transform, dtype, monkeypatch):
    monkeypatch.setattr(head, "_MOST_COLUMNS", 128)
    monkeypatch.setattr(head, "chunk_rows", lambda *_: 3)
    targets = torch.tensor([0, vocabulary - 1, 128, 7, 200], device=DEVICE)
    tensors = [randn(5, 16, dtype=dtype), randn(vocabulary, 16, dtype=dtype) / 3, randn(vocabulary, dtype=dtype)]
    assert_matches(
        lambda *parts: [head.fused_head(*parts, HeadCall(targets, transform, False))],
        lambda *parts: [pick(transform(torch.nn.functional.linear(*parts)), targets)],
        tensors,
        dtype,
    )
    assert len(head._aligned(tensors[1], dtype)) % 8 == 0


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("fp4", False)])
def test_dequantisation(kind, nested, dtype):
    pytest.importorskip("bitsandbytes")
    library = import_bitsandbytes().functional
    weight = randn(150, 128, dtype=torch.float32) * torch.linspace(0.1, 3, 150, device=DEVICE)[:, None]
    codes, state = library.quantize_4bit(weight, compress_statistics=nested, quant_type=kind)
    found, expected = projection.dequantize(codes, state, dtype), library.dequantize_4bit(codes, state)
    torch.testing.assert_close(found.float(), expected, rtol=max(TOLERANCE[dtype], 1e-3), atol=1e-3)
