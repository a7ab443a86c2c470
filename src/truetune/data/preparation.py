"""From a run's sources to its examples."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from truetune.config import RunConfig, Source
from truetune.core.prompting import PromptTokens
from truetune.core.tree import Examples
from truetune.data import findings
from truetune.data.blend import blended, chained, interleaved
from truetune.data.config import DataConfig
from truetune.data.labels import all_labels, label_findings
from truetune.data.pretraining.token_files import TWO_VALIDATION_SETS, is_token_file, prepare_token_files
from truetune.data.row_encoder import RowEncoder
from truetune.data.run_data import SAMPLE_PROMPTS, RunData, the_shared
from truetune.data.selection import Selection, held_out_shares, select, summarize
from truetune.data.sources.in_memory import with_file
from truetune.data.sources.opening import with_defaults
from truetune.data.stream import Stream
from truetune.data.tokenized_sources import Loaded, Part, load
from truetune.errors import InputError
from truetune.notices import send

_TEXT_PROMPT_TOKENS = 16


def with_files(config: RunConfig) -> RunConfig:
    """Write rows that are in memory to the cache, by content, and name that file in their place."""
    data = DataConfig.of(config)

    def named(source: Source, evaluation: bool) -> Source:
        if source.rows is None:
            return source
        file = with_file(with_defaults(source, data, evaluation), evaluation)
        return replace(source, path=file.path, rows=file.rows)

    return config.updated(
        data=tuple(named(source, False) for source in data.data),
        eval_data=tuple(named(source, True) for source in data.eval_data),
    )


def prepare(encoder: RowEncoder) -> RunData:
    """Make the examples of the encoder's `data` and `eval_data`. Several processes can call this at once."""
    config = encoder.config
    trains_on_pairs = uses_token_files(config.data)
    evaluates_on_pairs = uses_token_files(config.eval_data)
    if (trains_on_pairs or evaluates_on_pairs) and any(source.name for source in config.eval_data):
        text = "eval_data cannot have names in a run with Megatron files. Leave the names out."
        raise InputError(text, settings=["eval_data"])
    if config.eval_data and trains_on_pairs != evaluates_on_pairs:
        return _prepare_apart(encoder)
    if trains_on_pairs:
        return prepare_token_files(encoder)
    return _prepare_rows(load(encoder), config, encoder.prompting.labels)


def uses_token_files(sources: Sequence[Source]) -> bool:
    """Return whether any source is a file of ready tokens."""
    return any(map(is_token_file, sources))


def divide(loaded: Loaded, config: DataConfig) -> tuple[list[Selection], list[Selection]]:
    """Return each source's training examples, and each one's examples for evaluation."""
    counts = [len(select(part, config)[0]) for part in loaded.train]
    train = []
    held_out = []
    for part, share in zip(loaded.train, held_out_shares(counts, config.eval_fraction), strict=True):
        trained, held = select(part, config, share)
        train.append(trained)
        if len(held):
            held_out.append(held)
    return train, held_out + [select(part, config)[0] for part in loaded.eval]


def _prepare_rows(loaded: Loaded, config: DataConfig, model_labels: Sequence[str]) -> RunData:
    parts = loaded.train + loaded.eval
    for part in parts:
        findings.need_rows(part)
    train, held_out = divide(loaded, config)
    losses = [loss for part in parts for loss in findings.losses(part).values()]
    labels = all_labels(train + held_out, model_labels)
    for finding in losses + findings.overlap(train, held_out) + label_findings(train, held_out):
        send(finding)
    if config.streaming:
        examples = chained(train)
    else:
        examples = blended(train, [part.source for part in loaded.train], config.shuffle_seed)
    columns = " ".join(part.store.facts["columns_fingerprint"] for part in parts)
    data = RunData(
        objective=loaded.objective,
        train=examples,
        summary=summarize(train),
        fingerprint=_fingerprint(train, held_out, config),
        columns_fingerprint=hashlib.sha256(columns.encode()).hexdigest(),
        eval=interleaved(held_out),
        named_eval=_by_name(held_out),
        stop_token_ids=tuple(sorted({token for part in loaded.train for token in part.store.facts["stops"]})),
        marker_token_ids=tuple(sorted({token for part in loaded.train for token in part.store.facts["markers"]})),
        shared_system_text=the_shared(text for part in loaded.train for text in part.store.facts["system_texts"]),
        labels=labels,
        skipped=[row for part in parts for row in part.store.skipped()],
        sample_prompts=_sample_prompts((held_out or train)[0]),
        has_images=any(part.store.column("images").any() for part in parts),
        template_date=loaded.template_date,
    )
    if config.streaming:
        return _streamed(data, loaded.train, config)
    return data


def _streamed(first: RunData, parts: list[Part], config: DataConfig) -> RunData:
    """`first` holds the first chunk of each source. A later example may be longer, and have images or any prompt."""
    paths = 1
    if any(part.kind == "preference pairs" for part in parts):
        paths = 2
    largest = max(first.summary.largest, paths * config.max_length)
    summary = replace(first.summary, longest=config.max_length, largest=largest)
    has_images = first.has_images or None
    return replace(first, summary=summary, stream=Stream(parts, config), has_images=has_images, shared_system_text=None)


def _prepare_apart(encoder: RowEncoder) -> RunData:
    """One of `data` and `eval_data` is Megatron files, and the other is not."""
    train = prepare(encoder.with_config(eval_data=()))
    if train.eval is not None:
        raise InputError(TWO_VALIDATION_SETS, settings=["eval_data", "split"])
    alone = encoder.with_config(
        data=encoder.config.eval_data, eval_data=(), split=(), objective=train.objective, deduplicate=False
    )
    held_out = prepare(alone)
    fingerprint = hashlib.sha256(f"{train.fingerprint} {held_out.fingerprint}".encode()).hexdigest()
    return replace(
        train,
        eval=held_out.train,
        fingerprint=fingerprint,
        skipped=train.skipped + held_out.skipped,
        stamps=train.stamps if uses_token_files(encoder.config.data) else held_out.stamps,
    )


def _by_name(held_out: list[Selection]) -> dict[str, Examples]:
    groups: dict[str, list[Selection]] = {}
    for selection in held_out:
        groups.setdefault(selection.part.source.name or "", []).append(selection)
    if not any(groups):
        return {}
    mixed = {name: interleaved(group) for name, group in groups.items()}
    return {name: examples for name, examples in mixed.items() if examples is not None}


def _fingerprint(train: list[Selection], held_out: list[Selection], config: DataConfig) -> str:
    digest = hashlib.sha256(str(len(train)).encode())
    for selection in train + held_out:
        part = selection.part
        windows = None
        if part.kind == "text":
            windows = (config.max_length, config.document_attention)
        digest.update(repr((part.store.facts["fingerprint"], part.source.weight, windows)).encode())
        digest.update((part.source.name or "").encode())
        digest.update(selection.indices.astype("<i8").tobytes())
    return digest.hexdigest()


def _sample_prompts(selection: Selection) -> list[PromptTokens]:
    """Return a few examples, each up to its first answer. Where all is trained, their first tokens."""
    prompts: list[PromptTokens] = []
    for index in range(min(len(selection), 10 * SAMPLE_PROMPTS)):
        path = selection[index].paths[0]
        end = int(path.trained.argmax())
        if end <= 1:
            end = min(_TEXT_PROMPT_TOKENS, len(path) // 2)
        prompt = PromptTokens.of(path.cut(end))
        if prompt.ids and prompt not in prompts:
            prompts.append(prompt)
    return prompts[:SAMPLE_PROMPTS]
