"""The row encoder: prompts that agree with training, text that stays text, cut answers, and the limits."""

import json
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoTokenizer

import truetune
from tests.helpers.datakit import (
    answers,
    assistant,
    encoder_for,
    prepared,
    stock_tokenizer,
    system,
    trained_texts,
    tree_of,
    user,
)
from tests.helpers.notices import said_notices
from tests.helpers.tiny import save_model, write_jsonl
from truetune.cli.inspect import report
from truetune.core.prompting import Prompting
from truetune.data.given_rows import GivenRows
from truetune.data.inspection import inspect_data
from truetune.data.prompt_rows import given_prompts, read_prompts
from truetune.data.rendering import long_chats
from truetune.data.row_encoder import PROMPT_TOO_LONG, RowEncoder
from truetune.errors import InputError

QA = {"prompt": "red", "completion": "the cat"}


def call(**arguments):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}])


def qwen3():
    """As the real one, whose marks for reasoning and tools are added tokens, and not special ones."""
    tokenizer = stock_tokenizer("qwen2_5")
    tokenizer.chat_template = stock_tokenizer("qwen3").chat_template
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    for token in rules["added_tokens"]:
        token["special"] = token["special"] and "tool_" not in token["content"]
    tokenizer = type(tokenizer)(
        tokenizer_object=Tokenizer.from_str(json.dumps(rules)), chat_template=tokenizer.chat_template, eos_token="<eos>"
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def test_a_variable_that_the_template_never_reads_is_named():
    _, said = prepared([QA], stock_tokenizer("qwen3"), chat_template_kwargs={"enable_thinking": False, "think": False})
    assert "think, in chat_template_kwargs, has no effect" in said and "enable_thinking" not in said


def test_a_rows_own_variable_that_the_template_never_reads_is_named(tmp_path):
    tokenizer = stock_tokenizer("qwen3")
    row = QA | {"chat_template_kwargs": {"enable_thinking": False, "thinking": False, "mood": "calm"}}
    file = write_jsonl(tmp_path / "rows.jsonl", [QA, row, row])
    _, in_training = prepared(file, tokenizer)
    with said_notices() as of_prompts:
        given_prompts(encoder_for(file, tokenizer), [QA, row, row])
    for said in (in_training, " ".join(of_prompts)):
        assert "the chat_template_kwargs key `mood` (2 rows, first in" in said and "thinking`" not in said


def test_every_route_gives_the_prompt_that_training_shows(tmp_path):
    tokenizer = stock_tokenizer("qwen3")
    variables = {"enable_thinking": False}
    file = write_jsonl(tmp_path / "rows.jsonl", [QA])
    encoder = encoder_for(file, tokenizer, system_prompt="be quick", chat_template_kwargs=variables)
    expected = tokenizer.apply_chat_template(
        [system("be quick"), user("red")], add_generation_prompt=True, return_dict=False, **variables
    )
    cached = prepared(file, tokenizer, system_prompt="be quick", chat_template_kwargs=variables)[0]
    found = [
        answers(cached.train[0])[0][0],
        cached.sample_prompts[0].ids,
        answers(GivenRows(encoder).trees([QA]).trees[0])[0][0],
        read_prompts(encoder, encoder.config.data)[0].ids,
        given_prompts(encoder, ["red"])[0].ids,
        encoder.chat_prompt([user("red")]).ids,
    ]
    assert found == [expected] * 6
    assert encoder.chat_prompt([user("red")], variables={"enable_thinking": True}).ids != expected
    assert "be quick" not in tokenizer.decode(encoder.chat_prompt([system("slow"), user("red")]).ids)


def test_a_conversation_names_no_file_unless_its_caller_allows_it(tokenizer):
    asked = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]
    with pytest.raises(InputError, match="part of type 'image_url'"):
        RowEncoder(Prompting(tokenizer)).chat_prompt(asked)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "glm4moe", "gemma", "gptoss"])
