"""LoRA without the copies: peft casts each input to fp32 and back, then scales and adds at full width.

This is plain torch, for what the fused layers leave: adapters with dropout, hooked layers and compiled blocks.
"""

from typing import Any

import torch
from torch import Tensor

from truetune.kernels.fast_path import Undo
from truetune.kernels.matching import has_hooks, replace_forwards
from truetune.model.scorer import Scorer


def install(scorer: Scorer) -> Undo:
    return replace_forwards((module, forward) for module in scorer.base.modules() if is_plain_lora(module))


def is_plain_lora(module: Any) -> bool:
    """Whether it is peft's LoRA layer with one adapter, and no variant such as DoRA."""
    kind = type(module)
    known = kind.__module__.startswith("peft.tuners.lora") and kind.__name__ in ("Linear", "Linear4bit")
    return known and list(module.lora_A) == ["default"] and not module.lora_variant


def forward(layer: Any, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    up = layer.lora_B["default"]
    if arguments or keywords or layer.disable_adapters or layer.merged or up.bias is not None or has_hooks(up):
        return type(layer).forward(layer, x, *arguments, **keywords)
    narrow = layer.lora_A["default"](layer.lora_dropout["default"](x)).flatten(0, -2)
    result = layer.base_layer(x)
    return torch.addmm(result.flatten(0, -2), narrow, up.weight.T, alpha=layer.scaling["default"]).view(result.shape)
