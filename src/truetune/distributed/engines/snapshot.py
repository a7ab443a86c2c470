"""A copy, in host memory, of this rank's trained weights and optimizer state. A checkpoint is their form on disk."""

from typing import TypedDict

import torch
from torch import Tensor

from truetune.distributed.engines.engine import Engine
from truetune.errors import InputError
from truetune.model.wrappers import local

_STEP = "step"


class Snapshot(TypedDict):
    """One rank's training state, and its place in the layout."""

    place: dict[str, int | str]
    weights: dict[str, Tensor]
    optimizer: dict[str, dict[str, Tensor | int | float]]  # by the weight's name


def take_snapshot(engine: Engine) -> Snapshot:
    """Copy this rank's trained weights and optimizer state to host memory."""
    _check_holds_state(engine)
    weights = {}
    states = {}
    for shard in engine.trained:
        weights[shard.name] = _on_host(shard.parameter)
        state = engine.optimizer.state.get(shard.parameter, {})
        states[shard.name] = {
            key: _on_host(value) if isinstance(value, Tensor) else value for key, value in state.items()
        }
    return {"place": _place(engine), "weights": weights, "optimizer": states}


def restore_snapshot(engine: Engine, snapshot: Snapshot) -> None:
    """Load a snapshot into the engine. Every rank checks its own first, so nothing changes unless all of them fit."""
    _check_holds_state(engine)
    mismatch = engine.world.agree(_mismatch(engine, snapshot))
    if mismatch:
        raise InputError(f"This state does not fit the Trainer: {mismatch}. Use the same model, settings and layout.")
    optimizer = engine.optimizer
    optimizer.state.clear()
    for shard in engine.trained:
        local(shard.parameter).copy_(snapshot["weights"][shard.name])
        for key, value in snapshot["optimizer"][shard.name].items():
            if isinstance(value, Tensor):
                value = _on_device(value, key, shard.parameter, optimizer)
            optimizer.state[shard.parameter][key] = value


def _check_holds_state(engine: Engine) -> None:
    if not engine.holds_own_state:
        raise InputError("DeepSpeed keeps the optimizer's state to itself.", remedy="Use `fsdp` to get a state_dict.")


def _place(engine: Engine) -> dict[str, int | str]:
    world = engine.world
    return {"rank": world.rank, "number of ranks": world.size, "optimizer": type(engine.optimizer).__name__}


def _mismatch(engine: Engine, snapshot: Snapshot) -> str | None:
    for key, ours in _place(engine).items():
        if snapshot["place"][key] != ours:
            return f"its {key} is {snapshot['place'][key]}, and not {ours}"
    shapes = {shard.name: local(shard.parameter).shape for shard in engine.trained}
    theirs = {name: weight.shape for name, weight in snapshot["weights"].items()}
    differing = sorted(name for name, _ in shapes.items() ^ theirs.items())
    if differing:
        return f"they differ in the trained weight {differing[0]}"
    return None


def _on_host(value: Tensor) -> Tensor:
    return local(value).to("cpu", copy=True)


def _on_device(value: Tensor, key: str, parameter: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
    """Copy a part of the state to where the optimizer keeps it, in its own type."""
    part = local(parameter)
    if key == _STEP:
        return value.to(part.device if optimizer.defaults.get("fused") else "cpu", copy=True)
    if value.shape != part.shape:
        return value.to(part.device, copy=True)
    if hasattr(optimizer, "get_state_buffer"):  # bitsandbytes may page it
        placed: Tensor = optimizer.get_state_buffer(parameter, dtype=value.dtype)
    else:
        placed = torch.empty_like(parameter, dtype=value.dtype)
    local(placed).copy_(value)
    return placed
