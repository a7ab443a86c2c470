"""Give rows that are in memory a file, so that `run.yaml` and other processes can name them."""

import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, tee
from pathlib import Path
from typing import Any

from truetune.config.sources import Source
from truetune.data.schemas.images import portable
from truetune.data.sources.splits import pick_split
from truetune.errors import InputError, first_line
from truetune.files import PARTIAL_PREFIX, cache_dir

ITERABLE = "<iterable>"  # in place of a path, for rows that are streamed from Python


class StreamedRows:
    """An iterable's rows as a file would give them. The first ones are read twice, since they settle the shape."""

    def __init__(self, rows: Any) -> None:
        self._rows, self._readings = rows, 0
        self._first, self._second = tee(json_lines(rows))

    def __iter__(self) -> Iterator[Any]:
        self._readings += 1
        if self._readings == 1:
            return map(json.loads, self._first)
        if self._readings == 2:
            del self._first  # or every row would be kept for it
            return map(json.loads, self._second)
        return iter(()) if isinstance(self._rows, Iterator) else map(json.loads, json_lines(self._rows))


def with_file(source: Source, evaluation: bool) -> Source:
    if source.rows is None:
        return source
    rows = source.rows
    if isinstance(rows, Mapping):  # a DatasetDict
        rows = rows[pick_split(replace(source, path="The dataset"), [str(split) for split in rows], evaluation)]
    if source.streams and not hasattr(rows, "__len__"):
        return replace(source, path=ITERABLE, rows=rows)
    folder = cache_dir() / "rows"
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=folder) as scratch:
        with (partial := Path(scratch, "rows")).open("wb") as file:
            for line in islice(json_lines(rows, source.columns), None if source.part else source.max_samples):
                digest.update(line)
                file.write(line)
        path = partial.replace(folder / f"rows-{digest.hexdigest()[:20]}.jsonl")
    return replace(source, path=str(path), rows=None, split=None)


def json_lines(rows: Any, columns: Mapping[str, str] | None = None) -> Iterator[bytes]:
    images = (columns or {}).get("images")
    return (_line(portable(row, images), number) for number, row in enumerate(_plain_rows(rows), 1))


def _plain_rows(rows: Any) -> Iterator[Any]:
    if hasattr(rows, "with_format") and hasattr(rows, "__len__") and rows.format["type"] != "custom":
        from truetune.data.sources.formats.arrow_files import rows_of

        for table in rows.with_format("arrow").iter(batch_size=1000):
            yield from rows_of(table)
    elif hasattr(rows, "iterrows"):  # a pandas DataFrame
        yield from rows.to_dict("records")
    else:
        yield from rows


def _line(row: Any, number: int) -> bytes:
    try:
        return json.dumps(row, default=_plain).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"Row {number} of the data cannot be written as JSON: {first_line(error)}.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return str(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")
