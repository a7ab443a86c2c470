import json
import random

import pytest
from tokenizers import ByteLevelBPETokenizer

from tests.helpers.tiny import make_tokenizer, sentence
from truetune.data.tokenizers.loading import load_tokenizer
from truetune.data.tokenizers.long_text import encode_in_pieces
from truetune.errors import InputError
from truetune.settings import Settings

TEXTS = ["the red cat sleeps", "  two  spaces\nand a line\n\n", "ﬁne café, 東京 12345 ", ""]


def load(source, **settings):
    return load_tokenizer(Settings(tokenizer=str(source), **settings), "not/used")


def train_sentencepiece(folder, **options):
    sentencepiece = pytest.importorskip("sentencepiece")
    rng = random.Random(0)
    with (folder / "pieces.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(sentence(rng, 12) for _ in range(200)),
            model_writer=file,
            vocab_size=330,
            hard_vocab_limit=False,
            num_threads=1,
            minloglevel=2,
            **options,
        )
    return sentencepiece.SentencePieceProcessor(str(folder / "pieces.model"))


@pytest.mark.parametrize("name", ["gpt2-vocab.json", "gpt2-merges.txt", ""])
def test_vocab_and_merges(tmp_path, name):
    files = make_tokenizer().backend_tokenizer.model.save(str(tmp_path), "gpt2")
    tokenizer, reference = load(tmp_path / name), ByteLevelBPETokenizer(*files)
    assert tokenizer(TEXTS)["input_ids"] == [reference.encode(text).ids for text in TEXTS]
    assert tokenizer.eos_token == "<|endoftext|>"
    assert len(tokenizer) == reference.get_vocab_size()


LLAMA_STYLE = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}


@pytest.mark.parametrize("options", [{}, {"model_type": "bpe"}, {"byte_fallback": True}, LLAMA_STYLE])
def test_sentencepiece_ids_survive_loading_and_saving(tmp_path, options):
    reference = train_sentencepiece(tmp_path, **options)
    tokenizer = load(tmp_path / "pieces.model")
    tokenizer.save_pretrained(tmp_path / "saved")
    for loaded in (tokenizer, load(tmp_path / "saved")):
        assert loaded(TEXTS)["input_ids"] == reference.encode(TEXTS, add_bos=True)
        assert loaded.decode(reference.encode(TEXTS[0])) == TEXTS[0]
        assert (loaded.eos_token_id, len(loaded)) == (reference.eos_id(), reference.vocab_size())


def test_a_lone_tokenizer_json_and_new_tokens(tmp_path):
    make_tokenizer().backend_tokenizer.save(str(tmp_path / "mine.json"))
    tokenizer = load(tmp_path / "mine.json", new_tokens=("<tool>",))
    assert tokenizer.encode("<tool>") == [len(make_tokenizer())]
    assert tokenizer.eos_token == "<|endoftext|>"


@pytest.mark.parametrize(
    ("files", "name", "words"),
    [
        ({}, "vocab.json", "does not exist"),
        ({}, "", "holds no tokenizer"),
        ({"vocab.json": '{"a": 0}'}, "vocab.json", "needs its merges.txt"),
        ({"vocab.json": "[", "merges.txt": ""}, "vocab.json", "Cannot load a tokenizer"),
        ({"vocab.json": '{"a": 0, "aa": 1}', "merges.txt": ""}, "vocab.json", "too few merges"),
        ({"a.model": "not a model"}, "a.model", "Cannot load a tokenizer"),
        ({"config.json": json.dumps({"model_type": "gpt2"})}, "", "tokenizer"),
    ],
)
def test_what_is_no_tokenizer_is_refused(tmp_path, files, name, words):
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    with pytest.raises(InputError, match=words):
        load(tmp_path / name)


@pytest.mark.parametrize("options", [None, {}, LLAMA_STYLE, LLAMA_STYLE | {"split_by_whitespace": False}])
def test_a_text_in_pieces_has_the_ids_of_the_whole(tmp_path, options):
    if options is not None:
        train_sentencepiece(tmp_path, **options)
    tokenizer = make_tokenizer() if options is None else load(tmp_path / "pieces.model")
    rng = random.Random(1)
    text = "".join(sentence(rng, 9) + rng.choice([" ", "\n", ".\n\n", "   ", "東京\n", "123"]) for _ in range(600))
    texts, lengths = [text, "", "x" * 999, text[:70]], []

    def encode(pieces):
        lengths.extend(map(len, pieces))
        return tokenizer(pieces, add_special_tokens=False)["input_ids"]

    pieced = [ids.tolist() for ids in encode_in_pieces(encode, texts, size=200)]
    assert max(lengths) < len(text) / 10
    assert pieced == encode(texts)
