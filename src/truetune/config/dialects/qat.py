"""Other trainers' ways of asking for quantisation-aware training."""

from truetune.config.dialects.translation import Raw, Translation, differs, ignored, is_on, refused
from truetune.core.schemes import SCHEMES

# By torchao's types, of the weights and of the activations.
_BY_TYPES = {
    ("int4", ""): "w4a16",
    ("int8", "int8"): "w8a8",
    ("fp8", "fp8"): "fp8",
    ("nvfp4", "nvfp4"): "nvfp4",
}
_SPELLINGS = {"float8": "fp8", "float8_e4m3fn": "fp8"}
_UNSLOTH = {"int4": "w4a16", "fp8-fp8": "fp8"}
_CHOICES = f"set qat to one of {', '.join(SCHEMES)}, which vLLM serves"
_AXOLOTL_OPTIONS = {
    "weight_dtype": lambda translation, value: None,
    "activation_dtype": lambda translation, value: None,
    "group_size": differs("the scheme and the model's widths decide the size of a group"),
    "quantize_embedding": refused("embeddings are never rounded"),
    "fake_quant_after_n_steps": differs("weights are rounded from the first step"),
}


def axolotl_qat(translation: Translation, value: Raw) -> None:
    """Translate Axolotl's `qat`, which gives a type to the weights and one to the activations."""
    if not isinstance(value, dict):
        translation.set("qat", value if is_on(value) else "off")
        return
    weights = _type_name(value.get("weight_dtype") or "int8")
    activations = _type_name(value.get("activation_dtype"))
    scheme = _BY_TYPES.get((weights, activations))
    if scheme is None:
        why = f"truetune has no scheme of {weights} weights and {activations or 'unrounded'} activations; {_CHOICES}"
        translation.refuse(why, setting="qat")
        return
    translation.set("qat", scheme)
    translation.section(translation.key, value, _AXOLOTL_OPTIONS)


def unsloth_qat_scheme(translation: Translation, value: Raw) -> None:
    """Translate Unsloth's `qat_scheme`."""
    scheme = _UNSLOTH.get(str(value).lower())
    if scheme:
        translation.set("qat", scheme)
    elif is_on(value):
        translation.refuse(f"truetune has no such scheme; {_CHOICES}", setting="qat")
    else:
        ignored(translation, value)


def _type_name(value: Raw) -> str:
    name = str(value).lower() if is_on(value) else ""
    return _SPELLINGS.get(name, name)
