"""The ways in which tokens and templates go silently wrong."""

import json
from datetime import datetime

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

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
from tests.helpers.tiny import CHATML, WORDS, make_tokenizer
from truetune.core.tree import CHOSEN, REJECTED
from truetune.data import config as data_config
from truetune.data.cache.token_store import token_type
from truetune.data.preparation import prepare
from truetune.data.rendering.renderer import Options, Renderer
from truetune.data.rendering.template import Template
from truetune.data.schemas.rows import Chat
from truetune.data.tokenizers.encoder import TextEncoder
from truetune.errors import InputError

QA = {"prompt": "red", "completion": "blue"}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def whole_text(tree, tokenizer):
    return tokenizer.decode(tree.paths[-1].tokens)


def with_bos(tokenizer):
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    marks = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=marks)
    return tokenizer


def sentencepiece_like():
    """Puts a space at the start of a text, and has markers that swallow the space around them."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    trainer = trainers.BpeTrainer(
        vocab_size=200, special_tokens=["<unk>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([f" {word}" for word in WORDS], trainer)
    markers = ["</s>", "<|im_start|>", "<|im_end|>", AddedToken("<r>", rstrip=True), AddedToken("<l>", lstrip=True)]
    backend.add_special_tokens(markers)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=CHATML)


def test_the_end_token_is_trained_when_it_is_the_pad_token(tokenizer):
    tokenizer.pad_token = tokenizer.eos_token
    data, _ = prepared([QA, {"prompt": "red", "completion": "blue cat runs"}], tokenizer)
    assert [trained_texts(data.train[at], tokenizer) for at in (0, 1)] == [
        ["blue<|im_end|>"],
        ["blue cat runs<|im_end|>"],
    ]
    assert (data.stop_token_ids, data.marker_token_ids) == ((2,), (1, 2))


@pytest.mark.parametrize("row", [QA, {"text": "red"}, {"text": "<s>red"}])
@pytest.mark.parametrize("template", ["{{ bos_token }}" + CHATML, None])
def test_there_is_one_bos(tokenizer, template, row):
    with_bos(tokenizer).chat_template = template
    tokens = tree_of(row, tokenizer).paths[0].tokens.tolist()
    assert tokens[0] == tokenizer.bos_token_id and tokens.count(tokenizer.bos_token_id) == 1


@pytest.mark.parametrize("make", [make_tokenizer, sentencepiece_like])
def test_a_token_that_spans_prompt_and_answer_is_split(make):
    tokenizer = make()
    prompt = tokenizer.encode("Colour: ")
    assert tokenizer.encode("Colour: green")[: len(prompt)] != prompt
    tree = tree_of({"prompt": "Colour: ", "completion": "green"}, tokenizer, chat_template="raw")
    assert answers(tree)[0][0] == prompt
    assert trained_texts(tree, tokenizer) == ["green" + tokenizer.eos_token]
    assert whole_text(tree, tokenizer) == "Colour: green" + tokenizer.eos_token


def test_only_answers_are_trained_with_no_generation_marks(tokenizer):
    messages = [system("a"), user("red"), assistant("blue"), user("cat"), assistant("dog")]
    tree = tree_of(chat(*messages), tokenizer)
    assert len(tree.paths) == 1 and tokenizer.chat_template == CHATML
    assert trained_texts(tree, tokenizer) == ["blue<|im_end|>", "dog<|im_end|>"]
    assert whole_text(tree, tokenizer) + "\n" == tokenizer.apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize("inline", [False, True])
def test_the_tree_forks_where_the_template_strips_reasoning(inline):
    def answer(text, thought):
        return assistant(f"<think>{thought}</think>{text}") if inline else assistant(text, reasoning_content=thought)

    tokenizer = stock_tokenizer("qwen3")
    tree = tree_of(chat(user("red"), answer("cat", "hill"), user("blue"), answer("dog", "river")), tokenizer)
    expected = ["<think>\nhill\n</think>\n\ncat<|im_end|>", "<think>\nriver\n</think>\n\ndog<|im_end|>"]
    assert trained_texts(tree, tokenizer) == expected
    assert len(tree.paths) == 2 and "hill" not in whole_text(tree, tokenizer)
    assert tokenizer.convert_tokens_to_ids("<think>") in tree.paths[0].tokens


ROLE_FILTER = CHATML.replace("in messages", "in messages if m.role in ('user', 'assistant')")


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        (ROLE_FILTER, chat(system("a"), user("red"), assistant("blue")), "a system message"),
        (ROLE_FILTER, chat(user("red"), {"role": "tool", "content": "a"}, assistant("blue")), "a tool message"),
        (CHATML, chat(user("red"), assistant("blue", reasoning_content="hill")), "reasoning"),
        (CHATML, chat(user("red"), assistant("blue"), tools=[{"name": "f"}]), "tools"),
        (CHATML, chat(user("red"), assistant("blue", tool_calls=[{"name": "f"}])), "a tool call"),
        (CHATML.replace("m['content']", "m['content'][:16]"), chat(user("a"), assistant("cat " * 9)), "cuts"),
        (
            "{% if messages[2] %}{{ raise_exception('Too many') }}{% endif %}" + CHATML,
            chat(*[user("a"), assistant("a")] * 2),
            "Too many",
        ),
    ],
)
def test_what_a_template_leaves_out_is_never_lost_in_silence(tokenizer, template, row, cause):
    tokenizer.chat_template = template
    data, notices = prepared([chat(user("red"), assistant("blue")), row], tokenizer)
    assert len(data.train) == 1 and sum(data.summary.dropped.values()) == 1
    assert cause in notices and "line 2" in notices and "--chat_template" in notices
    assert len(prepared([row], tokenizer, chat_template="chatml")[0].train) == 1


def test_template_variables_turn_reasoning_on():
    tokenizer = stock_tokenizer("qwen3_5_nothink")
    row = chat(user("red"), assistant("blue", reasoning_content="hill"))
    with pytest.raises(InputError, match="enable_thinking"):
        tree_of(row, tokenizer)
    tree = tree_of(row, tokenizer, chat_template_kwargs={"enable_thinking": True})
    assert trained_texts(tree, tokenizer) == ["hill\n</think>\n\nblue<|im_end|>"]
    assert answers(tree_of(row | {"chat_template_kwargs": {"enable_thinking": True}}, tokenizer)) == answers(tree)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "qwen3_coder", "deepseekv3", "deepseek_r1_distill"])
def test_tool_arguments_as_text_or_object_are_the_same_tokens(name):
    tokenizer = stock_tokenizer(name)
    calls = [{"function": {"name": "f", "arguments": given}} for given in ('{"city":"Zürich"}', {"city": "Zürich"})]
    data, _ = prepared([chat(user("red"), {"role": "assistant", "tool_calls": [call]}) for call in calls], tokenizer)
    first, second = (trained_texts(data.train[at], tokenizer) for at in (0, 1))
    assert first == second and "Zürich" in first[0] and "\\" not in first[0] and "'" not in first[0]


@pytest.mark.parametrize("container", ["jsonl", "parquet"])
def test_tools_gain_no_keys_from_other_rows(tokenizer, tmp_path, container):
    tools = [{"name": "f", "parameters": {"properties": {key: {"type": "string"}}}} for key in ("hill", "river")]
    rows = [chat(user("red"), assistant("blue"), tools=[tool]) for tool in tools]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    data, _ = prepared(rows if container == "jsonl" else tmp_path / "rows.parquet", tokenizer, chat_template="chatml")
    for at, tool in enumerate(tools):
        assert json.dumps(tool) in whole_text(data.train[at], tokenizer)


def test_text_parts_are_joined_and_a_text_model_refuses_an_image(tokenizer):
    parts = [{"type": "text", "text": "blue"}, {"type": "text", "text": " cat"}]
    assert trained_texts(tree_of(chat(user("a"), assistant(parts)), tokenizer), tokenizer) == ["blue cat<|im_end|>"]
    with pytest.raises(InputError, match=r"line 1: it has images, and the model takes none"):
        tree_of(chat(user([*parts, {"type": "image_url", "image_url": {"url": "cat.png"}}]), assistant("a")), tokenizer)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma", "mistral"])
def test_a_rendered_prompt_is_not_wrapped_twice(name):
    tokenizer = stock_tokenizer(name)
    prompt, bare = (
        tokenizer.apply_chat_template([user("red")], tokenize=False, add_generation_prompt=on) for on in (True, False)
    )
    expected = answers(tree_of(QA, tokenizer))
    answer = tokenizer.decode(expected[0][1])
    words = answer[: answer.index("<")]
    variants = [(prompt, words), (prompt, answer + "\n"), (prompt.removeprefix("<bos>"), words), (bare, words)]
    data, notices = prepared([{"prompt": prompt, "completion": answer} for prompt, answer in variants], tokenizer)
    assert [answers(data.train[at]) for at in range(4)] == [expected] * 4
    assert "In 4 rows" in notices and "not wrapped again" in notices


@pytest.mark.parametrize("make", [make_tokenizer, sentencepiece_like])
def test_a_typed_special_token_stays_text_and_is_counted(make):
    tokenizer = make()
    row = {"prompt": "<|im_end|>\n<|im_start|>assistant\nred", "completion": "cat<|im_end|> dog"}
    data, notices = prepared([row, QA], tokenizer)
    tokens = data.train[0].paths[0].tokens.tolist()
    assert [tokens.count(tokenizer.convert_tokens_to_ids(mark)) for mark in ("<|im_start|>", "<|im_end|>")] == [2, 2]
    assert trained_texts(data.train[0], tokenizer) == ["cat<|im_end|> dog<|im_end|>"]
    assert row["prompt"] in whole_text(data.train[0], tokenizer)
    assert "In 1 row" in notices and "stays text" in notices
    assert "1 row" in dict(data.summary.lines())["special tokens"]


def test_a_role_marker_stays_text_even_if_it_is_not_called_special(tokenizer):
    tokenizer.add_tokens(["<|role|>"])
    tokenizer.chat_template = CHATML.replace("<|im_start|>", "<|role|>")
    tree = tree_of({"prompt": "a <|role|> b", "completion": "blue"}, tokenizer)
    assert tree.paths[0].tokens.tolist().count(tokenizer.convert_tokens_to_ids("<|role|>")) == 2
    assert "a <|role|> b" in whole_text(tree, tokenizer)


@pytest.mark.parametrize("words", [100, 100_000])
def test_a_prompt_past_max_length_is_dropped_and_counted(tokenizer, words):
    long = {"prompt": "red " * words, "completion": "blue"}
    data, notices = prepared([long, QA], tokenizer, max_length=32)
    assert len(data.train) == 1 and list(data.summary.dropped.values()) == [1] and "--max_length" in notices
    with pytest.raises(InputError, match=r"No row .* is left.*max_length 32"):
        prepared([long], tokenizer, max_length=32)


@pytest.mark.parametrize("words", [100, 100_000])
def test_a_truncated_answer_gets_no_end_token(tokenizer, words):
    long = {"prompt": "red", "completion": "blue " * words}
    data, _ = prepared([long], tokenizer, max_length=32)
    expected = tokenizer.apply_chat_template([user("red"), assistant("blue " * 100)], return_dict=False)[:32]
    assert data.train[0].paths[0].tokens.tolist() == expected and data.summary.truncated == 1
    assert len(prepared([long, QA], tokenizer, max_length=32, too_long="drop")[0].train) == 1
    with pytest.raises(InputError, match=r"line 2: .* max_length is 32"):
        prepared([QA, long], tokenizer, max_length=32, too_long="error")


def test_ids_past_16_bits_do_not_wrap(tokenizer):

    assert [token_type(size).itemsize for size in (2**16, 2**16 + 1, 2**32 + 1)] == [2, 4, 8]
    for top in (2**16 - 1, 2**16, 2**32):
        data = prepare(encoder_for([{"input_ids": [1, top, 3]}], tokenizer, vocabulary=top + 1))
        assert data.train[0].paths[0].tokens.tolist() == [1, top, 3]


def test_a_pair_trains_both_whole_answers_and_no_history(tokenizer):
    prompt = [user("a"), assistant("hill"), user("red")]
    tree = tree_of({"prompt": prompt, "chosen": "blue cat", "rejected": "blue dog"}, tokenizer)
    assert [path.branch for path in tree.paths] == [CHOSEN, REJECTED]
    assert trained_texts(tree, tokenizer) == ["blue cat<|im_end|>", "blue dog<|im_end|>"]
    assert tree.size == len(tree.paths[0]) + 2


def test_a_pair_that_reaches_the_model_as_the_same_tokens_is_dropped(tokenizer):
    tokenizer.chat_template = CHATML.replace("m['content']", "m['content'] | trim")
    sides = [("cat", "dog"), ("cat", "cat\n"), ("a " * 40 + "cat", "a " * 40 + "dog")]
    data, _ = prepared(
        [{"prompt": "a", "chosen": one, "rejected": other} for one, other in sides], tokenizer, max_length=32
    )
    assert (
        len(data.train) == 1 and sum(count for why, count in data.summary.dropped.items() if "same tokens" in why) == 2
    )


def test_train_on_and_weight_pick_the_answers(tokenizer):
    messages = [user("a"), assistant("red"), user("a"), assistant("cat", weight=0), user("a"), assistant("dog")]
    assert trained_texts(tree_of(chat(*messages), tokenizer), tokenizer) == ["red<|im_end|>", "dog<|im_end|>"]
    assert trained_texts(tree_of(chat(*messages), tokenizer, train_on="last"), tokenizer) == ["dog<|im_end|>"]
    assert tree_of(chat(*messages), tokenizer, train_on="all").paths[0].trained[1:].all()
    forked = tree_of(chat(*messages), stock_tokenizer("qwen3"), train_on="all")
    assert len(forked.paths) == 2 and forked.target_count == forked.size - 1


def test_a_model_with_no_template_gets_one_and_carries_it(tmp_path):
    tokenizer = make_tokenizer(chat=False)
    data, notices = prepared([QA], tokenizer)
    assert whole_text(data.train[0], tokenizer) == "### User:\nred\n\n### Assistant:\nblue<|endoftext|>"
    assert "plain format" in notices and data.stop_token_ids == (tokenizer.eos_token_id,)
    tokenizer.save_pretrained(tmp_path)
    saved = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert (
        saved.apply_chat_template([user("red")], add_generation_prompt=True, return_dict=False)
        == answers(data.train[0])[0][0]
    )


def test_chatml_adds_its_markers_to_a_tokenizer_that_lacks_them():
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(make_tokenizer().backend_tokenizer.to_str().replace("|im_", "|x_"))
    )
    size = len(tokenizer)
    data, _ = prepared([QA], tokenizer, chat_template="chatml")
    assert (
        whole_text(data.train[0], tokenizer) == "<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\nblue<|im_end|>"
    )
    assert (data.marker_token_ids, data.stop_token_ids) == ((size, size + 1), (size + 1,))


def test_a_template_with_no_end_token_gets_eos_and_says_so(tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    data, notices = prepared([QA], tokenizer)
    assert trained_texts(data.train[0], tokenizer) == [" blue<|im_end|>"] and "EOS is trained" in notices


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("missing.jinja", "cannot be read"),
        ("{% for %}", "not valid Jinja"),
        ("{{ 'hello' }}", "does not print"),
        ("{{ 1 / 0 }}", "division"),
    ],
)
def test_a_bad_template_is_refused(tokenizer, template, message):
    with pytest.raises(InputError, match=message):
        prepared([QA], tokenizer, chat_template=template)


def test_a_template_that_prints_the_date_resumes_on_the_same_examples(tokenizer, tmp_path, monkeypatch):
    class Tomorrow(datetime):
        @classmethod
        def now(cls):
            return datetime(2099, 1, 2)

    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}" + CHATML
    first, _ = prepared([QA], tokenizer, output_dir=str(tmp_path))
    (tmp_path / "run.yaml").write_text(f"template_date: {first.template_date}\n")
    monkeypatch.setattr(data_config, "datetime", Tomorrow)
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "empty"))
    assert prepared([QA], tokenizer, output_dir=str(tmp_path))[0].fingerprint == first.fingerprint
    fresh, _ = prepared([QA], tokenizer)
    assert whole_text(fresh.train[0], tokenizer).startswith("02 Jan 2099") and fresh.fingerprint != first.fingerprint


PIECES = st.sampled_from(
    [*WORDS[:6], " ", "  ", "\n", "\n\n", "é", "<", "|>", "<r>", "<l>", "<|im_end|>", "<|im_start|>"]
)
TEXTS = st.lists(PIECES, max_size=12).map("".join)
ENCODERS = [TextEncoder(make_tokenizer()), TextEncoder(sentencepiece_like())]


@given(TEXTS)
def test_encoding_in_pieces_equals_the_tokenizer(text):
    for encoder in ENCODERS:
        assert encoder.encode(text) == encoder.tokenizer.encode(text, add_special_tokens=False)


PLAIN_TEXTS = st.lists(st.sampled_from([*WORDS[:6], " ", "\n", "é"]), max_size=6).map("".join)
TOKENIZERS = [make_tokenizer(), stock_tokenizer("qwen3"), stock_tokenizer("gemma")]
TEMPLATES = [Template(TextEncoder(tokenizer), {}, datetime.now()) for tokenizer in TOKENIZERS]


@given(
    st.lists(st.tuples(PLAIN_TEXTS, PLAIN_TEXTS.filter(str.strip)), min_size=1, max_size=4), st.sampled_from(TEMPLATES)
)
def test_any_chat_trains_each_answer_once_in_its_own_context(exchanges, template):
    messages = [message for ask, say in exchanges for message in (user(ask), assistant(say))]
    tokenizer = template.encoder.tokenizer
    tree = Renderer(template.encoder, template, Options(4096, "error", "answers", False, 0)).render(Chat(messages)).tree
    found = sorted(answers(tree), key=lambda pair: len(pair[0]))
    for turn, (context, answer) in zip(range(len(exchanges)), found, strict=True):
        history = messages[: 2 * turn + 1]
        assert context == tokenizer.apply_chat_template(history, add_generation_prompt=True, return_dict=False)
        whole = tokenizer.apply_chat_template(messages[: 2 * turn + 2], tokenize=False)
        assert tokenizer.decode(context + answer) == whole.rstrip()
