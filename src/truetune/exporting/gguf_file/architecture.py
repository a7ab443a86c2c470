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
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt2": "gpt2",
}
_GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
# Config values that llama.cpp does not read, and takes to be these.
_ASSUMED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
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
    architecture = Architecture(name, values | {"layer_norm_rms_eps": config.rms_norm_eps} | _experts(config))
    if name == "gemma4":
        architecture.values |= _gemma4(config)
    else:
        _describe_equal_layers(architecture, config)
    if config is not full_config:
        architecture.caveats.append("The GGUF file holds the model's text part only.")
    return architecture


def _describe_equal_layers(architecture: Architecture, config: PretrainedConfig) -> None:
    name = architecture.name
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    architecture.values |= dict.fromkeys(("key_length", "value_length", "rope_dimension_count"), head_size)
    architecture.values["head_count_kv"] = config.num_key_value_heads
    if hasattr(config, "intermediate_size"):  # Qwen3.5 with experts has none
        architecture.values["feed_forward_length"] = config.intermediate_size
    architecture.values |= _rope(name, config.rope_parameters)
    window = getattr(config, "sliding_window", None)
    if name.startswith("qwen35"):
        architecture.values |= _qwen35(config)
    elif name in _GEMMA_27B_LAYERS:
        _describe_gemma(architecture, config)
    elif window and window < config.max_position_embeddings:
        architecture.caveats.append(
            f"llama.cpp ignores this model's sliding window, so they differ past {window:,} tokens."
        )


def _check_assumptions(name: str, config: PretrainedConfig) -> None:
    keys = ("hidden_activation", "hidden_act", "activation_function")
    activation = next(filter(None, (getattr(config, key, None) for key in keys)))
    if activation not in (_GELU if name.startswith(("gemma", "gpt2")) else ("silu", "swish")):
        raise InputError(f"llama.cpp's {name} has no {activation} activation.")
    for key, assumed in _ASSUMED.items():
        if bool(getattr(config, key, assumed)) != assumed:
            raise InputError(f"llama.cpp's {name} cannot follow {key}={getattr(config, key)}.")
    bidirectional = getattr(config, "use_bidirectional_attention", None)
    if bidirectional and bidirectional != "vision":
        raise InputError(f"llama.cpp's {name} cannot follow use_bidirectional_attention={bidirectional}.")


def _rope(name: str, parameters: dict[str, Any]) -> dict[str, Any]:
    rope = parameters.get("full_attention", parameters)
    values = {"rope_freq_base": float(rope["rope_theta"])}
    if "sliding_attention" in parameters:
        values["rope_freq_base_swa"] = float(parameters["sliding_attention"]["rope_theta"])
    kind = rope.get("rope_type", "default")
    unknown = rope.keys() - {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
    if name.startswith("qwen35"):
        unknown -= {"partial_rotary_factor", "mrope_section", "mrope_interleaved"}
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
    values = {
        "expert_count": count,
        "expert_used_count": getattr(config, "num_experts_per_tok", None) or config.top_k_experts,
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None) or config.intermediate_size,
    }
    if hasattr(config, "shared_expert_intermediate_size"):
        values["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
    return values


def _full_attention_interval(name: str, config: PretrainedConfig) -> int:
    is_full = [kind == "full_attention" for kind in config.layer_types]
    interval = is_full.index(True) + 1 if any(is_full) else 0
    if not interval or is_full != [(layer + 1) % interval == 0 for layer in range(len(is_full))]:
        raise InputError(f"llama.cpp's {name} needs full-attention layers, at even intervals.")
    return interval


def _qwen35(config: PretrainedConfig) -> dict[str, Any]:
    if config.linear_key_head_dim != config.linear_value_head_dim:
        raise InputError("llama.cpp's qwen35 needs keys and values of one size in its linear attention.")
    rotated = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1.0))
    # Frequencies are dealt in turn to time, height and width, which are all the position in a text.
    sections = [len(range(axis, rotated // 2, 3)) for axis in range(3)]
    return {
        "rope_dimension_count": rotated,
        "rope_dimension_sections": [*sections, 0],
        "full_attention_interval": _full_attention_interval("qwen35", config),
        "ssm_conv_kernel": config.linear_conv_kernel_dim,
        "ssm_state_size": config.linear_key_head_dim,
        "ssm_group_count": config.linear_num_key_heads,
        "ssm_time_step_rank": config.linear_num_value_heads,
        "ssm_inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _gemma4(config: PretrainedConfig) -> dict[str, Any]:
    """Its layers differ: in the size and number of their heads, in their width, and in whose keys they read."""
    windowed = [kind == "sliding_attention" for kind in config.layer_types]
    shared = getattr(config, "num_kv_shared_layers", 0)
    with_own_keys = len(windowed) - shared
    if not any(windowed) or (shared and windowed[with_own_keys - 2 : with_own_keys] != [True, False]):
        raise InputError("llama.cpp's gemma4 needs a windowed layer, and then a full one, before any that share keys.")
    rope = config.rope_parameters
    kinds = (rope["sliding_attention"]["rope_type"], rope["full_attention"]["rope_type"])
    if kinds not in (("default", "default"), ("default", "proportional")):
        raise InputError(f"truetune cannot write this model's RoPE scaling ({' and '.join(kinds)}) as GGUF.")
    layers = [config.per_layer_config[index] for index in range(len(windowed))]
    widths = [config.intermediate_size] * len(windowed)
    if getattr(config, "use_double_wide_mlp", False):
        widths[with_own_keys:] = [2 * config.intermediate_size] * shared
    full_size = layers[windowed.index(False)].head_dim
    windowed_size = layers[windowed.index(True)].head_dim
    values = {
        **dict.fromkeys(("key_length", "value_length", "rope_dimension_count"), full_size),
        **dict.fromkeys(("key_length_swa", "value_length_swa", "rope_dimension_count_swa"), windowed_size),
        "feed_forward_length": _one_if_equal(widths),
        "head_count_kv": _one_if_equal([layer.num_key_value_heads for layer in layers]),
        "rope_freq_base": float(rope["full_attention"]["rope_theta"]),
        "rope_freq_base_swa": float(rope["sliding_attention"]["rope_theta"]),
        "sliding_window": config.sliding_window,
        "sliding_window_pattern": windowed,
        "shared_kv_layers": shared,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0) or 0,
    }
    if config.final_logit_softcapping:
        values["final_logit_softcapping"] = float(config.final_logit_softcapping)
    return values


def _one_if_equal(by_layer: list[int]) -> int | list[int]:
    return by_layer[0] if len(set(by_layer)) == 1 else by_layer


def _describe_gemma(architecture: Architecture, config: PretrainedConfig) -> None:
    period = _full_attention_interval("Gemma", config)
    architecture.values |= {"sliding_window": config.sliding_window, "sliding_window_pattern": period}
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        cap = getattr(config, key, None)
        if cap:
            architecture.values[key] = float(cap)
        elif architecture.name == "gemma2":
            raise InputError(f"llama.cpp's gemma2 needs {key}.")
    is_27b = config.num_hidden_layers == _GEMMA_27B_LAYERS[architecture.name]
    if is_27b:
        assumed = config.hidden_size // config.num_attention_heads
    else:
        assumed = config.head_dim
    architecture.query_scale = (assumed / config.query_pre_attn_scalar) ** 0.5
