"""Read Parquet and Arrow files a batch at a time."""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from truetune.data.schemas import strict_json
from truetune.data.schemas.rows import BadRow, Cells, Unreadable
from truetune.data.sources.formats.class_labels import features_in_metadata, labelled_columns, with_class_names
from truetune.data.sources.formats.null_arguments import ARGUMENT_KEYS, Struct, restore_null_arguments
from truetune.data.sources.formats.tables import Say

if TYPE_CHECKING:
    from pyarrow.parquet import FileMetaData

Cleaner = Callable[[Any], Any]
_BATCH_ROWS = 256
_READ_SIZE = 1 << 20
_JOINED = "it is several {} files joined into one, and only one would be read. Keep them apart"


def read_arrow(file: IO[bytes], say: Say, parquet: bool) -> Iterator[tuple[int, Cells | BadRow]]:
    """Yield each row's number, with its value or its error."""
    return rows_of(_parquet_batches(file) if parquet else _arrow_batches(file), say)


def rows_of(batches: Iterable[pa.RecordBatch | pa.Table], say: Say) -> Iterator[tuple[int, Cells | BadRow]]:
    """Yield the numbered rows of Arrow batches or tables, as they were before a schema was laid over them."""
    number = 0
    for batch in batches:
        for name, count in Counter(batch.schema.names).items():
            if count > 1:
                raise Unreadable(1, f"it has two columns named {name!r}. Rename one")
        cleaners = {field.name: _cleaner(field.type) for field in batch.schema}
        features = labelled_columns(features_in_metadata(batch.schema.metadata))
        has_calls = any(_has_arguments(field.type) for field in batch.schema)
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            for stored in _stored_rows(batch.slice(start, _BATCH_ROWS)):
                number += 1
                if isinstance(stored, BadRow):
                    yield number, stored
                    continue
                try:
                    row = {name: _apply(cleaners[name], cell) for name, cell in stored.items()}
                except BadRow as error:
                    yield number, error
                    continue
                row = with_class_names(row, features)
                if has_calls:
                    for guess in sorted(restore_null_arguments(row)):
                        say(number, guess)
                yield number, row


def _stored_rows(batch: pa.RecordBatch | pa.Table) -> list[Cells | BadRow]:
    """Arrow can hold what Python cannot, such as a date past the year 9999, or text that is no UTF-8."""
    with suppress(OverflowError, ValueError):
        return list(batch.to_pylist())
    return [_stored_row(batch, index) for index in range(batch.num_rows)]


def _stored_row(batch: pa.RecordBatch | pa.Table, index: int) -> Cells | BadRow:
    row = {}
    for name in batch.schema.names:
        try:
            row[name] = batch[name][index].as_py()
        except (OverflowError, ValueError) as error:
            return BadRow(f"`{name}` cannot be read: {error}")
    return row


def parquet_rows(file: IO[bytes]) -> int | None:
    """Return the count in the file's footer. None if it has none: reading it then names the error."""
    from pyarrow.parquet import read_metadata

    with suppress(OSError, ValueError):
        return int(read_metadata(file).num_rows)
    return None


def _parquet_batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    from pyarrow.parquet import ParquetFile

    parquet = ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    if _is_joined(file, parquet.metadata):
        raise Unreadable(1, _JOINED.format("Parquet"))
    return parquet.iter_batches(_BATCH_ROWS, use_threads=False)


def _is_joined(file: IO[bytes], metadata: "FileMetaData") -> bool:
    """Look for the end of one file and the start of another, where only indexes should be: before the footer."""
    position = 0
    if metadata.num_row_groups and metadata.num_columns:
        last = metadata.row_group(metadata.num_row_groups - 1).column(metadata.num_columns - 1)
        position = (last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size
    footer = file.seek(0, io.SEEK_END) - metadata.serialized_size
    return _has_seam(file, b"PAR1PAR1", position, footer)


def _has_seam(file: IO[bytes], seam: bytes, position: int, end: int) -> bool:
    for start in range(position, end, _READ_SIZE):
        file.seek(start)
        if seam in file.read(min(_READ_SIZE, end - start) + len(seam)):
            return True
    return False


def _arrow_batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if file.read(6) == b"ARROW1":
        reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
        yield from map(reader.get_batch, range(reader.num_record_batches))
        if _has_seam(file, b"ARROW1ARROW1", file.tell(), size):  # only the footer should follow the last batch
            raise Unreadable(1, _JOINED.format("Arrow"))
        return
    file.seek(0)
    while file.tell() < size:  # a reader stops at the end of one stream
        yield from pa.ipc.open_stream(file)


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _has_arguments(kind: pa.DataType) -> bool:
    """Return whether a value of this type can hold a tool call whose arguments are a struct."""
    if _is_list(kind):
        return _has_arguments(kind.value_type)
    if not pa.types.is_struct(kind):
        return False
    return any(
        (field.name in ARGUMENT_KEYS and pa.types.is_struct(field.type)) or _has_arguments(field.type) for field in kind
    )


def _cleaner(kind: pa.DataType) -> Cleaner | None:
    """Return what restores a value of this type, if anything must."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return strict_json.parse
    if pa.types.is_struct(kind):
        cleaners = {field.name: _cleaner(field.type) for field in kind}
        never_filled = {field.name for field in kind if pa.types.is_null(field.type)}
        return partial(_clean_struct, cleaners, list(cleaners), never_filled)
    if pa.types.is_map(kind):
        of_value = _cleaner(kind.item_type)
        return lambda pairs: {str(key): _apply(of_value, item) for key, item in pairs}
    if _is_list(kind):
        of_item = _cleaner(kind.value_type)
        return of_item and (lambda items: [_apply(of_item, item) for item in items])
    if pa.types.is_floating(kind):
        return partial(_clean_float, kind.to_pandas_dtype())
    if pa.types.is_decimal(kind):
        return lambda number: f"{number:f}"
    if pa.types.is_temporal(kind):
        return str
    return None


def _clean_float(kind: type[np.floating], number: float) -> float | None:
    """A 32-bit 0.1 is 0.10000000149 in 64 bits, unless it goes through its own shortest spelling."""
    if number != number:  # pandas writes a missing value as NaN
        return None
    if kind is np.float64:
        return number
    return float(str(kind(number)))


def _clean_struct(cleaners: dict[str, Cleaner | None], keys: list[str], never_filled: set[str], value: Cells) -> Struct:
    struct = Struct((key, _apply(cleaners[key], item)) for key, item in value.items() if item is not None)
    struct.keys_in_schema = keys
    struct.never_filled = never_filled
    return struct


def _apply(cleaner: Cleaner | None, value: object) -> Any:
    if cleaner is None or value is None:
        return value
    return cleaner(value)
