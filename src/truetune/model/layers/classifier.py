"""A reward model is transformers' sequence classifier with one label: a `score` layer stands in the head's place."""

from typing import Any

import torch
from transformers import PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from truetune import console
from truetune.errors import InputError

SCORE = "score"


def is_classifier(config: PretrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def make_classifier(config: PretrainedConfig, name: str) -> None:
    if is_classifier(config) and config.num_labels != 1:
        raise InputError(f"{name} is a classifier of {config.num_labels} labels, and a reward model has one score.")
    if not (architecture := MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type)):
        raise InputError(f"{name} cannot be a reward model: transformers has no classifier for {config.model_type}.")
    config.architectures, config.num_labels = [architecture], 1


def settle_padding(config: PretrainedConfig, tokenizer: Any) -> None:
    """A classifier scores the last token that is not the config's pad token, so the tokenizer must pad with that."""
    text = config.get_text_config(decoder=True)
    pad = getattr(text, "pad_token_id", None)
    if pad not in tokenizer.added_tokens_decoder:
        # A chat may end in the end token, so any other is a better choice.
        spare = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
        others = (each for each in (tokenizer.pad_token_id, tokenizer.unk_token_id) if each in spare)
        pad = next((each for each in others if each != tokenizer.eos_token_id), tokenizer.eos_token_id)
    if pad is None:
        raise InputError("A reward model needs a pad token, and the tokenizer has neither that nor an end token.")
    if pad != tokenizer.pad_token_id:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
        console.notice(f"The reward model pads with {tokenizer.pad_token}, and scores a chat's last other token.")
    config.pad_token_id = text.pad_token_id = pad


def start_score(model: Any, missing: set[str], seed: int) -> set[str]:
    """Give a language model's checkpoint a new score layer, the same in any layout. Returns what is still missing."""
    if not isinstance(getattr(model, SCORE, None), torch.nn.Linear):
        raise InputError(f"{type(model).__name__} cannot be trained as a reward model: it has no `score` layer.")
    new = {name for name in missing if name.startswith(f"{SCORE}.")}
    spread = getattr(model.config.get_text_config(decoder=True), "initializer_range", None) or 0.02
    for weight in map(model.get_parameter, sorted(new)):
        values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
        weight.data.copy_(values * spread if weight.ndim > 1 else values * 0)
    return missing - new
