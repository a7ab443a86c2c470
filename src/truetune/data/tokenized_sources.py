"""Take sources from their files to the token cache: shape, objective, template, and rendering."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from truetune import console
from truetune.config import Settings, Source
from truetune.config.groups.objective import ObjectiveName
from truetune.data.blend import weights_of
from truetune.data.cache.chunks import ChunkReader
from truetune.data.cache.lookup import cached_store, tokenizer_digest
from truetune.data.cache.token_store import TokenStore
from truetune.data.cache.tokenizing import TokenizeTask
from truetune.data.config import DataConfig
from truetune.data.images.processor import processor_of, use_processor_template
from truetune.data.rendering.chat_templates import install_template, need_eos
from truetune.data.rendering.prerendered import Prerendered
from truetune.data.rendering.renderer import Options, Renderer
from truetune.data.rendering.template import Template
from truetune.data.repeats import REPEATED, drop_repeats
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.schemas.images import images_of
from truetune.data.schemas.rows import Document, Kind, Row, Tokens, kind_of
from truetune.data.sources.formats.readers import format_named
from truetune.data.sources.opening import Opened, finder_for, open_source
from truetune.data.tokenizers.encoder import Encoder
from truetune.errors import InputError
from truetune.objectives import OBJECTIVES, objectives_for

_ALL_TOKENS = "To train on every token of a chat, set --train_on all."


@dataclass(frozen=True)
class Part:
    """One source, tokenized."""

    source: Source
    kind: Kind
    store: TokenStore
    reader: ChunkReader | None = None  # of a streamed source, whose `store` is its first chunk

    @property
    def name(self) -> str:
        return self.source.path

    @property
    def has_no_rows(self) -> bool:
        """One that only repeats earlier sources has them there."""
        return not len(self.store) and REPEATED not in self.store.dropped()


@dataclass(frozen=True)
class Loaded:
    objective: ObjectiveName
    train: list[Part]
    eval: list[Part]
    template_date: str | None
    config: DataConfig


def load(settings: Settings, tokenizer: Any, vocab_size: int | None) -> Loaded:
    settings.need("data")
    weights_of(settings.data)  # refuses before any tokenizing
    config = DataConfig.of(settings, takes_images=processor_of(tokenizer) is not None)
    train = [open_source(source, config) for source in settings.data]
    held_out = [open_source(source, config, evaluation=True) for source in settings.eval_data]
    kinds = {kind_of(row) for opened in train + held_out for row in opened.sample}
    if not settings.chat_template and any(images_of(row) for opened in train + held_out for row in opened.sample):
        use_processor_template(tokenizer)
    chats = bool(kinds - {"text", "tokens"})
    if chats or settings.chat_template:
        install_template(tokenizer, settings.chat_template)
    if "text" in kinds:
        need_eos(tokenizer)
    encoder = Encoder(tokenizer)
    date = template_date(settings) if chats and "strftime_now" in str(tokenizer.chat_template) else None
    variables = config.chat_template_kwargs
    today = datetime.fromisoformat(date) if date else datetime.now()
    template = Template(encoder, variables, today) if chats else template_for_text(encoder, variables, today)
    if chats and template and template.ending.fault:
        console.notice(template.ending.fault)
    objective = _objective(settings, train, held_out, template)
    _check_settings(settings, objective, chats)
    options = Options(
        max_length=config.max_length,
        too_long=config.too_long,
        train_on=config.train_on,
        chosen_only=OBJECTIVES[objective].chosen_only,
        scored=OBJECTIVES[objective].classifier,
        vocabulary=max(vocab_size or 0, len(tokenizer)),
        min_length=config.min_length,
    )
    renderer, choices = Renderer(encoder, template, options), [tokenizer_digest(tokenizer), variables, date]
    config = replace(config, objective=objective)
    parts = list(_parts(train + held_out, config, renderer, choices, chats))
    if config.deduplicate:
        drop_repeats([part.store for part in parts[: len(train)]])
    return Loaded(objective, parts[: len(train)], parts[len(train) :], date, config)


def template_for_text(encoder: Encoder, variables: dict[str, Any], today: datetime) -> Template | None:
    """Text needs no template, but one tells a chat that was saved as text."""
    with suppress(InputError):
        return Template(encoder, variables, today) if encoder.tokenizer.chat_template else None
    return None


def _has_chats(opened: Opened, template: Template | None) -> bool:
    """Whether chats, rendered or not, are among a source's first rows."""
    if any(kind_of(row) == "chats" for row in opened.sample):
        return True
    if template is None or format_named(opened.files[0].path) == "text":
        return False
    rendered = Prerendered(template)
    return any(isinstance(row, Document) and rendered.chat(row.text) for row in opened.sample)


