"""Activations that are not kept: checkpointed blocks, their inputs in host memory, and the MLP a tile at a time."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from truetune.compat import checkpoint_function, set_checkpoint_function
from truetune.config import LayoutSettings
from truetune.model.capabilities import has_experts, text_modules
from truetune.model.layers.blocks import checkpointed_blocks
from truetune.model.scorer import Scorer
from truetune.notices import notice

_MLP_NAMES = ("mlp", "feed_forward")


@dataclass(frozen=True)
class CheckpointConfig:
    """The settings that trade time for the memory of activations."""

    gradient_checkpointing: bool = False
    checkpointed_layers: int = 1 << 20  # the first ones, whose activations would wait longest
    offload_checkpoints: bool = False
    mlp_tile_tokens: int = 0

    @classmethod
    def of(cls, layout: LayoutSettings) -> "CheckpointConfig":
        """Make the config of a run's layout. A setting that is still open takes its default here."""
        values = {field.name: getattr(layout, field.name) for field in fields(cls)}
        return cls(**{name: value for name, value in values.items() if value is not None})

    def in_effect(self, model: PreTrainedModel) -> "CheckpointConfig":
        """Return the config without the savings that this model cannot take."""
        config = self
        if not model.supports_gradient_checkpointing:
            config = CheckpointConfig(mlp_tile_tokens=self.mlp_tile_tokens)
        if config.mlp_tile_tokens and not _dense_mlps(model):
            return replace(config, mlp_tile_tokens=0)
        return config

    def describe(self, layers: int) -> list[str]:
        """Word each saving that is on, for a model of so many layers."""
        some = ""
        if self.checkpointed_layers < layers:
            some = f" of {self.checkpointed_layers} of {layers} layers"
        parts = {
            f"activation checkpointing{some}": self.gradient_checkpointing,
            "checkpoints in host memory": self.offload_checkpoints,
            f"the MLP in tiles of {self.mlp_tile_tokens:,} tokens": self.mlp_tile_tokens,
        }
        return [words for words, used in parts.items() if used]


def save_activation_memory(scorer: Scorer, config: CheckpointConfig) -> Callable[[], None]:
    """Install the savings, and return a function that removes them. It can be called again, with more layers."""
    undos = ExitStack()
    if config.gradient_checkpointing and not scorer.base.supports_gradient_checkpointing:
        notice("no_checkpointing", "Activation checkpointing is off: this model's code does not support it.")
    elif config.gradient_checkpointing:
        _checkpoint_blocks(scorer, config)
        undos.callback(scorer.base.gradient_checkpointing_disable)
    if config.mlp_tile_tokens:
        undos.callback(_tile_mlps(scorer, config.mlp_tile_tokens))
    return undos.close


def _checkpoint_blocks(scorer: Scorer, config: CheckpointConfig) -> None:
    base = scorer.base
    base.gradient_checkpointing_enable({"use_reentrant": False})
    base.disable_input_require_grads()  # only the reentrant kind needs that
    for block in checkpointed_blocks(base):
        own = checkpoint_function(block)
        set_checkpoint_function(block, partial(_checkpoint, scorer, block, own, config.offload_checkpoints))
    text = set(text_modules(base).values())
    text_blocks = [block for block in checkpointed_blocks(base) if block in text]
    for block in text_blocks[config.checkpointed_layers :]:
        block.gradient_checkpointing = False
    training = scorer.training
    drops = scorer.drops
    scorer.eval().train(training, drops)  # the scorer sets its blocks' modes only when its own changes


def checkpointed_as_own(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a block's new `forward` so that it checkpoints. Newer transformers does that there, not in `__call__`."""
    if "__call__" in vars(GradientCheckpointingLayer) or not isinstance(block, GradientCheckpointingLayer):
        return forward

    def once(*args: object, **kwargs: object) -> object:
        block.gradient_checkpointing = False  # `forward` may call the block's own
        try:
            return forward(*args, **kwargs)
        finally:
            block.gradient_checkpointing = True

    def run(*args: object, **kwargs: object) -> object:
        if block.gradient_checkpointing and block.training and torch.is_grad_enabled():
            return checkpoint_function(block)(partial(once, **kwargs), *args)
        return forward(*args, **kwargs)

    return run


def _checkpoint(
    scorer: Scorer,
    block: nn.Module,
    own: Callable[..., object],
    offload: bool,
    function: Callable[..., object],
    *args: object,
    **kwargs: object,
) -> object:
    """A block checkpoints only while it trains, and some also apply dropout by that flag."""
    batch = scorer.batch
    drops = scorer.drops

    def run(*inputs: object, **named: object) -> object:
        training = block.training
        block.training = drops
        try:
            with scorer.running(batch):
                return function(*inputs, **named)
        finally:
            block.training = training

    with save_on_cpu(pin_memory=scorer.device.type == "cuda") if offload else nullcontext():
        return own(run, *args, **kwargs)


def _dense_mlps(model: PreTrainedModel) -> list[nn.Module]:
    found = [part for name, part in text_modules(model).items() if name.rpartition(".")[2] in _MLP_NAMES]
    return [mlp for mlp in found if not has_experts(mlp)]


def _tile_mlps(scorer: Scorer, tokens: int) -> Callable[[], None]:
    """Experts are left whole: their routers report on the whole batch."""
    dense = _dense_mlps(scorer.base)
    if not dense:
        notice("no_tiles", "mlp_tile_tokens has no effect: the model has no dense MLP.", settings=["mlp_tile_tokens"])
    replaced = {mlp: vars(mlp).get("forward") for mlp in dense}
    for mlp in dense:
        own = mlp.forward
        if isinstance(own, partial) and own.func is _tiled:  # by an earlier run, whose scorer no longer has a batch
            own = own.args[1]
        mlp.forward = partial(_tiled, scorer, own, tokens)

    def undo() -> None:
        for mlp, forward in replaced.items():
            del mlp.forward
            if forward is not None:
                mlp.forward = forward

    return undo


def _tiled(
    scorer: Scorer, forward: Callable[..., Tensor], tokens: int, x: Tensor, *args: object, **kwargs: object
) -> Tensor:
    batch = scorer.batch
    if batch is None or args or kwargs or batch.tokens <= tokens or x.shape[:-1].numel() != batch.tokens:
        return forward(x, *args, **kwargs)

    def tile(rows: Tensor, keys: Tensor) -> Tensor:
        with scorer.dropout.keyed(keys, batch.request.step, scorer.plan.dropout_kernel):
            return forward(rows)

    tiles = zip(x.reshape(1, batch.tokens, -1).split(tokens, 1), batch.token_keys.flatten().split(tokens), strict=True)
    return torch.cat([checkpoint(tile, *each, use_reentrant=False) for each in tiles], 1).view(x.shape)
