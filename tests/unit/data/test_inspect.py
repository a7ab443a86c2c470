"""`truetune inspect`, as a user runs it."""

import json
import re
import shutil

import pytest

from tests.helpers.datakit import assistant, user
from tests.helpers.tiny import make_tokenizer, sft_rows, write_jsonl
from truetune.cli.main import main


@pytest.fixture
def inspect(tiny_llama, tmp_path, capsys, monkeypatch):
    model = shutil.copytree(tiny_llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    for name in ("NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)

    def run(rows, *flags, status=0):
        assert (
            main(["inspect", "--model", str(model), "--data", write_jsonl(tmp_path / "a.jsonl", rows), *flags])
            == status
        )
        return capsys.readouterr()

    return run


def records(output):
    return [json.loads(line) for line in output.out.splitlines()]


def test_json_has_a_line_for_each_row_and_nothing_else(inspect):
    messages = [user("red"), assistant("blue")]
    output = inspect([{"messages": messages}, {"messages": messages[:1]}, {"oops": 1}], "--json", "bad_rows=skip")
    ids = make_tokenizer().apply_chat_template(messages, return_dict=False)[:-1]
    kept, dropped, skipped = records(output)
    assert kept == {
        "row": 1,
        "dropped": None,
        "sequences": [{"input_ids": ids, "trained": [0] * (len(ids) - 2) + [1, 1]}],
    }
    assert dropped == {"row": 2, "dropped": "with no answer", "sequences": []}
    assert skipped["dropped"].startswith("malformed: it has no `messages`") and "Dropped 1 row" in output.err


def test_json_shows_text_as_its_windows_cut_it_and_names_held_out_rows(inspect):
    first, second = records(inspect([{"text": "red blue cat"}, {"text": "dog bird"}], "--json", "--max_length", "5"))
    assert [[s["trained"] for s in row["sequences"]] for row in (first, second)] == [[[0, 1, 1, 1]], [[0], [0, 1]]]
    rows = records(inspect(sft_rows(8), "--json", "--eval_fraction", "0.25"))
    assert sorted(str(row["dropped"]) for row in rows) == ["None"] * 6 + ["held out for evaluation"] * 2


def test_the_report_marks_trained_text_and_names_each_problem(inspect, tmp_path):
    pair = {"prompt": "red", "chosen": "blue", "rejected": "cat"}
    rows = [pair, pair, pair | {"chosen": "dog " * 99}, pair | {"rejected": "blue"}]
    held_out = write_jsonl(tmp_path / "b.jsonl", [pair, pair | {"chosen": "hill"}, pair | {"prompt": "river"}])
    text = inspect(rows, "--examples", "1", "--max_length", "40", "--eval_data", held_out).out
    assert re.findall(r"line 1, (\w+)\n(?s:.*?)\[\[(.*?)\]\]", text) == [
        ("chosen", "blue<|im_end|>"),
        ("rejected", "cat<|im_end|>"),
    ]
    assert sorted(map(int, re.findall(r"#+ (\d+)", text))) == [1, 2] and "\x1b" not in text
    for expected in (
        "preference pairs",
        "3 kept of 4",
        "Truncated 1 row",
        "Dropped 1 row",
        "Duplicates: 1 row",
        "a copy of 1 of 3",
        "another answer, of 1 of 3",
    ):
        assert expected in text


def test_colour_is_the_only_escape_that_reaches_the_terminal(inspect, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    output = inspect([{"prompt": "\x1b[2J\r", "completion": "blue\x07", "\x1b]0;title\x07": 1}])
    assert "\x1b[32mblue\\x07<|im_end|>\x1b[0m" in output.out
    assert not re.search("[\x00-\x08\x0b-\x1f]", re.sub("\x1b\\[(0|2|32)m", "", output.out + output.err))


def test_data_with_no_row_left_is_shown_and_is_an_error(inspect):
    output = inspect([{"prompt": "red " * 99, "completion": "blue"}], "--json", "--max_length", "32", status=2)
    assert "max_length 32" in records(output)[0]["dropped"] and "No row" in output.err
    assert "0 kept of 1" in inspect([{"text": " "}], status=2).out
    assert "whole number" in inspect([], "--examples", "many", status=2).err
