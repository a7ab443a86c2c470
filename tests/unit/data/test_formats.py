"""Each service's format, and each way to build a prompt, gives what the plain OpenAI row gives."""

import json

import openpyxl
import pytest

from tests.helpers.datakit import assistant, prepared, system, user
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.schemas.remarks import collected_remarks
from truetune.errors import InputError

Q, A = user("q"), assistant("a")
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}}
TOOL, X = {"name": "f", "description": "d"}, {"x": 1}


def openai(call=None, result=None):
    calls = [{**(call or {}), "type": "function", "function": {"name": "f", "arguments": X}}]
    asked = {"role": "assistant", "reasoning_content": "t", "tool_calls": calls}
    messages = [system("s"), Q, asked, {"role": "tool", "content": '{"x": 1}', **result}, A]
    return {"messages": messages, "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]}


GEMINI = {
    "systemInstruction": {"role": "system", "parts": [{"text": "s"}]},
    "contents": [
        {"role": "user", "parts": [{"text": "q"}]},
        {"role": "model", "parts": [{"text": "t", "thought": True}, {"functionCall": {"name": "f", "args": X}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": X}}]},
        {"role": "model", "parts": [{"text": "a"}]},
    ],
    "tools": [{"functionDeclarations": [TOOL | {"parameters": SCHEMA | {"type": "OBJECT"}}]}],
}
BEDROCK = {
    "system": [{"text": "s"}],
    "messages": [
        user([{"text": "q"}]),
        assistant(
            [
                {"reasoningContent": {"reasoningText": {"text": "t"}}},
                {"toolUse": {"toolUseId": "1", "name": "f", "input": X}},
            ]
        ),
        user([{"toolResult": {"toolUseId": "1", "content": [{"json": X}], "status": "success"}}]),
        assistant([{"text": "a"}]),
    ],
    "toolConfig": {"tools": [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}]},
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "s"}],
    "messages": [
        Q,
        assistant([{"type": "thinking", "thinking": "t"}, {"type": "tool_use", "id": "1", "name": "f", "input": X}]),
        user([{"type": "tool_result", "tool_use_id": "1", "content": '{"x": 1}', "is_error": False}]),
        A,
    ],
    "tools": [TOOL | {"input_schema": SCHEMA}],
}
VALUED = [user([{"type": "text", "value": "q"}]) | {"loss_weight": 0.0}, assistant([{"type": "text", "value": "a"}])]


@pytest.mark.parametrize(
    ("row", "plain"),
    [
        (GEMINI, openai(result={"name": "f"})),
        (BEDROCK, openai({"id": "1"}, {"tool_call_id": "1"})),
        (ANTHROPIC, openai({"id": "1"}, {"tool_call_id": "1"})),
        (VALUED, {"messages": [Q, A]}),
        ({"chosen_messages": VALUED, "rejected_messages": [Q, A]}, {"chosen": [Q, A], "rejected": [Q, A]}),
        ({"conversation": [{"human": "q", "assistant": "a"}] * 2}, {"messages": [Q, A, Q, A]}),
        ({"human": "q", "assistant": "a"}, {"prompt": "q", "completion": "a"}),
    ],
)
def test_a_row_means_what_its_plain_form_means_and_all_of_it_is_used(row, plain):
    with collected_remarks() as found:
        assert ShapeFinder().read(row)[0] == ShapeFinder().read(plain)[0]
    assert not found


@pytest.mark.parametrize("indent", [None, 1])
def test_a_line_can_be_a_bare_list_of_messages(tokenizer, tmp_path, indent):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps([Q, A], indent=indent)}\n" * 2)
    assert (
        prepared(tmp_path, tokenizer)[0].fingerprint == prepared([{"messages": [Q, A]}] * 2, tokenizer)[0].fingerprint
    )


def test_a_workbook(tokenizer, tmp_path):
    book = openpyxl.Workbook()
    for row in (["Export"], [], ["prompt", "completion"], ["q", 7], [], ["007", "a\nb"], ["q", "=1+1"]):
        book.active.append(row)
    book.create_sheet("Old")
    book.save(tmp_path / "a.xlsx")
    data, notices = prepared(tmp_path / "a.xlsx", tokenizer, bad_rows="skip")
    rows = [{"prompt": "q", "completion": "7"}, {"prompt": "007", "completion": "a\nb"}]
    assert data.fingerprint == prepared(rows, tokenizer)[0].fingerprint
    assert all(words in notices for words in ("'Old'", "'Export'", "row 7: cell B7 has a formula"))


@pytest.mark.parametrize(
    ("row", "settings", "messages"),
    [
        ({"prompt": "q", "completion": "a"}, {"system_prompt": "s"}, [system("s"), Q, A]),
        ({"messages": [system("t"), Q, A]}, {"system_prompt": "s"}, [system("t"), Q, A]),
        ({"n": 2, "input": "i", "output": "a"}, {"prompt_format": "{input} {{{N}}}"}, [user("i {2}"), A]),
        ({"x": "q", "y": " ", "output": "a"}, {"prompt_format": ["{x}: {y}", "{x}"]}, [Q, A]),
        ({"prompt": "q", "reasoning": "t", "completion": "a"}, {}, [Q, assistant("a", reasoning_content="t")]),
    ],
)
def test_settings_and_columns_build_the_chat(tokenizer, row, settings, messages):
    built, _ = prepared([{"path": [row], **settings}], tokenizer, chat_template="chatml")
    assert built.fingerprint == prepared([{"messages": messages}], tokenizer, chat_template="chatml")[0].fingerprint


def test_reasoning_that_the_template_leaves_out_is_named_and_its_row_is_kept(tokenizer):
    row = {"prompt": "q", "completion": "a"}
    data, notices = prepared([row | {"reasoning": "t"}], tokenizer)
    assert data.fingerprint == prepared([row], tokenizer)[0].fingerprint and "`reasoning` column is not used" in notices


@pytest.mark.parametrize(("text", "cause"), [("{", "twice"), ("a", "no column"), ("{x.__class__}", "no column `x._")])
def test_a_wrong_prompt_format_is_refused(tokenizer, text, cause):
    with pytest.raises(InputError, match=cause):
        prepared([{"x": "q", "output": "a"}], tokenizer, prompt_format=text)
