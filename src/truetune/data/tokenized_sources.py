"""Take a run's sources from their files to the token cache. The first rows settle the objective and the template."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from truetune.config import Source
from truetune.data.blend import weights_of
from truetune.data.cache.chunks import ChunkReader
from truetune.data.cache.lookup import cached_store, tokenizer_digest
from truetune.data.cache.token_store import TokenStore
from truetune.data.cache.tokenizing import TokenizeTask
from truetune.data.config import DataConfig
from truetune.data.rendering.chat_templates import need_eos
from truetune.data.rendering.prerendered import Prerendered
from truetune.data.repeats import REPEATED, drop_repeats
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.columns import default_objective, label_guess
from truetune.data.schemas.images import images_of
from truetune.data.schemas.rows import WITH_LABELS, Document, Kind, kind_of
from truetune.data.sources.opening import Opened, first_rows
from truetune.errors import InputError
from truetune.notices import notice, send
from truetune.objectives import objective_class, objectives_for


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
    """A run's tokenized sources, with the objective and date that they were read under."""

    objective: str
    train: list[Part]
    eval: list[Part]
    template_date: str | None


def load(encoder: RowEncoder) -> Loaded:
    """Tokenize `data` and `eval_data`, or find them in the cache."""
    config = encoder.config
    weights_of(config.data)  # refuses before any tokenizing
    train = [encoder.open(source) for source in config.data]
    sources = train + [encoder.open(source, evaluation=True) for source in config.eval_data]
    given = config.objective
    if not given and all(_has_labels(encoder, opened) for opened in train):
        given = _objective_for_labels(train[0])
        sources = [_read_as(encoder, opened, given) for opened in sources]
        train = sources[: len(train)]
    has_chats = _settle_template(encoder, sources)
    objective = _settle_objective(encoder, given, train, sources)
    _check_settings(config, has_chats)
    if has_chats:
        _say_unread_variables(encoder)
    date = encoder.printed_date if has_chats else None
    prompting = [tokenizer_digest(encoder.tokenizer), dict(encoder.prompting.variables), date]
    parts = []
    for opened in sources:
        task = _task(encoder, opened, objective, has_chats)
        if opened.source.streams:
            reader = ChunkReader(task, config.stream_buffer, config.shuffle_seed)
            parts.append(Part(opened.source, task.kind, reader.first.store, reader))
        else:
            store = cached_store(task, Path(opened.source.path).name, prompting)
            parts.append(Part(opened.source, task.kind, store))
    if config.deduplicate:
        drop_repeats([part.store for part in parts[: len(train)]])
    return Loaded(objective, parts[: len(train)], parts[len(train) :], date)


def objective_of_labels(encoder: RowEncoder) -> str | None:
    """Return the objective with labels, if the settings name it or the rows would pick it."""
    config = encoder.config
    if config.objective:
        if objective_class(config.objective).has_labels:
            return config.objective
        return None
    with suppress(InputError):  # rows that are prompts alone
        if all(_has_labels(encoder, encoder.open(source)) for source in config.data):
            return objectives_for(WITH_LABELS)[0]
    return None


def _has_labels(encoder: RowEncoder, opened: Opened) -> bool:
    has_label = any(isinstance(row, Document) and row.has_label for row in opened.sample)
    return has_label and not _holds_chats(encoder, opened)


def _objective_for_labels(opened: Opened) -> str:
    objective = objectives_for(WITH_LABELS)[0]
    notice(
        "objective_guessed",
        f"{opened.source.path} has a text and a label in its rows, so the objective is {objective}.",
        remedy=f"To learn the text alone, set `objective={objectives_for('text')[0]}`.",
    )
    return objective


def _read_as(encoder: RowEncoder, opened: Opened, objective: str) -> Opened:
    finder = encoder.finder(opened.source, objective)
    return first_rows(opened.source, opened.files, finder, encoder.config.skips_bad_rows)


def _settle_template(encoder: RowEncoder, sources: list[Opened]) -> bool:
    """Give the tokenizer the template that the first rows need, and return whether they need one."""
    rows = [row for opened in sources for row in opened.sample]
    kinds = {kind_of(row) for row in rows}
    encoder.use_chosen_template()
    if any(images_of(row) for row in rows):
        encoder.use_image_template()
    if "text" in kinds:
        need_eos(encoder.tokenizer)
    has_chats = bool(kinds - {"text", "tokens"})
    if has_chats and encoder.template.ending.notice:
        send(encoder.template.ending.notice)
    return has_chats


