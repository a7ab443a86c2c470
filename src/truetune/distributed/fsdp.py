"""FSDP2 over a scorer: one group for each block, and one at the root for the embedding and the head."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from truetune.compat import integer_parameters_allowed
from truetune.distributed.mesh import Mesh
from truetune.model.layers.blocks import block_lists, parameter_places
from truetune.model.scorer import Scorer


def shard(scorer: Scorer, mesh: Mesh, shards: Mapping[nn.Parameter, Tensor], experts: Sequence[nn.Module]) -> None:
    """Put the model under FSDP2. `shards` has this rank's rows of each meta parameter. The other parameters stay whole.

    `experts` are modules that expert parallel has divided. Each is sharded over the ranks that have the same ones.
    """
    places = parameter_places(scorer)
    offload = mesh.config.fsdp_cpu_offload
    options: dict[str, Any] = {
        "mesh": mesh.sharding.device_mesh,
        "ignored_params": {parameter for parameter in places if parameter not in shards},
    }
    if offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda")
    with integer_parameters_allowed():
        for module in experts:
            policy = _precision(list(module.parameters()), scorer.dtype)
            fully_shard(module, mp_policy=policy, **options | {"mesh": mesh.expert_sharding.device_mesh})
        for block in (block for blocks in block_lists(scorer.model) for block in blocks):
            own = [parameter for parameter in block.parameters() if parameter in shards]
            if own:
                fully_shard(block, mp_policy=_precision(own, scorer.dtype), **options)
        fully_shard(scorer, **options)
    for module in scorer.modules():
        if isinstance(module, FSDPModule):  # sums, by an operation that every backend has
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
    for before, rows in shards.items():
        blank = getattr(*places[before][0])
        data = DTensor.from_local(rows, blank.device_mesh, blank.placements, shape=blank.shape, stride=blank.stride())
        parameter = nn.Parameter(data.to("cpu") if offload else data, blank.requires_grad)
        for module, name in places[before]:
            setattr(module, name, parameter)


def _precision(parameters: list[nn.Parameter], dtype: torch.dtype) -> MixedPrecisionPolicy:
    """Gather matrices as autocast would round them. Its own copies would last, whole, until the backward pass."""
    rounded = dtype != torch.float32 and all(parameter.dtype == torch.float32 for parameter in parameters)
    return MixedPrecisionPolicy(dtype if rounded else None, torch.float32, cast_forward_inputs=False)
