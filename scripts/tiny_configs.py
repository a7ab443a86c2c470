"""A tiny config for any architecture in transformers, with each kind of layer and with windows a few tokens wide."""

import copy
from typing import Any

from transformers import CONFIG_MAPPING, PretrainedConfig

VOCABULARY, LAYERS = 384, 4
_SIZES = {
    VOCABULARY: "unpadded_vocab_size vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
    64: """intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff
        intermediate_size_mlp dense_intermediate_size mlp_dim mamba_d_ssm feed_forward_size""",
    32: """hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size attention_hidden_size adapter_in_dim adapter_out_dim adapter_input_size
        hidden_size_global
        vision_output_dim projector_input_dim projector_output_dim shape_embed_dim pronunciation_embed_dim
        index_n_heads shared_experts_intermediate_size input_embedding_size output_embedding_size""",
    24: "original_max_position_embeddings log_scaling_n_floor rel_extent",
    16: "q_lora_rank kv_lora_rank o_lora_rank index_head_dim mamba_d_head mamba_head_dim mamba_headdim",
    8: """head_dim d_head dim_head kv_channels global_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state state_size ssm_state_size chunk_size
        mamba_chunk_size attention_chunk_size floor_scale hidden_size_per_layer_input laurel_rank swa_head_dim""",
    6: """sliding_window sliding_window_size window_size attention_window_size local_attention index_topk
        keep_window_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num mamba_n_heads mamba_num_heads
        linear_num_key_heads linear_num_value_heads linear_num_heads rotary_dim swa_num_attention_heads""",
    2: """num_key_value_heads num_kv_heads kv_n_heads num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k
        o_groups swa_num_key_value_heads max_window_layers full_attention_interval attn_layer_period""",
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts num_dense_layers
        attn_layer_offset""",
    0: "num_kv_shared_layers",
}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks depth"
_SMALL = {name: size for size, names in [*_SIZES.items(), (LAYERS, _DEPTHS)] for name in names.split()}
_NEEDED = {"num_experts_per_tok", "n_routed_experts", "n_shared_experts", "head_dim", "num_key_value_heads"}
_NEEDED |= {"sliding_window"}
_LAYER_LISTS = ("layer_types", "mlp_layer_types", "layers_block_type", "indexer_types", "no_rope_layers")
_HYBRID = ["linear_attention", "full_attention"] * 2
# What the general rules get wrong.
_SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "xmod": {"default_language": "en_XX"},
    "bailing_hybrid": {"n_group": 1},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "emu3": {"vocabulary_map": {"<image>": 5, "<|extra_200|>": 6}},
    "gemma3n_text": {"intermediate_size": 64, "activation_sparsity_pattern": [0.5, 0.0] * 2},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2, "index_topk": 64},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 8},
        **{"indexer_budget": 8, "indexer_compress_ratio": 2, "hc_lowrank": 8},
    },
    "reformer": {"axial_pos_embds": False, "attention_head_size": 8, "hash_seed": 0, "local_attn_chunk_length": 8},
    "zamba": {"attention_hidden_size": 64, "num_key_value_heads": 4},
    "zamba2": {
        "mamba_headdim": 8,
        "attention_hidden_size": 64,
        "num_key_value_heads": 4,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type: str, **changes: Any) -> PretrainedConfig:
    kind = CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind()) | copy.deepcopy(_SPECIAL.get(model_type, {})) | changes)


def _shrunk(config: PretrainedConfig) -> dict[str, Any]:
    values: dict[str, Any] = {}
    own = vars(config)
    for name, value in own.items():
        if isinstance(value, PretrainedConfig):
            values[name] = type(value)(**_shrunk(value) | copy.deepcopy(_SPECIAL.get(value.model_type, {})))
        elif name in _SMALL and not isinstance(value, bool | list | tuple | dict) and (value or name in _NEEDED):
            values[name] = _SMALL[name]
        elif name in _LAYER_LISTS and value:
            values[name] = (list(dict.fromkeys(value)) * LAYERS)[:LAYERS]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            values[name] = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}.get(name, 3 + len(values) % 20)
        elif name in ("is_decoder", "causal", "use_sliding_window"):
            values[name] = True
        elif name == "is_encoder_decoder":
            values[name] = False
    if "kv_lora_rank" in own:  # latent attention has a key for each head
        values["num_key_value_heads"] = 4
    rope = own.get("rope_parameters") or {}
    if "llama_4_scaling_beta" in rope:
        values["rope_parameters"] = rope | {"original_max_position_embeddings": 24}
    return values
