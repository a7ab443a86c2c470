"""Tokenizing a word at a time gives the tokenizer's own ids, or is not done."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split

from truetune.data.tokenizers.words import word_encoder

ATOMS = [
    "a",
    "b",
    "A",
    "'s",
    "1",
    "23",
    ".",
    "!",
    " ",
    " ",
    "  ",
    "\n",
    "\r",
    "\t",
    "\u00a0",
    "\x1c",
    "\u0301",
    "é",
    "你",
    "<t>",
]
LLAMA_3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
LLAMA_3 += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def split_by(pattern):
    return Sequence([Split(Regex(pattern), "isolated"), ByteLevel(add_prefix_space=False, use_regex=False)])


def trained(pre_tokenizer, normalizer=None, added="<t>"):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    rng = random.Random(0)
    texts = ["".join(rng.choices(ATOMS, k=30)) for _ in range(200)]
    backend.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=600, initial_alphabet=ByteLevel.alphabet(), show_progress=False)
    )
    backend.add_tokens([added, "<s>", "\n\n"])
    return backend, word_encoder(backend, lambda texts: [encoding.ids for encoding in backend.encode_batch(texts)])


@pytest.fixture(scope="module")
def families():
    gpt2 = ByteLevel(add_prefix_space=False)
    return [trained(gpt2), trained(Sequence([Digits(True), gpt2])), trained(split_by(LLAMA_3), normalizers.NFC())]


@given(st.lists(st.lists(st.sampled_from(ATOMS), max_size=16).map("".join), min_size=10, max_size=10))
def test_words_give_the_ids_of_the_whole_text(families, texts):
    for backend, words in families:
        assert [words.encode(text) for text in texts] == [backend.encode(text).ids for text in texts]


@pytest.mark.parametrize(
    "parts",
    [
        (ByteLevel(add_prefix_space=True),),
        (ByteLevel(add_prefix_space=False, use_regex=False),),  # learns tokens of several words
        (Metaspace(),),
        (split_by(r"(?<=z )\w|" + LLAMA_3),),
        (split_by(LLAMA_3), normalizers.Strip()),
        (split_by(LLAMA_3), None, AddedToken("<t>", rstrip=True)),
        (split_by(LLAMA_3), None, "two words"),
    ],
)
def test_a_tokenizer_that_looks_across_a_gap_is_left_alone(parts):
    assert trained(*parts)[1] is None
