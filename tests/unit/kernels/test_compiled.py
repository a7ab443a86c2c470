"""A compiler's error costs the compiled code, and not the run."""

from functools import partial

import torch
from torch._dynamo.backends.common import aot_autograd

from tests.helpers.notices import said_notices
from truetune.kernels.compiled import compiled_or_plain


def test_a_backward_pass_that_fails_to_compile_gives_way_to_the_plain_code(monkeypatch):
    def fail(*_):
        raise ValueError("no such instruction")

    backend = aot_autograd(fw_compiler=lambda graph, _: graph.forward, bw_compiler=fail)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch.compiler.reset()

    def block(x):
        return x.sin()

    x = torch.ones(3, requires_grad=True)
    with said_notices() as notices:
        compiled_or_plain("a block", block)(x).sum().backward()
    torch.testing.assert_close(x.grad, x.cos())
    assert len(notices) == 1 and "Compiling a block failed" in notices[0]
