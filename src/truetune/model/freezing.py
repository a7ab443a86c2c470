"""Training some of a model's own weights: those that `trainable_layers` and `trainable_parameters` choose."""

import re
from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel

from truetune.config import AdapterSettings, RunConfig
from truetune.errors import InputError
from truetune.model.capabilities import text_modules, trainable_modules
from truetune.model.head_kinds import head_of
from truetune.notices import notice

_LAYER = re.compile(r"\.(\d+)\.")
_LISTED_TOKENS = 8
_LISTED_NAMES = 24
_CANNOT_LEARN = "cannot be learned by a frozen embedding or head."


def chosen_weights(model: PreTrainedModel, settings: AdapterSettings) -> set[nn.Parameter]:
    """Find the weights to train. A tied weight goes by its first name. A reward model's score is always trained."""
    usable = _own_weights(trainable_modules(model, with_tower=not settings.freeze_vision_tower))
    weights = {name: weight for name, weight in model.named_parameters() if weight in usable}
    if settings.trainable_layers:
        weights = _in_chosen_layers(model, weights, settings)
    patterns = settings.trainable_parameters
    if patterns:
        weights = {name: weight for name, weight in weights.items() if any(re.search(each, name) for each in patterns)}
    chosen = set(weights.values())
    for pattern in patterns:
        _check_matches(model, pattern, chosen)
    if not chosen:
        raise InputError(
            "trainable_layers finds no numbered layers in this model.",
            remedy="Use `trainable_parameters`.",
            settings=["trainable_layers"],
        )
    for name in head_of(model.config).always_trained:
        chosen.update(model.get_submodule(name).parameters())
    return chosen


def check_new_tokens_can_learn(model: PreTrainedModel, config: RunConfig) -> None:
    """Refuse `new_tokens` where the chosen weights leave out the embedding or the head. The model needs no weights."""
    remedy = _to_train_tables(model, chosen_weights(model, config.adapter))
    if remedy and config.model.new_tokens:
        raise InputError(f"new_tokens {_CANNOT_LEARN}", settings=["new_tokens"], remedy=remedy)


def freeze_others(model: PreTrainedModel, config: RunConfig, untrained: Sequence[int]) -> None:
    """Freeze all but the chosen weights. `untrained` are tokens of the data that the model has not learned."""
    chosen = chosen_weights(model, config.adapter)
    remedy = _to_train_tables(model, chosen)
    if remedy and untrained:
        ids = ", ".join(map(str, untrained[:_LISTED_TOKENS]))
        notice("tokens_frozen", f"The tokens with ids {ids} are new to the model, and {_CANNOT_LEARN}", remedy=remedy)
    for weight in model.parameters():
        if weight not in chosen:
            weight.requires_grad_(False)


def _to_train_tables(model: PreTrainedModel, chosen: set[nn.Parameter]) -> str:
    """Say what would train the embedding and the head. Empty if both are chosen."""
    tables = {table.weight for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table}
    frozen = [name for name, weight in model.named_parameters() if weight in tables - chosen]
    if not frozen:
        return ""
    return f"Add {' and '.join(frozen)} to `trainable_parameters`."


def _own_weights(modules: dict[str, nn.Module]) -> set[nn.Parameter]:
    return {weight for module in modules.values() for weight in module.parameters(recurse=False)}


def _in_chosen_layers(
    model: PreTrainedModel, weights: dict[str, nn.Parameter], settings: AdapterSettings
) -> dict[str, nn.Parameter]:
    """Keep the weights of the chosen layers, and those outside all layers if a pattern may choose them."""
    layers = _chosen_layers(model.config.get_text_config(decoder=True).num_hidden_layers, settings)
    of_text = _own_weights(text_modules(model))
    kept = {}
    for name, weight in weights.items():
        numbered = _LAYER.search(name)
        if numbered and weight in of_text:
            if int(numbered[1]) in layers:
                kept[name] = weight
        elif settings.trainable_parameters:
            kept[name] = weight
    return kept


def _chosen_layers(total: int, settings: AdapterSettings) -> range:
    count = settings.trainable_layers
    if abs(count) > total:
        raise InputError(
            f"trainable_layers is {count}, and the model has {total} layers.", settings=["trainable_layers"]
        )
    if settings.spread_trainable_layers:
        if count < 0 or total % count:
            raise InputError(
                f"spread_trainable_layers needs trainable_layers above 0 that divide {total} layers.",
                settings=["spread_trainable_layers", "trainable_layers"],
            )
        return range(total // count - 1, total, total // count)
    if count > 0:
        return range(total - count, total)
    return range(-count)


def _check_matches(model: PreTrainedModel, pattern: str, chosen: set[nn.Parameter]) -> None:
    first_names = {weight: name for name, weight in model.named_parameters()}
    all_names = model.named_parameters(remove_duplicate=False)
    found = {name: weight for name, weight in all_names if re.search(pattern, name)}
    if not chosen.isdisjoint(found.values()):
        return
    for name, weight in found.items():
        if first_names[weight] != name:
            raise InputError(
                f"trainable_parameters: {name} is tied to {first_names[weight]}. Name that one, to train both.",
                settings=["trainable_parameters"],
            )
    kinds = list(dict.fromkeys(_LAYER.sub(".N.", name) for name in first_names.values()))
    raise InputError(
        f"trainable_parameters: {pattern} matches no weight that this run can train. "
        f"With N for a layer's number, the model has {', '.join(kinds[:_LISTED_NAMES])}.",
        settings=["trainable_parameters"],
    )
