"""Read Parquet and Arrow files a batch at a time."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from truetune.data.schemas import strict_json
from truetune.data.schemas.rows import BadRow
from truetune.data.sources.formats.text_files import is_remote

_BATCH_ROWS = 256


def read_arrow(path: Path, parquet: bool) -> Iterator[tuple[int, Any]]:
    number = 0
    for batch in _batches(path, parquet):
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            for row in rows_of(batch.slice(start, _BATCH_ROWS)):
                number += 1
                yield number, row


def rows_of(batch: Any) -> Iterator[dict[str, Any] | BadRow]:
    """The rows of an Arrow batch or table, as they were before a schema was laid over them."""
    cleaners = {field.name: cleaner for field in batch.schema if (cleaner := _cleaner(field.type))}
    for row in batch.to_pylist():
        try:
            yield row | {name: clean(row[name]) for name, clean in cleaners.items() if row[name] is not None}
        except BadRow as fault:
            yield fault


def parquet_rows(path: Path) -> int | None:
    """From the file's footer. None if it has none: reading it then names the fault."""
    from pyarrow.parquet import read_metadata

    with suppress(OSError, ValueError), _open(path) as file:
        return int(read_metadata(file).num_rows)
    return None


def _open(path: Path) -> Any:
    return pa.PythonFile(path.open("rb"), "r") if is_remote(path) else pa.OSFile(str(path))


def _batches(path: Path, parquet: bool) -> Iterator[Any]:
    with _open(path) as file:
        if parquet:
            from pyarrow.parquet import ParquetFile

            yield from ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(
                _BATCH_ROWS, use_threads=False
            )
        elif file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(0)
            yield from pa.ipc.open_stream(file)


def _cleaner(kind: Any) -> Callable[[Any], Any] | None:
    """What restores a value of this type, if anything must. A struct gives a row the other rows' keys, as nulls."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return strict_json.parse
    if pa.types.is_struct(kind):
        inner = {field.name: _cleaner(field.type) for field in kind}
        return lambda value: {key: _apply(inner[key], item) for key, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        of_value = _cleaner(kind.item_type)
        return lambda pairs: {str(key): _apply(of_value, item) for key, item in pairs}
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        of_item = _cleaner(kind.value_type)
        return of_item and (lambda items: [_apply(of_item, item) for item in items])
    if pa.types.is_floating(kind):
        return lambda number: number if number == number else None
    return str if pa.types.is_temporal(kind) or pa.types.is_decimal(kind) else None


def _apply(cleaner: Callable[[Any], Any] | None, value: Any) -> Any:
    return value if cleaner is None or value is None else cleaner(value)
