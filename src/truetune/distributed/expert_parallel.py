"""Expert parallel: each rank keeps a run of every layer's experts, and tokens travel to the experts that they chose.

The router stays as it is. Hooks around the experts' module make the two trips, so whatever computes the experts, with
adapters or in few bits, sees a smaller mixture in which each token has one choice.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truetune.distributed.collectives import all_to_all
from truetune.distributed.shards import ShardSpec
from truetune.distributed.world import Axis
from truetune.model.experts.routed import has_stacked_adapter, is_experts, route_tokens
from truetune.model.layers.blocks import in_block


def why_not(model: nn.Module, size: int) -> str | None:
    """Say why the model's experts cannot be divided among so many ranks."""
    stacks = [each for module in model.modules() if is_experts(module) for each in module.parameters()]
    if not stacks:
        return "it has no stacked experts"
    count = len(stacks[0])
    if any(each.ndim < 2 or len(each) != count for each in stacks):
        return "its experts share some of their weights"
    if count % size:
        fits = ", ".join(str(ranks) for ranks in range(2, count + 1) if count % ranks == 0)
        return f"it has {count} experts, which divides by {fits}"
    return None


class ExpertParallel:
    """Divides a model's experts among the ranks of one axis."""

    def __init__(self, skeleton: nn.Module, axis: Axis) -> None:
        self.axis = axis
        found = {name: module for name, module in skeleton.named_modules() if is_experts(module)}
        places = [in_block(name) for name in found]
        self._paths = tuple({f"{place.path}." for place in places if place})
        self._count = len(next(iter(found.values())).down_proj)

    def divides(self, name: str) -> bool:
        """Return whether the parameter is of the experts, or of an adapter on them."""
        place = in_block(name)
        return place is not None and place.path.startswith(self._paths)

    def spec(self, name: str, shape: torch.Size) -> ShardSpec:
        whole = ShardSpec.whole(shape)
        axis = self.axis
        if ".lora_B." in name:  # its columns go by rank, and then by expert
            return whole.divided(1, axis.rank, axis.size, parts=shape[1] // self._count)
        return whole.divided(0, axis.rank, axis.size)

    def connect(self, model: nn.Module) -> list[nn.Module]:
        """For a model whose weights are divided already. Returns the outermost module of each layer's experts."""
        own = self._count // self.axis.size
        modules: dict[str, Any] = dict(model.named_modules())
        for module in modules.values():
            if is_experts(module) or has_stacked_adapter(module):
                module.num_experts = own
            if is_experts(module):
                dispatcher = _Dispatcher(own, self.axis)
                module.register_forward_pre_hook(dispatcher.dispatch, with_kwargs=True)
                module.register_forward_hook(dispatcher.combine)
        if own == 1:  # peft would take a stack of one for a plain matrix
            route_tokens(model)
        return [module for name, module in modules.items() if self.divides(f"{name}.") and not self.divides(name)]


class _Trip(NamedTuple):
    """What `combine` needs to undo `dispatch`."""

    order: Tensor  # of the tokens' choices, by expert
    sent: list[int]  # rows, to each rank
    received: list[int]
    weights: Tensor
    shape: torch.Size


class _Dispatcher:
    """Two hooks around one layer's experts: tokens go to the ranks of their experts, and the results come back."""

    def __init__(self, own: int, axis: Axis) -> None:
        self._own = own
        self._axis = axis
        self._trip: _Trip | None = None

    def dispatch(
        self, _: nn.Module, arguments: tuple[object, ...], named: dict[str, object]
    ) -> tuple[tuple[Tensor, ...], dict[str, object]]:
        hidden, choices, weights = (value for value in (*arguments, *named.values()) if isinstance(value, Tensor))
        axis = self._axis
        order = choices.flatten().argsort(stable=True)
        counts = choices.flatten().bincount(minlength=self._own * axis.size).view(axis.size, self._own)
        arriving = all_to_all(counts, [1] * axis.size, [1] * axis.size, axis)
        sent, received = torch.stack([counts.sum(1), arriving.sum(1)]).tolist()
        outgoing = hidden.flatten(0, -2).index_select(0, order // choices.shape[-1])
        rows = all_to_all(outgoing, sent, received, axis)
        experts = torch.arange(self._own, device=rows.device).repeat(axis.size)
        experts = experts.repeat_interleave(arriving.flatten(), output_size=len(rows))
        self._trip = _Trip(order, sent, received, weights, hidden.shape)
        # One more row, so that a rank that no token chose still makes the backward pass, and its trips.
        rows = nn.functional.pad(rows, (0, 0, 0, 1))
        experts = nn.functional.pad(experts, (0, 1))
        others = {name: value for name, value in named.items() if not isinstance(value, Tensor)}
        return (rows, experts[:, None], weights.new_ones(len(rows), 1)), others

    def combine(self, _: nn.Module, __: object, output: Tensor) -> Tensor:
        trip = self._trip
        assert trip is not None
        self._trip = None
        rows = all_to_all(output[:-1], trip.received, trip.sent, self._axis).index_select(0, trip.order.argsort())
        weighted = rows.view(*trip.weights.shape, -1) * trip.weights[..., None]
        return weighted.sum(-2).to(output.dtype).view(trip.shape)
