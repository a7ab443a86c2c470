"""The weights that ranks send each other at the end."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
from torch import Tensor, distributed, nn

from truetune import files
from truetune.distributed.mesh import Mesh
from truetune.distributed.shards import ShardedParameter, ShardSpec, local
from truetune.model.layers.blocks import in_block, parameter_places


def first_owners(parameters: Sequence[ShardedParameter], mesh: Mesh) -> dict[str, dict[ShardSpec, int]]:
    """Return, for each parameter, the lowest rank that holds each of its parts."""
    owners: dict[str, dict[ShardSpec, int]] = defaultdict(dict)
    for rank, specs in enumerate(mesh.gather({each.name: each.spec for each in parameters})):
        for name, spec in specs.items():
            owners[name].setdefault(spec, rank)
    return owners


def fill_whole_model(
    whole: nn.Module | None, parameters: Sequence[ShardedParameter], mesh: Mesh, scratch: Path
) -> None:
    """Gather what is to be saved into the main rank's empty model, a part at a time. The others pass None."""
    parts = {each.name: each.parameter for each in parameters}
    owners = first_owners(parameters, mesh)
    names = mesh.gather([] if whole is None else saved_names(whole))[0]
    if whole is None:
        for name in names:
            if mesh.rank in owners[name].values() and local(parts[name]).numel():
                distributed.send(local(parts[name]).cpu().contiguous(), 0, mesh.control)
        return
    blanks = dict(whole.named_parameters())
    places = parameter_places(whole)
    fits_in_memory = sum(blanks[name].nbytes for name in names) < psutil.virtual_memory().available / 2
    for name in names:
        value = torch.empty_like(blanks[name], device="cpu") if fits_in_memory else on_disk(blanks[name], scratch)
        for spec, rank in owners[name].items():
            part = local(parts[name]) if rank == 0 else _receive(value.new_empty(spec.local_shape), rank, mesh)
            for outer, inner in spec.blocks():
                value[outer] = part[inner]
        assign(places[blanks[name]], value)


def _receive(part: Tensor, rank: int, mesh: Mesh) -> Tensor:
    if part.numel():
        distributed.recv(part, rank, mesh.control)
    return part


def on_disk(like: Tensor, folder: Path) -> Tensor:
    """Return an empty tensor in a file that has no name, so that a model larger than memory can be gathered."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=files.PARTIAL_PREFIX) as file:
        if hasattr(os, "posix_fallocate"):  # on a full disk, fail here rather than at a later page fault
            os.posix_fallocate(file.fileno(), 0, max(like.nbytes, 1))
        return torch.from_file(file.name, shared=True, size=like.numel(), dtype=like.dtype).view(like.shape)


def saved_names(model: nn.Module) -> list[str]:
    """Return the names of the weights that a result needs.

    With an adapter, the frozen weights of the blocks are not part of the result.
    """
    adapted = hasattr(model, "peft_config")
    names = (name for name, _ in model.named_parameters())
    return [name for name in names if not adapted or ".default" in name or in_block(name) is None]


def assign(places: list[tuple[nn.Module, str]], value: Tensor) -> None:
    """Put a new parameter in all the places that share one."""
    parameter = nn.Parameter(value, getattr(*places[0]).requires_grad)
    for module, attribute in places:
        setattr(module, attribute, parameter)
