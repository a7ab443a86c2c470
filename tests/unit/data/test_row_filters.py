"""deduplicate, min_length and drop_system_message: each gives what a file that was cleaned by hand would."""

import random

import pytest

import truetune
from tests.helpers.datakit import assistant, contents, encoder_for, prepared, system, user
from tests.helpers.tiny import make_tokenizer, pair_rows, sentence, sft_rows, write_jsonl
from truetune.data.pretraining.tokenize import tokenize
from truetune.errors import InputError
from truetune.settings import build_settings


def assert_same_data(found, expected):
    assert contents(found.train) == contents(expected.train) and found.fingerprint == expected.fingerprint
    assert contents(found.eval or ()) == contents(expected.eval or ())
    assert found.summary.trained_tokens == expected.summary.trained_tokens


def text_rows(count):
    return [{"text": sentence(random.Random(at), 30)} for at in range(count)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("make", [sft_rows, pair_rows, text_rows])
def test_repeats_are_dropped_through_all_sources_before_any_is_held_out(tmp_path, make, seed):
    rows, rng, seen = make(30), random.Random(seed), []
    files = [rng.choices(rows, k=20) for _ in range(2)]
    cleaned = [[row for row in file if row not in seen and not seen.append(row)] for file in files]
    given, by_hand = (
        [write_jsonl(tmp_path / f"{name}{at}.jsonl", file) for at, file in enumerate(each)]
        for name, each in (("given", files), ("cleaned", cleaned))
    )
    more = {"eval_fraction": 0.2, "max_length": 7 if make is text_rows else 512}
    found, said = prepared(given, make_tokenizer(), deduplicate=True, **more)
    assert_same_data(found, prepared(by_hand, make_tokenizer(), **more)[0])
    assert found.summary.dropped == {"with the same tokens as an earlier row": 40 - len(seen)}
    assert "To keep them, leave --deduplicate out" in said and "a copy of" not in said
    assert prepared(given, make_tokenizer(), **more)[0].summary.kept == 40  # from the same entry of the cache


def test_evaluation_rows_are_not_deduplicated():
    found, said = prepared(sft_rows(2) * 2, make_tokenizer(), eval_data=sft_rows(2) * 2, deduplicate=True)
    assert (len(found.train), len(found.eval)) == (2, 4) and "a copy of 4 of 4" in said


@pytest.mark.parametrize("make", [sft_rows, text_rows])
def test_inspect_names_each_repeat(tiny_llama, make):
    first, second = make(2)
    records = [*truetune.inspect(model=tiny_llama, data=[first, first, second], deduplicate=True).records()]
    alone = [*truetune.inspect(model=tiny_llama, data=[first, second]).records()]
    assert "earlier row" in records[1]["dropped"] and not records[1]["sequences"]
    assert [records[at]["sequences"] for at in (0, 2)] == [record["sequences"] for record in alone]


def test_a_prompt_is_a_repeat_only_with_the_same_columns(tiny_llama):
    rows = [{"prompt": "cat", "answer": answer} for answer in "121"]
    found = truetune.inspect(model=tiny_llama, data=rows, reward_funcs="exact_match", deduplicate=True)
    reason = "with the same prompt and columns as an earlier row"
    assert [record["dropped"] for record in found.records()] == [None, None, reason]
    assert found.summary.dropped == {reason: 1} and "leave --deduplicate out" in found.problems()[0]


def test_a_stream_cannot_be_deduplicated():
    with pytest.raises(InputError, match="streaming and deduplicate"):
        build_settings(streaming=True, deduplicate=True)


@pytest.mark.parametrize("make", [sft_rows, pair_rows, text_rows])
def test_short_rows_are_dropped(make):
    rows, tokenizer = make(9), make_tokenizer()
    lengths = [prepared([row], tokenizer)[0].train[0].longest for row in rows]
    least = sorted(lengths)[5]
    found, said = prepared(rows, tokenizer, min_length=least)
    kept = [row for row, length in zip(rows, lengths, strict=True) if length >= least]
    assert_same_data(found, prepared(kept, tokenizer)[0])
    assert f"Dropped {9 - len(kept)} rows shorter than min_length {least}." in said
    with pytest.raises(InputError, match=r"No row .* is left.*lower --min_length"):
        prepared(rows, tokenizer, min_length=max(lengths) + 1)


def test_a_token_file_is_filtered_too(tmp_path):
    first, second = ({"text": word * 9} for word in ("cat ", "dog "))
    given = [first, {"text": " "}, first, {"text": "red"}, second]
    for name, rows, more in [("given", given, {"deduplicate": True, "min_length": 5}), ("kept", [first, second], {})]:
        result = tokenize(encoder_for(rows, make_tokenizer(), output_prefix=str(tmp_path / name), **more))
        assert (result.documents, sum(result.dropped.values())) == (2, len(rows) - 2)
    assert (tmp_path / "given.bin").read_bytes() == (tmp_path / "kept.bin").read_bytes()


EXCHANGE = [user("red"), assistant("cat")]


@pytest.mark.parametrize(
    "make",
    [
        lambda opening: {"messages": [*opening, *EXCHANGE]},
        lambda opening: {"prompt": [*opening, *EXCHANGE, user("dog")], "completion": [assistant("hill")]},
        lambda opening: {"prompt": [*opening, user("red")], "chosen": "cat", "rejected": "dog"},
        lambda opening: (
            {"instruction": "red", "output": "cat"} | ({"system": opening[0]["content"]} if opening else {})
        ),
    ],
)
def test_a_system_message_is_dropped_or_replaced(make):
    tokenizer, row = make_tokenizer(), make([system("sing")])
    found, said = prepared([row], tokenizer, drop_system_message=True)
    assert_same_data(found, prepared([make([])], tokenizer)[0])
    assert "the system message is left out" in said
    replaced = prepared([row], tokenizer, drop_system_message=True, system_prompt="run")[0]
    assert_same_data(replaced, prepared([make([system("run")])], tokenizer)[0])


def test_a_source_decides_for_itself(tiny_llama, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"messages": [system("sing"), *EXCHANGE]}])
    data = [file, {"path": file, "drop_system_message": "false"}]
    for more in ({}, {"reward_funcs": "json"}):
        found = truetune.inspect(model=tiny_llama, data=data, drop_system_message=True, **more)
        texts = [found.tokenizer.decode(record["sequences"][0]["input_ids"]) for record in found.records()]
        assert ["sing" in text for text in texts] == [False, True]
    with pytest.raises(InputError, match="must be true or false"):
        build_settings(data={"path": file, "drop_system_message": "sometimes"})


