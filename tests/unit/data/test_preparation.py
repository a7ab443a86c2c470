"""Sources, objectives, held-out rows and the token cache."""

import json
import shutil
import threading

import pytest

import truetune
from tests.helpers.datakit import config_for, contents, prepared, trained_texts
from tests.helpers.tiny import make_tokenizer, pair_rows, sft_rows, write_jsonl
from truetune.core.prompting import Prompting
from truetune.data.cache import lookup, tokenizing
from truetune.data.preparation import prepare, with_files
from truetune.data.row_encoder import RowEncoder
from truetune.errors import InputError

SHARED_FILES = {
    "alpaca_en_demo.json": ("sft", "Alpaca", 999),
    "c4_demo.jsonl": ("pretrain", "text", 300),
    "dolly_part.json": ("sft", "Dolly", 826),
    "dpo_en_demo.json": ("dpo", "preference pairs", 300),
    "dpo_messages_sample.jsonl": ("dpo", "preference pairs", 8),
    "drone_training.jsonl": ("sft", "chat", 103),
    "dummy_conversation.json": ("sft", "chat", 500),
    "glaive_toolcall_en_demo.json": ("sft", "chat", 300),
    "gsm8k_test.jsonl": ("sft", "prompt and answer", 1319),
    "gsm8k_test.parquet": ("sft", "prompt and answer", 1319),
    "gsm8k_train.jsonl": ("sft", "prompt and answer", 7473),
    "instruction-data-with-preference.json": ("dpo", "preference pairs", 1100),
    "instruction-data.json": ("sft", "Alpaca", 1100),
    "kto_en_demo.json": ("kto", "labelled answers", 300),
    "openai_dpo_orca_validation.jsonl": ("dpo", "preference pairs", 284),
    "swift_alpaca.csv": ("sft", "Alpaca", 3),
    "tinyshakespeare.txt": ("pretrain", "text", 1),
    "toy_chat_fine_tuning.jsonl": ("sft", "chat", 5),
    "wikitext2_raw_test.txt": ("pretrain", "text", 1),
}


def numbered(first, stop):
    return [{"prompt": "red", "completion": str(number)} for number in range(first, stop)]


def numbers(examples, tokenizer):
    return [int(trained_texts(examples[at], tokenizer)[0].removesuffix("<|im_end|>")) for at in range(len(examples))]


@pytest.mark.parametrize("name", SHARED_FILES)
def test_every_public_file_is_read_with_no_settings(shared_data, name):
    data, _ = prepared(shared_data / name, make_tokenizer(chat=False), max_length=2**15)
    summary = data.summary
    assert (data.objective, summary.shape.partition(" (")[0], summary.rows) == SHARED_FILES[name]
    assert all("same tokens" in reason or "empty" in reason for reason in summary.dropped), summary.dropped
    assert summary.kept >= 0.98 * summary.rows and 0 < summary.trained_tokens < summary.tokens


def test_the_summary_counts_what_the_examples_hold(tokenizer):
    texts = [{"text": row["completion"]} for row in sft_rows(30)]
    for rows, settings in ((pair_rows(30), {}), (texts, {}), (texts, {"document_attention": False})):
        data, _ = prepared(rows, tokenizer, max_length=24, eval_fraction=0.2, **settings)
        trees = [data.train[index] for index in range(len(data.train))]
        assert data.summary.trained_tokens == sum(tree.target_count for tree in trees)
        assert data.summary.tokens >= sum(tree.size for tree in trees) > 0.9 * data.summary.tokens
        assert data.summary.largest >= max(tree.size for tree in trees)
        assert (data.summary.examples, data.summary.held_out) == (len(trees), len(data.eval))


