"""A source's files and shape, before any tokenizer is needed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from truetune.config import Source
from truetune.data.config import DataConfig
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.schemas.rows import BadRow, Document, Row
from truetune.data.sources.formats.readers import DataFile, format_named, read_file
from truetune.data.sources.in_memory import with_file
from truetune.data.sources.locate import find_files
from truetune.data.sources.slices import without_slice
from truetune.errors import InputError

_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class Opened:
    source: Source
    files: list[DataFile]
    finder: ShapeFinder
    first: Row  # the first valid row, which settles what the source holds
    shape: str
    sample: list[Row]  # where that is text, the next rows too, among which there may be chats


def bad_row(file: DataFile, line: int, fault: object) -> InputError:
    return InputError(f"{file.place(line)}: {fault}. To leave such rows out and list them, set --bad_rows skip.")


def with_defaults(source: Source, config: DataConfig, evaluation: bool) -> Source:
    """`dataset_split` is the training split, so `eval_data` does not inherit it."""
    drops = source.drop_system_message
    source = replace(
        source,
        max_samples=source.max_samples or (None if evaluation else config.max_samples or None),
        streams=config.streaming and not evaluation,
        config=source.config or config.dataset_config or None,
        revision=source.revision or config.dataset_revision or None,
        split=source.split or (None if evaluation else config.dataset_split or None),
        columns=config.columns if source.columns is None else source.columns,
        prompt_format=config.prompt_format if source.prompt_format is None else source.prompt_format,
        system_prompt=config.system_prompt if source.system_prompt is None else source.system_prompt,
        drop_system_message=config.drop_system_message if drops is None else drops,
    )
    return without_slice(source)


def finder_for(source: Source, config: DataConfig) -> ShapeFinder:
    system = source.system_prompt, source.drop_system_message
    return ShapeFinder(source.columns, config.objective, source.prompt_format, *system, config.takes_images)


def open_source(source: Source, config: DataConfig, evaluation: bool = False) -> Opened:
    source = with_file(with_defaults(source, config, evaluation), evaluation)
    files, finder = find_files(source, evaluation), finder_for(source, config)
    first_fault, rows = None, _rows(files, finder)
    for file, line, row, shape in rows:
        if not isinstance(row, BadRow):
            if first_fault and config.bad_rows == "error":
                raise bad_row(*first_fault)
            looks_on = isinstance(row, Document) and format_named(file.path) != "text"
            later = [
                found for _, _, found, _ in islice(rows, _SAMPLED_ROWS * looks_on) if not isinstance(found, BadRow)
            ]
            return Opened(source, files, finder, row, shape, [row, *later])
        if first_fault and config.bad_rows == "error":
            break
        first_fault = first_fault or (file, line, row)
    if first_fault is None:
        raise InputError(f"{source.path} has no rows.")
    file, line, fault = first_fault
    none_valid = f"No row of {source.path} is valid. " if config.bad_rows == "skip" else ""
    raise InputError(f"{none_valid}{file.place(line)}: {fault}.")


def _rows(files: list[DataFile], finder: ShapeFinder) -> Iterator[tuple[DataFile, int, Row | BadRow, str]]:
    """A first look, which says nothing: tokenizing accounts for every line."""
    for file in files:
        for line, value in read_file(file, finder.knows, lambda *_: None):
            try:
                if isinstance(value, BadRow):
                    raise value
                yield file, line, *finder.read(value, file.path.parent)
            except BadRow as fault:
                yield file, line, fault, ""
