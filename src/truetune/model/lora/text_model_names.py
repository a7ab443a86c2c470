"""The names in an adapter's files, where loaders differ in what they expect.

For some multimodal checkpoints, `AutoModelForCausalLM` loads the text model alone, under shorter names. An adapter that
was made on either form must load on the other.
"""

import re

from peft import PeftConfig
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from truetune.model.head_kinds import head_of
from truetune.model.spec import ModelSpec
from truetune.model.weights.downloads import ADAPTER, weight_files
from truetune.model.weights.tensor_files import open_tensors

_SHORT = "model."
_LONG = "model.language_model."
_PEFT_PREFIX = "base_model.model."


def fit_to_model(config: PeftConfig, model: PreTrainedModel, spec: ModelSpec) -> dict[str, str] | None:
    """Lengthen the names in an adapter's config, and return peft's `key_mapping` for its weights."""
    if not _has_two_forms(model):
        return None
    own = "|".join(name for name, _ in model.model.language_model.named_children())
    short = rf"^model\.(?=({own})\b)"
    for setting in ("target_modules", "target_parameters", "modules_to_save", "exclude_modules"):
        names = getattr(config, setting, None)
        if isinstance(names, list | set):
            setattr(config, setting, type(names)(re.sub(short, _LONG, name) for name in names))
    for setting in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        values = getattr(config, setting, None)
        if isinstance(values, dict):
            setattr(config, setting, {re.sub(short, _LONG, name): value for name, value in values.items()})
    keys = open_tensors(weight_files(str(spec.adapter), spec.adapter_revision, ADAPTER))
    if all(re.search(f"{short}|^lm_head", key.removeprefix(_PEFT_PREFIX)) for key in keys):
        _leave_out_other_modalities(config, model)
    return {short: _LONG}


def make_portable(config: PeftConfig, model: PreTrainedModel) -> None:
    """Name the modules in a way that holds in both forms."""
    if not _has_two_forms(model):
        return
    for setting in ("target_modules", "target_parameters", "modules_to_save"):
        names = getattr(config, setting, None)
        if isinstance(names, list | set):
            setattr(config, setting, [name.removeprefix(_LONG) for name in names])
    rows = config.trainable_token_indices
    if isinstance(rows, dict):
        config.trainable_token_indices = {name.removeprefix(_LONG): value for name, value in rows.items()}


def with_short_names(weights: dict[str, Tensor], model: PreTrainedModel) -> dict[str, Tensor]:
    """peft does not rename an adapter's weights as transformers does a model's, so each is stored under both names."""
    if not _has_two_forms(model):
        return weights
    return weights | {key.replace(_LONG, _SHORT): value for key, value in weights.items()}


def with_head_names(weights: dict[str, Tensor], model: PreTrainedModel) -> dict[str, Tensor]:
    """Store a reward model's score layer under the name of peft's trained copy too.

    That is the only name by which transformers 5.17 loads it. Without it, the layer would stay random.
    """
    added = {}
    for module in head_of(model.config).always_trained:
        prefix = f"{_PEFT_PREFIX}{module}."
        for key, value in weights.items():
            if key.startswith(prefix):
                added[f"{prefix}modules_to_save.default.{key.removeprefix(prefix)}"] = value
    return weights | added


def _has_two_forms(model: PreTrainedModel) -> bool:
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.config.model_type, type(model).__name__)
    return causal != type(model).__name__ and hasattr(getattr(model, "model", None), "language_model")


def _leave_out_other_modalities(config: PeftConfig, model: PreTrainedModel) -> None:
    """Made on the text model, its targets never meant a vision tower's layers of the same names."""
    others = "|".join(name for name, _ in model.model.named_children() if name != "language_model")
    if isinstance(config.target_modules, str) and not config.target_modules.startswith((".*", "all-linear")):
        config.target_modules = re.sub(
            r"^\^?model\\?\.(?!language_model)", lambda _: re.escape(_LONG), config.target_modules
        )
    elif others and not getattr(config, "exclude_modules", None):
        config.exclude_modules = rf"model\.({others})\..*"
