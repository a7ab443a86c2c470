"""Which weights of a model get an adapter. Works on a model with no weights."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from truetune.config import AdapterSettings
from truetune.errors import InputError
from truetune.model.capabilities import output_layer, text_modules, trainable_modules
from truetune.model.experts.routed import packed_formats

ALL_LINEAR = "all-linear"
PEFT_DEFAULT = "peft-default"
FUSED = "gate_up_proj"
# What an expert's matrices are called in checkpoints, and the stacked weight that holds them in transformers.
_STACKED = {"gate_proj": FUSED, "up_proj": FUSED, "w1": FUSED, "w3": FUSED, "w2": "down_proj"}
_PARTNERS = {"gate_proj": "up_proj", "up_proj": "gate_proj", "w1": "w3", "w3": "w1"}


@dataclass(frozen=True)
class Targets:
    """The full names of what gets an adapter."""

    modules: frozenset[str] = frozenset()
    experts: frozenset[str] = frozenset()  # parameters that stack a matrix for each expert

    def __or__(self, other: "Targets") -> "Targets":
        return Targets(self.modules | other.modules, self.experts | other.experts)


def matching(names: Iterable[str], endings: Iterable[str]) -> set[str]:
    """Return the dotted names that end in one of `endings`."""
    suffixes = tuple(f".{ending}" for ending in endings)
    return {name for name in names if f".{name}".endswith(suffixes)}


def shortest(wanted: Iterable[str], among: Iterable[str]) -> list[str]:
    """Endings that pick `wanted` and nothing else, for adapter_config.json."""
    wanted = set(wanted)
    among = list(among)
    for parts in (1, 2):
        endings = {".".join(name.split(".")[-parts:]) for name in wanted}
        if matching(among, endings) == wanted:
            return sorted(endings)
    return sorted(wanted)


def adapter_targets(model: PreTrainedModel, settings: AdapterSettings, trained_whole: Iterable[str] = ()) -> Targets:
    """Return what these settings put an adapter on. DoRA's linear layers do not include stacked experts."""
    tower = not settings.freeze_vision_tower
    return find_targets(model, settings.lora_target_modules, trained_whole, tower, experts=not settings.use_dora)


def find_targets(
    model: PreTrainedModel,
    asked: Sequence[str],
    trained_whole: Iterable[str] = (),
    tower: bool = False,
    experts: bool = True,
) -> Targets:
    """What `lora_target_modules` names in the text model, and maybe the vision `tower`, outside `trained_whole`.

    `experts` says whether all linear layers include the stacked experts.
    """
    inside = tuple(f"{name}." for name in trained_whole)
    modules = {
        name: module for name, module in trainable_modules(model, tower).items() if not f"{name}.".startswith(inside)
    }
    layers = {name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D | nn.Embedding)}
    stacks = {f"{name}.{leaf}" for name, module in modules.items() for leaf in _stacked_weights(module)}
    found = Targets()
    if PEFT_DEFAULT in asked:
        asked = [*(name for name in asked if name != PEFT_DEFAULT), *_peft_default(model)]
    for name in asked or [ALL_LINEAR]:
        if name == ALL_LINEAR:
            usual = {layer for layer in layers if is_usual_target(model, layer)}
            found |= Targets(frozenset(usual), frozenset(stacks if experts else ()))
        else:
            found |= _named(name, layers, stacks, asked)
    return found


def _stacked_weights(module: nn.Module) -> list[str]:
    """Name the module's own weights that hold a matrix for each expert."""
    found = []
    for name, weight in module.named_parameters(recurse=False):
        shape = getattr(weight, "ds_shape", weight.shape)  # ZeRO 3 empties the weight itself
        if name in packed_formats(module) or ("Expert" in type(module).__name__ and len(shape) == 3):
            found.append(name)
    return found


