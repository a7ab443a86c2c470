"""Which stored tensors make which of a model's weights. transformers renames, fuses and stacks them as it loads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from transformers import PreTrainedModel
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
)


@dataclass
class Group:
    """Weights that are loaded together, from the same stored tensors."""

    names: list[str]  # in the model
    keys: list[str] = field(default_factory=list)  # in the files
    converted: bool = False  # else it is one tensor, at most renamed


def group_tensors(
    model: PreTrainedModel, keys: Iterable[str], conversions: Sequence[WeightTransform]
) -> tuple[list[Group], list[str]]:
    """Return the groups, and the keys that the model has no place for."""
    state = model.state_dict()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    targets = {pattern: each.target_patterns for each in converters for pattern in each.source_patterns}
    groups: dict[str, Group] = {}
    unused = []
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name = key
            pattern = None
        if name not in state:
            unused.append(key)
            continue
        made = [name]
        if pattern:
            made = [name.replace(targets[pattern][0], target) for target in targets[pattern]]
        names = [each for each in dict.fromkeys(made) if each in state]
        groups.setdefault(name, Group(names, converted=pattern is not None)).keys.append(key)
    return list(groups.values()), unused
