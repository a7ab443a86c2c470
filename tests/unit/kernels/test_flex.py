"""Trees on FlexAttention, in its unfused form, against the plain kernel. tests/gpu has the fused form."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as library

from tests.helpers.kernel_cases import TREE_CASES, forest, inputs, with_gradients
from truetune.kernels.cuda import flex
from truetune.kernels.fast_path import forget_failures, no_fallbacks
from truetune.model.layers.attention import plain_attention

OTHER_SEED = 7  # of a forest that is padded to the same length


@pytest.fixture(autouse=True)
def compiler(monkeypatch):
    """It is traced as on a GPU. Unfused, it reads no list of blocks, so those that they leave out are hidden here."""
    counter = CompileCounterWithBackend("aot_eager")

    def kernel(query, key, value, score_mod, mask, visited, **options):
        def if_visited(score, batch, head, at, to):
            changed = score_mod(score, batch, head, at, to)
            return torch.where(visited[at // flex.BLOCK, to // flex.BLOCK], changed, -torch.inf)

        return library.flex_attention(query, key, value, if_visited, mask, **options)

    compiled = torch.compile(kernel, backend=counter, dynamic=False, fullgraph=True)

    def with_lists(*arguments, **options):
        return compiled(*arguments, arguments[-1].to_dense()[0, 0].bool(), **options)

    monkeypatch.setattr(flex, "compiled_kernel", lambda: with_lists)
    monkeypatch.setattr(library, "_validate_device", lambda *_: None)  # only the fused form needs a GPU for gradients
    yield counter
    torch._dynamo.reset()


def assert_as_plain(options, seed=3):
    tensors, call = inputs(forest(seed), heads=(2, 1, 1), **options)
    with no_fallbacks():
        found = with_gradients(flex.tree_attention, tensors, call)
    for ours, expected in zip(found, with_gradients(plain_attention, tensors, call), strict=True):
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", TREE_CASES, ids=str)
def test_values_and_gradients_are_the_plain_kernels(options, compiler):
    assert_as_plain(options)
    compilations = compiler.frame_count
    assert forest(3).tokens != forest(OTHER_SEED).tokens
    assert_as_plain(options, OTHER_SEED)
    assert compiler.frame_count == compilations > 0


def test_a_block_that_is_left_out_is_caught(monkeypatch):
    plan_of = flex.block_plan

    def short(*arguments):
        plan = plan_of(*arguments)
        return plan._replace(key_counts=plan.key_counts.clamp(max=1))

    monkeypatch.setattr(flex, "block_plan", short)
    with pytest.raises(AssertionError):
        assert_as_plain({})


def test_a_kernel_that_cannot_be_compiled_gives_way(monkeypatch):
    monkeypatch.setattr(flex, "compiled_kernel", lambda: None)
    tensors, call = inputs(forest(3), softcap=2.0)
    assert torch.equal(flex.tree_attention(*tensors, call), plain_attention(*tensors, call))
    assert "tree attention failed" in " ".join(forget_failures())


def test_few_lengths_are_compiled():
    sizes = {tokens: flex.padded_size(tokens) for tokens in range(1, 20_000)}
    assert len(set(sizes.values())) == 12
    assert all(tokens <= size <= max(1.5 * tokens, 512) and size % flex.BLOCK == 0 for tokens, size in sizes.items())