def test_text_fills_windows_and_loses_no_token(tokenizer, tmp_path):
    texts = ["red green " * 20, "blue<|im_end|>", "cat dog"]
    for number, text in enumerate([*texts, " \n"]):
        (tmp_path / f"{number}.txt").write_text(text)
    data, _ = prepared(tmp_path, tokenizer, max_length=16)
    windows = [[token for path in data.train[at].paths for token in path.tokens] for at in range(len(data.train))]
    assert {len(window) for window in windows[:-1]} == {16}
    expected = f"{texts[0]}<|im_end|>blue<|im_end|>cat dog<|im_end|>"
    assert "".join(map(tokenizer.decode, windows)) == expected and data.summary.dropped == {"with no text": 1}


def test_tokenized_rows_are_taken_as_they_are(tokenizer):
    data, _ = prepared(
        [{"input_ids": [5, 6, 7, 2, 2], "labels": [-100, -100, 7, 2, 2], "attention_mask": [1, 1, 1, 1, 0]}], tokenizer
    )
    assert data.objective == "sft" and contents(data.train) == [[([5, 6], [7, 2])]]
    data, _ = prepared([{"input_ids": [5, 6, 7]}, {"input_ids": [8]}], tokenizer)
    assert data.objective == "pretrain" and contents(data.train) == [[([5], [6, 7])]] and data.summary.kept == 1
    with pytest.raises(InputError, match="line 1: token id 9999 is outside the vocabulary"):
        prepared([{"input_ids": [5, 9999]}], tokenizer)


def test_sft_on_preference_rows_trains_the_better_answers_and_says_so(tokenizer):
    data, notices = prepared([{"prompt": "red", "chosen": "1", "rejected": "2"}], tokenizer, objective="sft")
    assert len(data.train[0].paths) == 1 and numbers(data.train, tokenizer) == [1] and "only the chosen" in notices
    labelled = [row | {"label": row["completion"] == "1"} for row in numbered(0, 2)]
    assert [prepared(labelled, tokenizer)[0].train[at].desirable for at in (0, 1)] == [False, True]
    data, notices = prepared(labelled, tokenizer, objective="sft")
    assert numbers(data.train, tokenizer) == [1] and "only the desirable" in notices


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (sft_rows(2), {"objective": "dpo"}, "holds chats, so it cannot train objective dpo"),
        (sft_rows(2), {"objective": "pretrain"}, "--train_on all"),
        (pair_rows(2), {"objective": "kto"}, "dpo or ipo"),
        ([{"text": "red"}], {"objective": "dpo"}, "holds text"),
        (pair_rows(2), {"eval_data": sft_rows(2)}, "holds chats"),
        (sft_rows(1) + pair_rows(1), {}, "line 2: .* rows before it are chats"),
        (sft_rows(1), {"eval_fraction": 0.5}, "nothing to hold out"),
        (sft_rows(2), {"split": (9, 1)}, "Megatron"),
        ([{"prompt": "a\ud83d", "completion": "b"}], {}, "line 1: .* surrogate"),
        ([{"prompt": object(), "completion": "b"}], {}, "Row 1 .* object"),
        ([{"foo": "a"}], {"bad_rows": "skip"}, "No row .* is valid.*foo"),
    ],
)
def test_what_cannot_be_trained_is_refused(tokenizer, data, settings, message):
    with pytest.raises(InputError, match=message):
        prepared(data, tokenizer, **settings)


