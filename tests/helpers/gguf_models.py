"""A tiny model and tokenizer of each family that is written as GGUF."""

import functools
import io
import random
from importlib.resources import files

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_WORDS
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35_WORDS
from transformers.tokenization_utils_base import generate_merges

from tests.helpers.tiny import CHATML, WORDS, make_model, sentence
from truetune.data.rendering.chat_templates import BUILT_IN

gguf = pytest.importorskip("gguf")
sentencepiece = pytest.importorskip("sentencepiece")

TEXT = "The cat's 12345 dogs, I'LL runOver\n\n  hills.\tcafé 漢字 🙂 (a+b)/2!\n"
CHAT = [
    {"role": "system", "content": "be quick"},
    {"role": "user", "content": "the red cat"},
    {"role": "assistant", "content": "sleeps {{ .Here }}"},
    {"role": "user", "content": "a blue bird 123"},
]
EXACT_CACHE = ["-ctk", "f32", "-ctv", "f32"]  # for llama.cpp
LLAMA3_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}"
    r"\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}<<{{ m.content }}>>"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}"
    "{% endfor %}"
)
TURNS = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<done>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def real_template(name):
    pytest.importorskip("trl")
    return BUILT_IN.get(name) or (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def corpus():
    rng = random.Random(0)
    return [sentence(rng, 12) for _ in range(100)] + [TEXT] * 30


def byte_tokenizer(words, ignore_merges=False, digits=False):
    """Trained with no splitting, so that its merges cross words and any other splitter gives other ids."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    special, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*WORDS, *[TEXT] * 3], trainer)
    steps = [pre_tokenizers.Split(Regex(words), "isolated"), as_bytes] if words else [pre_tokenizers.ByteLevel(False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True)] * digits + steps)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHATML)


@functools.cache
def pieces():
    file = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 376, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(corpus()), model_writer=file, **options)
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    vocab = {model.id_to_piece(index): index for index in range(len(model))}
    return {"vocab": vocab, "merges": generate_merges(vocab)}


def mistral_tokenizer():
    return LlamaTokenizer(**pieces(), add_bos_token=True, chat_template=INST)


def gemma_tokenizer(bos="<s>", turn=("<turn>", "<done>")):
    names = {"bos_token": bos, "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
    tokenizer = GemmaTokenizer(**pieces(), **names, add_bos_token=True, chat_template=TURNS)
    tokenizer.add_tokens(list(turn), special_tokens=True)
    return tokenizer


LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
GEMMA = {"head_dim": 16, "sliding_window": 8, "query_pre_attn_scalar": 4}
QWEN35 = {
    **{"head_dim": 32, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 6},
}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8, "final_logit_softcapping": 5.0}
GEMMA4 |= {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "initializer_range": 0.05,
}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32}
FAMILIES = {
    "llama": (
        lambda: byte_tokenizer(LLAMA3_WORDS, ignore_merges=True),
        {"rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}, "attention_bias": True},
    ),
    "mistral": (mistral_tokenizer, {"tie_word_embeddings": False, "head_dim": 16}),
    "mixtral": (lambda: byte_tokenizer(TEKKEN_WORDS, ignore_merges=True), {"num_local_experts": 4}),
    "qwen2": (lambda: byte_tokenizer(QWEN_WORDS), {}),
    "qwen3": (
        lambda: byte_tokenizer(None, digits=True),
        {"head_dim": 16, "rope_parameters": LLAMA3_ROPE | {"rope_type": "yarn", "factor": 16.0}},
    ),
    "qwen3_moe": (
        lambda: byte_tokenizer(LLAMA3_WORDS),
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gemma": (gemma_tokenizer, {"head_dim": 16}),
    "gemma2": (gemma_tokenizer, GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma3_text": (gemma_tokenizer, GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3_5_text": (lambda: byte_tokenizer(QWEN35_WORDS), QWEN35),
    "qwen3_5_moe_text": (
        lambda: byte_tokenizer(QWEN35_WORDS),
        QWEN35 | EXPERTS | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 64},
    ),
    "gemma4_text": (
        gemma_tokenizer,
        GEMMA4
        | EXPERTS
        | {"enable_moe_block": True, "top_k_experts": 2, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"vocab_size_per_layer_input": 384, "hidden_size_per_layer_input": 8},
    ),
    "gemma4_unified_text": (gemma_tokenizer, GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gpt2": (lambda: byte_tokenizer(None), {}),
}


def saved_family(folder, family, tokenizer=None, **changes):
    tokenizer = tokenizer or FAMILIES[family][0]()
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id}
    model = make_model(family, **{"initializer_range": 0.2} | ids | FAMILIES.get(family, (None, {}))[1] | changes)
    for parameter in model.state_dict().values():
        if parameter.ndim == 1:  # norms and biases start as constants, which would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.config._attn_implementation = "eager"  # the one that caps Gemma 2's scores
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return model.eval(), AutoTokenizer.from_pretrained(folder / "model")


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).log_softmax(-1)


def assert_llama_cpp_follows(call, model, prompt, tolerance, steps=6):
    """Compare the likeliest tokens' log-probs along the model's greedy answer."""
    answer, log_probs = greedy(model, prompt, steps)
    for step, token in enumerate(answer):
        # The grammar keeps the reply valid text. The probabilities are from before it is applied.
        options = {"n_predict": 1, "temperature": 0, "n_probs": 5, "grammar": 'root ::= "a"'}
        top = call("/completion", prompt=prompt + answer[:step], **options)["completion_probabilities"][0][
            "top_logprobs"
        ]
        assert top[0]["id"] == token or tolerance > 0.02
        expected = [float(log_probs[step, entry["id"]]) for entry in top]
        found = [entry["logprob"] for entry in top]
        assert found == pytest.approx(expected, abs=tolerance), (step, found, expected)
