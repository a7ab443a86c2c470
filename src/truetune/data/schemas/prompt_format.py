"""Make a row's prompt from its columns."""

from collections.abc import Mapping, Sequence
from string import Formatter

from truetune.data.schemas.remarks import COLUMN, unused
from truetune.data.schemas.rows import BadRow, Formatted, as_written, describe, tidy
from truetune.errors import InputError

Pieces = list[tuple[str, str | None]]  # words, and the column that follows them
_BRACES = "Write a column as {name}, and a brace that is text twice: {{ or }}"


class PromptFormat:
    """A field is a column's name, or a part to which `mapped` gives a column. Nothing in it is evaluated.

    Of several formats, a row gets the first whose columns all hold something, or else the last.
    """

    def __init__(self, formats: str | Sequence[str], mapped: Mapping[str, str]) -> None:
        self._formats = [_pieces(text, mapped) for text in ([formats] if isinstance(formats, str) else formats)]
        self.columns = {name for pieces in self._formats for _, name in pieces if name}

    def fill(self, row: Mapping[str, object]) -> Formatted:
        cells = {tidy(name): cell for name, cell in row.items()}
        filled = {name for name in self.columns if _text(cells.get(name), name).strip()}
        pieces = next((each for each in self._formats if _names(each) <= filled), self._formats[-1])
        missing = sorted(_names(pieces) - cells.keys())
        if missing:
            raise BadRow(f"it has no column `{missing[0]}`, which prompt_format names. It has {', '.join(row):.400}")
        unused(COLUMN, filled - _names(pieces))
        return Formatted("".join(words + (_text(cells[name], name) if name else "") for words, name in pieces))


def _names(pieces: Pieces) -> set[str]:
    return {name for _, name in pieces if name}


def _pieces(text: str, mapped: Mapping[str, str]) -> Pieces:
    try:
        pieces = list(Formatter().parse(text))
    except ValueError as error:
        raise InputError(f"prompt_format: {error}. {_BRACES}.", settings=["prompt_format"]) from None
    if any(name == "" or spec or conversion for _, name, spec, conversion in pieces):
        raise InputError(
            f"prompt_format: a field holds a column's name and nothing else. {_BRACES}.", settings=["prompt_format"]
        )
    if not any(name for _, name, _, _ in pieces):
        raise InputError(
            f"prompt_format names no column, so every prompt would be the same. {_BRACES}.", settings=["prompt_format"]
        )
    return [(words, name and (mapped.get(tidy(name)) or tidy(name))) for words, name, _, _ in pieces]


def _text(cell: object, name: str) -> str:
    if isinstance(cell, list | dict):
        raise BadRow(f"`{name}` is {describe(cell)}, and prompt_format takes strings and numbers")
    return "" if cell is None else as_written(cell)