@pytest.mark.parametrize("path", ["train.jsnol", "data/none", "./no/such", "no/such.jsonl", "plain", "none/*.jsonl"])
def test_a_missing_path_is_an_error_and_no_hub_lookup(tokenizer, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("truetune.data.sources.hub.hub_files", lambda *_: pytest.fail("looked on the Hub"))
    (tmp_path / "data").mkdir()
    (tmp_path / "train.jsonl").touch()
    with pytest.raises(InputError, match="Did you mean train.jsonl" if "jsnol" in path else "not exist|No file"):
        prepared(path, tokenizer)


def test_a_malformed_row_stops_the_run_or_is_listed(tokenizer, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join([*map(json.dumps, numbered(0, 2)), "", "{oops", '{"messages": []}', '{"prompt": "a"}']))
    with pytest.raises(InputError, match=r"rows.jsonl line 4: it is not valid JSON.*--bad_rows skip"):
        prepared(path, tokenizer)
    data, notices = prepared(path, tokenizer, bad_rows="skip")
    assert [(row["file"], row["line"]) for row in data.skipped] == [(str(path), 4), (str(path), 6)]
    assert data.summary.dropped == {"malformed": 2, "with no answer": 1} and "Skipped 2 rows" in notices
    assert data.train.origin(1) == f"{path} line 2"


def test_folders_and_globs_are_read_in_order_and_keep_their_test_split_apart(tokenizer, tmp_path):
    write_jsonl(tmp_path / "train-10.jsonl", numbered(1, 2))
    write_jsonl(tmp_path / "train-9.jsonl", numbered(0, 1))
    (tmp_path / "test.csv").write_text("prompt,completion\nred,2\n")
    (tmp_path / "README.md").write_text("About")
    data, notices = prepared(tmp_path, tokenizer, eval_data=tmp_path)
    assert (numbers(data.train, tokenizer), numbers(data.eval, tokenizer)) == ([0, 1], [2]) and "Using train" in notices
    assert numbers(prepared(tmp_path, tokenizer, dataset_split="test")[0].train, tokenizer) == [2]
    assert numbers(prepared([tmp_path / "test.csv", tmp_path / "*.jsonl"], tokenizer)[0].train, tokenizer) == [2, 0, 1]


def test_datasets_in_memory_and_on_disk(tokenizer, tmp_path):
    import datasets

    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(numbered(0, 4)), test=datasets.Dataset.from_list(numbered(4, 5))
    )
    splits.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    for source in (tmp_path, splits):
        data, _ = prepared(source, tokenizer, eval_data=source)
        assert (numbers(data.train, tokenizer), numbers(data.eval, tokenizer)) == ([0, 1, 2, 3], [4])
    for source in (splits["train"].select([3, 1]), splits["train"].to_pandas().iloc[[3, 1]]):
        assert numbers(prepared(source, tokenizer)[0].train, tokenizer) == [3, 1]
    with pytest.raises(InputError, match=r"no split 'dev'.*train, test"):
        prepared(tmp_path, tokenizer, dataset_split="dev")


def test_pairs_cannot_be_trained_whole(tiny_llama):
    with pytest.raises(InputError, match=r"train_on.*compares answers only"):
        truetune.inspect(model=tiny_llama, data=pair_rows(2), train_on="all")


def test_rows_in_memory_get_a_file_named_by_their_content(tokenizer):
    first, same, other = (with_files(config_for(rows)) for rows in (sft_rows(3), iter(sft_rows(3)), sft_rows(4)))
    assert first.data.sources[0].rows is None and first == same != other
    assert contents(prepare(RowEncoder.of(first, Prompting(tokenizer))).train) == contents(
        prepared(sft_rows(3), tokenizer)[0].train
    )


def test_sources_are_mixed_by_weight(tokenizer, tmp_path):
    small = write_jsonl(tmp_path / "small.jsonl", [{"q": "red", "a": str(number)} for number in range(2)])
    columns = {"prompt": "q", "completion": "a"}
    sources = [{"path": small, "weight": 3, "columns": columns}, {"path": numbered(2, 20), "weight": 1}]
    data, notices = prepared(sources, tokenizer)
    assert sum(number < 2 for number in numbers(data.train, tokenizer)) == 15 and "7.5 times" in notices
    with pytest.raises(InputError, match="some have none"):
        prepared([sources[0], small], tokenizer)


