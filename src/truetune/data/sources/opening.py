"""A source's files and shape, before any tokenizer is needed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from truetune import console
from truetune.data.config import DataConfig
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.schemas.rows import BadRow, Row
from truetune.data.sources.formats.readers import DataFile, read_file
from truetune.data.sources.in_memory import with_file
from truetune.data.sources.locate import find_files
from truetune.errors import InputError
from truetune.settings import Source


@dataclass(frozen=True)
class Opened:
    source: Source
    files: list[DataFile]
    finder: ShapeFinder
    first: Row  # the first valid row, which settles what the source holds
    shape: str


def bad_row(file: DataFile, line: int, fault: object) -> InputError:
    return InputError(f"{file.place(line)}: {fault}. To leave such rows out and list them, set --bad_rows skip.")


def with_defaults(source: Source, config: DataConfig, evaluation: bool) -> Source:
    """`dataset_split` is the training split, so `eval_data` does not inherit it."""
    return replace(
        source,
        config=source.config or config.dataset_config or None,
        revision=source.revision or config.dataset_revision or None,
        split=source.split or (None if evaluation else config.dataset_split or None),
        columns=config.columns if source.columns is None else source.columns,
    )


def open_source(source: Source, config: DataConfig, evaluation: bool = False) -> Opened:
    source = with_file(with_defaults(source, config, evaluation), evaluation)
    files, finder = find_files(source, evaluation), ShapeFinder(source.columns, config.objective)
    first_fault = None
    for file, line, row, shape in _rows(files, finder):
        if not isinstance(row, BadRow):
            if first_fault and config.bad_rows == "error":
                raise bad_row(*first_fault)
            return Opened(source, files, finder, row, shape)
        if first_fault and config.bad_rows == "error":
            break
        first_fault = first_fault or (file, line, row)
    if first_fault is None:
        raise InputError(f"{source.path} has no rows.")
    file, line, fault = first_fault
    none_valid = f"No row of {source.path} is valid. " if config.bad_rows == "skip" else ""
    raise InputError(f"{none_valid}{file.place(line)}: {fault}.")


def read_rows(opened: Opened, skip_bad_rows: bool) -> Iterator[tuple[str, Row]]:
    """Each valid row, with where it is."""
    skipped = []
    for file, line, row, _ in _rows(opened.files, opened.finder):
        if not isinstance(row, BadRow):
            yield file.place(line), row
        elif skip_bad_rows:
            skipped.append(f"{file.place(line)}: {row}")
        else:
            raise bad_row(file, line, row)
    if skipped:
        console.notice(f"Skipped {len(skipped):,} malformed rows. The first is {skipped[0]}.")


def _rows(files: list[DataFile], finder: ShapeFinder) -> Iterator[tuple[DataFile, int, Row | BadRow, str]]:
    for file in files:
        for line, value in read_file(file, finder.knows):
            try:
                if isinstance(value, BadRow):
                    raise value
                yield file, line, *finder.read(value)
            except BadRow as fault:
                yield file, line, fault, ""
