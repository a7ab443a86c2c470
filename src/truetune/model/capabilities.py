"""What is known about a model before it runs."""

from typing import Any

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


def why_not_packed(model: Any) -> str | None:
    if not model._can_set_attn_implementation():
        return "it does not use transformers' attention interface"
    kinds = set(getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()) - _ATTENTION_LAYERS
    if kinds:
        return f"its {', '.join(sorted(kinds))} layers would carry state from one example into the next"
    return None


def own_attention(model: Any) -> str:
    """The attention of the padded layout. SDPA would leave out a soft cap."""
    capped = getattr(model.config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    return "eager" if capped else model.config._attn_implementation
