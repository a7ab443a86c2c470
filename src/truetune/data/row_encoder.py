"""The one way from rows to tokens: trees to train on, and prompts to sample from.

Training, streams, the Trainer's calls, evaluation, samples, `chat`, `serve`, `generate` and rollouts all come through
here. So a prompt has the very tokens that training puts before its answer. The encoder takes a row at a time;
`given_rows.py`, `prompt_rows.py` and `cache/` take many.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from truetune.config import RunConfig, Source
from truetune.core.prompting import Prompting, PromptTokens
from truetune.data.config import DataConfig, template_date
from truetune.data.images.processor import processor_of, use_processor_template
from truetune.data.rendering.chat_templates import install_template
from truetune.data.rendering.renderer import Options, Rendered, Renderer
from truetune.data.rendering.template import Template
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.schemas.images import chat_with_images
from truetune.data.schemas.messages import read_messages, read_tools, said, with_system
from truetune.data.schemas.prompt_shapes import Question
from truetune.data.schemas.remarks import Remark, collected_remarks
from truetune.data.schemas.rows import (
    BadRow,
    Chat,
    Document,
    Dropped,
    Pair,
    Row,
    RowError,
    Tokens,
)
from truetune.data.sources.opening import Opened, files_of, first_rows
from truetune.data.tokenizers.encoder import TextEncoder
from truetune.errors import InputError
from truetune.objectives import objective_class

PROMPT_TOO_LONG = "prompt_too_long"  # the code of the error for a prompt that fills the model's context
ANY_LENGTH = 1 << 30  # a max_length that cuts nothing
_EXCHANGE = Chat([said("user", "Hello"), said("assistant", "Hello")])


class PromptTooLong(BadRow):
    """A prompt leaves no room for an answer in the model's context."""


@dataclass
class EncodedRow:
    """What became of one row."""

    rendered: Rendered = field(default_factory=Rendered)  # it has no paths if there is an error
    error: RowError | None = None
    remarks: set[Remark] = field(default_factory=set)


