"""FlashAttention 3 and 4. On a CPU, a stand-in follows their documented arguments; on a GPU, the real ones run."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import torch

from truetune.core.batch import Packing, build_batch
from truetune.core.tree import TokenPath, Tree
from truetune.kernels.cuda import attention, flash_attention
from truetune.kernels.fast_path import no_fallbacks
from truetune.model.execution import ExecutionPlan
from truetune.model.layers.attention import AttentionCall, plain_attention


def install_stand_in(monkeypatch, release):
    def varlen(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size):
        assert causal and (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
        left = len(k) if window_size[0] == release.no_limit else window_size[0]
        parts = [
            part.tensor_split(starts[1:-1].tolist())
            for part, starts in ((q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k))
        ]
        outputs = []
        for sequence in zip(*parts, strict=True):
            queries, keys, values = (part.transpose(0, 1) for part in sequence)
            distance = torch.arange(keys.shape[1])[-queries.shape[1] :, None] - torch.arange(keys.shape[1])
            mask = (distance >= 0) & (distance <= left)
            output = torch.nn.functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=softmax_scale, enable_gqa=True
            )
            outputs.append(output.transpose(0, 1))
        return (torch.cat(outputs), None) if release.name.endswith("4") else torch.cat(outputs)

    module = ModuleType(release.module)
    module.__spec__ = ModuleSpec(release.module, None)
    module.flash_attn_varlen_func = varlen
    monkeypatch.setitem(sys.modules, release.module, module)


def assert_matches_plain(path, window, device, dtype, tolerance):
    pair = Tree(tuple(TokenPath.of([1] * 40 + [2 + answer] * 30) for answer in range(2)))
    batch = build_batch([Tree((TokenPath.of([0] * 25),)), pair], Packing())
    call = AttentionCall(batch.segments, 0.2, window)
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, batch.tokens, 64).to(device, dtype).requires_grad_() for heads in (4, 2, 2)]
    kernel = path.plan(ExecutionPlan(attention=attention.FusedAttention())).attention
    with no_fallbacks():
        outputs = kernel(*inputs, call), plain_attention(*(part.float() for part in inputs), call)
    results = [(out, *torch.autograd.grad(out.float().square().sum(), inputs)) for out in outputs]
    for ours, truth in zip(*results, strict=True):
        assert (ours - truth).float().norm() <= tolerance * truth.float().norm()


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("release", flash_attention._RELEASES, ids=lambda release: release.name)
def test_an_installed_release_takes_the_variable_length_calls(release, window, monkeypatch):
    install_stand_in(monkeypatch, release)
    assert not flash_attention.fast_paths(8)
    (path,) = [path for path in flash_attention.fast_paths(9) if path.name == release.name]
    assert_matches_plain(path, window, "cpu", torch.float32, 1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("window", [None, 9])
def test_the_real_releases_match(window):
    paths = flash_attention.fast_paths(torch.cuda.get_device_capability()[0])
    if not paths:
        pytest.skip("needs FlashAttention 3 or 4, and a card that it is written for")
    for path in paths:
        assert_matches_plain(path, window, "cuda", torch.bfloat16, 2e-2)
