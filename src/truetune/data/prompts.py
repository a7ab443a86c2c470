"""Rows as prompts to sample from. A prompt has the tokens that training would put before its answer."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from truetune import console
from truetune.config import Settings, Source
from truetune.data.config import DataConfig
from truetune.data.findings import rows as counted
from truetune.data.images.processor import use_processor_template
from truetune.data.images.prompt_ids import ids_of, spans_of
from truetune.data.rendering.chat_templates import install_template
from truetune.data.rendering.renderer import Options, Renderer
from truetune.data.rendering.template import Template, Tools
from truetune.data.schemas.images import MARK, with_parts
from truetune.data.schemas.ledger import Ledger, remarks
from truetune.data.schemas.messages import NO_CONTENT, read_messages, read_tools, said
from truetune.data.schemas.prompt_shapes import PLACEHOLDER, PromptFinder, Question
from truetune.data.schemas.rows import BadRow, Chat, Document, Dropped, Message, Tokens
from truetune.data.sources.formats.readers import read_file
from truetune.data.sources.in_memory import json_lines, with_file
from truetune.data.sources.locate import find_files
from truetune.data.sources.opening import with_defaults
from truetune.data.tokenizers.encoder import Encoder
from truetune.errors import InputError

_UNCUT = Options(max_length=1 << 30, too_long="error", train_on="answers", chosen_only=False, vocabulary=0)


@dataclass(frozen=True)
class PromptRow:
    number: int  # from 1, through all the sources; a skipped row keeps its number
    origin: str
    ids: list[int]
    question: Question
    reference: str | None  # the row's own answer
    columns: dict[str, Any]  # the whole row, as it was read

    @property
    def prompt(self) -> str | list[Message] | list[int]:
        """A string where the row gave one alone, and otherwise its messages or its tokens."""
        question = self.question
        if not isinstance(question, Chat):
            return question.text if isinstance(question, Document) else question.ids
        return (
            question.messages[0]["content"] if question.bare_prompt and len(question.messages) == 1 else self.messages
        )

    @property
    def messages(self) -> list[Message]:
        messages = self.question.messages if isinstance(self.question, Chat) else []
        messages = [with_parts(message) if MARK in message["content"] else message for message in messages]
        return [{key: value for key, value in message.items() if key != NO_CONTENT} for message in messages]

    @property
    def last_message(self) -> str:
        """Its text, for a log. Empty where the prompt is no chat."""
        return self.question.messages[-1]["content"].replace(MARK, "<image>") if isinstance(self.question, Chat) else ""

    @property
    def tools(self) -> Tools:
        return self.question.tools if isinstance(self.question, Chat) else None


class PromptReader:
    """`context` is the model's number of positions. May give `tokenizer` a chat template and new tokens."""

    def __init__(self, settings: Settings, tokenizer: Any, vocabulary: int = 0, context: int | None = None) -> None:
        if settings.chat_template:
            install_template(tokenizer, settings.chat_template)
        else:
            use_processor_template(tokenizer)
        self._config, self._date = DataConfig.of(settings), settings.template_date
        self._tokenizer, self._encoder = tokenizer, Encoder(tokenizer)
        self._has_environment = bool(settings.environment_factory)
        self._vocabulary, self._context = max(vocabulary, len(tokenizer)), context

    @cached_property
    def template(self) -> Template:
        install_template(self._tokenizer, None)
        today = datetime.fromisoformat(self._date) if self._date else datetime.now()
        return Template(self._encoder, self._config.chat_template_kwargs, today)

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self._encoder, self.template, _UNCUT)

    @property
    def stop_token_ids(self) -> list[int]:
        """The template's end of a turn."""
        if not self._tokenizer.chat_template or self._config.objective == "pretrain":
            return []
        endings = self.template.closing, self.template.call_closing
        lasts = {token for ending in endings for token in self._encoder.encode(ending)[-1:]}
        return sorted(lasts & set(self._encoder.marker_ids.values()))

    def read(self, sources: Sequence[Source], evaluation: bool = False) -> list[PromptRow]:
        rows = self._rows(self._values(sources, evaluation), self._config.bad_rows == "skip")
        if not rows:
            raise InputError(f"{', '.join(source.path or 'The data' for source in sources)} has no prompts.")
        return rows

    def read_given(self, prompts: Any) -> list[PromptRow]:
        """Each of `prompts` is a string, a list of messages, a list of token ids or a row."""
        if isinstance(prompts, str | bytes | Mapping):
            raise InputError(f"Expected a list of prompts; got {prompts!r:.80}.")
        config = self._config
        system = config.system_prompt, config.drop_system_message
        finder = PromptFinder(config.columns, None, config.prompt_format, *system)
        values = map(json.loads, json_lines(prompts, config.columns))
        bare = PromptFinder(None, None, None, *system)  # `columns` and `prompt_format` are for rows
        places = (
            (f"Prompt {number}", Path(), finder if isinstance(value, dict) else bare, self._as_row(value))
            for number, value in enumerate(values, 1)
        )
        return self._rows(places, skip=False)

    def encode_chat(self, messages: Any, tools: Any = None) -> list[int]:
        """The tokens that ask for the next answer. Raises `BadRow` or `Dropped`."""
        return self.encode(Chat(read_messages(messages, "messages"), tools=read_tools(tools)))

    def encode(self, question: Question, notes: Counter[str] | None = None) -> list[int]:
        if isinstance(question, Chat):
            asked = question.messages
            made = self._renderer.render(
                replace(question, messages=[*asked, said("assistant", PLACEHOLDER)], start=len(asked))
            )
            (path,) = made.tree.paths
            ids = ids_of(path.cut(int(path.trained.argmax())))
            (Counter() if notes is None else notes).update(made.notes)
        else:
            ids = question.ids if isinstance(question, Tokens) else self._text(question.text)
        if not ids:
            raise BadRow("its prompt has no tokens")
        if wrong := [token for token in (min(ids), max(ids)) if not 0 <= token < self._vocabulary]:
            raise BadRow(f"token id {wrong[0]} is outside the vocabulary of {self._vocabulary:,}")
        if self._context and len(ids) >= self._context:
            raise BadRow(f"its prompt has {len(ids):,} tokens, and the model's context is {self._context:,}")
        return ids if spans_of(ids) else list(map(int, ids))

    def _text(self, text: str) -> list[int]:
        opening, ids, tokenizer = self._encoder.opening, self._encoder.encode(text), self._tokenizer
        starts = [token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None]
        return (ids if ids[: len(opening)] == opening else opening + ids) or starts[:1]

    def _as_row(self, value: Any) -> dict[str, Any]:
        if isinstance(value, dict):
            return value
        if isinstance(value, list):
            return {"input_ids" if value and isinstance(value[0], int) else "messages": value}
        return {"text" if self._config.objective == "pretrain" else "prompt": value}

    def _values(self, sources: Sequence[Source], evaluation: bool) -> Iterator[tuple[str, Path, PromptFinder, Any]]:
        for given in sources:
            source = with_file(with_defaults(given, self._config, evaluation), evaluation)
            finder = PromptFinder(
                source.columns, None, source.prompt_format, source.system_prompt, source.drop_system_message
            )
            for file in find_files(source, evaluation):
                yield from (
                    (file.place(line), file.path.parent, finder, value) for line, value in read_file(file, finder.knows)
                )

    def _rows(self, values: Iterable[tuple[str, Path, PromptFinder, Any]], skip: bool) -> list[PromptRow]:
        rows, skipped, notes = [], [], Counter[str]()
        ledger, places = Ledger(), dict[int, str]()
        for number, (origin, folder, finder, value) in enumerate(values, 1):
            try:
                if isinstance(value, BadRow):
                    raise value
                with remarks() as found:
                    question, reference = finder.question(value, folder, self._has_environment)
                found = {remark for remark in found if remark.about != "column"}  # a reward can read any column
                places |= {number: origin} if found - ledger.entries.keys() else {}
                ledger.add(found, 0, number)
                columns = value if isinstance(value, dict) else {"messages": value}  # a line can be a chat alone
                rows.append(PromptRow(number, origin, self.encode(question, notes), question, reference, columns))
            except (BadRow, Dropped) as fault:
                skipped.append(f"{origin}: {'it is a row ' * isinstance(fault, Dropped)}{fault}.")
                if not skip:
                    advice = "" if origin.startswith("Prompt ") else " To leave such rows out, set --bad_rows skip."
                    raise InputError(skipped[0] + advice) from None
        if skipped:
            console.notice(f"Skipped {counted(len(skipped))} with no usable prompt. The first is {skipped[0]}")
        for remark in ledger.lines("the prompts", lambda _, number: places[number]):
            console.notice(remark)
        for note, count in notes.items():
            console.notice(f"In {counted(count)} of {len(rows):,}, {note}.")
        return rows
