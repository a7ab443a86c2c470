"""Encode the rows of a Trainer's calls, which have no file and no cache."""

from pathlib import Path
from typing import Any, NamedTuple

from truetune import console
from truetune.config import Source
from truetune.core.tree import Tree
from truetune.data.row_encoder import EncodedRow, RowEncoder
from truetune.data.schemas.columns import default_objective, label_guess
from truetune.data.schemas.remarks import ROWS, Remark, RemarkCounts, note
from truetune.data.schemas.rows import (
    BadRow,
    Dropped,
    Row,
    kind_of,
)
from truetune.data.sources.in_memory import check_is_list, read_rows
from truetune.data.sources.opening import row_error
from truetune.errors import InputError
from truetune.notices import send
from truetune.objectives import objective_class, objectives_for


class EncodedRows(NamedTuple):
    trees: list[Tree]  # one for each row; that of a dropped row has no paths
    objective: str | None  # that the first row calls for


class GivenRows:
    """Turns one call's rows after another into trees. What is guessed about them is said once."""

    def __init__(self, encoder: RowEncoder) -> None:
        self.encoder = encoder
        self._finder = encoder.finder(Source(), encoder.config.objective)
        self._stated_remarks: set[Remark] = set()
        self._stated_shapes: set[str] = set()

    def trees(self, rows: Any) -> EncodedRows:
        """Encode a call's rows. What is dropped, cut or guessed is said."""
        check_is_list(rows, "rows")
        options = self.encoder.options(self.encoder.config.objective, whole_text=True)
        objective = self.encoder.config.objective
        trees: list[Tree] = []
        counts = RemarkCounts()
        remarks: set[Remark] = set()

        def check(row: Row, shape: str) -> None:
            nonlocal objective
            objective = objective or default_objective(row)
            self._check_row(row, shape, objective, len(trees) + 1)

        for number, value in enumerate(read_rows(rows, self.encoder.config.columns), 1):
            encoded = self.encoder.encode_row(value, self._finder, options, Path(), check)
            counts.add(encoded.remarks - self._stated_remarks, 0, number)
            counts.add(self._losses(encoded, number), 0, number)
            remarks |= encoded.remarks
            self.encoder.trained_stop_token_ids |= encoded.rendered.stops
            trees.append(encoded.rendered.tree)
        for remark in counts.notices("this call", lambda _, number: f"row {number}").values():
            send(remark)
        self._stated_remarks |= remarks  # every call would repeat them
        return EncodedRows(trees, objective)

    def _check_row(self, row: Row, shape: str, objective: str, number: int) -> None:
        kind = kind_of(row)
        if self.encoder.config.objective or objective_class(objective).compares:
            fits = objective in objectives_for(kind)
        else:  # chats, text and tokens can share a call
            fits = not objective_class(default_objective(row)).compares
        if not fits:
            raise InputError(f"Row {number} holds {kind}, so it cannot train objective {objective}.")
        guess = label_guess(row, self._finder, self.encoder.config.objective)
        if guess:
            note(guess.text, guess.remedy)
        if shape not in self._stated_shapes:
            self._stated_shapes.add(shape)
            console.say(f"Rows are read as {shape}, whose objective is {objective}.")

    def _losses(self, encoded: EncodedRow, number: int) -> list[Remark]:
        """Return what a row that was given lost, or raise if that must stop the call."""
        error = encoded.error
        if isinstance(error, Dropped):
            return [Remark(ROWS, f"nothing is trained: it is a row {error}", error.remedy)]
        if isinstance(error, BadRow) and self.encoder.config.skips_bad_rows:
            return [Remark(ROWS, f"nothing is trained: {error}", error.remedy)]
        if error:
            raise row_error(f"Row {number}", error)
        if encoded.rendered.truncated:
            return [Remark(ROWS, "the end is cut at max_length, with no end token added", "Raise `max_length`.")]
        return []
