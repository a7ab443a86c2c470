"""`torch.compile`, a block at a time: the blocks are alike, so one compilation serves them all."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from truetune import console
from truetune.errors import first_line
from truetune.files import cache_dir
from truetune.kernels.fast_path import Undo, assign
from truetune.model.checkpointing import checkpointed_as_own

if TYPE_CHECKING:
    from truetune.model.scorer import Scorer

# Training, evaluation and each kind of layer are compiled apart. Past its limit torch runs eagerly, in silence.
_RECOMPILE_LIMIT = 64
_CACHE = "TORCHINDUCTOR_CACHE_DIR"


def compiled_or_plain(name: str, function: Callable[..., Any], plain: Callable[..., Any], **options: Any) -> Any:
    """`function` compiled. A new shape can fail to compile long after the start-up check; then `plain` takes over."""
    if "torchinductor_" in os.environ.get(_CACHE, "torchinductor_"):  # torch's own default, which is a temporary folder
        os.environ[_CACHE] = str(cache_dir() / "compiled")
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _RECOMPILE_LIMIT)
    chosen = torch.compile(function, **options)

    def run(*arguments: Any, **keywords: Any) -> Any:
        nonlocal chosen
        try:
            return chosen(*arguments, **keywords)
        except torch._dynamo.exc.TorchDynamoException as error:
            console.notice(
                f"Compiling {name} failed, so its slower reference implementation is used: {first_line(error)}."
            )
            chosen = plain
            return plain(*arguments, **keywords)

    return run


def compile_blocks(scorer: "Scorer") -> Undo:
    names = set(scorer.base._no_split_modules or ())
    blocks = [module for module in scorer.base.modules() if type(module).__name__ in names]
    if not blocks:
        raise NotImplementedError("the model does not say which of its modules are blocks")
    # Kernels that walk the segments in Python would be compiled anew for every batch.
    kernel = scorer.plan.attention
    kernel = kernel if getattr(kernel, "traceable", False) else torch.compiler.disable(kernel)
    offsets = torch.compiler.disable(scorer.dropout.offsets)  # they follow the step and the module
    undos = [
        scorer.replan(attention=kernel),
        assign(scorer.dropout, "offsets", offsets),
        *(_compile_block(scorer, block) for block in blocks),
    ]

    def undo() -> None:
        for step in undos:
            step()

    return undo


def _compile_block(scorer: "Scorer", block: nn.Module) -> Undo:
    plain = block.forward
    fast = checkpointed_as_own(block, compiled_or_plain("the model's blocks", plain, plain))

    def forward(*arguments: Any, **keywords: Any) -> Any:
        return (plain if scorer.batch is None else fast)(*arguments, **keywords)  # `generate` has no batch

    return assign(block, "forward", forward)
