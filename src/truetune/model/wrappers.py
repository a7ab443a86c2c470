"""What lies inside the wrappers that peft puts around a model, and FSDP2 around a tensor."""

from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel


def without_peft(model: "PreTrainedModel | PeftModel") -> "PreTrainedModel":
    """Return the transformers model itself. An adapter's layers stay in it."""
    if hasattr(model, "get_base_model"):
        return model.get_base_model()
    return model


def local(tensor: Tensor) -> Tensor:
    """Return this rank's values of a tensor that may be sharded. They share its memory, and track no gradient."""
    data = tensor.detach()
    if hasattr(data, "to_local"):
        return data.to_local()
    return data
