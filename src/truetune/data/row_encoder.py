"""Rows that are in memory as trees, with no file and no cache: what the Trainer does with the rows of one call."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from truetune import console
from truetune.config import Settings
from truetune.core.tree import Tree
from truetune.data.config import DataConfig
from truetune.data.findings import rows as counted
from truetune.data.rendering.chat_templates import install_template
from truetune.data.rendering.renderer import Options, Rendered, Renderer, TooLong
from truetune.data.rendering.template import Template
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.schemas.ledger import Ledger, Remark, note, remarks
from truetune.data.schemas.rows import BadRow, Chat, Document, Dropped, Pair, Row, kind_of
from truetune.data.sources.in_memory import json_lines
from truetune.data.tokenized_sources import default_objective, label_guess, template_for_text
from truetune.data.tokenizers.encoder import Encoder
from truetune.errors import InputError
from truetune.objectives import OBJECTIVES, objectives_for

_EXCHANGE = Chat([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}])


class EncodedRows(NamedTuple):
    trees: list[Tree]  # one for each row; that of a dropped row has no paths
    objective: str | None  # that the first row calls for


class RowEncoder:
    def __init__(self, settings: Settings, tokenizer: Any, vocabulary: int) -> None:
        """May give `tokenizer` a chat template and new tokens."""
        if settings.chat_template:
            install_template(tokenizer, settings.chat_template)
        self._settings, self._tokenizer = settings, tokenizer
        self._finder = ShapeFinder(
            settings.columns,
            settings.objective,
            settings.prompt_format,
            settings.system_prompt,
            settings.drop_system_message,
        )
        self._encoder, self._stated = Encoder(tokenizer), set[Remark]()
        self._options = Options(
            max_length=DataConfig.of(settings).max_length,
            too_long=settings.too_long,
            train_on=settings.train_on,
            chosen_only=bool(settings.objective) and OBJECTIVES[str(settings.objective)].chosen_only,
            scored=bool(settings.objective) and OBJECTIVES[str(settings.objective)].classifier,
            vocabulary=max(vocabulary, len(tokenizer)),
            whole_text=True,
            min_length=settings.min_length or 0,
        )
        self._shapes: set[str] = set()  # those that have been stated
        self._without_template = Renderer(self._encoder, None, self._options)
        self.stop_token_ids: set[int] = set()  # the trained tokens that have ended a turn

    @cached_property
    def _with_template(self) -> Renderer:
        settings = self._settings
        install_template(self._tokenizer, settings.chat_template)
        today = datetime.fromisoformat(settings.template_date) if settings.template_date else datetime.now()
        template = Template(self._encoder, settings.chat_template_kwargs or {}, today)
        return Renderer(self._encoder, template, self._options)

    @cached_property
    def _for_text(self) -> Renderer:
        template = template_for_text(self._encoder, self._settings.chat_template_kwargs or {}, datetime.now())
        return Renderer(self._encoder, template, self._options)

    def marker_token_ids(self) -> tuple[int, ...]:
        """The special tokens that the template puts around an exchange, whose rows an adapter may have to train."""
        if not self._tokenizer.chat_template:
            return ()
        whole = replace(self._options, max_length=1 << 20, min_length=0)
        made = Renderer(self._encoder, self._with_template.template, whole).render(_EXCHANGE)
        self.stop_token_ids |= made.stops
        return tuple(sorted({*made.tree.paths[0].tokens.tolist()} & {*self._encoder.marker_ids.values()}))

    def encode(self, rows: Any) -> EncodedRows:
        if isinstance(rows, str | bytes | Mapping):
            raise InputError(f"Expected a list of rows; got {rows!r:.80}.")
        trees, objective, said = [], self._settings.objective, Counter[str]()
        ledger = Ledger()
        for number, line in enumerate(json_lines(rows, self._settings.columns), 1):
            try:
                with remarks() as found:
                    row, shape = self._finder.read(json.loads(line))
                    if guess := label_guess(row, self._finder, self._settings.objective):
                        note(guess)
                ledger.add(found - self._stated, 0, number)
                objective = objective or default_objective(row)
                self._check_kind(row, objective, number)
                if shape not in self._shapes:
                    self._shapes.add(shape)
                    console.say(f"Rows are read as {shape}, whose objective is {objective}.")
                made = self._render(row)
            except Dropped as reason:
                made = Rendered(notes={f"nothing is trained: it is a row {reason}"})
            except (BadRow, TooLong) as fault:
                if self._settings.bad_rows != "skip" or isinstance(fault, TooLong):
                    raise InputError(f"Row {number}: {fault}.") from None
                made = Rendered(notes={f"nothing is trained: {fault}"})
            trees.append(made.tree)
            self.stop_token_ids |= made.stops
            said.update([*made.notes, *["the end is cut at max_length, with no end token added"] * made.truncated])
        for text, count in said.items():
            console.notice(f"In {counted(count)} of {len(trees):,}, {text}.")
        for remark in ledger.lines("this call", lambda _, number: f"row {number}"):
            console.notice(remark)
        self._stated.update(ledger.entries)  # every call would repeat them
        return EncodedRows(trees, objective)

    def _check_kind(self, row: Row, objective: str, number: int) -> None:
        kind = kind_of(row)
        mixes = not self._settings.objective and not OBJECTIVES[objective].compares
        if OBJECTIVES[default_objective(row)].compares if mixes else objective not in objectives_for(kind):
            raise InputError(f"Row {number} holds {kind}, so it cannot train objective {objective}.")

    def _render(self, row: Row) -> Rendered:
        if isinstance(row, Chat | Pair):
            return self._with_template.render(row)
        return (self._for_text if isinstance(row, Document) else self._without_template).render(row)
