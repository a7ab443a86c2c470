"""FP8 products in the blocks' linear layers, by torchao. The weights, and all that is saved, keep their types.

Activations and their gradients get a scale for each token, and a weight's gradient is formed in bf16. So no scale
depends on which tokens share a micro-batch, and the update is the same on any layout.
"""

from collections.abc import Callable
from dataclasses import replace
from types import MethodType

import torch
from torch import Tensor, nn

from truetune.compat import float8_product
from truetune.errors import InputError, first_line, require
from truetune.model.capabilities import text_modules
from truetune.model.layers.blocks import in_block
from truetune.model.lora.targets import is_usual_target
from truetune.model.scorer import Scorer
from truetune.notices import notice

_RECIPE = "rowwise_with_gw_hp"
_MULTIPLE = 16  # of both sizes of a matrix, for the hardware
_CHECKED_TOKENS = 64
_LARGEST_ERROR = 0.08  # rounding both factors to three bits moves a product by about 4%

Product = Callable[[Tensor, Tensor], Tensor]  # an input and a weight, as `linear` takes them


class Fp8Layers:
    """Takes over the linear layers' forward, so that no fused kernel goes round them. FP8 begins with `start`."""

    def __init__(self, scorer: Scorer) -> None:
        float8 = require("torchao.float8", "fp8", "precision: fp8")
        recipe = float8.Float8LinearConfig.from_recipe_name(_RECIPE)
        self._product = float8_product(replace(recipe, emulate=scorer.device.type != "cuda"))
        self._scorer = scorer
        self._started = False
        self._layers = _eligible_layers(scorer)
        if not self._layers:
            raise InputError(
                f"precision: fp8 needs plain linear layers whose sizes are multiples of {_MULTIPLE}, and this model's "
                "blocks have none.",
                remedy="Use `precision=bf16`.",
            )
        for layer in self._layers:
            layer.forward = MethodType(self._forward(), layer)  # type: ignore[method-assign]

    def start(self) -> None:
        """Check the products on this device, and use them in training passes from now on."""
        for shape in sorted({(layer.out_features, layer.in_features) for layer in self._layers}):
            problem = _why_wrong(self._product, shape, self._scorer.device)
            if problem is not None:
                raise InputError(
                    f"FP8 products of {shape[0]} x {shape[1]} weights are wrong on this device: {problem}.",
                    remedy="Use `precision=bf16`.",
                )
        self._started = True
        text = (
            f"{len(self._layers):,} linear layers train with FP8 products. The head, routers, stacked experts and "
            "adapters stay in bf16, as do evaluation and sampling."
        )
        notice("fp8_layers", text, settings=["precision"])

    def _forward(self) -> Callable[[nn.Linear, Tensor], Tensor]:
        def forward(layer: nn.Linear, x: Tensor) -> Tensor:
            if not (self._started and self._scorer.training):
                return nn.Linear.forward(layer, x)
            output = self._product(x.bfloat16(), layer.weight.bfloat16())
            if layer.bias is None:
                return output
            return output + layer.bias.bfloat16()

        return forward


def _eligible_layers(scorer: Scorer) -> list[nn.Linear]:
    layers = []
    for name, module in text_modules(scorer.base).items():
        if type(module) is not nn.Linear or in_block(name) is None or ".lora_" in name:
            continue
        fits = module.in_features % _MULTIPLE == 0 and module.out_features % _MULTIPLE == 0
        if fits and is_usual_target(scorer.base, name.removesuffix(".base_layer")):
            layers.append(module)
    return layers


def _why_wrong(product: Product, shape: tuple[int, int], device: torch.device) -> str | None:
    """Compare the product and both its gradients with bf16's."""
    generator = torch.Generator(device).manual_seed(0)

    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, device=device, dtype=torch.bfloat16)

    x = random(_CHECKED_TOKENS, shape[1]).requires_grad_()
    weight = random(*shape).requires_grad_()
    upstream = random(_CHECKED_TOKENS, shape[0])

    @torch.enable_grad()
    def results(function: Product) -> list[Tensor]:
        output = function(x, weight)
        return [output.detach(), *torch.autograd.grad(output, (x, weight), upstream)]

    try:
        found = results(product)
    except RuntimeError as error:
        return first_line(error)
    names = ("the output", "the input's gradient", "the weight's gradient")
    for name, ours, expected in zip(names, found, results(nn.functional.linear), strict=True):
        relative = float((ours - expected).float().norm() / expected.float().norm())
        if not relative <= _LARGEST_ERROR:
            return f"{name} is off by {relative:.0%}"
    return None
