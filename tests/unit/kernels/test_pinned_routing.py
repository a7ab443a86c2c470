import truetune
from tests.helpers.tiny import save_model, sft_rows


def test_a_router_that_ranks_its_scores_twice_trains_with_checkpointing(tmp_path):
    """GLM-4.7-Flash has one group of experts, so the groups' top 2 and the experts' top k read the same scores."""
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
    attention = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
    sizes = {"moe_intermediate_size": 16, "num_key_value_heads": 4}
    model = save_model(tmp_path, "glm4_moe_lite", **experts, **attention, **sizes)
    settings = {"model": model, "device": "cpu", "precision": "fp32", "max_length": 64, "micro_batch_tokens": 64}
    trainer = truetune.Trainer(**settings, gradient_checkpointing=True)
    assert trainer.engine.scorer.packing.packed
    assert trainer.forward_backward(sft_rows(2))["loss"] > 0
