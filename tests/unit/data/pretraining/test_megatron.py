import shutil
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers.notices import said_notices
from truetune.config import build_config
from truetune.core.prompting import Prompting
from truetune.data.pretraining import token_files
from truetune.data.pretraining.megatron import open_pair, write_pair
from truetune.data.pretraining.token_files import is_token_file, prepare_token_files, token_file_rows
from truetune.data.row_encoder import RowEncoder
from truetune.data.tokenizers.loading import load_tokenizer
from truetune.errors import InputError
from truetune.settings import Settings

END = 2  # of the tiny tokenizer


def write_index(prefix, sizes, documents, code=8, item_size=2, extra=b""):
    """The format, written out apart from the product's writer."""
    sizes = np.asarray(sizes, "<i8")
    arrays = sizes.astype("<i4"), (np.cumsum(sizes) - sizes) * item_size, np.asarray(documents, "<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(sizes), len(documents))
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays) + extra)


def make_pair(prefix, token=7, documents=20):
    write_pair(prefix, [np.array([token] * (3 + number % 5) + [END]) for number in range(documents)], 384)
    return str(prefix)


def encoder_of(tokenizer, **settings):
    return RowEncoder.of(build_config(**{"max_length": 8} | settings), Prompting(tokenizer), 384)


def prepare(tokenizer, **settings):
    return prepare_token_files(encoder_of(tokenizer, **settings))


def stream(examples):
    return [token for tree in examples for path in tree.paths for token in path.tokens.tolist()]


def test_a_real_pair_is_split_with_no_token_lost(shared_data):
    prefix = shared_data / "megatron" / "meg-gpt2-openwebtext_text_document"
    tokenizer = load_tokenizer(Settings(tokenizer=str(prefix.with_name("gpt2-tiny-vocab.json"))), None)
    with said_notices() as notices:
        prepared = prepare(tokenizer, data=prefix, split="969,30,1", max_length=1024)
    splits = [stream(examples) for examples in (prepared.train, prepared.eval, prepared.test)]
    assert np.array_equal(np.concatenate(splits), np.fromfile(f"{prefix}.bin", np.uint16))
    assert [split.count(4999) for split in splits] == [969, 30, 1]
    assert len(prepared.train[1].paths[0]) == 1411 - 1024
    assert prepared.summary.trained_tokens == sum(tree.target_count for tree in prepared.train)
    assert notices == []


@given(st.lists(st.lists(st.integers(0, 65499), min_size=1, max_size=9), min_size=1, max_size=9), st.booleans())
def test_what_is_written_is_read_back(tmp_path_factory, documents, wide):
    prefix = tmp_path_factory.getbasetemp() / "round.trip"
    documents = [[token + 5000 * wide for token in document] for document in documents]
    write_pair(prefix, map(np.array, documents), 70500 if wide else 65499)
    read = open_pair(prefix, None, 1 << 20).documents
    assert [read.read(read.start(n), read.start(n + 1)).tolist() for n in read.numbers] == documents
    assert read.tokens.dtype == (np.int32 if wide else np.uint16)


@pytest.mark.parametrize(("code", "dtype"), [(1, "u1"), (2, "i1"), (3, "<i2"), (4, "<i4"), (5, "<i8"), (8, "<u2")])
@pytest.mark.parametrize(
    ("documents", "extra", "lengths"),
    [
        ([0, 2, 4], b"", [5, 5]),  # split into sentences
        ([0, 1, 1, 4, 4], b"", [2, 8]),  # with empty documents
        ([0, 2], b"", [5, 1, 4]),  # merged, with a document index that ends early
        ([0, 1, 2, 3, 4], bytes(4), [2, 3, 1, 4]),  # with modes
    ],
)
def test_other_writers_files(tmp_path, tokenizer, code, dtype, documents, extra, lengths):
    np.arange(10, dtype=dtype).tofile(tmp_path / "a.bin")
    write_index(tmp_path / "a", [2, 3, 1, 4], documents, code, np.dtype(dtype).itemsize, extra)
    (window,) = prepare(tokenizer, data=tmp_path / "a", max_length=16).train
    assert [len(path) for path in window.paths] == lengths
    assert stream([window]) == list(range(10))


def overwrite(at, new):
    return lambda raw: raw[:at] + new + raw[at + len(new) :]


@pytest.mark.parametrize(
    ("suffix", "change", "words"),
    [
        ("bin", lambda raw: raw[:-2], r"a\.bin is truncated"),
        ("bin", lambda raw: b"", r"a\.bin is truncated"),
        ("bin", lambda raw: raw * 2, r"a\.bin does not match a\.idx"),
        ("bin", None, r"a\.bin is missing"),
        ("bin", overwrite(10, b"\x80\x01"), "a document 2: token id 384 is outside the vocabulary of 384"),
        ("idx", None, r"a\.idx is missing"),
        ("idx", lambda raw: raw[:-1], r"a\.idx is truncated"),
        ("idx", lambda raw: raw[:20], r"a\.idx is truncated"),
        ("idx", lambda raw: b"", r"a\.idx is truncated"),
        ("idx", overwrite(0, b"TNTIDX\0\0"), "older lazy format"),
        ("idx", overwrite(0, b"{}"), "not a Megatron index"),
        ("idx", overwrite(9, b"\2"), "version 2"),
        ("idx", overwrite(17, b"\6"), "floats"),
        ("idx", overwrite(17, b"\4"), "damaged"),
        ("idx", overwrite(18, b"\xff" * 8), "truncated"),
        ("idx", overwrite(38, b"\x63"), "damaged"),
        ("idx", overwrite(34 + 12 * 20 + 8, b"\x63"), "damaged"),
    ],
)
def test_a_broken_pair_is_refused(tmp_path, tokenizer, suffix, change, words):
    prefix, file = make_pair(tmp_path / "a"), tmp_path / f"a.{suffix}"
    if change:
        file.write_bytes(change(file.read_bytes()))
    else:
        file.unlink()
    with pytest.raises(InputError, match=words):
        prepare(tokenizer, data=prefix)


