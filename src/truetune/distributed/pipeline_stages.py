"""One pipeline stage of a model: its own forward, with stand-ins for what the other stages hold.

The stand-ins make each stage a small language model of its own, so the start-up check runs on it as it is, with
no word between stages.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from truetune.distributed.world import Axis
from truetune.model.blocks import block_lists, replace_module

_STAND_IN_TOKENS = 61
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_SHARED_BETWEEN_LAYERS = ("num_kv_shared_layers", "hidden_size_per_layer_input")


def why_not(config: Any, stages: int) -> str | None:
    plan = getattr(config, "base_model_pp_plan", None) or {}
    if config.model_type != "gpt2" and list(plan.get("layers", ((), ()))[1]) != ["hidden_states"]:
        return "transformers has no pipeline plan for it"
    if any(getattr(config, name, None) for name in _EXPERTS):
        return "the balance loss of its experts needs every layer"
    if any(getattr(config, name, None) for name in _SHARED_BETWEEN_LAYERS):
        return "its layers share more than their hidden states"
    if config.num_hidden_layers < stages:
        return f"it has {config.num_hidden_layers} layers"
    return None


def layers_of(stage: Axis, count: int) -> range:
    """An even share. Earlier stages take what is left over, since the last has the head to compute."""
    return range(-(-count * stage.rank // stage.size), -(-count * (stage.rank + 1) // stage.size))


@dataclass
class Link:
    """The hidden states that enter and leave this stage, in the pass in hand."""

    width: int
    dtype: torch.dtype
    active: bool = False
    entering: Tensor | None = None
    leaving: Tensor | None = None

    def as_output(self, *_: Any) -> Tensor | None:
        """A forward hook for the root, since FSDP2 learns of a backward pass from the root's output."""
        leaving, self.entering, self.leaving = self.leaving, None, None
        return leaving


def keep_stage(model: Any, stage: Axis) -> Link:
    """Replace the other stages' blocks, embedding and head, in the model without peft's wrapper."""
    (blocks,) = block_lists(model)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    with torch.no_grad():
        sample = embedding(torch.zeros(1, 1, dtype=torch.long, device=next(embedding.parameters()).device))
    link, own = Link(model.config.hidden_size, sample.dtype), layers_of(stage, len(blocks))
    for number, block in enumerate(blocks):
        if number not in own:
            blocks[number] = _AbsentBlock(block, link, enters=number == own.start - 1, leaves=number == own.stop)
    if stage.rank > 0:
        replace_module(model, embedding, _AbsentEmbedding(link))
    if not stage.is_last:
        replace_module(model, head, _AbsentHead(link, model.config.vocab_size))
    return link


class _AbsentBlock(nn.Module):
    def __init__(self, block: nn.Module, link: Link, enters: bool, leaves: bool) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(block).items() if isinstance(value, str)})  # its kind
        self.link, self.enters, self.leaves = link, enters, leaves

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        if self.link.active and self.leaves:
            self.link.leaving = hidden_states.to(self.link.dtype)
        return self.link.entering if self.link.active and self.enters else hidden_states


class _AbsentEmbedding(nn.Module):
    table: Tensor

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.register_buffer("table", _table(link), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.table[tokens % len(self.table)]


class _AbsentHead(_AbsentEmbedding):
    def __init__(self, link: Link, vocabulary: int) -> None:
        super().__init__(link)
        self.vocabulary = vocabulary

    def forward(self, hidden: Tensor) -> Tensor:
        logits = hidden.to(self.table.dtype) @ self.table.T * self.table.shape[1] ** -0.5
        return logits[..., torch.arange(self.vocabulary, device=hidden.device) % len(self.table)]


def _table(link: Link) -> Tensor:
    return torch.randn(_STAND_IN_TOKENS, link.width, generator=torch.Generator().manual_seed(0)).to(link.dtype)
