"""The tokens that end a model's turn, which configs hold as none, one or a list."""

from collections.abc import Sequence
from typing import Any


def stop_token_ids(*holders: Any, first: Sequence[int] = ()) -> list[int]:
    """`first`, and then the `eos_token_id` of each config or tokenizer, without repeats."""
    values = [*first, *(getattr(holder, "eos_token_id", None) for holder in holders)]
    tokens = (token for value in values for token in (value if isinstance(value, list | tuple) else [value]))
    return [token for token in dict.fromkeys(tokens) if token is not None]


def model_stop_token_ids(model: Any, tokenizer: Any, trained: Sequence[int] = ()) -> list[int]:
    """Where sampling stops: at the tokens that the data ends turns with, the model's own, and the tokenizer's."""
    return stop_token_ids(getattr(model, "generation_config", None), tokenizer, first=trained)


def set_stop_tokens(config: Any, tokens: Sequence[int]) -> None:
    try:
        config.eos_token_id = tokens[0] if len(tokens) == 1 else list(tokens) or None
    except Exception:  # this config's validation takes no list
        config.eos_token_id = tokens[0]


def add_to_model_config(model: Any, tokens: Sequence[int]) -> None:
    """config.json is all that some programs read."""
    for config in (model.config, model.config.get_text_config(decoder=True)):
        if hasattr(config, "eos_token_id") and not set(tokens) <= set(stop_token_ids(config)):
            set_stop_tokens(config, stop_token_ids(config, first=tokens))
