"""Files from which rows, names or nulls could be lost in silence."""

import bz2
import gzip
import json
import lzma
import random
import struct
from functools import partial

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers.datakit import encoder_for, prepared, trained_texts, user
from truetune.data.given_rows import GivenRows
from truetune.data.prompt_rows import given_prompts, read_prompts
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.sources.formats.readers import DataFile, read_file
from truetune.errors import InputError
from truetune.notices import recorded_notices

COMPRESSORS = {
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "gz": gzip.compress,
    "zst": partial(pa.compress, codec="zstd", asbytes=True),
}
NAMES = ["billing", "bug", "other"]


def lines(first, stop):
    noise = random.Random(first)  # so that a stream is longer than one read of the file
    rows = ({"text": noise.randbytes(400).hex(), "n": number} for number in range(first, stop))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def rows_in(file, content=None):
    if content is not None:
        file.write_bytes(content)
    return [row for _, row in read_file(DataFile(file, file.name), ShapeFinder().knows)]


def trained(data, tokenizer, **settings):
    examples = prepared(data, tokenizer, **settings)[0].train
    return [trained_texts(examples[at], tokenizer)[0].removesuffix("<|im_end|>") for at in range(len(examples))]


@pytest.mark.parametrize(
    ("ending", "padding"),
    [*((ending, 0) for ending in COMPRESSORS), ("xz", 4), ("xz", 200_000), ("bz2", 4), ("gz", 4)],
)
def test_every_stream_of_a_file_is_read(tmp_path, ending, padding):
    parts = [COMPRESSORS[ending](part) for part in (lines(0, 200), b"", lines(200, 203))]
    rows = rows_in(tmp_path / f"a.jsonl.{ending}", b"".join(part + bytes(padding) for part in parts))
    assert [row["n"] for row in rows] == list(range(203))


@pytest.mark.parametrize("ending", COMPRESSORS)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda stream: b"?" + stream[1:],
        lambda stream: stream[:20] + bytes(9) + stream[29:],
        lambda stream: stream[:-9],
        lambda stream: stream[:3],
        lambda stream: lines(5, 6),
        lambda stream: bytes(8) + b"rest",
    ],
)
def test_bytes_that_are_not_decoded_are_an_error(tmp_path, ending, spoil):
    compress = COMPRESSORS[ending]
    with pytest.raises(InputError, match=f"a.jsonl.{ending} cannot be read"):
        rows_in(tmp_path / f"a.jsonl.{ending}", compress(lines(0, 2)) + spoil(compress(lines(2, 4))))


def test_a_zstd_file_may_begin_with_a_frame_that_is_skipped(tmp_path):
    content = struct.pack("<III", 0x184D2A50, 4, 0) + COMPRESSORS["zst"](lines(0, 2))
    assert len(rows_in(tmp_path / "a.jsonl.zst", content)) == 2


@pytest.mark.parametrize(("first", "second"), [("aa", "bb"), ("a", "bbbbb"), ("aaaa", "bb")])
def test_parquet_files_that_were_joined_are_refused(tmp_path, first, second):
    for text in (first, second):
        pq.write_table(pa.table({"text": [text]}), tmp_path / text, write_page_index=True)
        assert rows_in(tmp_path / text) == [{"text": text}]
    with pytest.raises(InputError, match="several Parquet files"):
        rows_in(tmp_path / "a.parquet", (tmp_path / first).read_bytes() + (tmp_path / second).read_bytes())


def test_arrow_streams_that_were_joined_are_all_read(tmp_path):
    with (tmp_path / "a.arrow").open("wb") as file:
        for table in (pa.table({"text": ["a"]}), pa.table({"text": ["b"]})):
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
    assert rows_in(tmp_path / "a.arrow") == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize("second", ["completion,prompt\nb,q", "Completion, Prompt\nb,q", "id,completion,prompt\n7,b,q"])
def test_each_part_of_a_table_is_read_by_its_own_header(tmp_path, tokenizer, second):
    (file := tmp_path / "a.csv").write_text(f"prompt,completion\nq,a\n{second}\nprompt,completion\nq,c\n")
    assert trained(file, tokenizer) == ["a", "b", "c"]


def test_the_header_of_another_kind_of_table_is_an_error(tmp_path, tokenizer):
    (file := tmp_path / "a.csv").write_text("prompt,completion\nq,a\nanswer,question\nb,q\n")
    with pytest.raises(InputError, match="line 3: it looks like the header of another table"):
        prepared(file, tokenizer)


