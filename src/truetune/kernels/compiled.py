"""`torch.compile`, a block at a time: the blocks are alike, so one compilation serves them all."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from truetune.compat import (
    allow_recompilations,
    block_classes,
    compile_backward_with_forward,
    is_compiler_error,
    watch_compilations,
)
from truetune.errors import first_line
from truetune.files import cache_dir
from truetune.kernels.fast_path import FastPath, Undo, assign, fallbacks_allowed
from truetune.model.checkpointing import checkpointed_as_own
from truetune.model.execution import ExecutionPlan
from truetune.model.scorer import Scorer
from truetune.notices import notice

# Training, evaluation and each kind of layer are compiled apart. Past its limit torch runs eagerly, in silence.
_RECOMPILE_LIMIT = 64
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


class _CompileTime(threading.local):
    """The CPU time that a thread has spent compiling."""

    seconds = 0.0
    _began = 0.0

    def start(self, _: object) -> None:
        self._began = time.thread_time()

    def end(self, _: object) -> None:
        self.seconds += time.thread_time() - self._began


_compile_time = _CompileTime()


def seconds_compiling() -> float:
    """Return how much of this thread's CPU time has gone into `torch.compile`."""
    return _compile_time.seconds


def compile_function(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Call `torch.compile`, with a cache that lasts. A backward pass that cannot be built fails with its forward."""
    cache = os.environ.get(_CACHE_VARIABLE)
    if cache is None or "torchinductor_" in cache:  # torch's own default, which is a temporary folder
        os.environ[_CACHE_VARIABLE] = str(cache_dir() / "compiled")
    allow_recompilations(_RECOMPILE_LIMIT)
    compile_backward_with_forward()
    watch_compilations(_compile_time.start, _compile_time.end)
    return torch.compile(function, **options)


def compiled_or_plain(name: str, function: Callable[..., Any], **options: object) -> Callable[..., Any]:
    """Compile `function`. A new shape can fail to compile long after the start-up check; then it runs as it is."""
    chosen = compile_function(function, **options)

    def run(*arguments: object, **keywords: object) -> Any:
        nonlocal chosen
        try:
            return chosen(*arguments, **keywords)
        except Exception as error:
            if not (is_compiler_error(error) and fallbacks_allowed()):
                raise
            notice(
                "compile_failed",
                f"Compiling {name} failed, so its slower reference implementation is used: {first_line(error)}.",
            )
            chosen = function
            return function(*arguments, **keywords)

    return run


def _compile_blocks(scorer: Scorer) -> Undo:
    names = block_classes(scorer.base)
    blocks = [module for module in scorer.base.modules() if type(module).__name__ in names]
    if not blocks:
        raise NotImplementedError("the model does not say which of its modules are blocks")
    undos = ExitStack()
    offsets = torch.compiler.disable(scorer.dropout.offsets)  # they follow the step and the module
    undos.callback(assign(scorer.dropout, "offsets", offsets))
    for block in blocks:
        undos.callback(_compile_block(scorer, block))
    return undos.close


def _compile_block(scorer: Scorer, block: nn.Module) -> Undo:
    plain = block.forward
    was_replaced = "forward" in vars(block)
    fast = checkpointed_as_own(block, compiled_or_plain("the model's blocks", plain))

    def forward(*arguments: object, **keywords: object) -> Any:
        if scorer.batch is None:  # `generate`
            return plain(*arguments, **keywords)
        return fast(*arguments, **keywords)

    def undo() -> None:
        del block.forward
        if was_replaced:
            block.forward = plain

    block.forward = forward
    return undo


def _keep_attention_outside(plan: ExecutionPlan) -> ExecutionPlan:
    """Kernels that walk the segments in Python would be compiled anew for every batch."""
    if getattr(plan.attention, "traceable", False):
        return plan
    return replace(plan, attention=torch.compiler.disable(plan.attention))


FAST_PATH = FastPath("compiled blocks", _compile_blocks, _keep_attention_outside)