class RowEncoder:
    """Turns rows into trees and prompts, as one model is prompted.

    Args:
        prompting: The tokenizer, which may be given a chat template and new tokens, and the template's defaults.
        config: How rows are read and cut. The defaults serve where there are only prompts.
        vocabulary: The model's number of embeddings, where it is above the tokenizer's.
        context: The model's number of positions. A prompt that fills them is refused.

    Examples:
        >>> encoder = RowEncoder(Prompting(tokenizer, system_prompt="Route the ticket."))
        >>> prompt = encoder.chat_prompt([{"role": "user", "content": "My card was declined."}])
    """

    def __init__(
        self,
        prompting: Prompting,
        config: DataConfig | None = None,
        *,
        vocabulary: int = 0,
        context: int | None = None,
    ) -> None:
        self.prompting = prompting
        self.config = config or DataConfig()
        self.tokenizer = prompting.tokenizer
        self.context = context
        self.trained_stop_token_ids: set[int] = set()  # the tokens that have ended a turn in rows that were given
        self._vocabulary = vocabulary
        if prompting.date:
            self._today = datetime.fromisoformat(prompting.date)
        else:
            self._today = datetime.now()
        self._has_chosen_template = False
        self._text: TextEncoder | None = None
        self._template: Template | None = None
        self._renderers: dict[tuple[Options, Template | None], Renderer] = {}

    @classmethod
    def of(
        cls, config: RunConfig, prompting: Prompting, vocabulary: int = 0, context: int | None = None
    ) -> "RowEncoder":
        """Make the encoder of a run's rows, for a model that is prompted so. The template gets the run's first day."""
        dated = replace(prompting, date=template_date(config))
        return cls(dated, DataConfig.of(config), vocabulary=vocabulary, context=context)

    def with_config(self, **changes: Any) -> "RowEncoder":
        """Return an encoder for the same model, with these fields of `config` changed."""
        config = replace(self.config, **changes)
        return RowEncoder(self.prompting, config, vocabulary=self._vocabulary, context=self.context)

    # The tokenizer and its template

    @property
    def vocabulary(self) -> int:
        return max(self._vocabulary, self.text.size)

    @property
    def text(self) -> TextEncoder:
        """The encoder of text that has been through the template, or needs none."""
        if self._text is None:
            self._text = TextEncoder(self.tokenizer)
        return self._text

    @property
    def template(self) -> Template:
        """The chat template. A tokenizer that has none is given the plain format."""
        self.use_chosen_template()
        if self._template is None:
            install_template(self.tokenizer, None)
            self._template = Template(self.text, self.prompting.variables, self._today)
        return self._template

    def template_if_any(self) -> Template | None:
        """Return the template if the tokenizer has one that works. Text needs none, but one tells a saved chat."""
        self.use_chosen_template()
        if self.tokenizer.chat_template:
            with suppress(InputError):
                return self.template
        return None

    def use_chosen_template(self) -> None:
        """Put the template that `chat_template` names on the tokenizer, with any tokens that it adds."""
        if self.config.chat_template and not self._has_chosen_template:
            install_template(self.tokenizer, self.config.chat_template)
            self._has_chosen_template = True
            self._text = None

    def use_image_template(self) -> None:
        """Change to the processor's template, where only that one shows images."""
        if self.config.chat_template:
            return
        before = self.tokenizer.chat_template
        use_processor_template(self.tokenizer)
        if self.tokenizer.chat_template != before:
            self._template = None

    @property
    def printed_date(self) -> str | None:
        """The day that the template prints, if it prints one."""
        if "strftime_now" in str(self.tokenizer.chat_template):
            return self._today.date().isoformat()
        return None

    @property
    def continues_text(self) -> bool:
        """Whether a lone string is the start of a document, and not a user's message."""
        if self.config.objective:
            return objective_class(self.config.objective).continues_text
        return not self.prompting.is_chat and not self.trained_stop_token_ids

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens that end an answer: the template's, and those that the model brings."""
        return sorted({*self.template_stop_token_ids, *self.prompting.stop_token_ids})

    @property
    def template_stop_token_ids(self) -> list[int]:
        """The tokens with which the template ends an answer, or a turn of tool calls."""
        self.use_chosen_template()
        if not self.tokenizer.chat_template or self.continues_text:
            return []
        endings = (self.template.closing, self.template.call_closing)
        lasts = {token for ending in endings for token in self.text.encode(ending)[-1:]}
        return sorted(lasts & self.text.marker_id_set)

    def marker_token_ids(self) -> tuple[int, ...]:
        """Return the special tokens that the template puts around an exchange, whose rows an adapter may train."""
        self.use_chosen_template()
        if not self.tokenizer.chat_template:
            return ()
        options = replace(self.options(self.config.objective), max_length=ANY_LENGTH, min_length=0)
        rendered = self._renderer(options, self.template).render(_EXCHANGE)
        self.trained_stop_token_ids |= rendered.stops
        return tuple(sorted(self.text.marker_id_set.intersection(rendered.tree.paths[0].tokens.tolist())))

    # Rows to trees

    def open(self, source: Source, evaluation: bool = False) -> Opened:
        """Find a source's files and read its first rows. With `evaluation`, its default split is a held-out one."""
        source, files = files_of(source, self.config, evaluation)
        return first_rows(source, files, self.finder(source, self.config.objective), self.config.skips_bad_rows)

    def finder(self, source: Source, objective: str | None) -> ShapeFinder:
        """Return the reader of a source's rows. What the source leaves open, the settings decide."""
        source = self.with_row_settings(source)
        return ShapeFinder(
            source.columns,
            objective,
            source.prompt_format,
            source.system_prompt,
            source.drop_system_message,
            takes_images=processor_of(self.tokenizer) is not None,
        )

    def options(self, objective: str | None, whole_text: bool = False) -> Options:
        """Return what decides a row's tokens under an objective."""
        self.use_chosen_template()
        return Options(
            max_length=self.config.max_length,
            too_long=self.config.too_long,
            train_on=self.config.train_on,
            chosen_only=objective_class(objective).chosen_only,
            classifier=objective_class(objective).classifier,
            vocabulary=self.vocabulary,
            whole_text=whole_text,
            min_length=self.config.min_length,
        )

    def encode_row(
        self, value: object, finder: ShapeFinder, options: Options, folder: Path, check: Callable[[Row, str], None]
    ) -> EncodedRow:
        """Read one row and render it. `check` sees the row and its shape in between, and may refuse it."""
        with row_outcome() as encoded:
            if isinstance(value, BadRow):
                raise value
            row, shape = finder.read(value, folder)
            check(row, shape)
            encoded.rendered = self._renderer(options, self._template_for(row, options)).render(row)
        return encoded

    def _template_for(self, row: Row, options: Options) -> Template | None:
        if isinstance(row, Chat | Pair):
            return self.template
        if isinstance(row, Document) and options.whole_text:
            return self.template_if_any()
        return None

    def _renderer(self, options: Options, template: Template | None) -> Renderer:
        if (options, template) not in self._renderers:
            self._renderers[options, template] = Renderer(self.text, template, options)
        return self._renderers[options, template]

    def with_row_settings(self, source: Source) -> Source:
        """Fill in what a source leaves open about its rows, from the settings and the model."""
        defaults: dict[str, Any] = {
            "columns": self.config.columns,
            "prompt_format": self.config.prompt_format,
            "system_prompt": self.prompting.system_prompt,
            "drop_system_message": self.config.drop_system_message,
        }
        return replace(source, **{name: value for name, value in defaults.items() if getattr(source, name) is None})

    # Rows to prompts

    def prompt(self, question: Question) -> PromptTokens:
        """Return the tokens that ask for an answer to a question that has been read. Raises `BadRow` or `Dropped`."""
        limit = self.context or ANY_LENGTH
        if isinstance(question, Chat):
            prompt = self._developer_or_system(question, limit)
        elif isinstance(question, Tokens):
            prompt = PromptTokens([int(token) for token in question.ids])
        else:
            prompt = PromptTokens(self.text.start_of_document(question.text, limit))
        self._check_prompt(prompt.ids, limit)
        return prompt

    def text_prompt(self, text: str) -> PromptTokens:
        """Return the tokens from which the model continues `text`."""
        with _as_input_error("This prompt"):
            return self.prompt(Document(text))

    def chat_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: object = None,
        variables: Mapping[str, object] | None = None,
        *,
        adds_system: bool = True,
        with_images: bool = False,
        continues: bool = False,
    ) -> PromptTokens:
        """Return the tokens that ask for the next answer of a conversation.

        Args:
            messages: The conversation. A model that continues text is given the last message alone.
            tools: Definitions of the tools that the model may call.
            variables: The template's variables, over the model's defaults.
            adds_system: Whether a conversation with no system message gets the model's system prompt.
            with_images: Whether image parts are read. They can name files, so a server checks them first.
            continues: Whether the last message is an answer that has begun, which the model is to go on with.

        Raises:
            InputError: With the code `PROMPT_TOO_LONG` where the prompt fills the model's context.
        """
        with _as_input_error("This conversation"):
            if with_images:
                chat = chat_with_images(messages)
            else:
                chat = Chat(read_messages(list(messages), "messages"))
            if not chat.messages:
                raise BadRow("it has no messages")
            if self.continues_text:
                if chat.images:
                    raise BadRow("a model with no chat template takes only strings")
                return self.prompt(Document(chat.messages[-1]["content"]))
            turns = with_system(chat.messages, self.prompting.system_prompt if adds_system else None)
            given = json.dumps(dict(variables)) if variables else None
            chat = replace(chat, messages=turns, tools=read_tools(tools), variables=given, finished=not continues)
            return self.prompt(chat)

    def _developer_or_system(self, chat: Chat, limit: int) -> PromptTokens:
        """OpenAI's clients and files say `developer`, where most templates know only `system`."""
        try:
            return self._rendered_prompt(chat, limit)
        except Dropped:
            known = [each | {"role": "system"} if each["role"] == "developer" else each for each in chat.messages]
            return self._rendered_prompt(replace(chat, messages=known), limit)

    def _rendered_prompt(self, chat: Chat, limit: int) -> PromptTokens:
        if chat.images:
            self.use_image_template()
        options = Options(max_length=limit, too_long="error", train_on="answers", chosen_only=False, vocabulary=0)
        renderer = self._renderer(options, self.template)
        if chat.finished:
            return renderer.prompt(chat)
        # It ends with the start of its answer, which gets the tokens that training gives one that was cut.
        (path,) = renderer.render(replace(chat, start=len(chat.messages) - 1)).tree.paths
        return PromptTokens(path.tokens.tolist(), path.images)

    def _check_prompt(self, ids: list[int], limit: int) -> None:
        if not ids:
            raise BadRow("its prompt has no tokens")
        if len(ids) >= limit:
            if self.text.is_whole(ids, limit):
                size = f"{len(ids):,}"
            else:
                size = f"at least {len(ids):,}"
            raise PromptTooLong(f"its prompt has {size} tokens, and the model's context is {limit:,}")
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocabulary:
                raise BadRow(f"token id {token} is outside the vocabulary of {self.vocabulary:,}")


@contextmanager
def row_outcome() -> Iterator[EncodedRow]:
    """Collect the remarks on the row that the block encodes, and its error if it has one."""
    with collected_remarks() as remarks:
        encoded = EncodedRow(remarks=remarks)
        try:
            yield encoded
        except RowError as error:
            encoded.error = error


@contextmanager
def _as_input_error(subject: str) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        code = "bad_prompt"
        if isinstance(error, PromptTooLong):
            code = PROMPT_TOO_LONG
        if isinstance(error, Dropped):
            cause = f"it is one {error}"
        else:
            cause = str(error)
        raise InputError(f"{subject} cannot be used: {cause}.", code=code) from None