@pytest.fixture
def tickets():
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=NAMES)})
    return datasets.Dataset.from_dict({"text": ["red", "blue"], "label": [2, 0]}, features)


@pytest.mark.parametrize("form", ["memory", "iterable", "parquet", "saved"])
def test_a_class_is_trained_by_its_name(tickets, tmp_path, tokenizer, form):
    tickets.to_parquet(tmp_path / "a.parquet")
    tickets.save_to_disk(tmp_path / "saved")
    forms = {"memory": tickets, "iterable": tickets.to_iterable_dataset(), "parquet": tmp_path / "a.parquet"}
    data = forms.get(form, tmp_path / "saved")
    assert trained(data, tokenizer, columns={"prompt": "text", "completion": "label"}) == ["other", "billing"]


def test_a_class_has_its_name_in_a_call_and_a_prompt_and_its_number_for_a_reward(tickets, tokenizer):
    encoder = encoder_for(tickets, tokenizer, columns={"prompt": "text", "completion": "label"})
    assert trained_texts(GivenRows(encoder).trees(tickets).trees[0], tokenizer) == ["other<|im_end|>"]
    row = read_prompts(encoder, encoder.config.data)[0]
    assert (row.reference, json.dumps(row.columns)) == ("other", '{"text": "red", "label": 2}')
    assert (
        given_prompts(encoder_for(tickets, tokenizer, prompt_format="{label}: {text}"), tickets)[0].prompt
        == "other: red"
    )


def test_a_class_inside_a_message_is_its_name(tmp_path, tokenizer):
    message = {"role": datasets.ClassLabel(names=["assistant", "user"]), "content": datasets.ClassLabel(names=NAMES)}
    rows = {"messages": [[{"role": 1, "content": 0}, {"role": 0, "content": 1}]]}
    chats = datasets.Dataset.from_dict(rows, datasets.Features({"messages": [message]}))
    chats.to_parquet(tmp_path / "a.parquet")
    assert trained(chats, tokenizer) == trained(tmp_path / "a.parquet", tokenizer) == ["bug"]


@pytest.mark.parametrize(("names", "desirable"), [(["bad", "good"], True), (["true", "false"], False)])
def test_a_class_can_say_whether_an_answer_is_desirable(tokenizer, names, desirable):
    rows = datasets.Dataset.from_list([{"prompt": "red", "completion": "cat", "label": 1}])
    assert (
        prepared(rows.cast_column("label", datasets.ClassLabel(names=names)), tokenizer)[0].train[0].desirable
        is desirable
    )


def calling(name, arguments, properties=None, required=()):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    row = {"messages": [user("red"), {"role": "assistant", "tool_calls": calls}], "tools": None}
    if properties:
        schema = {"properties": {key: {"type": "string"} for key in properties}, "required": list(required)}
        row["tools"] = [{"type": "function", "function": {"name": name, "parameters": schema}}]
    return row


NULL = {"region": None, "id": "0"}
FILLED = {"region": "eu", "id": "1"}


@pytest.mark.parametrize(
    ("rows", "first", "said"),
    [
        ([calling("f", NULL)], NULL, "`region` of f is kept"),
        ([calling("f", {"inner": NULL})], {"inner": NULL}, "`region` of f is kept"),
        ([calling("f", NULL, NULL, NULL), calling("f", FILLED, NULL, NULL)], NULL, None),
        ([calling("f", NULL, NULL), calling("f", FILLED, NULL)], {"id": "0"}, "`region` of f is left out"),
        ([calling("f", NULL), calling("f", FILLED)], {"id": "0"}, "`region` of f is left out"),
        ([calling("g", {"to": "a"}, ["to"]), calling("f", FILLED, NULL)], {"to": "a"}, None),
        ([calling("g", {"to": "a"}), calling("f", NULL)], {"to": "a"}, "`region` of g is left out"),
    ],
)
def test_a_null_argument_is_kept_where_it_can_be_told_or_else_named(tmp_path, rows, first, said):
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    with recorded_notices() as notices:
        arguments = rows_in(tmp_path / "a.parquet")[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]
    assert json.dumps(arguments) == json.dumps(first)
    assert said in str(notices) if said else not notices
