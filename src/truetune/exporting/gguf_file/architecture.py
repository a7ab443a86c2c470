"""A model's config as llama.cpp's hyperparameters. What llama.cpp would compute otherwise is refused."""

from dataclasses import dataclass, field
from typing import Any

import gguf
from transformers import PretrainedConfig

from truetune.errors import InputError

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gpt2": "gpt2",
}
_GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
# Config values that llama.cpp does not read, and takes to be these.
_ASSUMED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "use_bidirectional_attention": False,
    "norm_topk_prob": True,
    "mlp_only_layers": False,
}
# llama.cpp knows the 27B Gemmas by their depth, and scales their queries by width / heads.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


@dataclass
class Architecture:
    """`values` are named as `GGUFWriter`'s `add_...` methods are."""

    name: str
    values: dict[str, Any]
    query_scale: float = 1.0
    caveats: list[str] = field(default_factory=list)


def describe_architecture(full_config: PretrainedConfig) -> Architecture:
    """Translate a config. Raises `InputError` for a model that the built-in writer cannot write."""
    config = full_config.get_text_config()
    name = ARCHITECTURES.get(config.model_type)
    if name is None:
        raise InputError(f"truetune writes GGUF for {', '.join(ARCHITECTURES)}; this model is {config.model_type}.")
    _check_assumptions(name, config)
    values = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "head_count": config.num_attention_heads,
    }
    if name == "gpt2":
        values |= {"feed_forward_length": config.n_inner or 4 * config.n_embd}
        return Architecture(name, values | {"layer_norm_eps": config.layer_norm_epsilon})
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    values |= dict.fromkeys(("key_length", "value_length", "rope_dimension_count"), head_size)
    values |= {
        "feed_forward_length": config.intermediate_size,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
    }
    architecture = Architecture(name, values | _rope(name, config.rope_parameters) | _experts(config))
    window = getattr(config, "sliding_window", None)
    if name in _GEMMA_27B_LAYERS:
        _describe_gemma(architecture, config)
    elif window and window < config.max_position_embeddings:
        architecture.caveats.append(
            f"llama.cpp ignores this model's sliding window, so they differ past {window:,} tokens."
        )
    if config is not full_config:
        architecture.caveats.append("The GGUF file holds the model's text part only.")
    return architecture


def _check_assumptions(name: str, config: PretrainedConfig) -> None:
    keys = ("hidden_activation", "hidden_act", "activation_function")
    activation = next(filter(None, (getattr(config, key, None) for key in keys)))
    if activation not in (_GELU if name.startswith(("gemma", "gpt2")) else ("silu", "swish")):
        raise InputError(f"llama.cpp's {name} has no {activation} activation.")
    for key, assumed in _ASSUMED.items():
        if bool(getattr(config, key, assumed)) != assumed:
            raise InputError(f"llama.cpp's {name} cannot follow {key}={getattr(config, key)}.")


def _rope(name: str, parameters: dict[str, Any]) -> dict[str, Any]:
    rope = parameters.get("full_attention", parameters)
    values = {"rope_freq_base": float(rope["rope_theta"])}
    if "sliding_attention" in parameters:
        values["rope_freq_base_swa"] = float(parameters["sliding_attention"]["rope_theta"])
    kind = rope.get("rope_type", "default")
    unknown = rope.keys() - {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
    if kind == "default" or (kind, name) == ("llama3", "llama"):  # Llama 3's factors are stored as a tensor
        return values
    if kind not in ("linear", "yarn") or unknown:
        raise InputError(f"truetune cannot write this model's RoPE scaling ({kind}) as GGUF.")
    if kind == "yarn":
        values["rope_scaling_orig_ctx_len"] = rope["original_max_position_embeddings"]
    return values | {"rope_scaling_type": gguf.RopeScalingType(kind), "rope_scaling_factor": float(rope["factor"])}


def _experts(config: PretrainedConfig) -> dict[str, Any]:
    count = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    if not count:
        return {}
    width = getattr(config, "moe_intermediate_size", config.intermediate_size)
    return {"expert_count": count, "expert_used_count": config.num_experts_per_tok, "expert_feed_forward_length": width}


def _describe_gemma(architecture: Architecture, config: PretrainedConfig) -> None:
    windowed = [kind == "sliding_attention" for kind in config.layer_types]
    period = windowed.index(False) + 1 if False in windowed else 0
    if not period or windowed != [(layer + 1) % period != 0 for layer in range(len(windowed))]:
        raise InputError("llama.cpp's Gemma needs full-attention layers, at even intervals.")
    architecture.values |= {"sliding_window": config.sliding_window, "sliding_window_pattern": period}
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        cap = getattr(config, key, None)
        if cap:
            architecture.values[key] = float(cap)
        elif architecture.name == "gemma2":
            raise InputError(f"llama.cpp's gemma2 needs {key}.")
    is_27b = config.num_hidden_layers == _GEMMA_27B_LAYERS[architecture.name]
    assumed = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    architecture.query_scale = (assumed / config.query_pre_attn_scalar) ** 0.5
