"""A new model: its config from a Hub id, a config file or a family name, at the sizes that the settings give."""

import copy
import difflib
import json
import math
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from truetune.config import ModelSettings
from truetune.errors import InputError, first_line
from truetune.model.layers.init_weights import InitialValues

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
_OTHER_NAMES = {"intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size")}
_MLP_WIDTHS = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "tokenizer.model")
_FAMILY_TOKENIZERS = {"gpt2": "openai-community/gpt2"}
# The size of GPT-2's smallest, where the family's own default has seven billion parameters.
_FAMILY_SIZES = {
    "llama": {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
}


def scratch_config(settings: ModelSettings, max_length: int | None = None) -> PretrainedConfig:
    """Return the new model's config, apart from what depends on the tokenizer. No weights are downloaded."""
    base = _base_config(settings)
    given = {_known_key(base, key): value for key, value in (settings.model_config or {}).items()}
    for name in settings.changed(*_SIZES):
        if given.setdefault(_known_key(base, name), getattr(settings, name)) != getattr(settings, name):
            raise InputError(
                f"{name} and model_config give different values for the same size. Leave one out.",
                settings=["model_config"],
            )
    values = base.to_dict() | _implied(base, given, max_length) | given
    values = {key: value for key, value in values.items() if key not in ("quantization_config", "_name_or_path")}
    try:
        config = type(base).from_dict(values | {"dtype": "float32"})
    except Exception as error:  # each family validates in its own way
        raise InputError(
            f"These sizes and model_config do not make a {base.model_type}: {_gist(error)}", settings=["model_config"]
        ) from None
    config.name_or_path = base.name_or_path if "auto_map" in values else ""  # remote code is found by this name
    return config


def scratch_tokenizer_source(settings: ModelSettings) -> str | None:
    """Return where the architecture's own tokenizer is, if it has one."""
    model = settings.name
    path = Path(model)
    if _is_family(model):
        return _FAMILY_TOKENIZERS.get(model.lower())
    if not path.exists():
        return model
    folder = path if path.is_dir() else path.parent
    if any((folder / name).exists() for name in _TOKENIZER_FILES):
        return str(folder)
    return _FAMILY_TOKENIZERS.get(_base_config(settings).model_type)


def fit_to_tokenizer(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, settings: ModelSettings) -> None:
    """Give the config the tokenizer's vocabulary and special tokens, unless `model_config` names them."""
    given = settings.model_config or {}
    needed = max(tokenizer.get_vocab().values()) + 1
    if "vocab_size" in given and config.vocab_size < needed:
        raise InputError(
            f"model_config: vocab_size is {config.vocab_size}, but the tokenizer has {needed} tokens.",
            settings=["model_config"],
        )
    padded_for_this_tokenizer = not settings.tokenizer and 0 <= config.vocab_size - needed < 1024
    if "vocab_size" not in given and not padded_for_this_tokenizer:
        config.vocab_size = needed
    ids = {name: getattr(tokenizer, name) for name in _TOKEN_IDS}
    if ids["pad_token_id"] in (ids["bos_token_id"], ids["eos_token_id"], tokenizer.unk_token_id):
        ids["pad_token_id"] = None  # the padding row of an embedding is never trained
    for name in ids.keys() - given.keys():
        setattr(config, name, ids[name])


def new_model(
    config: PretrainedConfig,
    seed: int,
    trust_remote_code: bool = False,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> PreTrainedModel:
    """Build the whole model. Each weight is drawn on the host by `InitialValues`, and goes to `device` at once."""
    try:
        values = InitialValues(config, seed, trust_remote_code)
    except (ValueError, KeyError, TypeError, AssertionError) as error:
        raise InputError(
            f"These sizes and model_config do not make a {config.model_type}: {_gist(error)}", settings=["model_config"]
        ) from None
    with no_init_weights(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
    model.tie_weights()
    for name, parameter in model.named_parameters():
        parameter.data = values(name).to(device, dtype)
    return model


def _is_family(model: str) -> bool:
    path = Path(model)
    return model.lower() in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not (path / "config.json").exists()


def _base_config(settings: ModelSettings) -> PretrainedConfig:
    model = settings.name
    if _is_family(model):
        return AutoConfig.for_model(model.lower(), **_FAMILY_SIZES.get(model.lower(), {}))
    try:
        config = _read_config(model, settings)
    except Exception as error:  # the Hub, the JSON reader and each family raise their own kinds
        raise InputError(
            f"Cannot read a model config from {model}: {_gist(error)}\n"
            "With from_scratch, model is a Hub id, a folder, a config file, or a family such as gpt2 or llama.",
            settings=["from_scratch"],
        ) from None
    return copy.deepcopy(config.get_text_config())


def _read_config(model: str, settings: ModelSettings) -> PretrainedConfig:
    if Path(model).is_file():
        values = json.loads(Path(model).read_bytes())  # takes a BOM and UTF-16, which transformers does not
        if "model_type" not in values:
            raise ValueError("it has no model_type")
        if "auto_map" not in values:
            if values["model_type"] not in CONFIG_MAPPING:
                raise ValueError(f"transformers knows no model_type {values['model_type']!r:.80}")
            return AutoConfig.for_model(**values)
    return AutoConfig.from_pretrained(
        model, revision=settings.model_revision, trust_remote_code=settings.trust_remote_code
    )


def _key(config: PretrainedConfig, name: str) -> str | None:
    """What this family calls a value: GPT-2 stores `hidden_size` as `n_embd`."""
    names = (config.attribute_map.get(name, name), *_OTHER_NAMES.get(name, ()))
    return next((key for key in names if key in vars(config)), None)


def _known_key(config: PretrainedConfig, name: str) -> str:
    key = _key(config, name)
    if key:
        return key
    if name in (getattr(config, "rope_parameters", None) or {}) or name == "tie_word_embeddings":
        return name
    nearest = difflib.get_close_matches(name, [key for key in config.to_dict() if not key.startswith("_")], n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise InputError(
        f"A {config.model_type} config has no {name!r}, so it cannot be set in model_config.{hint}",
        settings=["model_config"],
    )


def _implied(base: PretrainedConfig, given: dict[str, Any], max_length: int | None) -> dict[str, Any]:
    """The values that have to follow the given ones, keeping the architecture's proportions."""

    def wanted(name: str) -> int | None:
        value = given.get(_key(base, name) or "")
        if value is not None and (type(value) is not int or value < 1):
            raise InputError(
                f"model_config: {name} must be a whole number above 0, not {value!r:.80}.", settings=["model_config"]
            )
        return value

    implied: dict[str, Any] = {}
    layers = wanted("num_hidden_layers")
    if layers:
        for key, value in base.to_dict().items():
            if isinstance(value, list) and len(value) == base.num_hidden_layers and "layer" in key:
                implied[key] = list(islice(cycle(value), layers))
    width = wanted("hidden_size")
    for name in _MLP_WIDTHS:
        old = getattr(base, _key(base, name) or "", None)
        if width and isinstance(old, int):
            implied[name] = 32 * math.ceil(old * width / base.hidden_size / 32)
    if (width or wanted("num_attention_heads")) and _key(base, "num_attention_heads"):
        sizes = map(wanted, ("num_attention_heads", "num_key_value_heads", "head_dim"))
        implied |= _attention_sizes(base, width or base.hidden_size, *sizes)
    if max_length and max_length > (getattr(base, "max_position_embeddings", None) or max_length):
        implied["max_position_embeddings"] = max_length
    return _by_own_keys(base, implied) | _rope(base, given)


def _by_own_keys(config: PretrainedConfig, values: dict[str, Any]) -> dict[str, Any]:
    """Rename values as this family calls them, and leave out those that it lacks."""
    renamed = {}
    for name, value in values.items():
        key = _key(config, name)
        if key:
            renamed[key] = value
    return renamed


def _rope(base: PretrainedConfig, given: dict[str, Any]) -> dict[str, Any]:
    """Values such as `rope_theta` are given by their own names, and stored inside `rope_parameters`."""
    rope = getattr(base, "rope_parameters", None)
    if not rope:
        return {}
    return {"rope_parameters": rope | {key: value for key, value in given.items() if key in rope}}


def _attention_sizes(
    base: PretrainedConfig, width: int, heads: int | None, groups: int | None, head_size: int | None
) -> dict[str, int]:
    old_heads = base.num_attention_heads
    fitting = (size for size in range(2, (head_size or base.hidden_size // old_heads) + 1, 2) if width % size == 0)
    heads = heads or width // max(fitting, default=width)
    head_size = head_size or getattr(base, "qk_rope_head_dim", None)  # latent attention sizes its heads itself
    if width % heads and not head_size:
        raise InputError(
            f"hidden_size ({width}) must be a multiple of num_attention_heads ({heads}).", settings=["hidden_size"]
        )
    head_size = head_size or width // heads
    if head_size % 2 and getattr(base, "rope_parameters", None):
        raise InputError(
            f"Rotary positions need an even head size, and hidden_size / num_attention_heads is {head_size}."
        )
    if groups and heads % groups:
        raise InputError(
            f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({groups}).",
            settings=["num_attention_heads"],
        )
    sharing = old_heads // (getattr(base, "num_key_value_heads", None) or old_heads)
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": heads // math.gcd(heads, sharing),
        "head_dim": head_size,
    }


def _gist(error: BaseException) -> str:
    """A config's validation error has its reason in its cause."""
    return first_line(error.__cause__ if isinstance(error.__cause__, TypeError | ValueError) else error)
