"""Every file, line, column and key is used or named, and every guess is stated."""

import json

import pytest

import truetune
from tests.helpers.datakit import (
    answers,
    assistant,
    encoder_for,
    prepared,
    stock_tokenizer,
    trained_texts,
    tree_of,
    user,
)
from tests.helpers.notices import said_notices
from tests.helpers.tiny import make_tokenizer, write_jsonl
from truetune.data.given_rows import GivenRows
from truetune.data.inspection import inspect_data
from truetune.data.prompt_rows import given_prompts
from truetune.data.rendering import long_chats
from truetune.data.rendering.template import Template
from truetune.data.tokenizers.long_text import encode_in_pieces
from truetune.errors import InputError

QA = {"prompt": "red", "completion": "blue"}
CALL = {"name": "f", "arguments": {"x": 1}}
ODD = {
    "odd_column": 1,
    "messages": [
        user([{"type": "text", "text": "red", "odd_part": 1}]) | {"odd_message": 1},
        assistant("", tool_calls=[{"odd_call": 1, "function": CALL | {"odd_function": 1}}]),
    ],
}
ODD_KEYS = ("odd_column", "odd_part", "odd_message", "odd_call", "odd_function")


def trained(data, tokenizer):
    return [text for at in range(len(data.train)) for text in trained_texts(data.train[at], tokenizer)]