def _holds_chats(encoder: RowEncoder, opened: Opened) -> bool:
    """Return whether chats, rendered or not, are among a source's first rows."""
    if any(kind_of(row) == "chats" for row in opened.sample):
        return True
    template = encoder.template_if_any()
    if template is None or opened.is_text_file:
        return False
    prerendered = Prerendered(template)
    return any(isinstance(row, Document) and prerendered.chat(row.text) for row in opened.sample)


def _is_windowed(encoder: RowEncoder, opened: Opened, objective: str, has_chats: bool) -> bool:
    """Text is cut into windows, unless its rows are examples: chats, or all that SFT was given."""
    if kind_of(opened.first) != "text":
        return False
    traits = objective_class(objective)
    if "chats" not in traits.rows:
        return True
    if "chats" in traits.default_for and not has_chats and not opened.is_text_file:
        return False
    return not _holds_chats(encoder, opened)


def _task(encoder: RowEncoder, opened: Opened, objective: str, has_chats: bool) -> TokenizeTask:
    traits = objective_class(objective)
    kind = kind_of(opened.first)
    if _is_windowed(encoder, opened, objective, has_chats):
        if traits.continues_text and _holds_chats(encoder, opened):
            text = f"{opened.source.path} holds chats, which pretrain cuts into windows."
            notice("chats_in_windows", text, remedy="`objective=sft` keeps them whole.")
        options = replace(encoder.options(objective), max_length=0)
    else:
        kind = "chats" if kind == "text" else kind
        options = encoder.options(objective, whole_text=kind == "chats" and "text" in traits.rows)
    return TokenizeTask(encoder, opened.files, encoder.finder(opened.source, objective), kind, options)


def _settle_objective(encoder: RowEncoder, given: str | None, train: list[Opened], sources: list[Opened]) -> str:
    """Return the objective that was given, or that the first source calls for. Every source must fit it."""
    objective = given or default_objective(sources[0].first)
    guessed_text = not given and objective_class(objective).continues_text
    if guessed_text and any(_holds_chats(encoder, opened) for opened in train):
        objective = objectives_for("chats")[0]
        text = f"The data holds chats as well as text, or as its text, so the objective is {objective}."
        notice("objective_guessed", text, settings=["objective"])
    for opened in sources:
        guess = label_guess(opened.first, opened.finder, given)
        if guess:
            notice("label_guessed", f"In {opened.source.path}, {guess.text}.", remedy=guess.remedy)
        _check_fits(opened, objective, None if given else sources[0].source.path)
    return objective


def _check_fits(opened: Opened, objective: str, chosen_by: str | None) -> None:
    traits = objective_class(objective)
    kind = kind_of(opened.first)
    name = opened.source.path
    if objective not in objectives_for(kind):
        why = f", which {chosen_by} calls for" if chosen_by else ""
        remedy = "Change `objective`, or choose other `columns`."
        if traits.continues_text:
            remedy = "To train on every token of a chat, set `train_on=all`."
        if traits.has_labels and kind == "text":
            remedy = "Name the column of its labels with `columns=label=NAME`, or change `objective`."
        raise InputError(
            f"{name} holds {kind}, so it cannot train objective {objective}{why}. "
            f"Its shape is {opened.shape}, which trains {' or '.join(objectives_for(kind))}.",
            remedy=remedy,
        )
    if traits.chosen_only and kind in ("preference pairs", "labelled answers"):
        which = "chosen" if kind == "preference pairs" else "desirable"
        text = f"{name} holds {kind}, and the objective is {objective}: only the {which} answers are trained."
        notice("good_answers_only", text, settings=["objective"])


def _say_unread_variables(encoder: RowEncoder) -> None:
    for name in encoder.template.unheeded(encoder.config.chat_template_kwargs or {}):
        text = f"{name}, in chat_template_kwargs, has no effect: the chat template never reads it."
        notice("setting_ignored", text, settings=["chat_template_kwargs"])


def _check_settings(config: DataConfig, has_chats: bool) -> None:
    if config.split:
        raise InputError(
            "split divides Megatron files only.",
            settings=["split"],
            remedy="Use `eval_fraction`, or `dataset_split` to pick a split.",
        )
    if any(source.weight is not None for source in config.eval_data):
        text = "The weights in eval_data are ignored: each of its rows is evaluated once."
        notice("setting_ignored", text, settings=["eval_data"])
    if not has_chats:
        for name in config.changed("train_on", "chat_template_kwargs"):
            notice("setting_ignored", f"{name} is ignored: the data holds no chats.", settings=[name])
