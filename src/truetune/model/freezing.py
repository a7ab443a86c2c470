"""Training some of a model's own weights: those that `trainable_layers` and `trainable_parameters` choose."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from truetune import console
from truetune.config import Settings
from truetune.errors import InputError
from truetune.model.capabilities import text_modules, trainable_modules
from truetune.model.layers.classifier import SCORE, is_classifier

_LAYER = re.compile(r"\.(\d+)\.")


def chosen_weights(model: Any, settings: Settings) -> set[nn.Parameter]:
    """A tied weight goes by its first name. A reward model's score is always trained."""
    modules = trainable_modules(model, not settings.freeze_vision_tower).values()
    text = {weight for module in text_modules(model).values() for weight in module.parameters(recurse=False)}
    usable = {weight for module in modules for weight in module.parameters(recurse=False)}
    weights = {name: weight for name, weight in model.named_parameters() if weight in usable}
    if count := settings.trainable_layers:
        total = model.config.get_text_config(decoder=True).num_hidden_layers
        if abs(count) > total:
            raise InputError(f"trainable_layers is {count}, and the model has {total} layers.")
        layers = range(total)[-count:] if count > 0 else range(total)[:-count]
        if settings.spread_trainable_layers:
            if count < 0 or total % count:
                raise InputError(f"spread_trainable_layers needs trainable_layers above 0 that divide {total} layers.")
            layers = range(total // count - 1, total, total // count)
        numbers = {name: int(at[1]) for name in weights if weights[name] in text and (at := _LAYER.search(name))}
        weights = {
            name: weight
            for name, weight in weights.items()
            if (numbers[name] in layers if name in numbers else settings.trainable_parameters)
        }
    patterns = settings.trainable_parameters
    chosen = {weight for name, weight in weights.items() if any(re.search(each, name) for each in patterns or ("",))}
    for pattern in patterns:
        _check_matches(model, pattern, chosen)
    if not chosen:
        raise InputError("trainable_layers finds no numbered layers in this model. Use trainable_parameters.")
    return chosen | set(model.get_submodule(SCORE).parameters() if is_classifier(model.config) else ())


def freeze_others(model: Any, settings: Settings, untrained: Sequence[int]) -> None:
    """`untrained` are tokens of the data that the model has not learned."""
    chosen = chosen_weights(model, settings)
    tables = {table.weight for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table}
    if frozen := [name for name, weight in model.named_parameters() if weight in tables - chosen and untrained]:
        fault = f"cannot be learned by a frozen embedding or head. Add {' and '.join(frozen)} to trainable_parameters."
        if settings.new_tokens:
            raise InputError(f"new_tokens {fault}")
        console.notice(f"The tokens with ids {', '.join(map(str, untrained[:8]))} are new to the model, and {fault}")
    for weight in model.parameters():
        if weight not in chosen:
            weight.requires_grad_(False)


def _check_matches(model: Any, pattern: str, chosen: set[nn.Parameter]) -> None:
    first_names = {weight: name for name, weight in model.named_parameters()}
    found = {name: w for name, w in model.named_parameters(remove_duplicate=False) if re.search(pattern, name)}
    if not chosen.isdisjoint(found.values()):
        return
    for name, weight in found.items():
        if (first := first_names[weight]) != name:
            raise InputError(f"trainable_parameters: {name} is tied to {first}. Name that one, to train both.")
    kinds = dict.fromkeys(_LAYER.sub(".N.", name) for name in first_names.values())
    raise InputError(
        f"trainable_parameters: {pattern} matches no weight that this run can train. "
        f"With N for a layer's number, the model has {', '.join([*kinds][:24])}."
    )
