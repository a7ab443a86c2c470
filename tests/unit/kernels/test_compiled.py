"""A compiler's error costs the compiled code, and not the run."""

import time
from functools import partial

import torch
from torch._dynamo.backends.common import aot_autograd

from tests.helpers.notices import said_notices
from truetune.kernels.compiled import compile_function, compiled_or_plain
from truetune.training.assessing import TimeLimit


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


def test_a_compilation_takes_none_of_a_verdicts_time(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "thread_time", lambda: clock[0])

    def slow_backend(graph, _):
        clock[0] += 60
        return graph.forward

    limit = TimeLimit(2)
    limit.start()
    compile_function(lambda x: x.cos(), backend=slow_backend)(torch.ones(3))
    assert clock == [60] and not limit.is_over()
    clock[0] += 3
    assert limit.is_over()
