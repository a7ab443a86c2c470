"""Each shape of row is found from its columns, and means what its authors meant."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers.datakit import assistant, system, user
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.schemas.rows import BadRow, Document, Tokens, kind_of
from truetune.data.schemas.shapes import PARTS
from truetune.errors import InputError

Q, A, B = user("q"), assistant("a"), assistant("b")


def read(row, **columns):
    return ShapeFinder(columns).read(row)[0]


def shared(*turns):
    return [{"from": role, "value": text} for role, text in turns]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": [Q, A], "id": 7}, [Q, A]),
        ({"messages": json.dumps([Q, A])}, [Q, A]),
        ({"messages": [Q, A], "prompt": "q"}, [Q, A]),
        ({"conversations": shared(("human", "q"), ("gpt", "a")), "system": "s"}, [system("s"), Q, A]),
        ({"prompt": "q", "completion": "a"}, [Q, A]),
        ({"prompt": [Q], "completion": [A]}, [Q, A]),
        ({"prompt": json.dumps([Q]), "completion": json.dumps([A])}, [Q, A]),
        ({"prompt": "q", "completion": json.dumps([Q, A])}, [Q, assistant(json.dumps([Q, A]))]),
        ({"question": "q", "answer": 42}, [Q, assistant("42")]),
        ({"input": "q", "output": "a"}, [Q, A]),
        ({"instruction": "q", "content": "a"}, [Q, A]),
        ({"instruction": "q", "input": None, "output": "a"}, [Q, A]),
        ({"instruction": "q", "input": "i", "output": "a", "text": "Do q on i: a"}, [user("q\n\ni"), A]),
        ({"instruction": "q", "context": "c", "response": "a", "category": "x"}, [user("q\n\nc"), A]),
        ({"instruction": "q", "output": "a", "system": "s", "history": [["q", "b"]]}, [system("s"), Q, B, Q, A]),
        ({"messages": None, "prompt": "q", "completion": "a"}, [Q, A]),
    ],
)
def test_chats_and_instructions(row, messages):
    chat = read(row)
    assert (chat.messages, chat.start, chat.desirable) == (messages, 0, None)


def test_answers_inside_a_prompt_are_context():
    assert read({"prompt": [Q, B, Q], "completion": [A]}).start == 3


def test_sharegpt_calls_and_tools_become_openai_ones():
    call = {"name": "f", "arguments": {"x": 1}}
    turns = shared(("human", "q"), ("function_call", json.dumps(call)), ("observation", "o"), ("gpt", "a"))
    chat = read({"conversations": turns, "tools": '[{"name": "f"}]'})
    assert chat.tools == [{"type": "function", "function": {"name": "f"}}]
    assert chat.messages[1]["tool_calls"] == [{"type": "function", "function": call}]
    assert chat.messages[2:] == [{"role": "tool", "content": "o"}, A]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, [Q]),
        ({"query": "q", "response": "a", "rejected_response": "b"}, [Q]),
        ({"chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, [Q]),
        ({"instruction": "q", "input": "i", "output": "x", "chosen": "a", "rejected": "b"}, [user("q\n\ni")]),
        ({"prompt": [Q, A, Q], "chosen": [A], "rejected": [B]}, [Q, A, Q]),
        ({"chosen": [Q, B, Q, A], "rejected": [Q, B, Q, B]}, [Q, B, Q]),
        ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, [Q]),
        ({"conversations": shared(("human", "q")), "chosen": shared(("gpt", "a"))[0], "rejected": B}, [Q]),
        ({"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]}, [Q]),
        ({"system": "s", "question": "q", "chosen": "a", "rejected": "b"}, [system("s"), Q]),
        ({"system": "s", "input": "q", "chosen": "a", "rejected": "b"}, [system("s"), Q]),
        ({"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"}, [Q]),
        ({"prompt": "Human: q\n\nAssistant: b\n\nHuman: q\n\nAssistant:", "chosen": "a", "rejected": "b"}, [Q, B, Q]),
    ],
)
def test_preference_pairs(row, prompt):
    pair = read(row)
    assert (pair.chosen.messages, pair.rejected.messages) == ([*prompt, A], [*prompt, B])
    assert pair.chosen.start == pair.rejected.start == len(prompt)


def test_an_implicit_prompt_ends_between_words():
    pair = read({"chosen": "The sky is blue.", "rejected": "The sky is black."})
    assert pair.rejected.messages == [user("The sky is"), assistant(" black.")]


@pytest.mark.parametrize(("label", "desirable"), [(True, True), (0, False), ("FALSE", False), ("1", True)])
def test_unpaired_rows_label_their_last_answer(label, desirable):
    for row in ({"messages": [Q, B, Q, A]}, {"prompt": [Q, B, Q], "completion": "a"}):
        chat = read(row | {"label": label})
        assert (chat.desirable, chat.start) == (desirable, 3)


def test_text_and_tokens():
    assert read({"text": "t", "label": 3}) == Document("t")
    assert read({"input_ids": [4, 5], "text": "t"}) == Tokens([4, 5], None, {"input_ids": [4, 5]})
    padded = {"input_ids": [0, 4, 5, 0], "attention_mask": [0, 1, 1, 1], "labels": [0, -100, 5, 0]}
    columns = {name: values[1:] for name, values in padded.items()}
    assert read(padded) == Tokens([4, 5, 0], [False, True, True], columns)


def test_columns_name_or_hide_parts():
    assert read({"Ask": "q", "say": "a", "prompt": "x"}, prompt="ask", completion="say").messages == [Q, A]
    assert read({"prompt": "a", "completion": "q"}, prompt="completion", completion="prompt").messages == [Q, A]
    assert read({"question": "q", "answer": "a", "label": "maths"}, label="").desirable is None
    assert read({"messages": [Q, A], "body": "t"}, text="body") == Document("t")
    with pytest.raises(InputError, match="Did you mean prompt=ask"):
        ShapeFinder({"ask": "prompt"})


def test_the_setting_that_an_ambiguity_suggests_settles_it():
    row = {"messages": [Q, A], "question": "q", "answer": "b", "text": "t"}
    with pytest.raises(BadRow, match="messages, question, answer, text") as fault:
        read(row)
    choices = [part.partition("`")[0] for part in fault.value.remedy.split("`columns=")[1:]]
    found = [read(row, **dict(entry.split("=") for entry in choice.split(","))) for choice in choices]
    assert [found[0].messages, found[1].messages, found[2]] == [[Q, A], [Q, B], Document("t")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"foo": 1, "bar": 2}, "no shape fits its columns: foo, bar"),
        (["q"], "a list, not an object"),
        ({"prompt": {"0": "q"}, "completion": {"0": "a"}}, "column by column"),
        ({"prompt": "q", "Prompt": "r", "completion": "a"}, "both"),
        ({"prompt": "q", "completion": None}, "`completion` is null"),
        ({"prompt": "q", "completion": True}, "`completion` is true"),
        ({"prompt": "q", "chosen": "a"}, "no shape"),
        ({"prompt": "q", "completion": "a", "label": "maybe"}, "not true or false"),
        ({"prompt": "q", "completion": "a", "audios": ["cat.wav"]}, "`audios`"),
        ({"messages": "hello"}, "not valid JSON"),
        ({"messages": [Q, {"role": "narrator", "content": "a"}]}, "message 2.*narrator"),
        ({"messages": [Q, {"role": "assistant"}]}, "no `content`"),
        ({"messages": [Q, assistant("a", weight=0.5)]}, "weight"),
        ({"messages": [Q, assistant("", tool_calls=[{"name": "f", "arguments": "{x"}])]}, "arguments"),
        ({"messages": [system("s"), Q, A], "system": "t"}, "different system"),
        ({"chosen": "a", "rejected": "b"}, "no prompt"),
        ({"chosen": [Q, A], "rejected": [user("r"), B]}, "share a prompt"),
        ({"prompt": "other", "chosen": [Q, A], "rejected": [Q, B]}, "differs"),
        ({"input_ids": [4, 5, 6], "labels": [5, 6, -100]}, "shift"),
        ({"input_ids": [4, 5], "labels": [4]}, "2 `input_ids` but 1"),
        ({"input_ids": [4.5]}, "whole numbers"),
    ],
)
def test_a_malformed_row_says_why(row, cause):
    with pytest.raises(BadRow, match=cause):
        read(row)


KEYS = st.sampled_from(
    ["role", "content", "from", "value", "tool_calls", "function", "name", "type", "text", "messages"]
)
JUNK = st.recursive(
    st.sampled_from([None, True, 1, 0.5, "", "user", "assistant", "text", "[]", "{}", '[{"role"', Q, A]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
BASES = [
    {"messages": [Q, A]},
    {"prompt": "q", "completion": "a"},
    {"chosen": [Q, A], "rejected": [Q, B]},
    {"input_ids": [1]},
]


@given(st.sampled_from(BASES), st.lists(JUNK, min_size=4, max_size=4))
def test_any_value_in_any_column_is_read_or_refused(base, values):
    finder = ShapeFinder()
    for row in ({**base, part: value} for part in PARTS for value in values):
        try:
            assert kind_of(finder.read(row)[0])
        except BadRow as fault:
            assert str(fault)


@pytest.mark.parametrize(
    ("row", "columns", "fault"),
    [
        ({"conversations": [{"from": "human"}]}, None, "message 1 of `conversations`: it has no `content`"),
        ({"Ask": "a", "Reply": True}, {"prompt": "Ask", "completion": "Reply"}, "`Reply` is true"),
    ],
)
def test_a_fault_names_the_column_as_the_file_has_it(row, columns, fault):
    with pytest.raises(BadRow, match=fault):
        ShapeFinder(columns).read(row)
