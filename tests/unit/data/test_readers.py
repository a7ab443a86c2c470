"""Files as people save them give the rows of the clean file, or a message that says what is wrong and where."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers.notices import said_notices
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.schemas.rows import BadRow
from truetune.data.sources.formats import csv_files, json_files
from truetune.data.sources.formats.readers import DataFile, read_file
from truetune.errors import InputError

ROWS = [
    {"prompt": "Add 2, 3; or 4", "completion": "007"},
    {"prompt": 'Say "café"', "completion": "one\ntwo\u2028three"},
    {"prompt": "null", "completion": "3.30"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=1, ensure_ascii=False)


def table(rows=ROWS, delimiter=",", **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["prompt", "completion"], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def entries(name, content=None):
        if content is not None:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_file(DataFile(folder / name, name), ShapeFinder().knows))

    entries.folder = folder
    return entries


def meanings(rows):
    return [ShapeFinder().read(row)[0] for row in rows]


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: f"\n\n{text}\n  \n\n",
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "upper case": lambda text: text.replace("prompt", "PROMPT").replace("completion", "Completion "),
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode("utf-16")),
    "zstd": lambda text: zstd(text[:20].encode()) + zstd(text[20:].encode()),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    ("name", "text"),
    {"a.jsonl": JSONL, "a.json": ARRAY, "a.csv": table(), "a.tsv": table(delimiter="\t")}.items(),
    ids=lambda value: value[:7],
)
def test_a_file_saved_another_way_gives_the_same_rows(read, name, text, saved):
    assert meanings(row for _, row in read(name, SAVED[saved](text))) == meanings(ROWS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", table(delimiter=";")),
        ("a.csv", table(delimiter="\t")),
        ("a.csv", "sep=;\n" + table(delimiter=";")),
        ("a.csv", "Exported, with care, on Monday\n,\n" + table()),
        ("a.csv", "Prompt,\n" + table()),
        ("a.csv", table(quoting=csv.QUOTE_ALL).replace('","', '", "')),
        ("a.csv", table(ROWS[:1]) + ",\n\ufeff" + table(ROWS[1:])),
        (
            "a.csv",
            ",prompt,completion\n" + "".join(f"{at}," + table([row]).partition("\n")[2] for at, row in enumerate(ROWS)),
        ),
        ("a.json", JSONL),
        ("a.jsonl", ARRAY),
        ("a.json", json.dumps({"data": ROWS}, indent=1)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.jsonl", JSONL.replace("}\n{", "},\n\ufeff{")),
        ("a.jsonl", JSONL.replace('"3.30"', "3.30")),
        ("rows", JSONL),
        ("a.JSONL.gz", JSONL),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_laid_out_another_way_gives_the_same_rows(read, name, text):
    assert meanings(row for _, row in read(name, text)) == meanings(ROWS)


def test_parquet_and_arrow_give_the_same_rows(read):
    rows = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(rows, read.folder / "a.parquet", row_group_size=2)
    pyarrow.feather.write_feather(rows, read.folder / "a.arrow")
    with pyarrow.ipc.new_stream(read.folder / "stream.arrow", rows.schema) as writer:
        writer.write_table(rows)
    for name in ("a.parquet", "a.arrow", "stream.arrow"):
        assert read(name) == list(enumerate(ROWS, 1))


def test_a_cell_can_hold_a_chat_as_json_but_not_as_python_prints_it(read):
    chat = [{"role": "user", "content": "a"}]
    rows = [{"prompt": spell(chat), "completion": '[{"role": "admin"}]'} for spell in (json.dumps, repr)]
    (_, first), (_, second) = read("a.csv", table(rows))
    assert first == rows[0] | {"prompt": chat} and "double quotes" in str(second)


def test_a_text_file_is_one_document(read):
    assert read("a.txt", "one\r\n\r\ntwo\r\n".encode("utf-16")) == [(1, {"text": "one\n\ntwo\n"})]


def test_a_tsv_with_no_quoting_keeps_its_quotes_and_says_so(read):
    with said_notices() as notices:
        rows = read("a.tsv", 'prompt\tcompletion\n"Hi," he said\t"open\nb\tc\n')
    assert [row["completion"] for _, row in rows] == ['"open', "c"] and "line 2" in notices[0]


GOOD = '{"prompt": "a", "completion": "b"}'


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.jsonl", f'{GOOD}\n\n{{"prompt": "a\n{GOOD}\n', 3, "not valid JSON"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "a",}}\n{GOOD}\n', 2, "comma"),
        ("a.jsonl", f"{GOOD}\n{{'prompt': 'a'}}\n{GOOD}\n", 2, "double quotes"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "a", "prompt": "b"}}\n{GOOD}\n', 2, "twice"),
        ("a.json", f'[\n{GOOD},\n{{"prompt": "a", "prompt": "b"}},\n{GOOD}]', 3, "twice"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "café"}}\n{GOOD}'.encode("cp1252"), 2, "0xe9 is not UTF-8"),
        ("a.csv", "prompt,completion\na,b\ncafé,b\na,b".encode("cp1252"), 3, "0xe9 is not UTF-8"),
        ("a.jsonl", f'{GOOD}\n{{"a": {"[" * 99}{"]" * 99}}}\n{GOOD}', 2, "nested"),
        ("a.jsonl", f'{GOOD}\n{{"a": {"[" * 10**5}\n{GOOD}', 2, "nested"),
        ("a.jsonl", f'{GOOD}\n{{"a": {"9" * 10**5}}}\n{GOOD}', 2, "digits"),
        ("a.csv", 'prompt,completion\n"a\na",b\na,b,c\na,b', 4, "more cells"),
        ("a.csv", "prompt,completion\na,b\na\na,b", 3, "only 1"),
        ("a.csv", 'prompt,completion\na,b\n"a"a,b\na,b', 3, "quoted cell"),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_a_malformed_row_is_named_and_its_neighbours_are_read(read, name, content, line, cause):
    first, (number, fault), last = read(name, content)
    assert isinstance(fault, BadRow) and number == line and cause in str(fault)
    assert first[1]["completion"] == last[1]["completion"] == "b"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", f"[\n{GOOD},\n{GOOD}", "line 3: the file ends before"),
        ("a.json", f"[\n{GOOD}\n{GOOD}]", "line 3: .* comma"),
        ("a.json", f'[\n{GOOD},\n{{"a":\n oops}}]', "line 4: it is not valid JSON"),
        ("a.json", "[" * 10**5, "nested"),
        ("a.csv", 'prompt,completion\n"a,b\na,b\n', "line 2: a quoted cell"),
        ("a.csv", "prompt,completion,prompt\n", "two columns"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "cut short"),
        ("a.jsonl.zst", zstd(JSONL.encode())[:-20], "cut short"),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())[:-20], "cut short"),
        ("a.jsonl.bz2", bz2.compress(JSONL.encode())[:-20], "cut short"),
        ("a.jsonl.gz", b"\x1f\x8b\x08" + bytes(7) + b"\xff" * 40, "damaged"),
        ("a.jsonl.zst", zstd(JSONL.encode())[:4] + b"\xff" * 40, "damaged"),
        ("a.json", f'[{GOOD}, {GOOD}, {{"a": oops}}]', "row 3: it is not valid JSON"),
        ("a.parquet", b"PAR1 and no more", "cannot be read"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04", "damaged"),
        ("a.zip", b"PK\x03\x04", "Unpack"),
        ("a.docx", "words", "format"),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_a_damaged_file_is_refused(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}|{message}.*{name}"):
        read(name, content)


@pytest.mark.parametrize("wrapped", ["%s\n", '{"data": %s}'])
def test_a_bad_row_in_a_one_line_array_is_named_by_its_number(read, wrapped):
    entries = read("line.json", wrapped % f'[{GOOD}, {GOOD}, {{"a": 1, "a": 2}}, {GOOD}]')
    file = DataFile(read.folder / "line.json", "line.json")
    assert [file.place(number) for number, row in entries if isinstance(row, BadRow)] == ["line.json row 3"]
    assert [number for number, _ in entries] == [1, 2, 3, 4]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_any_utf_8_is_read_as_utf_8(read, text):
    assert read("a.txt", f"a{text}") == [(1, {"text": f"a{text}"})]


@pytest.mark.parametrize(("text", "encoding"), [("café", "cp1252"), ("привет", "cp1251"), ("你好世界", "gbk")])
def test_another_encoding_is_refused_and_not_guessed(read, text, encoding):
    for padding in ("", " "):
        ((line, fault),) = read("a.txt", f"a\n{text * 30}{padding}".encode(encoding))
        assert line == 2 and "is not UTF-8" in str(fault)


def test_a_nul_does_not_turn_utf_8_into_utf_16(read):
    assert read("a.csv", "text\nab\0\ncd\n") == [(2, {"text": "ab\0"}), (3, {"text": "cd"})]
    for content in ("A café opened.\n\nIt was good.\0\nThe end.\n", "\u3000one\ntwo\n".encode("utf-16-le")):
        assert "NUL" in str(read("a.txt", content)[0][1])


def test_a_row_past_the_size_limit_is_refused(read, monkeypatch):
    for module in (json_files, csv_files):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(json_files, "_BLOCK", 100)
    huge = json.dumps({"prompt": "a" * 5000})
    (_, fault), (line, _) = read("a.jsonl", f"{huge}\n{GOOD}")
    assert "limit" in str(fault) and line == 2
    for name, content in (("a.json", f"[{huge}]"), ("a.csv", "text\n" + "a" * 5000)):
        with pytest.raises(InputError, match="limit"):
            read(name, content)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(st.fixed_dictionaries({"text": VALUES}), max_size=4), st.integers(8, 40), st.sampled_from([None, 1]))
def test_any_json_rows_come_back_whatever_the_block_size(read, rows, block, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_BLOCK", block)
        assert [row for _, row in read("a.json", json.dumps(rows, indent=indent, ensure_ascii=False))] == rows
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert read("a.jsonl", lines) == list(enumerate(rows, 1))


CELLS = st.text(' a,;|"\t\né0', max_size=8)


@given(
    st.lists(st.fixed_dictionaries({"prompt": CELLS.filter(str.strip), "completion": CELLS}), max_size=4),
    st.sampled_from(",;\t|"),
)
def test_any_table_comes_back_as_written(read, rows, delimiter):
    assert [row for _, row in read("a.csv", table(rows, delimiter))] == rows


@given(
    st.sampled_from([("a.json", ARRAY), ("a.jsonl", JSONL), ("a.csv", table())]),
    st.integers(0, 90),
    st.binary(max_size=4),
)
def test_any_damage_gives_rows_or_a_message(read, file, at, junk):
    name, data = file[0], file[1].encode()
    try:
        entries = read(name, data[:at] + junk + data[at + 2 :])
    except InputError as error:
        assert name in str(error)
    else:
        assert entries and [line for line, _ in entries] == sorted(line for line, _ in entries)
