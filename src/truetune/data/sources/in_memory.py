"""Rows that are in memory, as a file would give them, and such a file for `run.yaml` and other processes to name."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice, tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truetune import passed
from truetune.config.sources import Source
from truetune.data.schemas import strict_json
from truetune.data.schemas.images import portable
from truetune.data.schemas.rows import BadRow, ClassIndex
from truetune.data.sources.formats.class_labels import labelled_columns, with_class_names
from truetune.data.sources.splits import pick_split
from truetune.errors import InputError, first_line
from truetune.files import PARTIAL_PREFIX, cache_dir
from truetune.notices import notice

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset
    from pandas import DataFrame

ITERABLE = "<iterable>"  # in place of a path, for rows that are streamed from Python
_BATCH_ROWS = 1000


class StreamedRows:
    """An iterable's rows as a file would give them. The first ones are read twice, since they settle the shape."""

    def __init__(self, rows: Iterable[object]) -> None:
        self._rows = rows
        self._readings = 0
        self._first, self._second = tee(_json_lines(rows))

    def __iter__(self) -> Iterator[Any]:
        self._readings += 1
        if self._readings == 1:
            return map(_parse, self._first)
        if self._readings == 2:
            del self._first  # or every row would be kept for it
            return map(_parse, self._second)
        if isinstance(self._rows, Iterator):  # it cannot start again
            return iter(())
        return read_rows(self._rows)


def read_rows(rows: Iterable[object], columns: Mapping[str, str] | None = None) -> Iterator[Any]:
    """Yield each row of a list, a `Dataset` or a `DataFrame` as the reader of a file would, or its `BadRow`."""
    return map(_parse, _json_lines(rows, columns))


def check_is_list(given: object, what: str) -> None:
    """Refuse one row or string in place of a list, whose keys or letters would be read as rows."""
    if isinstance(given, str | bytes | Mapping):
        raise InputError(f"Expected a list of {what}; got {given!r:.80}.")


def with_file(source: Source, evaluation: bool) -> Source:
    """Write a source's rows to a file that is named by their contents, unless they are a stream."""
    rows = source.rows
    if rows is None:
        return source
    if isinstance(rows, Mapping):  # a DatasetDict
        rows = rows[pick_split(replace(source, path="The dataset"), [str(split) for split in rows], evaluation)]
    if source.streams and not hasattr(rows, "__len__"):
        return replace(source, path=ITERABLE, rows=rows)
    folder = cache_dir() / "rows"
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=folder) as scratch:
        partial = Path(scratch, "rows")
        with partial.open("wb") as file:
            for line in islice(_json_lines(rows, source.columns), None if source.part else source.max_samples):
                digest.update(line)
                file.write(line)
        path = partial.replace(passed.reserve("rows", f"rows-{digest.hexdigest()[:20]}.jsonl"))
    return replace(source, path=str(path), rows=None, split=None)


def _parse(line: bytes) -> Any:
    try:
        return strict_json.parse(line.decode())
    except BadRow as error:
        return error


def _json_lines(rows: Iterable[object], columns: Mapping[str, str] | None = None) -> Iterator[bytes]:
    images = (columns or {}).get("images")
    return (_line(portable(row, images), number) for number, row in enumerate(_plain_rows(rows), 1))


def _plain_rows(rows: Any) -> Iterator[Any]:
    if hasattr(rows, "iterrows"):  # a pandas DataFrame
        yield from _frame_rows(rows)
    elif hasattr(rows, "with_format"):
        features = {}
        if rows.features:
            features = labelled_columns(rows.features.to_dict())
        for row in _dataset_rows(rows):
            row = with_class_names(row, features)
            yield row | {name: _spelled_out(row[name]) for name in features if name in row} if features else row
    else:
        yield from rows


def _frame_rows(frame: "DataFrame") -> list[Any]:
    """An index that has a name is a column. A narrow float gains no digits by being widened."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named:
        frame = frame.reset_index(named)
    narrow = frame.select_dtypes(["float16", "float32"]).columns
    frame = frame.astype(dict.fromkeys(narrow, str)).astype(dict.fromkeys(narrow, float))
    return list(frame.to_dict("records"))


def _dataset_rows(dataset: "Dataset | IterableDataset") -> Iterator[Any]:
    """A `Dataset` is read from its tables, unless it has a transform, or is an `IterableDataset`."""
    if not hasattr(dataset, "__len__") or dataset.format["type"] == "custom":
        yield from dataset
        return
    from truetune.data.sources.formats.arrow_files import rows_of

    said: set[str] = set()

    def notice_once(number: int, text: str) -> None:
        if text not in said:
            said.add(text)
            notice("file_remark", f"Row {number} of the dataset: {text}.")

    # Its own features count, and a table's copy of them can be older.
    tables = (table.replace_schema_metadata() for table in dataset.with_format("arrow").iter(batch_size=_BATCH_ROWS))
    yield from (row for _, row in rows_of(tables, notice_once))


def _spelled_out(cell: object) -> Any:
    """JSON would keep a class's number alone."""
    if isinstance(cell, ClassIndex):
        return {strict_json.CLASS_KEY: [int(cell), cell.text]}
    if isinstance(cell, list):
        return [_spelled_out(item) for item in cell]
    return cell


def _line(row: object, number: int) -> bytes:
    try:
        return json.dumps(row, default=_plain).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"Row {number} of the data cannot be written as JSON: {first_line(error)}.") from None


def _plain(value: object) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return str(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")