@pytest.fixture
def saved(tmp_path):
    def save(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def test_unused_keys_are_named_everywhere_and_with_a_warm_cache(tokenizer, tiny_llama, tmp_path):
    rows = [QA, ODD]
    said = [prepared(rows, tokenizer, chat_template="chatml")[1] for _ in range(2)]
    said.append(" ".join(inspect_data(encoder_for(rows, tokenizer)).problems()))
    with said_notices() as notices:
        GivenRows(encoder_for(rows, tokenizer)).trees(rows)
    with said_notices() as of_prompts:
        given_prompts(encoder_for(rows, tokenizer), [ODD])
    assert "odd_message" in " ".join(of_prompts)
    truetune.train(model=tiny_llama, data=rows, output_dir=tmp_path, max_steps=1, chat_template="chatml")
    for text in (*said, " ".join(notices), (tmp_path / "report.html").read_text()):
        assert all(key in text for key in ODD_KEYS)
    assert said[0] == said[1] and "line 2" in said[0] and prepared([QA], tokenizer)[1] == ""


@pytest.mark.parametrize("mark", [{"loss": False}, {"loss_mask": 0}, {"loss_weight": 0.0}, {"train": False}])
def test_a_marked_answer_is_context_only(tokenizer, mark):
    data, _ = prepared([{"messages": [user("a"), assistant("red", **mark), user("b"), assistant("blue")]}], tokenizer)
    assert trained(data, tokenizer) == ["blue<|im_end|>"]


def test_words_and_calls_in_a_row_are_one_turn(tokenizer):
    call = {"role": "tool_call", "content": json.dumps(CALL)}
    rows = [
        [user("a"), assistant("I will look."), call, call],
        [user("a"), assistant("I will look.", tool_calls=[CALL] * 2)],
    ]
    apart, together = trained(prepared(rows, tokenizer, chat_template="chatml")[0], tokenizer)
    assert apart == together and apart.count("<tool_call>") == 2


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma"])
def test_a_rendered_chat_is_one_example_with_one_end_token(name):
    tokenizer = stock_tokenizer(name)
    text = tokenizer.apply_chat_template([user("red"), assistant("blue")], tokenize=False)
    data, _ = prepared([{"text": text}, {"text": text + "<eos>"}], tokenizer)
    assert data.objective == "sft"
    assert [tokenizer.decode(data.train[at].paths[0].tokens) for at in (0, 1)] == [text.rstrip()] * 2


def test_text_trains_under_sft_and_beside_chats(tokenizer, saved):
    text, whole = {"text": "cat dog"}, tokenizer.encode("cat dog<|im_end|>")
    data, _ = prepared([text, text], tokenizer, objective="sft")
    assert [data.train[at].paths[0].tokens.tolist() for at in (0, 1)] == [whole] * 2
    for rows in ([text, QA], [QA, text], [QA | {"text": None}, text | dict.fromkeys(QA)]):
        data, _ = prepared(rows, tokenizer)
        assert sorted(trained(data, tokenizer)) == sorted(["blue<|im_end|>", tokenizer.decode(whole[1:])])
    data, _ = prepared([saved("a.txt", "cat dog " * 99), saved("b.jsonl", json.dumps(QA))], tokenizer, max_length=32)
    assert data.objective == "sft" and not data.summary.truncated and len(data.train) > 6


def test_a_label_is_a_stated_guess(tokenizer):
    rows = [{"instruction": "Good?", "output": "no", "label": 0}]
    assert "kto. If it does not, hide it with --columns label=" in prepared(rows, tokenizer)[1]
    assert "hide it" not in prepared(rows, tokenizer, objective="kto")[1]


def test_messages_written_as_text_are_parsed_or_named(tokenizer, saved):
    chat = [user("red"), assistant("blue")]
    assert "brackets" in prepared([{"text": json.dumps(chat)}], tokenizer)[1]
    assert "brackets" in prepared([QA | {"prompt": repr(chat[:1])}], tokenizer)[1]
    assert "looks like rows" in prepared(saved("chat.txt", json.dumps(QA)), tokenizer)[1]
    assert trained(prepared(saved("chat.jsonl.txt", json.dumps(QA)), tokenizer)[0], tokenizer) == ["blue<|im_end|>"]


@pytest.mark.parametrize("spell", [json.dumps, repr])
@pytest.mark.parametrize("value", [assistant("blue"), {"messages": [user("red")]}, [{"type": "text", "text": "red"}]])
def test_a_message_or_parts_written_as_text_are_named(tokenizer, spell, value):
    for row in (QA | {"completion": spell(value)}, {"messages": [user("red"), assistant(spell(value))]}):
        assert "brackets" in prepared([row], tokenizer)[1]
    assert "brackets" not in prepared([QA | {"completion": spell({"type": "object", "role": "cook"})}], tokenizer)[1]


@pytest.mark.parametrize("rows", ["house,maison\ntext,texte\ncat,chat", 'a,"b\nquestion,answer\nc"\nd,e\ninput,output'])
def test_a_row_is_never_taken_for_the_header(tokenizer, saved, rows):
    path = saved("a.csv", f"english,french\n{rows}\n")
    with pytest.raises(InputError, match="no shape fits its columns: english, french"):
        prepared(path, tokenizer)
    assert len(prepared(path, tokenizer, columns={"prompt": "english", "completion": "french"})[0].train) == 3


def test_skipped_lines_are_named(tokenizer, saved):
    path = saved("a.csv", "My export\n\n,prompt,completion\n7,a,b\n,prompt,completion\n")
    for _ in range(2):
        notices = prepared(path, tokenizer)[1]
        assert all(words in notices for words in ("line 1: 'My export'", "line 5: it repeats", "`column 1`"))


@pytest.mark.parametrize(
    "title", ["My export,,", "My export,", "Sales data,2024", "Notes,Text", "Export,May\nSaved,2024-05-03"]
)
def test_a_title_directly_above_the_header_is_named(tokenizer, saved, title):
    data, notices = prepared(saved("a.csv", f"{title}\nprompt,completion\nred,blue\ncat,dog\n"), tokenizer)
    assert trained(data, tokenizer) == ["blue<|im_end|>", "dog<|im_end|>"]
    assert f"line 1: {title.splitlines()[0].strip(',')!r} is taken for a title" in notices


@pytest.mark.parametrize("table", ["Export\ntext\nred cat\n", "Sales data,2024\nid,text\n1,red cat\n"])
def test_a_title_above_a_column_of_text(tokenizer, saved, table):
    data, notices = prepared(saved("a.csv", table), tokenizer)
    assert data.summary.kept == 1 and "is taken for a title" in notices


@pytest.mark.parametrize("above", ["english,french", "Source text,Target text\nthe house,la maison"])
def test_a_header_is_no_title_for_the_names_below_it(tokenizer, saved, above):
    with pytest.raises(InputError, match="no shape fits"):
        prepared(saved("a.csv", f"{above}\nquestion,answer\ncat,chat\n"), tokenizer)


def test_inch_marks_merge_no_rows(tokenizer, saved):
    path = saved("a.tsv", 'prompt\tcompletion\na\tb\nc\t"5 inch\nd\te\nf\t6"\ng\th\n')
    data, notices = prepared(path, tokenizer)
    assert len(data.train) == 5 and "line 3" in notices


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_with_no_header_is_read_by_number(tokenizer, saved, delimiter):
    path = saved("a.csv", "house,maison\ntext,texte\n".replace(",", delimiter))
    with pytest.raises(InputError, match="prompt=1,completion=2"):
        prepared(saved("b.csv", "a,b\nc,d\n"), tokenizer)
    data, _ = prepared(path, tokenizer, columns={"prompt": "1", "completion": "2"})
    assert trained(data, tokenizer) == ["maison<|im_end|>", "texte<|im_end|>"]


def test_each_file_of_a_folder_is_read_or_named(tokenizer, saved, tmp_path):
    others = ["notice.jsonl", "license/a.jsonl", "_extra.jsonl", "requirements.txt", "notes.txt", "a.xz", ".b.jsonl"]
    for name in [*others, "corpus.jsonl"]:
        saved(name, json.dumps(QA))
    data, notices = prepared(tmp_path, tokenizer)
    assert len(data.train) == 1 and all(name in notices for name in others)


def test_a_glob_names_the_test_split_that_it_trains(tokenizer, tmp_path):
    for name in ("train", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", [QA])
    assert "and so is test.jsonl." in prepared(tmp_path / "*.jsonl", tokenizer)[1]


@pytest.mark.parametrize("layout", ["[%s]", "[\n%s\n]"])
def test_rows_on_one_line_have_numbers(tokenizer, saved, layout):
    path = saved("a.json", layout % ", ".join([json.dumps(QA)] * 2))
    assert f"row 2 repeats {path} row 1" in inspect_data(encoder_for(path, tokenizer)).problems()[0]


def exchanges(count):
    return [{"messages": [said for at in range(count) for said in (user(f"red {at}"), assistant(f"{at} blue"))]}]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "glm4moe", "mistral_v3"])
