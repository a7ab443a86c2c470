"""Rows with a text and a label."""

import datasets
import pytest

import truetune
from tests.helpers.datakit import assistant, encoder_for, prepared, trained_texts, user
from truetune.data.prompt_rows import given_prompts
from truetune.errors import InputError

ROWS = [{"text": "red cat", "label": "pet"}, {"text": "hill", "label": "place"}, {"text": "dog", "label": "pet"}]


def labels(data):
    return [data.train[index].label for index in range(len(data.train))]


def test_a_text_with_a_label_picks_classify_and_is_trained_as_a_chat(tmp_path, tokenizer):
    (tmp_path / "a.csv").write_text("Text,Label\nred cat,pet\nhill, place \ndog,pet\nbird,\n")
    data, said = prepared(tmp_path / "a.csv", tokenizer)
    assert (data.objective, data.labels, data.summary.labels) == ("classify", ("pet", "place"), {"pet": 2, "place": 1})
    assert "pretrain" in said and "Dropped 1 row" in said
    chat = tokenizer.apply_chat_template([user("hill"), assistant("place")], tokenize=False)
    assert tokenizer.decode(data.train[1].paths[0].tokens) == chat.rstrip()
    assert trained_texts(data.train[1], tokenizer) == ["place<|im_end|>"]


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (ROWS, {"objective": "pretrain"}),
        (ROWS, {"columns": {"text": "text"}}),
        (ROWS, {"columns": {"label": ""}}),
        ([{"text": "red cat", "label": 0.83}], {}),
        ([{"text": "red cat", "label": ["a", "b"]}], {}),
    ],
)
def test_these_stay_text(rows, settings, tokenizer):
    data, _ = prepared(rows, tokenizer, **settings)
    assert (data.objective, data.labels) == ("pretrain", ())


def test_renaming_the_text_keeps_its_label(tokenizer):
    rows = [{"ticket": row["text"], "label": row["label"]} for row in ROWS]
    data, _ = prepared(rows, tokenizer, columns={"text": "ticket"})
    assert (data.objective, labels(data)) == ("classify", ["pet", "place", "pet"])


def test_beside_plain_text_they_stay_text(tmp_path, tokenizer):
    (tmp_path / "a.csv").write_text("text,label\nred cat,pet\n")
    (tmp_path / "b.txt").write_text("blue dog")
    assert prepared([str(tmp_path / "a.csv"), str(tmp_path / "b.txt")], tokenizer)[0].objective == "pretrain"


@pytest.mark.parametrize(
    "config",
    [
        "model_name_or_path: {model}\ndataset_name: a.csv\ndataset_text_field: text\nmax_length: 64",
        "base_model: {model}\nsequence_len: 64\nmicro_batch_size: 1\ndatasets: [{{path: a.csv, type: completion}}]",
    ],
)
def test_a_foreign_config_that_names_a_text_field_stays_text(config, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("text,label\nred cat,pet\nhill,place\n")
    (tmp_path / "config.yaml").write_text(config.format(model=tiny_llama))
    assert truetune.inspect("config.yaml").objective == "pretrain"


@pytest.mark.parametrize(
    ("row", "settings", "label"),
    [
        ({"text": "red", "label": 1}, {}, "1"),
        ({"text": "red", "label": False}, {}, "false"),
        ({"text": "red", "label": 0, "label_text": "pet"}, {}, "pet"),
        ({"text": "red", "team": "pet"}, {"columns": {"label": "team"}}, "pet"),
        ({"body": "red", "team": "pet"}, {"columns": {"text": "body", "label": "team"}}, "pet"),
        ({"body": "red", "label": "pet"}, {"columns": {"text": "body"}, "objective": "classify"}, "pet"),
        ({"prompt": "red", "label": 1}, {"objective": "classify"}, "1"),
        ({"prompt": "red", "completion": "pet"}, {"objective": "classify"}, "pet"),
        ({"a": "red", "label": "pet"}, {"objective": "classify", "prompt_format": "Is {a}?"}, "pet"),
        ({"messages": [user("a"), assistant("b"), user("c"), assistant("pet")]}, {"objective": "classify"}, "pet"),
    ],
)
def test_ways_to_give_a_label(row, settings, label, tokenizer):
    data, _ = prepared([row], tokenizer, **settings)
    assert labels(data) == [label]
    assert trained_texts(data.train[0], tokenizer) == [f"{label}<|im_end|>"]


def test_a_class_is_labelled_by_its_name(tokenizer):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])})
    rows = datasets.Dataset.from_dict({"text": ["red", "blue", "cat"], "label": [1, 0, -1]}, features)
    assert labels(prepared(rows, tokenizer)[0]) == ["yes", "no"]


def test_labels_that_look_wrong_are_named(tokenizer):
    rows = [*ROWS, {"text": "hill", "label": "Pet"}]
    data, said = prepared(rows, tokenizer, eval_data=[{"text": "runs", "label": "verb"}])
    assert data.labels == ("Pet", "pet", "place", "verb")
    assert "'pet' and 'Pet' are taken as two" in said
    assert "Labels disagree: 1 row" in said
    assert "No training row has these labels of the evaluation rows: 'verb'" in said


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"text": "red", "label": number} for number in range(1001)], {}, "1,001 different labels"),
        ([*ROWS, {"text": "red", "label": ["a"]}], {}, "line 4.*one text or whole number"),
        ([{"text": "red", "team": "a"}], {"objective": "classify"}, "label=NAME"),
    ],
)
def test_refusals(rows, settings, message, tokenizer):
    with pytest.raises(InputError, match=message):
        prepared(rows, tokenizer, **settings)


def test_a_text_is_asked_as_it_was_trained(tokenizer):
    path = prepared(ROWS, tokenizer)[0].train[0].paths[0]
    (row,) = given_prompts(encoder_for(ROWS, tokenizer, objective="classify"), ROWS[:1])
    assert (row.ids, row.reference) == (path.tokens[~path.trained].tolist(), "pet")
