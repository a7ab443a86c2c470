"""Part of a source: its first `max_samples` rows, or a slice of its split such as `train[:10%]`."""

import re
from dataclasses import replace

from truetune import console
from truetune.config.sources import Source
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.sources.formats.readers import DataFile, format_named, read_file
from truetune.data.sources.formats.tables import Knows
from truetune.errors import InputError

_SLICE = re.compile(r"\[(-?\d+%?)?:(-?\d+%?)?\]")


def without_slice(source: Source) -> Source:
    name, bracket, rest = (source.split or "").partition("[")
    if not bracket:
        return source
    if not _SLICE.fullmatch(part := bracket + rest.replace(" ", "")):
        raise InputError(f"The split {source.split!r:.80} is not a slice such as train[:1000] or train[10%:20%].")
    return replace(source, split=name.strip() or None, part=part)


def sliced(files: list[DataFile], source: Source) -> list[DataFile]:
    """The files that hold the rows asked for, each with its span of them. Rows are counted, and never tokenized."""
    if not source.part and not source.max_samples:
        return files
    knows = ShapeFinder(source.columns, prompt_format=source.prompt_format).knows
    bounds: list[str] = source.part.strip("[]").split(":") if source.part else ["", ""]
    if any("%" in bound or "-" in bound for bound in bounds):
        if files[0].rows is not None:
            raise InputError(f"A stream has no known length, so it has no slice {source.part}. Count from its start.")
        total = sum(_count(file, knows, None) for file in files)
        places = [round(int(bound[:-1]) * total / 100) if "%" in bound else bound and int(bound) for bound in bounds]
        first, last, _ = slice(*(None if place == "" else place for place in places)).indices(total)
        bounds = [str(first), str(max(first, last))]
    start, stop = int(bounds[0] or 0), int(bounds[1]) if bounds[1] else None
    if source.max_samples and (stop is None or stop > start + source.max_samples):
        stop = start + source.max_samples
    if stop is not None and stop <= start:
        raise InputError(f"The slice {source.part} of {source.path} has no rows.")
    asked = " and ".join(
        filter(None, [source.part, f"max_samples {source.max_samples:,}" if source.max_samples else ""])
    )
    console.notice(
        f"With {asked}, rows {start + 1:,} to {f'{stop:,}' if stop else 'the end'} of {source.path} are read."
    )
    return _spans(files, knows, start, stop)


def _spans(files: list[DataFile], knows: Knows, start: int, stop: int | None) -> list[DataFile]:
    chosen = []
    for file in files[:-1]:
        count = _count(file, knows, start + 1 if stop is None else stop)
        if count > start:
            chosen.append(replace(file, span=(start, stop)))
        if stop is not None and count >= stop:
            return chosen
        start, stop = max(start - count, 0), None if stop is None else stop - count
    return [*chosen, replace(files[-1], span=(start, stop))]


def _count(file: DataFile, knows: Knows, limit: int | None) -> int:
    if format_named(file.path) == "parquet":
        from truetune.data.sources.formats.arrow_files import parquet_rows

        if (rows := parquet_rows(file.path)) is not None:
            return rows
    return sum(1 for _ in read_file(replace(file, span=(0, limit)), knows, lambda *_: None))
