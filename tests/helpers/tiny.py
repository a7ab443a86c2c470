"""Tiny models and model-written rows, made with no network."""

import functools
import json
import random
from pathlib import Path
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = "red green blue cat dog bird runs sleeps sings the a over under river hill stone quick slow small big".split()
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@functools.cache
def _vocabulary():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([" ".join(WORDS), *WORDS, "user", "assistant", "system"] * 3, trainer)
    return tokenizer.to_str()


def make_tokenizer(chat=True):
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary()),
        eos_token="<|im_end|>" if chat else "<|endoftext|>",
        chat_template=CHATML if chat else None,
    )


def make_model(family="llama", seed=0, **overrides):
    sizes = {
        "vocab_size": 384,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
        "initializer_range": 0.1,
        "bos_token_id": 0,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    if family != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | overrides))


def save_model(folder, family="llama", chat=True, **overrides):
    tokenizer = make_tokenizer(chat)
    make_model(family, **{"eos_token_id": tokenizer.eos_token_id} | overrides).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def short_answers():
    """Cut the answers that a verdict writes. A random model never stops, so they are a third of a tiny run's time."""
    return mock.patch("truetune.training.assessing._SHORT_ANSWER", 4)


def no_waiting_for_the_disk():
    """No test cuts the power, and a tiny run flushes some twenty files. New interpreters still do."""
    return mock.patch("os.fsync", lambda _: None)


def sentence(rng, longest):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, longest)))


def sft_rows(count, seed=0):
    rng = random.Random(seed)
    return [{"prompt": sentence(rng, 8), "completion": sentence(rng, 24)} for _ in range(count)]


def pair_rows(count, seed=0):
    rng = random.Random(seed)
    return [
        {"prompt": sentence(rng, 8), "chosen": f"red {sentence(rng, 12)}", "rejected": f"blue {sentence(rng, 12)}"}
        for _ in range(count)
    ]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def step_lines(run_dir):
    return [line for line in read_jsonl(Path(run_dir) / "metrics.jsonl") if "loss" in line]