@pytest.mark.parametrize("mark", [{"finished": False}, {"finished": "False"}, {"finish_reason": "length"}])
def test_an_answer_that_was_cut_short_gets_no_end_token(name, mark):
    tokenizer = stock_tokenizer(name)
    (whole,) = trained_texts(tree_of(QA | {"finished": True}, tokenizer), tokenizer)
    data, notices = prepared([QA | mark], tokenizer)
    (cut,) = trained_texts(data.train[0], tokenizer)
    assert cut == whole[: whole.index("the cat") + len("the cat")] != whole
    assert not data.stop_token_ids and "no end token" in notices


def test_an_answer_that_was_cut_while_reasoning_is_not_closed():
    tokenizer = qwen3()
    row = {"messages": [user("red"), assistant("dog"), user("blue")], "completion": "<think>\nthe cat"}
    assert trained_texts(tree_of(row | {"finished": False}, tokenizer), tokenizer) == ["<think>\nthe cat"]


@pytest.mark.parametrize("text", ["drop </think> tags", "a </tool_call> b <tool_call>", "<think>", "x</tool_response>"])
def test_a_templates_marks_stay_text_in_a_call_and_its_result(text):
    tokenizer = qwen3()
    marks = set(tokenizer.added_tokens_decoder)

    def tokens(value):
        chat = [user("red"), call(q=value), {"role": "tool", "content": value}, assistant("done")]
        return [path.tokens.tolist() for path in tree_of({"messages": chat}, tokenizer).paths]

    typed, plain = tokens(text), tokens("blue")
    assert [[t for t in ids if t in marks] for ids in typed] == [[t for t in ids if t in marks] for ids in plain]
    assert list(map(tokenizer.decode, typed)) == [tokenizer.decode(ids).replace("blue", text) for ids in plain]


@pytest.mark.parametrize(
    "answer",
    [
        assistant("<think>\ndog\n</think>\n\ndrop </think> tags"),
        assistant("drop </think> tags", reasoning_content="dog"),
        assistant("<think></think>drop </think> tags"),
        assistant("dog", reasoning_content="drop </think> tags"),
    ],
)
def test_only_one_mark_ends_an_answers_reasoning(answer):
    tokenizer = qwen3()
    ((_, ids),) = answers(tree_of({"messages": [user("red"), answer]}, tokenizer))
    assert ids.count(tokenizer.convert_tokens_to_ids("</think>")) == 1 and "drop </think> tags" in tokenizer.decode(ids)


def test_a_missing_key_is_named(tokenizer, tmp_path):
    rows = [{"question": "red", "answer": "cat"}] * 99 + [{"question": "red"}]
    with pytest.raises(InputError, match="line 100: it has no `answer`"):
        prepared(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer)
    with pytest.raises(InputError, match=r"line 1: .*It has no `answer` or `response`.*--columns"):
        prepared(write_jsonl(tmp_path / "b.jsonl", rows[::-1]), tokenizer)


@pytest.mark.parametrize("header", ["Questions,Answers", "Prompts,Responses", "question,Answers", "Q,A"])
def test_headings_as_people_write_them(tokenizer, tmp_path, header):
    (file := tmp_path / "a.csv").write_text(f"{header}\nred,the cat\n")
    assert answers(prepared(file, tokenizer)[0].train[0]) == answers(tree_of(QA, tokenizer))


def test_a_plural_column_beside_the_usual_ones_stays_unused(tokenizer):
    assert answers(tree_of(QA | {"inputs": "dog", "answers": "dog"}, tokenizer)) == answers(tree_of(QA, tokenizer))


def test_rows_are_compared_with_the_tokenizers_own_file(tmp_path):
    folder = save_model(tmp_path / "base", "llama")
    config = json.loads((tmp_path / "base" / "tokenizer_config.json").read_text())
    (tmp_path / "base" / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "GPT2Tokenizer"}))
    own = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    stored = Tokenizer.from_str(own.to_str())
    stored.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("og", "isolated"), own.pre_tokenizer])
    stored.save(str(tmp_path / "base" / "tokenizer.json"))
    file = write_jsonl(tmp_path / "a.jsonl", [QA, QA, QA | {"completion": "the dog"}, QA])
    (problem, _) = truetune.inspect(model=folder, data=file).problems()
    assert "In 1 row" in problem and "other ids than the model's tokenizer.json" in problem and "line 3" in problem
    own.save(str(tmp_path / "base" / "tokenizer.json"))
    assert "other ids" not in str(truetune.inspect(model=folder, data=file).problems())