@pytest.mark.parametrize("weights", [(), (1, 3, 1)])
@pytest.mark.parametrize("more", [{}, {"reward_funcs": "json"}])
def test_a_source_that_only_repeats_another_is_left_out(tiny_llama, tmp_path, weights, more):
    paths = [write_jsonl(tmp_path / f"{at}.jsonl", sft_rows(6, seed)) for at, seed in enumerate((0, 0, 1))]
    data = [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=False)] or paths
    settings = {"model": tiny_llama, "data": data, "deduplicate": True, "eval_fraction": 2, "batch_size": 1} | more
    found = truetune.inspect(**settings)
    assert found.fault is None and (found.summary.kept, len(found.train)) == (12, 10)
    assert not any("1.jsonl" in found.train.origin(index) for index in range(10))
    assert truetune.plan(**settings).steps == 10


def test_rows_with_other_per_token_columns_are_no_repeats():
    rows = [{"input_ids": [5, 6, 7], "advantage": [sign] * 3} for sign in (1, -1, 1)]
    found, _ = prepared(rows, make_tokenizer(), deduplicate=True)
    assert [found.train[at].paths[0].columns["advantage"][-1] for at in range(len(found.train))] == [1, -1]


def test_a_row_that_was_cut_is_not_short():
    row = {"prompt": "cat", "completion": "dog " * 60}
    assert prepared([row], make_tokenizer(), min_length=40, max_length=32)[0].summary.truncated == 1