def _named(name: str, layers: set[str], stacks: set[str], asked: Sequence[str]) -> Targets:
    """Find what one entry of `lora_target_modules` stands for, as the end of a name or else as a pattern."""
    path, dot, leaf = name.rpartition(".")
    stacked = matching(stacks, [name, f"{path}{dot}{_STACKED.get(leaf, leaf)}"])
    named = Targets(frozenset(matching(layers, [name])), frozenset(stacked))
    if named == Targets() and set(name) & set("*|[(\\"):
        named = Targets(_by_pattern(name, layers), _by_pattern(name, stacks))
    if named == Targets():
        raise InputError(
            f"lora_target_modules: {no_such(name, 'layer', layers | stacks)}", settings=["lora_target_modules"]
        )
    partner = f"{path}{dot}{_PARTNERS.get(leaf)}"
    if leaf in _PARTNERS and matching(stacked, [FUSED]) and {partner, ALL_LINEAR}.isdisjoint(asked):
        raise InputError(
            f"lora_target_modules: the experts hold {name} and {partner} as one weight. Name both.",
            settings=["lora_target_modules"],
        )
    return named


def _peft_default(model: PreTrainedModel) -> list[str]:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULTS

    family = model.config.model_type
    if family not in DEFAULTS:
        raise InputError(
            f"lora_target_modules: peft has no default for {family}. Name the modules, or {ALL_LINEAR}.",
            settings=["lora_target_modules"],
        )
    return list(DEFAULTS[family])


def _by_pattern(pattern: str, names: Iterable[str]) -> frozenset[str]:
    try:
        return frozenset(filter(re.compile(pattern).fullmatch, names))
    except re.error as error:
        raise InputError(
            f"lora_target_modules: {pattern!r} is not a regular expression: {error}.", settings=["lora_target_modules"]
        ) from None


def find_whole(model: PreTrainedModel, asked: Sequence[str]) -> set[str]:
    """Return what `modules_to_save` names. Of a tied embedding and head, either stands for both."""
    modules = {name: module for name, module in text_modules(model).items() if name and list(module.parameters())}
    for name in asked:
        if not matching(modules, [name]):
            raise InputError(f"modules_to_save: {no_such(name, 'module', modules)}", settings=["modules_to_save"])
    found = matching(modules, asked)
    tables = table_names(model)
    if is_tied(model) and not found.isdisjoint(tables):
        found.update(tables)
    return found


def table_names(model: PreTrainedModel) -> list[str]:
    """Return the embedding's name, and the head's."""
    names = {module: name for name, module in model.named_modules()}
    return [names[table] for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table in names]


def is_tied(model: PreTrainedModel) -> bool:
    """Return whether the head and the embedding share their weight."""
    return getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight


def no_such(name: str, kind: str, known: Iterable[str]) -> str:
    """Word the error for a name that is none of the `known` ones."""
    endings = {full.rpartition(".")[2] for full in known}
    leaves = sorted(ending for ending in endings if not ending.isdigit())
    guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, leaves, 1))
    return f"the model has no {kind} named {name!r} that can be used here.{guess} It has {', '.join(leaves)}."


def is_usual_target(model: PreTrainedModel, name: str) -> bool:
    """Tell whether a layer is an ordinary projection: no table, no router, and one that its parent calls."""
    module = model.get_submodule(name)
    path, _, leaf = name.rpartition(".")
    parent = model.get_submodule(path)
    if isinstance(module, nn.Embedding) or module is output_layer(model):
        return False
    kinds = type(parent).__name__ + type(module).__name__
    if leaf in ("gate", "router", "wg") or any(word in kinds for word in ("Router", "Gating", "GroupedLinear")):
        return False  # routers stay as they are, and a grouped layer is not one matrix
    # Mamba's kernels read these layers' weights and never call them, so an adapter there would do nothing.
    return not (leaf in ("out_proj", "dt_proj") and hasattr(parent, "A_log") and hasattr(parent, "D"))
