import random

import numpy as np
import pytest

import truetune
from tests.helpers.tiny import sentence, sft_rows, write_jsonl
from truetune.cli.main import main
from truetune.config import build_config
from truetune.core.prompting import Prompting
from truetune.data.cache import tokenizing
from truetune.data.preparation import prepare
from truetune.data.row_encoder import RowEncoder


def texts(count, seed=0):
    rng = random.Random(seed)
    return [sentence(rng, 30) for _ in range(count)]


def test_a_pair_trains_exactly_as_its_text_does(tmp_path, tiny_llama, tokenizer, capsys, monkeypatch):
    monkeypatch.setattr(tokenizing, "SECONDS_ALONE", 0)
    documents, book = texts(600), "\n".join(texts(1500, seed=1))
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in [*documents, " "]])
    (tmp_path / "book.txt").write_text(book)
    prefix = tmp_path / "out" / "corpus"
    flags = ["--tokenizer", tiny_llama, "--data", rows, str(tmp_path / "book.txt"), "--output_prefix", str(prefix)]
    assert main(["tokenize", *flags]) == 0
    expected = [token for text in [*documents, book] for token in [*tokenizer.encode(text), tokenizer.eos_token_id]]
    assert np.fromfile(f"{prefix}.bin", np.uint16).tolist() == expected
    said = capsys.readouterr()
    assert "601, 1 dropped" in said.out
    assert "rows.jsonl line 601" in said.err
    from_text, from_pair = (
        prepare(RowEncoder.of(build_config(data=data, max_length=64), Prompting(tokenizer))) for data in (rows, prefix)
    )
    for index in range(len(from_text.train) - 1):
        windows = [[path.tokens.tolist() for path in one.train[index].paths] for one in (from_text, from_pair)]
        assert windows[0] == windows[1]


def test_a_pair_is_never_replaced(tmp_path, tiny_llama):
    def run(documents):
        rows = [{"text": text} for text in documents]
        return truetune.tokenize(model=tiny_llama, data=rows, output_prefix=tmp_path / "a")

    first, stored = run(texts(5)), (tmp_path / "a.bin").read_bytes()
    assert run(texts(5)) == first
    for other in (texts(4), texts(6), texts(5, seed=1)):
        with pytest.raises(truetune.InputError, match="holds other data"):
            run(other)
    assert (tmp_path / "a.bin").read_bytes() == stored


@pytest.mark.parametrize(
    ("rows", "prefix", "words"),
    [
        (sft_rows(2), "out/a", "holds chats"),
        ([{"text": ""}], "out/a", "has any text"),
        ([{"text": "red"}] * 300 + [{"text": []}], "out/a", "line 301"),
        ([{"text": "red"}], "out/", "is a folder"),
        ([{"text": "red"}], "rows.jsonl/a", "Cannot write"),
    ],
)
def test_a_failure_leaves_no_file(tmp_path, tiny_llama, rows, prefix, words):
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    with pytest.raises(truetune.InputError, match=words):
        truetune.tokenize(tokenizer=tiny_llama, data=data, output_prefix=f"{tmp_path}/{prefix}")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["rows.jsonl"]
