"""The token cache keeps per-token columns, and is keyed by all the code that fills it."""

import gc
import json
import random
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import truetune
from tests.helpers.datakit import prepared
from tests.helpers.tiny import make_tokenizer, pair_rows, sft_rows
from truetune.cli.main import main
from truetune.data.cache import eviction, lookup, tokenizing
from truetune.errors import InputError

ROWS = [
    {"input_ids": [5, 6, 7, 8], "advantage": [9.0, 0.5, -1.0, 2.0]},
    {"input_ids": [9, 10, 11], "advantage": [9, 1, -3]},
]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


def test_columns_come_back_aligned_after_padding_and_truncation(monkeypatch):
    monkeypatch.setattr(tokenizing, "_BLOCK_ROWS", 7)
    rng, rows = random.Random(0), []
    for _ in range(40):
        length, padding = rng.randint(4, 12), rng.randint(0, 2)
        ids = [rng.randrange(50) for _ in range(length)]
        columns = {
            "advantage": [rng.random() for _ in ids],
            "turn": [rng.randrange(-(2**40), 2**40) for _ in ids],
            "flag": [rng.random() < 0.5 for _ in ids],
            "labels": [*ids[:4], *(rng.choice([token, -100]) for token in ids[4:])],
            "position_ids": list(range(length)),
        }
        mask = [0] * padding + [1] * (length - padding)
        rows.append({"input_ids": ids, "attention_mask": mask, **dict(rng.sample(sorted(columns.items()), 3))})
    train = prepared(rows, make_tokenizer(), max_length=8)[0].train
    for at, row in enumerate(rows):
        wanted = {name: values[row["attention_mask"].count(0) :][:8] for name, values in row.items()}
        found = {name: values.tolist() for name, values in train[at].paths[0].columns.items()}
        assert json.dumps(found, sort_keys=True) == json.dumps(wanted, sort_keys=True)  # so 1 is not 1.0 or true


def test_columns_that_follow_from_the_tokens_take_no_space(cache):
    row = {"input_ids": [5, 6, 7], "labels": [-100, -100, 7], "attention_mask": [1, 1, 1], "completion_mask": [0, 0, 1]}
    rows = [row, {"input_ids": [5, 6], "labels": [5, 6], "hash": [2**70, 1]}]
    columns = prepared(rows, make_tokenizer())[0].train[0].paths[0].columns
    assert {name: values.tolist() for name, values in columns.items()} == row
    assert [file.stat().st_size for file in cache.glob("*/columns")] == [0]


def test_a_loss_reads_columns_and_a_changed_one_does_not_resume(tiny_llama, tmp_path):
    def loss(log_probs, inputs):
        return -(log_probs * inputs["advantage"]).sum()

    settings = {"model": tiny_llama, "output_dir": tmp_path / "run", "max_steps": 1, "batch_size": 2}
    settings |= {"precision": "fp32"}
    for _ in range(2):
        truetune.train(data=ROWS, loss=loss, **settings)
    model, total = AutoModelForCausalLM.from_pretrained(tiny_llama), 0.0
    for row in ROWS:
        ids = torch.tensor(row["input_ids"])
        log_probs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        total -= (log_probs * torch.tensor(row["advantage"][1:])).sum().item()
    first = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(total / 5, rel=1e-4)
    with pytest.raises(InputError, match="per-token columns"):
        truetune.train(data=[ROWS[0], ROWS[1] | {"advantage": [9, 1, 3]}], loss=loss, **settings)


def test_the_summary_says_which_columns_a_loss_can_read():
    shape = prepared([ROWS[0] | {"id": 3}], make_tokenizer())[0].summary.shape
    assert shape == "tokens (input_ids; for a loss: advantage; not used: id)"


def test_columns_leave_the_fingerprint_as_it_is():
    bare = [{"input_ids": row["input_ids"]} for row in ROWS]
    assert prepared(ROWS, make_tokenizer())[0].fingerprint == prepared(bare, make_tokenizer())[0].fingerprint


def test_the_key_covers_all_code_that_runs_while_a_store_is_written(cache, monkeypatch):
    called, write = set(), lookup.write_store

    def traced(*arguments):
        sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_filename))
        try:
            write(*arguments)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(lookup, "write_store", traced)
    for rows in (sft_rows(2), pair_rows(2), ROWS, [{"text": "a document"}]):
        prepared(rows, make_tokenizer())
    package = Path(truetune.__file__).parent
    ours = {path for path in map(Path, called) if path.is_relative_to(package)} - {package / "console.py"}
    assert package / "core" / "tree.py" in ours and ours <= set(lookup.code_files())


@pytest.mark.parametrize("name", ["tokens", "trained", "rows", "store.json"])
def test_a_zeroed_start_is_found_and_the_entry_is_made_again(cache, name):
    prepared(sft_rows(5), make_tokenizer())
    (file,) = cache.glob(f"*/{name}")
    whole = file.read_bytes()
    file.write_bytes(bytes(64) + whole[64:])
    assert "checksum" in prepared(sft_rows(5), make_tokenizer())[1] and file.read_bytes() == whole


def test_the_oldest_entry_that_is_not_in_use_is_evicted(cache, monkeypatch, capsys):
    def fill(token):
        return prepared([{"input_ids": [token] * 50}], make_tokenizer())[0]

    held = fill(1)
    for token in (2, 3):
        fill(token)
    gc.collect()
    in_use, oldest, newer = eviction.entries()
    monkeypatch.setenv("TRUETUNE_CACHE_GB", str(3.5 * oldest.size / 1e9))
    fill(4)
    assert [entry.folder.exists() for entry in (in_use, oldest, newer)] == [True, False, True]
    gc.collect()
    assert main(["cache", "--clear"]) == 0 and "Removed 2 of 3" in capsys.readouterr().out
    assert [entry.folder for entry in eviction.entries()] == [in_use.folder] and len(held.train) == 1
    assert len(list(cache.with_name("rows").iterdir())) == 4
