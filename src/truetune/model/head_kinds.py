"""The kinds of layer that a model can end in, and all that follows from the kind."""

from dataclasses import dataclass

import torch
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from truetune.errors import InputError
from truetune.notices import notice

SCORE_LAYER = "score"
TOKEN_LAYER = "lm_head"
_USUAL_INITIALIZER_RANGE = 0.02


@dataclass(frozen=True)
class HeadKind:
    """A kind of output layer.

    Attributes:
        predicts_tokens: Whether it gives log-probs of tokens, and so can write text.
        peft_task: The `task_type` of its adapters.
        always_trained: Its modules that are trained whole, whatever else is frozen.
    """

    predicts_tokens: bool
    peft_task: str
    always_trained: tuple[str, ...] = ()


TOKEN_HEAD = HeadKind(predicts_tokens=True, peft_task="CAUSAL_LM")
# A reward model is transformers' sequence classifier, with one label.
SCORE_HEAD = HeadKind(predicts_tokens=False, peft_task="SEQ_CLS", always_trained=(SCORE_LAYER,))


def head_of(config: PretrainedConfig) -> HeadKind:
    """Tell the kind of head from a model's config."""
    if any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return SCORE_HEAD
    return TOKEN_HEAD


def give_score_head(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
    """Change the config, and the tokenizer's pad token, into those of a reward model."""
    if head_of(config) is SCORE_HEAD and config.num_labels != 1:
        raise InputError(f"{name} is a classifier of {config.num_labels} labels, and a reward model has one score.")
    architecture = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type)
    if not architecture:
        raise InputError(f"{name} cannot be a reward model: transformers has no classifier for {config.model_type}.")
    config.architectures = [architecture]
    config.num_labels = 1
    _settle_padding(config, tokenizer)


def start_score_layer(model: PreTrainedModel, missing: set[str], seed: int) -> set[str]:
    """Draw the score layer that a language model's checkpoint lacks, the same in any layout.

    Returns:
        The names in `missing` that are still missing.
    """
    new = {name for name in missing if name.startswith(f"{SCORE_LAYER}.")}
    spread = getattr(model.config.get_text_config(decoder=True), "initializer_range", None) or _USUAL_INITIALIZER_RANGE
    for name in sorted(new):
        weight = model.get_parameter(name)
        if weight.ndim > 1:
            weight.data.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed)) * spread)
        else:
            weight.data.zero_()
    return missing - new


def check_score_layer(model: PreTrainedModel) -> None:
    """Refuse to train a classifier that gets its score in another way than from one linear layer."""
    if not isinstance(getattr(model, SCORE_LAYER, None), torch.nn.Linear):
        raise InputError(f"{type(model).__name__} cannot be trained as a reward model: it has no `score` layer.")


def _settle_padding(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """A classifier scores the last token that is not the config's pad token, so the tokenizer must pad with that."""
    text_config = config.get_text_config(decoder=True)
    pad = getattr(text_config, "pad_token_id", None)
    if pad not in tokenizer.added_tokens_decoder:
        pad = _spare_token(tokenizer)
    if pad is None:
        raise InputError("A reward model needs a pad token, and the tokenizer has neither that nor an end token.")
    if pad != tokenizer.pad_token_id:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
        notice("pad_token", f"The reward model pads with {tokenizer.pad_token}, and scores a chat's last other token.")
    config.pad_token_id = pad
    text_config.pad_token_id = pad


def _spare_token(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """A chat may end in the end token, so any other special token is a better one to pad with."""
    special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    for candidate in (tokenizer.pad_token_id, tokenizer.unk_token_id):
        if candidate in special and candidate != tokenizer.eos_token_id:
            return candidate
    return tokenizer.eos_token_id
