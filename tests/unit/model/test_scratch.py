import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.helpers.tiny import make_tokenizer
from truetune.errors import InputError
from truetune.model.layers.init_weights import InitialValues
from truetune.model.scratch import fit_to_tokenizer, new_model, scratch_config, scratch_tokenizer_source
from truetune.settings import build_settings

SMALL = {"from_scratch": True, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}


def config_for(model, tokenizer=None, **settings):
    settings = build_settings(model=model, **SMALL | settings)
    config = scratch_config(settings, settings.max_length)
    fit_to_tokenizer(config, tokenizer or make_tokenizer(), settings)
    return config


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("llama", {}),
        ("qwen3", {}),
        ("gemma2", {}),
        ("gpt_neox", {}),
        ("mixtral", {"num_local_experts": 2}),
        ("deepseek_v3", {"q_lora_rank": 16, "kv_lora_rank": 16}),
    ],
)
def test_weights_are_the_familys_own_scaled_for_depth(family, options):
    config = config_for(family, model_config=options)
    model = new_model(config, seed=1)
    plain = AutoModelForCausalLM.from_config(config)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in plain.named_parameters()]
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        if ours.ndim == 1:
            assert torch.equal(ours, theirs), name
        else:
            residual = any(part in name for part in ("c_proj", "o_proj", "down_proj", "dense.", "4h_to_h"))
            assert ours.std().item() == pytest.approx(0.02 / math.sqrt(6 if residual else 1), rel=0.2), name
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
    ids = torch.arange(32)[None]
    assert model(ids, labels=ids).loss.item() == pytest.approx(math.log(config.vocab_size), abs=0.3)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_weight_depends_on_the_seed_and_its_name_alone(family):
    config = config_for(family)
    state_before = torch.get_rng_state()
    model = new_model(config, seed=1)
    assert torch.equal(torch.get_rng_state(), state_before)
    values = InitialValues(config, seed=1)
    for name, tensor in reversed([*model.state_dict().items(), *model.named_buffers()]):
        assert torch.equal(values(name), tensor), name
    matrices = [parameter.flatten()[0].item() for parameter in model.parameters() if parameter.ndim == 2]
    assert len(set(matrices)) == len(matrices)
    assert not torch.equal(InitialValues(config, seed=2)("lm_head.weight"), model.lm_head.weight)


def test_other_sizes_follow_the_given_ones(tmp_path):
    AutoConfig.for_model(
        "qwen3", hidden_size=1024, intermediate_size=3072, num_attention_heads=16, num_key_value_heads=8
    ).to_json_file(tmp_path / "mine.json")
    config = config_for(tmp_path / "mine.json", hidden_size=128, num_attention_heads=None, max_length=40000)
    assert (config.num_attention_heads, config.num_key_value_heads, config.head_dim) == (2, 1, 64)
    assert (config.intermediate_size, len(config.layer_types), config.max_position_embeddings) == (384, 3, 40000)


def test_model_config_takes_a_familys_own_names_and_the_common_ones():
    config = config_for("gpt2", intermediate_size=96, model_config={"resid_pdrop": 0.0, "max_position_embeddings": 77})
    assert (config.n_inner, config.resid_pdrop, config.n_positions, config.n_embd) == (96, 0.0, 77, 64)
    assert config_for("llama", model_config={"rope_theta": 5e5}).rope_parameters["rope_theta"] == 5e5


def test_the_end_token_is_trainable_when_it_also_pads():
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    model = new_model(config_for("llama", tokenizer), seed=0)
    assert model.get_input_embeddings().padding_idx is None
    assert (model.config.eos_token_id, model.config.vocab_size) == (tokenizer.eos_token_id, len(tokenizer))


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("llama", {"model_config": {"attention_dropuot": 0.1}}, "Did you mean attention_dropout"),
        ("llama", {"model_config": {"attention_dropout": "much"}}, "attention_dropout"),
        ("llama", {"model_config": {"num_key_value_heads": 3}}, "multiple of num_key_value_heads"),
        ("llama", {"model_config": {"num_key_value_heads": 0}}, "above 0"),
        ("llama", {"model_config": {"vocab_size": 10}}, "the tokenizer has"),
        ("llama", {"model_config": {"hidden_act": "nothing"}}, "nothing"),
        ("llama", {"hidden_size": 36}, "even head size"),
        ("gpt2", {"num_attention_heads": 5}, "multiple of num_attention_heads"),
        ("gpt2", {"model_config": {"n_embd": 32}}, "different values"),
        ("./no/such/config.json", {}, "Cannot read a model config"),
    ],
)
def test_bad_architectures_are_refused(model, settings, words):
    with pytest.raises(InputError, match=words):
        new_model(config_for(model, **settings), seed=0)


def test_where_the_tokenizer_comes_from(tiny_llama):
    sources = ["gpt2", "llama", "owner/name", f"{tiny_llama}/config.json"]
    found = [scratch_tokenizer_source(build_settings(model=model, from_scratch=True)) for model in sources]
    assert found == ["openai-community/gpt2", None, "owner/name", tiny_llama]
