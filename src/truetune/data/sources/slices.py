"""Part of a source: its first `max_samples` rows, or a slice of its split such as `train[:10%]`."""

import re
from dataclasses import replace

from truetune.config.sources import Source
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.sources.formats.readers import DataFile, format_named, read_quietly
from truetune.data.sources.formats.tables import Knows
from truetune.errors import InputError
from truetune.notices import notice

_SLICE = re.compile(r"\[(-?\d+%?)?:(-?\d+%?)?\]")


def without_slice(source: Source) -> Source:
    """Move the slice in a source's `split` to its `part`."""
    name, bracket, rest = (source.split or "").partition("[")
    if not bracket:
        return source
    part = bracket + rest.replace(" ", "")
    if not _SLICE.fullmatch(part):
        text = f"The split {source.split!r:.80} is not a slice such as train[:1000] or train[10%:20%]."
        raise InputError(text, settings=["dataset_split"])
    return replace(source, split=name.strip() or None, part=part)


def sliced(files: list[DataFile], source: Source) -> list[DataFile]:
    """Return the files that hold the rows asked for, each with its span of them. Rows are counted, not tokenized."""
    if not source.part and not source.max_samples:
        return files
    knows = ShapeFinder(source.columns, prompt_format=source.prompt_format).knows
    start, stop = _bounds(source.part, files, knows)
    asked = [source.part] if source.part else []
    if source.max_samples:
        asked.append(f"max_samples {source.max_samples:,}")
        if stop is None or stop > start + source.max_samples:
            stop = start + source.max_samples
    if stop is not None and stop <= start:
        raise InputError(f"The slice {source.part} of {source.path} has no rows.", settings=["dataset_split"])
    last = f"{stop:,}" if stop else "the end"
    notice("rows_sliced", f"With {' and '.join(asked)}, rows {start + 1:,} to {last} of {source.path} are read.")
    return _spans(files, knows, start, stop)


def _bounds(part: str, files: list[DataFile], knows: Knows) -> tuple[int, int | None]:
    """Return a slice's first row and the one after its last. The rows are counted only where that is needed."""
    first, _, last = part.strip("[]").partition(":")
    if "%" not in part and "-" not in part:
        return int(first or 0), int(last) if last else None
    if files[0].rows is not None:
        raise InputError(f"A stream has no known length, so it has no slice {part}. Count from its start.")
    total = sum(_count(file, knows, None) for file in files)
    start, stop, _ = slice(_row_at(first, total), _row_at(last, total)).indices(total)
    return start, stop


def _row_at(bound: str, total: int) -> int | None:
    if bound.endswith("%"):
        return round(int(bound[:-1]) * total / 100)
    return int(bound) if bound else None


def _spans(files: list[DataFile], knows: Knows, start: int, stop: int | None) -> list[DataFile]:
    chosen = []
    for file in files[:-1]:
        count = _count(file, knows, start + 1 if stop is None else stop)
        if count > start:
            chosen.append(replace(file, span=(start, stop)))
        start = max(start - count, 0)
        if stop is not None:
            stop -= count
            if stop <= 0:
                return chosen
    return [*chosen, replace(files[-1], span=(start, stop))]


def _count(file: DataFile, knows: Knows, limit: int | None) -> int:
    """Count a file's rows. Past `limit`, the count need not go on."""
    if format_named(file.path) == "parquet":
        from truetune.data.sources.formats.arrow_files import parquet_rows

        with file.open() as opened:
            rows = parquet_rows(opened)
        if rows is not None:
            return rows
    return sum(1 for _ in read_quietly(replace(file, span=(0, limit)), knows))