def test_the_held_out_rows_depend_on_the_seed_only(tokenizer):
    def held_out(**settings):
        data, _ = prepared(numbered(0, 40), tokenizer, eval_fraction=0.25, **settings)
        assert sorted(numbers(data.train, tokenizer) + numbers(data.eval, tokenizer)) == list(range(40))
        return numbers(data.eval, tokenizer), data.fingerprint

    rows, fingerprint = held_out(seed=1)
    assert len(rows) == 10 and held_out(seed=1, shuffle=False, batch_size=3) == (rows, fingerprint)
    assert all(ours != theirs for ours, theirs in zip(held_out(seed=2), (rows, fingerprint), strict=True))


def test_sample_prompts_are_what_inference_shows(tokenizer):
    rows = sft_rows(5)
    prompts = [[{"role": "user", "content": row["prompt"]}] for row in rows[:3]]
    expected = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
    assert [prompt.ids for prompt in prepared(rows, tokenizer)[0].sample_prompts] == expected


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """An empty cache, and a list that grows whenever a source is tokenized."""
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "cache"))
    calls = []
    monkeypatch.setattr(lookup, "build_blocks", lambda *given: calls.append(given) or tokenizing.build_blocks(*given))
    return calls


def test_the_cache_is_used_until_anything_that_decides_the_tokens_changes(tmp_path, builds):
    rows = [{"messages": [{"role": role, "content": "red blue"} for role in ("user", "assistant") * 2]}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    first, _ = prepared(path, make_tokenizer())
    moved, _ = prepared(shutil.copy(path, tmp_path / "b.jsonl"), make_tokenizer(), objective="sft", learning_rate=1)
    assert len(builds) == 1 and moved.fingerprint == first.fingerprint and "b.jsonl" in moved.train.origin(0)
    larger, reworded = make_tokenizer(), make_tokenizer()
    larger.add_tokens(["red blue"])
    reworded.chat_template = "A" + reworded.chat_template
    changed = [prepared(path, tokenizer)[0] for tokenizer in (larger, reworded)]
    changed += [
        prepared(path, make_tokenizer(), **setting)[0] for setting in ({"train_on": "last"}, {"max_length": 20})
    ]
    (tmp_path / "a.jsonl").write_text((tmp_path / "a.jsonl").read_text().replace("red", "cat"))
    changed.append(prepared(path, make_tokenizer())[0])
    assert len(builds) == len({data.fingerprint for data in [first, *changed]}) == 6


def test_a_damaged_cache_is_made_again(tokenizer, tmp_path, builds):
    expected = contents(prepared(sft_rows(5), tokenizer)[0].train)
    next((tmp_path / "cache" / "tokens").glob("*/tokens")).write_bytes(b"\0\0")
    assert contents(prepared(sft_rows(5), tokenizer)[0].train) == expected and len(builds) == 2


def test_of_several_callers_one_does_the_work(builds):
    settings, found = with_files(config_for(sft_rows(300))), []
    callers = [
        threading.Thread(
            target=lambda tokenizer: found.append(prepare(RowEncoder.of(settings, Prompting(tokenizer))).fingerprint),
            args=[make_tokenizer()],
        )
        for _ in range(3)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for caller in callers:
            step(caller)
    assert len(builds) == 1 and found == found[:1] * 3


@pytest.mark.skipif(tokenizing.usable_cores() < 2, reason="needs two cores on Linux")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_give_the_same_examples_and_the_same_errors(tokenizer, tmp_path, monkeypatch, builds):
    rows = [*sft_rows(60), {"prompt": "red"}, *sft_rows(20, seed=1)]
    alone, _ = prepared(rows, tokenizer, bad_rows="skip")
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(tokenizing, "SECONDS_ALONE", 0)
    monkeypatch.setattr(tokenizing, "_BLOCK_ROWS", 7)
    together, _ = prepared(rows, tokenizer, bad_rows="skip")
    assert len(builds) == 2 and contents(together.train) == contents(alone.train)
    assert (together.summary, together.fingerprint) == (alone.summary, alone.fingerprint)
    with pytest.raises(InputError, match="line 61"):
        prepared(rows, tokenizer)
