"""A source's files and shape, before any tokenizer is needed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from truetune.config import Source
from truetune.data.config import DataConfig
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.schemas.rows import BadRow, Chat, Document, Dropped, Message, Row, RowError
from truetune.data.sources.formats.readers import DataFile, format_named, read_quietly
from truetune.data.sources.in_memory import with_file
from truetune.data.sources.locate import find_files
from truetune.data.sources.slices import without_slice
from truetune.errors import InputError

SKIP_BAD_ROWS = "To leave such rows out and list them, set `bad_rows=skip`."
_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class Opened:
    """A source whose files are found and whose shape is known."""

    source: Source
    files: list[DataFile]
    finder: ShapeFinder
    shape: str  # of the first valid row, in words
    sample: list[Row]  # that row; where it is text, the next rows too, among which there may be chats

    @property
    def first(self) -> Row:
        """The row that settles what the source holds."""
        return self.sample[0]

    @property
    def is_text_file(self) -> bool:
        return format_named(self.files[0].path) == "text"


class _Read(NamedTuple):
    file: DataFile
    line: int
    row: Row | BadRow
    shape: str = ""


def row_error(place: str, error: RowError, more_remedy: str = "") -> InputError:
    """Word the error of the row at `place`, such as "train.jsonl line 7"."""
    if isinstance(error, Dropped):
        text = f"{place}: it is a row {error}."
        remedy = f"To use it, {error.remedy}." if error.remedy else ""
    else:
        text = f"{place}: {error}."
        remedy = error.remedy
    return InputError(text, remedy=f"{remedy} {more_remedy}".strip(), code="bad_row")


def with_defaults(source: Source, config: DataConfig, evaluation: bool) -> Source:
    """Fill in what decides which rows are read. `dataset_split` and `max_samples` are for the training data alone."""
    if not evaluation:
        source = replace(
            source,
            max_samples=source.max_samples or config.max_samples,
            split=source.split or config.dataset_split,
        )
    source = replace(
        source,
        streams=config.streaming and not evaluation,
        config=source.config or config.dataset_config,
        revision=source.revision or config.dataset_revision,
        columns=config.columns if source.columns is None else source.columns,
        prompt_format=config.prompt_format if source.prompt_format is None else source.prompt_format,
    )
    return without_slice(source)


def files_of(source: Source, config: DataConfig, evaluation: bool) -> tuple[Source, list[DataFile]]:
    """Return the source with its defaults filled in, and its files."""
    source = with_file(with_defaults(source, config, evaluation), evaluation)
    return source, find_files(source, evaluation)


def first_rows(source: Source, files: list[DataFile], finder: ShapeFinder, skips_bad_rows: bool) -> Opened:
    """Read as far as it takes to know what the source holds."""
    rows = _rows(files, finder)
    first_error: tuple[str, BadRow] | None = None
    for file, line, row, shape in rows:
        if first_error and not skips_bad_rows:
            # Skipping is advised only where there is a valid row to go on with.
            raise row_error(*first_error, "" if isinstance(row, BadRow) else SKIP_BAD_ROWS)
        if isinstance(row, BadRow):
            first_error = first_error or (file.place(line), row)
            continue
        sample = [row]
        if isinstance(row, Document) and format_named(file.path) != "text":
            sample += [later.row for later in islice(rows, _SAMPLED_ROWS) if not isinstance(later.row, BadRow)]
        return Opened(source, files, finder, shape, sample)
    if first_error is None:
        raise InputError(f"{source.path} has no rows.")
    prefix = f"No row of {source.path} is valid. " if skips_bad_rows else ""
    raise InputError.from_notice(row_error(*first_error).notice, prefix)


def has_answers(source: Source, config: DataConfig, evaluation: bool = False) -> bool:
    """Return whether a source's first rows have answers to train on, or are prompts alone."""
    source, files = files_of(source, config, evaluation)
    finder = ShapeFinder(source.columns, config.objective, source.prompt_format)
    for read in islice(_rows(files, finder), _SAMPLED_ROWS if config.skips_bad_rows else 1):
        if isinstance(read.row, Chat):
            return any(message["role"] == "assistant" for message in read.row.messages[-1:])
        if not isinstance(read.row, BadRow):
            return True
    return False


def why_no_loss(source: Source, config: DataConfig, evaluation: bool) -> str | None:
    """Read all of a source, and say what keeps its rows from giving a loss. None if nothing does."""
    source, files = files_of(source, config, evaluation)
    finder = ShapeFinder(source.columns, config.objective, source.prompt_format)
    has_answer = False
    for file, line, row, _ in _rows(files, finder):
        if not isinstance(row, BadRow):
            has_answer = has_answer or not isinstance(row, Chat) or any(map(_is_answer, row.messages))
        elif not config.skips_bad_rows:
            return f"{file.place(line)}: {row}"
    if has_answer:
        return None
    return f"no row of {source.path} has an answer"


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or message.get("tool_calls"))


def _rows(files: list[DataFile], finder: ShapeFinder) -> Iterator[_Read]:
    """A first look, which says nothing: tokenizing accounts for every line."""
    for file in files:
        for line, value in read_quietly(file, finder.knows):
            if isinstance(value, BadRow):
                yield _Read(file, line, value)
                continue
            try:
                yield _Read(file, line, *finder.read(value, file.path.parent))
            except BadRow as error:
                yield _Read(file, line, error)
