"""Which of a model's weights a scheme rounds. Works on a model with no weights."""

from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from truetune.errors import InputError
from truetune.model.capabilities import text_modules
from truetune.model.experts.routed import is_experts
from truetune.model.layers.blocks import in_block
from truetune.model.lora.targets import find_targets
from truetune.model.schemes.arithmetic import KINDS, Scheme

_GATES = ("in_proj_a", "in_proj_b", "in_proj_ba", "shared_expert_gate")  # too narrow for servers' kernels


@dataclass(frozen=True)
class Coverage:
    """A scheme, fitted to a model. Embeddings, the head, norms, routers and a vision tower are never rounded.

    Attributes:
        scheme: It has the group size that suits the model's widths.
        layers: The names of the linear layers that are rounded.
        stacks: The names of the weights that hold a matrix for each expert, and whose width suits the scheme.
        unfit: The names of the layers and stacks whose width does not.
    """

    scheme: Scheme
    layers: tuple[str, ...]
    stacks: tuple[str, ...]
    unfit: tuple[str, ...]


def coverage_of(model: PreTrainedModel, scheme_name: str) -> Coverage:
    """Fit a scheme to a plain model, or refuse a model that has no layer for it."""
    layers: dict[str, int] = {}  # each one's number of inputs
    stacks: dict[str, int] = {}
    usual = find_targets(model, ()).modules
    for name, module in text_modules(model).items():
        if in_block(name) is None:
            continue
        if isinstance(module, nn.Linear) and name in usual and not name.endswith(_GATES):
            layers[name] = module.in_features
        elif is_experts(module):
            stacked = [(key, weight) for key, weight in module.named_parameters(name, False) if weight.ndim == 3]
            stacks |= {key: weight.shape[1 if module.is_transposed else 2] for key, weight in stacked}
    widths = layers | stacks

    def fitting(group: int | None) -> set[str]:
        return {name for name, width in widths.items() if width % (group or width) == 0}

    kind = KINDS[scheme_name]
    group = max(kind.groups, key=lambda group: len(fitting(group)))
    fit = fitting(group)
    if fit.isdisjoint(layers):
        cause = (
            f"no layer's width is a multiple of {kind.groups[-1]}" if layers else "it has no nn.Linear in its blocks"
        )
        raise InputError(f"This {model.config.model_type} model cannot be held in {scheme_name}: {cause}.")
    return Coverage(
        scheme=kind(group),
        layers=tuple(name for name in layers if name in fit),
        stacks=tuple(name for name in stacks if name in fit),
        unfit=tuple(name for name in widths if name not in fit),
    )