def test_a_huge_pair_is_sampled_and_still_no_bad_id_gets_through(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(token_files, "CHECKED_TOKENS", 1 << 20)
    count, size, bad = 100_000, 50_000, 2**32 + 12345  # offsets outgrow 32 bits
    write_index(tmp_path / "a", np.full(count, size), np.arange(count + 1))
    with (tmp_path / "a.bin").open("wb") as file:  # sparse
        file.truncate(2 * count * size)
        file.seek(2 * bad)
        file.write(b"\xff\xff")
    with said_notices() as notices:
        train = prepare(tokenizer, data=tmp_path / "a", max_length=1024).train
    assert "1,048,576 of 5,000,000,000 tokens were checked" in notices[0]
    tracemalloc.start()
    assert train[len(train) - 1].longest == count * size % 1024
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * count  # a look-up copies no part of the index
    with pytest.raises(InputError, match=f"document {bad // size + 1}: token id 65535"):
        train[bad // 1024]


def test_blends_follow_their_weights_and_evaluate_on_everything_once(tmp_path, tokenizer):
    first, second = make_pair(tmp_path / "a", 7, 100), make_pair(tmp_path / "b", 8, 100)
    prepared = prepare(tokenizer, data=["3", first, "1", second], split="8,2")
    assert sum(7 in stream([tree]) for tree in prepared.train) == 0.75 * len(prepared.train)
    assert stream(prepared.eval).count(7) == stream(prepared.eval).count(8) == 100
    assert {7, 8} <= {*stream([prepared.eval[0], prepared.eval[1]])}
    assert prepared.test is None


def test_each_way_of_naming_pairs(tmp_path, tokenizer):
    prefixes = [make_pair(tmp_path / "part.1", 7), make_pair(tmp_path / "part.2", 8)]
    expected = stream(prepare(tokenizer, data=prefixes).train)
    for data in (tmp_path, tmp_path / "part*", tmp_path / "*.idx", [f"{prefixes[0]}.bin", f"{prefixes[1]}.idx"]):
        assert stream(prepare(tokenizer, data=data).train) == expected
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / "a.txt").write_text("red")
    assert not any(map(is_token_file, [str(tmp_path / "text"), str(tmp_path / "text" / "a.txt"), "owner/name", ""]))


def test_more_shards_than_the_limit_on_open_files(tmp_path, tokenizer):
    resource = pytest.importorskip("resource")
    count = psutil.Process().num_fds() + 20
    for shard in range(count):
        np.array([7, END], "<u2").tofile(tmp_path / f"{shard}.bin")
        write_index(tmp_path / str(shard), [2], [0, 1])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, limits[1]))
    try:
        assert prepare(tokenizer, data=tmp_path).summary.tokens == 2 * count
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_fingerprint_follows_the_tokens_and_not_the_place(tmp_path, tokenizer):
    prefix = make_pair(tmp_path / "here" / "a")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    fingerprint = prepare(tokenizer, data=prefix).fingerprint
    assert prepare(tokenizer, data=tmp_path / "there" / "a").fingerprint == fingerprint
    assert prepare(tokenizer, data=prefix, split="1,1").fingerprint != fingerprint
    assert prepare(tokenizer, data=make_pair(prefix, token=8)).fingerprint != fingerprint


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"split": "999,1"}, "validation share of its 20 documents is empty"),
        ({"split": "1,1,1,1"}, "split takes"),
        ({"objective": "dpo"}, "objective dpo"),
    ],
)
def test_settings_that_cannot_be_met(tmp_path, tokenizer, settings, words):
    with pytest.raises(InputError, match=words):
        prepare(tokenizer, data=make_pair(tmp_path / "a"), **settings)


def test_another_tokenizers_end_token_is_noticed(tmp_path, tokenizer):
    write_pair(tmp_path / "a", [np.array([5, 6, 99])] * 4, 384)
    with said_notices() as notices:
        prepare(tokenizer, data=tmp_path / "a")
    assert "commonest last id is 99" in notices[0]


def test_rows_show_each_document_and_its_split(tmp_path, tokenizer):
    encoder = encoder_of(tokenizer, data=make_pair(tmp_path / "a", documents=4), split="2,1,1", max_length=8)
    rows = [(reason, [len(path) for path in paths]) for _, reason, paths in token_file_rows(encoder)]
    assert rows == [(None, [4]), (None, [4, 1]), ("held out for validation", []), ("held out for test", [])]