def _is_windowed(opened: Opened, objective: str, template: Template | None, chats: bool) -> bool:
    """Text is cut into windows, unless its rows are examples: chats, or all that `sft` was given."""
    if kind_of(opened.first) != "text" or "chats" not in OBJECTIVES[objective].rows:
        return kind_of(opened.first) == "text"
    alone = objective == "sft" and not chats and format_named(opened.files[0].path) != "text"
    return not (alone or _has_chats(opened, template))


def _parts(
    sources: list[Opened], config: DataConfig, shared: Renderer, choices: list[Any], chats: bool
) -> Iterator[Part]:
    for opened in sources:
        kind, name = kind_of(opened.first), opened.source.path
        if _is_windowed(opened, config.objective, shared.template, chats):
            if config.objective == "pretrain" and _has_chats(opened, shared.template):
                console.notice(
                    f"{name} holds chats, which pretrain cuts into windows. --objective sft keeps them whole."
                )
            renderer = Renderer(shared.encoder, None, replace(shared.options, max_length=0))
        else:
            kind = "chats" if kind == "text" else kind
            whole_text = kind == "chats" and "text" in OBJECTIVES[config.objective].rows
            renderer = Renderer(shared.encoder, shared.template, replace(shared.options, whole_text=whole_text))
        finder = finder_for(opened.source, config)
        job = TokenizeTask(opened.files, finder, kind, renderer, config.bad_rows == "skip")
        if opened.source.streams:
            reader = ChunkReader(job, config.stream_buffer, config.shuffle_seed)
            yield Part(opened.source, kind, reader.first.store, reader)
            continue
        store = cached_store(job, Path(name).name, [*choices, finder.choices])
        yield Part(opened.source, kind, store)


def default_objective(row: Row) -> ObjectiveName:
    masked = isinstance(row, Tokens) and row.trained is not None and not all(row.trained[1:])
    return "sft" if masked else objectives_for(kind_of(row))[0]


def label_guess(row: Row, finder: ShapeFinder, objective: str | None) -> str | None:
    """Many a `label` is a class, and says nothing of the answer's worth."""
    if kind_of(row) != "labelled answers" or finder.names("label") or objective == "kto":
        return None
    outcome = "" if objective else ", so the objective is kto"
    return f"`label` is taken to say whether an answer is desirable{outcome}. If it does not, hide it: --columns label="


def _objective(
    settings: Settings, train: list[Opened], held_out: list[Opened], template: Template | None
) -> ObjectiveName:
    sources = train + held_out
    objective = settings.objective or default_objective(sources[0].first)
    if not settings.objective and objective == "pretrain" and any(_has_chats(opened, template) for opened in train):
        objective = "sft"
        console.notice("The data holds chats as well as text, or as its text, so the objective is sft.")
    for opened in sources:
        kind, name = kind_of(opened.first), opened.source.path
        if guess := label_guess(opened.first, opened.finder, settings.objective):
            console.notice(f"In {name}, {guess}")
        if objective not in objectives_for(kind):
            why = "" if settings.objective else f", which {sources[0].source.path} calls for"
            advice = _ALL_TOKENS if objective == "pretrain" else "Change --objective, or choose other --columns."
            raise InputError(
                f"{name} holds {kind}, so it cannot train objective {objective}{why}. "
                f"Its shape is {opened.shape}, which trains {' or '.join(objectives_for(kind))}. {advice}"
            )
        if OBJECTIVES[objective].chosen_only and kind in ("preference pairs", "labelled answers"):
            which = "chosen" if kind == "preference pairs" else "desirable"
            console.notice(
                f"{name} holds {kind}, and the objective is {objective}: only the {which} answers are trained."
            )
    return objective


def _check_settings(settings: Settings, objective: ObjectiveName, chats: bool) -> None:
    if settings.split:
        raise InputError("split divides Megatron files only. Use --eval_fraction, or --dataset_split to pick a split.")
    if settings.train_on == "all" and OBJECTIVES[objective].compares:
        raise InputError(f"train_on all cannot be used with {objective}, which compares answers only.")
    if any(source.weight is not None for source in settings.eval_data):
        console.notice("The weights in eval_data are ignored: each of its rows is evaluated once.")
    for name in [] if chats else settings.changed("train_on", "chat_template_kwargs"):
        console.notice(f"{name} is ignored: the data holds no chats.")


def template_date(settings: Settings) -> str:
    """The day that the template takes for today. A run keeps its first, so that it resumes on the same examples."""
    date = settings.template_date
    if date is None and settings.output_dir:
        try:
            date = yaml.safe_load(Path(settings.output_dir, "run.yaml").expanduser().read_bytes())["template_date"]
        except (OSError, yaml.YAMLError, KeyError, TypeError):
            date = None
    try:
        return (datetime.fromisoformat(str(date)) if date else datetime.now()).date().isoformat()
    except ValueError:
        raise InputError(f"template_date: {date!r} is not a date such as 2026-01-31.") from None
