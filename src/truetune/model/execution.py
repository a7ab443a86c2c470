"""How a model's passes are computed. `kernels/startup_check.py` builds the plan, and the scorer adopts it once."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from truetune.core.batch import Packing
from truetune.model.layers.attention import Kernel, plain_attention
from truetune.model.layers.balance import Balance
from truetune.model.layers.dropout import DropoutKernel, plain_drop
from truetune.model.layers.heads import HeadCall, HeadKernel, LogitTransform, linear_head
from truetune.model.layers.recurrence import DeltaRuleKernel
from truetune.model.vision import Vision


@dataclass(frozen=True)
class ExecutionPlan:
    """The defaults are the model's own forward, on padded batches."""

    packing: Packing = Packing(packed=False)
    padded_attention: str = "eager"  # transformers' name for it
    attention: Kernel = plain_attention  # over packed batches
    transform: LogitTransform | None = None  # None: read the model's own logits
    head_kernel: HeadKernel = linear_head
    adapted_head: Callable[[Tensor, HeadCall], Tensor] | None = None  # for a head that is more than a matrix
    adapted_distribution: Callable[..., Tensor] | None = None  # likewise, given a `DistributionLoss` and the call
    dropout_kernel: DropoutKernel = plain_drop
    delta_rule_kernel: DeltaRuleKernel | None = None  # None: transformers' own code
    balance: Balance | None = None
    vision: Vision | None = None
    fast_paths: tuple[str, ...] = ()  # the names of those that passed the check
