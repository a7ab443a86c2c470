"""Read rows as prompts to sample from: those of files, and those that are given in Python."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from truetune.config import Source
from truetune.data.prompts import PromptRow
from truetune.data.row_encoder import RowEncoder, row_outcome
from truetune.data.schemas.messages import said
from truetune.data.schemas.prompt_shapes import PromptFinder
from truetune.data.schemas.remarks import COLUMN, RemarkCounts
from truetune.data.schemas.rows import (
    WITH_LABELS,
    BadRow,
    Chat,
)
from truetune.data.sources.formats.readers import read_file
from truetune.data.sources.in_memory import check_is_list, read_rows
from truetune.data.sources.opening import SKIP_BAD_ROWS, files_of, row_error
from truetune.data.wording import count_rows
from truetune.errors import InputError
from truetune.notices import notice, send
from truetune.objectives import objective_class, objectives_for


class _PromptValue(NamedTuple):
    """A row that is yet to be read as a prompt."""

    origin: str
    value: Any
    finder: PromptFinder
    folder: Path  # that the paths of its images start from


def given_prompts(encoder: RowEncoder, given: Any) -> list[PromptRow]:
    """Encode prompts that are in memory. Each is a string, a list of messages, a list of token ids or a row."""
    check_is_list(given, "prompts")
    for_rows = _prompt_finder(encoder, Source())
    for_others = _prompt_finder(encoder, Source(columns={}, prompt_format=""))
    values = []
    for number, value in enumerate(read_rows(given, encoder.config.columns), 1):
        finder = for_rows if isinstance(value, dict) else for_others
        values.append(_PromptValue(f"Prompt {number}", _as_row(encoder, value), finder, Path()))
    return _prompt_rows(encoder, values, can_skip=False)


def read_prompts(
    encoder: RowEncoder, sources: Sequence[Source], evaluation: bool = False, limit: int | None = None
) -> list[PromptRow]:
    """Read the rows of `sources` as prompts, or the first `limit` rows of each.

    With `evaluation`, a source's default split is a held-out one.
    """
    values = chain.from_iterable(islice(_prompt_values(encoder, [source], evaluation), limit) for source in sources)
    rows = _prompt_rows(encoder, values, can_skip=True)
    if not rows:
        raise InputError(f"{', '.join(source.path or 'The data' for source in sources)} has no prompts.")
    return rows


def _as_row(encoder: RowEncoder, value: object) -> dict[str, Any] | BadRow:
    if isinstance(value, dict | BadRow):
        return value
    if not isinstance(value, list):
        return {"text" if encoder.continues_text else "prompt": value}
    if value and isinstance(value[0], int):
        return {"input_ids": value}
    return {"messages": value}


def _prompt_finder(encoder: RowEncoder, source: Source) -> PromptFinder:
    source = encoder.with_row_settings(source)
    system = (source.system_prompt, source.drop_system_message)
    has_labels = encoder.prompting.labels or objective_class(encoder.config.objective).has_labels
    objective = objectives_for(WITH_LABELS)[0] if has_labels else None
    return PromptFinder(source.columns, objective, source.prompt_format, *system)


def _prompt_values(encoder: RowEncoder, sources: Sequence[Source], evaluation: bool) -> Iterator[_PromptValue]:
    for given in sources:
        source, files = files_of(given, encoder.config, evaluation)
        finder = _prompt_finder(encoder, source)
        for file in files:
            for line, value in read_file(file, finder.knows):
                yield _PromptValue(file.place(line), value, finder, file.path.parent)


def _prompt_rows(encoder: RowEncoder, values: Iterable[_PromptValue], can_skip: bool) -> list[PromptRow]:
    encoder.use_chosen_template()
    encoder.use_image_template()
    rows: list[PromptRow] = []
    skipped: list[InputError] = []
    origins: list[str] = []
    counts = RemarkCounts()
    for number, entry in enumerate(values, 1):
        origins.append(entry.origin)
        with row_outcome() as encoded:
            rows.append(_prompt_row(encoder, number, entry))
        if encoded.error is None:
            # No column is unused, since a reward can read any.
            counts.add((remark for remark in encoded.remarks if remark.about != COLUMN), 0, number)
        elif can_skip and encoder.config.skips_bad_rows:
            skipped.append(row_error(entry.origin, encoded.error))
        else:
            raise row_error(entry.origin, encoded.error, SKIP_BAD_ROWS if can_skip else "")
    if skipped:
        first = skipped[0].notice
        text = f"Skipped {count_rows(len(skipped))} with no usable prompt. The first is {first.text}"
        notice("rows_skipped", text, settings=["bad_rows"], remedy=first.remedy)
    for remark in counts.notices("the prompts", lambda _, number: origins[number - 1]).values():
        send(remark)
    return rows


def _prompt_row(encoder: RowEncoder, number: int, entry: _PromptValue) -> PromptRow:
    if isinstance(entry.value, BadRow):
        raise entry.value
    if isinstance(entry.value, dict):
        columns = entry.value
    else:
        columns = {"messages": entry.value}

    def read(value: object, prompt_is_optional: bool) -> PromptRow:
        question, reference = entry.finder.question(value, entry.folder, prompt_is_optional)
        prompt = encoder.prompt(question)
        return PromptRow(number, entry.origin, prompt.ids, question, reference, columns, prompt.images)

    if not encoder.config.has_agent:
        return read(entry.value, encoder.config.has_environment)
    # Only the agent knows what its rows mean. A prompt, if one can be found, is for rewards and logs.
    with row_outcome():
        return read(entry.value, prompt_is_optional=True)
    blank = Chat([said("user", "")])
    return PromptRow(number, entry.origin, encoder.prompt(blank).ids, blank, None, columns)