def test_inspect_decodes_a_long_chat_once_and_shows_a_screenful(tokenizer, monkeypatch):
    chat = [said for at in range(400) for said in (user(f"red {at}"), assistant(f"{at} café"))]
    found = inspect_data(encoder_for([{"messages": chat}], tokenizer, max_length=10**6))
    (path,) = found.train[0].paths
    whole, sizes, decode = tokenizer.decode(path.tokens), [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **more: sizes.append(len(ids)) or decode(ids, **more))
    ((_, (spans,)),) = found.examples(1)
    assert "".join(text for text, _ in spans) == whole and sum(sizes) < 4 * len(path)
    assert report(found, 3, False).count("\n") < 60


def test_inspect_shows_a_screenful_of_text_rows(tokenizer):
    found = inspect_data(encoder_for([{"text": f"the cat {at}"} for at in range(900)], tokenizer, max_length=512))
    assert len(found.train[0].paths) > 50 and report(found, 3, False).count("\n") < 60


def test_a_forked_chat_has_a_limit_of_tokens(monkeypatch):
    monkeypatch.setattr(long_chats, "MOST_REWRITTEN_TOKENS", 500)
    chat = [said for at in range(20) for said in (user(f"red {at}"), assistant("cat"))]
    assert "over 500 tokens" in prepared([QA, {"messages": chat}], stock_tokenizer("qwen3"))[1]


def test_a_prompt_is_measured_against_the_context(tokenizer):
    size = len(RowEncoder(Prompting(tokenizer)).chat_prompt([user("red " * 9)]).ids)
    assert RowEncoder(Prompting(tokenizer), context=size + 1).chat_prompt([user("red " * 9)])
    with pytest.raises(InputError, match=f"has {size} tokens") as refusal:
        RowEncoder(Prompting(tokenizer), context=size).chat_prompt([user("red " * 9)])
    assert refusal.value.notice.code == PROMPT_TOO_LONG


LIMITS = """
import resource, sys
from tests.helpers.tiny import make_tokenizer
from truetune.core.prompting import Prompting
from truetune.data.given_rows import GivenRows
from truetune.data.row_encoder import RowEncoder
from truetune.errors import InputError

encoder = RowEncoder(Prompting(make_tokenizer()), context=4096)
user = lambda text: {"role": "user", "content": text}
calls = lambda count, value: {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": value}}] * count}
encoder.chat_prompt([user("red")])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 600 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])) + 20,) * 2)
for ask in (
    lambda: encoder.chat_prompt([user("red " * 4_000_000)]),
    lambda: encoder.text_prompt("x" * 16_000_000),
    lambda: encoder.chat_prompt([user("red " * 9_000_000)]),
    lambda: encoder.chat_prompt([user("red")] * 10_001),
    lambda: GivenRows(encoder).trees([{"messages": [user("red"), calls(10_001, "b")]}]),
    lambda: GivenRows(encoder).trees([{"messages": [user("red"), calls(1, "b" * 2**25)]}]),
):
    try:
        ask()
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it sets Linux's limits on memory and time")
def test_a_chat_past_a_limit_is_refused_under_a_cap_on_memory_and_time(pytestconfig):
    done = subprocess.run([sys.executable, "-c", LIMITS], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    expected = ["context is 4,096"] * 2 + ["33,554,432", "10,001 messages", "10,001 tool calls", "33,554,432"]
    lines = done.stdout.splitlines()
    assert len(lines) == 6 and all(map(str.__contains__, lines, expected)), done.stdout + done.stderr[-2000:]
