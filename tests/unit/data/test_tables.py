"""Parquet, Arrow and Excel files as ordinary programs write them give the rows that their authors see."""

import datetime
import decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from tests.helpers.datakit import contents, prepared
from truetune.errors import InputError

HEADER = ["prompt", "completion"]


def answering(*completions):
    return [{"prompt": "q", "completion": completion} for completion in completions]


@pytest.fixture
def reads_as(tokenizer):
    def check(data, rows, **settings):
        found, notices = prepared(data, tokenizer, shuffle=False, **settings)
        assert contents(found.train) == contents(prepared(rows, tokenizer, shuffle=False)[0].train)
        return notices

    return check


def write_parquet(folder, **columns):
    count = len(columns["completion"])
    parquet.write_table(pa.table({"prompt": ["q"] * count} | columns), folder / "a.parquet")
    return folder / "a.parquet"


def write_workbook(path, rows, change=lambda book: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book)
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("stored", "written"),
    [
        (np.array([0.1, 3.3], "float32"), ["0.1", "3.3"]),
        (np.array([0.1, 3.3], "float16"), ["0.1", "3.3"]),
        ([decimal.Decimal("0.00000001")], ["0.00000001"]),
    ],
)
def test_a_number_gains_no_digits(tmp_path, reads_as, stored, written):
    reads_as(write_parquet(tmp_path, completion=stored), answering(*written))
    if isinstance(stored, np.ndarray):
        reads_as(pd.DataFrame({"prompt": "q", "completion": stored}), answering(*written))


def test_a_frames_named_index_is_a_column(reads_as):
    reads_as(pd.DataFrame(answering("a")).set_index("prompt"), answering("a"))


def test_a_cell_that_cannot_be_read_costs_only_its_row(tmp_path, reads_as):
    texts = pa.array([b"a", b"\xff", b"c"]).view(pa.string())
    file = write_parquet(tmp_path, completion=texts, until=pa.array([0, 0, 2**30], pa.date32()))
    assert "row 2: `completion` cannot be read" in reads_as(file, answering("a"), bad_rows="skip")


@pytest.mark.parametrize("pattern", ["", "/*/*.parquet"])
def test_a_partitions_column_is_read_from_its_folder(tmp_path, reads_as, pattern):
    folder = tmp_path / "completion=outside"
    rows = [answering("a")[0] | {"system": "be/brief"}, answering("a")[0] | {"system": "talk"}]
    pd.DataFrame(rows).to_parquet(folder, partition_cols=["system"])
    reads_as(f"{folder}{pattern}", rows)
    (folder / "system=talk").rename(folder / "system=walk")  # the cache must notice
    reads_as(f"{folder}{pattern}", [rows[0], rows[1] | {"system": "walk"}])


def test_what_would_be_lost_or_changed_is_refused(tmp_path, tokenizer):
    table = pa.table({"prompt": ["aaaa"], "completion": ["b"]})
    parquet.write_table(table.append_column("completion", [["c"]]), tmp_path / "twice.parquet")
    parquet.write_table(table, damaged := tmp_path / "damaged.parquet", compression="none", write_page_checksum=True)
    damaged.write_bytes(damaged.read_bytes().replace(b"aaaa", b"aaXa", 1))
    feather.write_feather(table, joined := tmp_path / "joined.feather")
    joined.write_bytes(joined.read_bytes() * 2)
    for name, cause in [("twice.parquet", "two columns"), (damaged.name, "damaged or"), (joined.name, "joined into")]:
        with pytest.raises(InputError, match=cause):
            prepared(tmp_path / name, tokenizer)


def test_a_delta_tables_deleted_rows_are_never_trained(tmp_path, reads_as):
    write_parquet(tmp_path, completion=["a"])
    (log := tmp_path / "_delta_log").mkdir()
    (log / "0.json").write_text('{"add":{"path":"a.parquet"}}')
    reads_as(tmp_path, answering("a"))
    (log / "1.json").write_text('{"remove":{"path":"a.parquet"}}')
    with pytest.raises(InputError, match="Delta table"):
        reads_as(tmp_path, answering("a"))


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path, reads_as):
    cells = [["Export"], ["system", *HEADER], ["s", "q", "a"], [None, "q", "b"], [], [None, "q", "c"]]

    def merge(book):
        book.active.merge_cells("A1:C1")
        book.active.merge_cells("A3:A5")

    rows = [row | {"system": "s"} for row in answering("a", "b")] + answering("c")
    reads_as(write_workbook(tmp_path / "a.xlsx", cells, merge), rows)


@pytest.mark.parametrize("first", [[], [["About this workbook"], ["It has rows."]]])
def test_the_sheet_with_the_table_is_read(tmp_path, reads_as, first):
    def add_table(book):
        sheet = book.create_sheet("Rows")
        sheet.append(HEADER)
        sheet.append(["q", "a"])

    assert "only the sheet 'Rows'" in reads_as(write_workbook(tmp_path / "a.xlsm", first, add_table), answering("a"))


def test_what_lies_beside_a_sheets_table_is_named(tmp_path, reads_as):
    cells = [[*HEADER, "score"], ["q", "a", "#N/A"], ["q", "b", "=1+1", None, "check this"], ["q", "#REF!"]]

    def hide(book):
        book.active.row_dimensions[3].hidden = True

    notices = reads_as(write_workbook(tmp_path / "a.xlsx", cells, hide), answering("a", "b"), bad_rows="skip")
    for words in ("row 3: it is hidden", "row 3: a cell past the last", "B4 holds the error #REF!", "`score`"):
        assert words in notices


def test_a_sheets_numbers_and_times_are_as_excel_shows_them(tmp_path, reads_as):
    values = [0.7999999999999999, 0.00001, datetime.time(12, 30), datetime.timedelta(hours=30, seconds=5), 7, 3.3, 0.15]
    formats = ["General", "General", "h:mm", "[h]:mm:ss", "000", "0.00", "0%"]

    def set_formats(book):
        for cell, number_format in zip(book.active["B"][1:], formats, strict=True):
            cell.number_format = number_format

    file = write_workbook(tmp_path / "a.xlsx", [HEADER, *(["q", value] for value in values)], set_formats)
    assert not reads_as(file, answering("0.8", "0.00001", "12:30", "30:00:05", "007", "3.30", "15%"))
