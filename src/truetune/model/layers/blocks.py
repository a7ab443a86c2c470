"""Finding a model's repeated blocks, and the places where a module or parameter is kept."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from torch import nn

_NUMBERED = re.compile(r"\.(\d+)\.(.+)")


class InBlock(NamedTuple):
    """The place of a module or parameter among the repeated blocks."""

    number: int
    path: str  # within the block


def in_block(name: str) -> InBlock | None:
    """Return the block that a module's or a parameter's name lies in, if it lies in one."""
    found = _NUMBERED.search(name)
    if found is None:
        return None
    return InBlock(int(found[1]), found[2])


def block_lists(model: nn.Module) -> list[nn.ModuleList]:
    """Return the outermost lists of modules. A text model has one: its layers."""
    lists = ((name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList))
    return [module for name, module in lists if in_block(name) is None]


def parameter_places(model: nn.Module) -> dict[nn.Parameter, list[tuple[Any, str]]]:
    """Return each parameter's module and attribute. A tied one has several."""
    places = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places[parameter].append((module, name))
    return places


def replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Put `new` in every place of the model that holds `old`."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if child is old:
                setattr(parent, name, new)


def checkpointed_blocks(model: nn.Module) -> list[Any]:
    """Find the innermost modules that can checkpoint and do: the blocks, or in older code the stack around them."""
    able = {name: part for name, part in model.named_modules() if name and "gradient_checkpointing" in vars(part)}
    parents = {name.rsplit(".", depth)[0] for name in able for depth in range(1, name.count(".") + 1)}
    return [part for name, part in able.items() if part.gradient_checkpointing and name not in parents]
