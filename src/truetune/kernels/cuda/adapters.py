"""LoRA without the copies: peft casts each input to fp32 and back, then scales and adds at full width."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from truetune.kernels.fast_path import Undo

if TYPE_CHECKING:
    from truetune.model.scorer import Scorer


def install(scorer: "Scorer") -> Undo:
    # Under tensor parallel, the adapter's two halves exchange data in hooks that must run.
    layers = [] if scorer.sharded else [module for module in scorer.base.modules() if _is_plain_lora(module)]
    for layer in layers:
        layer.forward = partial(_forward, layer)

    def undo() -> None:
        for layer in layers:
            del layer.forward

    return undo


def _is_plain_lora(module: Any) -> bool:
    kind = type(module)
    known = kind.__module__.startswith("peft.tuners.lora") and kind.__name__ in ("Linear", "Linear4bit")
    return known and list(module.lora_A) == ["default"] and not module.lora_variant and "forward" not in vars(module)


def _forward(layer: Any, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    up = layer.lora_B["default"]
    if arguments or keywords or layer.disable_adapters or layer.merged or up.bias is not None:
        return type(layer).forward(layer, x, *arguments, **keywords)
    narrow = layer.lora_A["default"](layer.lora_dropout["default"](x)).flatten(0, -2)
    result = layer.base_layer(x)
    return torch.addmm(result.flatten(0, -2), narrow, up.weight.T, alpha=layer.scaling["default"]).view(result.shape)
