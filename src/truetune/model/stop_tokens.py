"""The tokens that end a model's turn, which configs hold as none, one or a list."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


def stop_token_ids(*holders: object, first: Sequence[int] = ()) -> list[int]:
    """Return `first`, and then the `eos_token_id` of each config or tokenizer, without repeats."""
    tokens = list(first)
    for holder in holders:
        ends = getattr(holder, "eos_token_id", None)
        if isinstance(ends, list | tuple):
            tokens += ends
        elif ends is not None:
            tokens.append(ends)
    return list(dict.fromkeys(tokens))


def model_stop_token_ids(
    model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", trained: Sequence[int] = ()
) -> list[int]:
    """Return the tokens that stop sampling: those that the data ends turns with, the model's, and the tokenizer's."""
    return stop_token_ids(getattr(model, "generation_config", None), tokenizer, first=trained)


def set_stop_tokens(config: "PretrainedConfig | GenerationConfig", tokens: Sequence[int]) -> None:
    """Make these the config's end tokens."""
    try:
        config.eos_token_id = tokens[0] if len(tokens) == 1 else list(tokens) or None
    except Exception:  # this config's validation takes no list
        config.eos_token_id = tokens[0]


def add_to_model_config(model: "PreTrainedModel", tokens: Sequence[int]) -> None:
    """Add end tokens to the model's own config, since config.json is all that some programs read."""
    for config in (model.config, model.config.get_text_config(decoder=True)):
        if hasattr(config, "eos_token_id") and not set(tokens) <= set(stop_token_ids(config)):
            set_stop_tokens(config, stop_token_ids(config, first=tokens))
