"""LoRA under `qat`. The adapter is added to the weight before that is rounded, so merging it later changes nothing."""

from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from truetune.errors import InputError
from truetune.model.schemes.layers import TrainedLinear, Update


class TrainedLora(lora.Linear):
    """peft's layer around a `TrainedLinear`."""

    def update(self) -> Update | None:
        if self.disable_adapters or self.merged:
            return None
        return Update(self.lora_A["default"].weight, self.lora_B["default"].weight, self.scaling["default"])

    def forward(self, x: Tensor) -> Tensor:
        return self.base_layer(x, self.update())


def round_with_adapter(model: nn.Module) -> None:
    """Put each adapter that is on a `TrainedLinear` inside its rounding."""
    for name, module in model.named_modules():
        if not isinstance(module, BaseTunerLayer) or not isinstance(module.get_base_layer(), TrainedLinear):
            continue
        if type(module) is not lora.Linear or module.lora_variant or module.lora_B["default"].bias is not None:
            raise InputError(f"qat takes plain LoRA only, and {name} has another kind of adapter.", settings=["qat"])
        module.__class__ = TrainedLora