@pytest.mark.parametrize("max_length", [300, 10**5])
def test_a_long_chat_has_the_tokens_of_one_rendered_answer_by_answer(name, max_length, monkeypatch):
    tokenizer, found = stock_tokenizer(name), []
    for long in (2, 10**5):
        monkeypatch.setattr(long_chats, "LONG", long)
        encoder = encoder_for([QA], tokenizer, max_length=max_length)
        found.append((answers(GivenRows(encoder).trees(exchanges(20)).trees[0]), encoder.trained_stop_token_ids))
    assert found[0] == found[1]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "deepseek_r1_distill"])
@pytest.mark.parametrize("max_length", [1500, 10**5])
def test_a_long_chat_that_forks_has_the_tokens_of_one_rendered_answer_by_answer(name, max_length, monkeypatch):
    tokenizer, found = stock_tokenizer(name), []
    chat = [{"role": "system", "content": "be quick"}]
    for at in range(12):
        call = assistant("", tool_calls=[{"name": "f", "arguments": {"at": at}}], reasoning_content=f"dog {at}")
        calling = [call, {"role": "tool", "content": "cat"}] if at % 3 == 1 and name in ("qwen3", "glm4moe") else []
        chat += [user(f"red {at}"), *calling, assistant(f"{at} blue", reasoning_content=f"hill {at}")]
    for long in (2, 10**5):
        monkeypatch.setattr(long_chats, "LONG", long)
        found.append(
            answers(GivenRows(encoder_for([QA], tokenizer, max_length=max_length)).trees([{"messages": chat}]).trees[0])
        )
    assert found[0] == found[1] and len(found[0]) > 1


def test_a_long_chat_that_forks_takes_linear_work_of_the_template(monkeypatch):
    sizes, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *a, **k: sizes.append(len(a[1])) or render(*a, **k))
    tree = prepared(exchanges(200), stock_tokenizer("qwen3"), max_length=10**6)[0].train[0]
    assert len(tree.paths) == 200 and sum(sizes) < 50 * 200


def test_a_long_chat_takes_linear_work_or_meets_a_stated_limit(tokenizer, monkeypatch):
    sizes, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *a, **k: sizes.append(len(a[1])) or render(*a, **k))
    tree = prepared(exchanges(2000), tokenizer, max_length=10**6)[0].train[0]
    assert tokenizer.decode(tree.paths[0].tokens[tree.paths[0].trained]).count("blue<|im_end|>") == 2000
    assert sum(sizes) < 20 * 4000
    monkeypatch.setattr(long_chats, "MOST_REWRITTEN", 40)
    with pytest.raises(InputError, match="the limit where a template rewrites"):
        prepared(exchanges(50), stock_tokenizer("qwen3"), max_length=10**6)


@pytest.mark.parametrize("unit", ["redblue", "a", "你好世界。", "catdog0123,"])
def test_text_with_no_space_is_tokenized_in_bounded_pieces(tokenizer, unit):
    text, sizes = "x" + unit * (20_000 // len(unit)), []

    def encode(texts):
        sizes.extend(map(len, texts))
        return tokenizer(texts)["input_ids"]

    assert encode_in_pieces(encode, [text], size=1001)[0].tolist() == tokenizer.encode(text) and max(sizes) < 2000


@pytest.mark.parametrize("mark", [{"train": False}, {"loss_weight": 0}])
def test_a_mark_on_a_part_is_kept_or_refused(mark):
    context, answer = {"type": "text", "text": "red"} | mark, {"type": "text", "text": "cat"}
    chat, tokenizer = [user([context]), assistant([context, context]), user("q"), assistant([answer])], make_tokenizer()
    assert trained_texts(tree_of({"messages": chat}, tokenizer), tokenizer) == ["cat<|im_end|>"]
    spans = [{"begin_offset": 0, "end_offset": 1, "train": False}]
    call = {"type": "tool_use", "name": "f", "input": {}} | mark
    mixed = [assistant([context, answer]), assistant([answer, call]), assistant([context], tool_calls=[CALL])]
    for partly in (*mixed, assistant("redcat", train_detail=spans)):
        with pytest.raises(InputError, match="only some of its content is marked"):
            tree_of({"messages": [user("q"), partly]}, tokenizer)


def test_a_text_model_trains_rows_whose_image_no_message_refers_to():
    row = QA | {"image": "https://example.com/a.jpg"}
    found, said = prepared([row], make_tokenizer())
    assert found.fingerprint == prepared([QA], make_tokenizer())[0].fingerprint and "`image`" in said
    with pytest.raises(InputError, match="image"):
        prepared([row | {"prompt": "<image> red"}], make_tokenizer())
