"""From the settings to the examples of a run."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from truetune import console
from truetune.config import Settings, Source
from truetune.core.tree import Examples
from truetune.data import findings
from truetune.data.blend import blended, chained, interleaved
from truetune.data.config import DataConfig
from truetune.data.images.prompt_ids import ids_of
from truetune.data.pretraining.token_files import is_token_file, prepare_token_files
from truetune.data.run_data import RunData
from truetune.data.selection import Selection, held_out_shares, select, summarize
from truetune.data.sources.in_memory import with_file
from truetune.data.sources.opening import with_defaults
from truetune.data.stream import Stream
from truetune.data.tokenized_sources import Loaded, load
from truetune.errors import InputError

_SAMPLE_PROMPTS = 3
_TEXT_PROMPT_TOKENS = 16


def with_files(settings: Settings) -> Settings:
    """Write rows that are in memory to the cache, by content, and name that file in their place."""

    def named(source: Source, evaluation: bool) -> Source:
        if source.rows is None:
            return source
        file = with_file(with_defaults(source, DataConfig.of(settings), evaluation), evaluation)
        return replace(source, path=file.path, rows=file.rows)

    data = tuple(named(source, False) for source in settings.data)
    return replace(settings, data=data, eval_data=tuple(named(source, True) for source in settings.eval_data))


def prepare(settings: Settings, tokenizer: Any, vocab_size: int | None = None) -> RunData:
    """May give `tokenizer` a chat template and new tokens. Several processes can call it at once."""
    token_files = uses_token_files(settings.data)
    if any(source.name for source in settings.eval_data) and (token_files or uses_token_files(settings.eval_data)):
        raise InputError("eval_data cannot have names in a run with Megatron files. Leave the names out.")
    if settings.eval_data and token_files != uses_token_files(settings.eval_data):
        return _prepare_apart(settings, tokenizer, vocab_size)
    if token_files:
        return prepare_token_files(settings, tokenizer, vocab_size)
    loaded = load(settings, tokenizer, vocab_size)
    parts = loaded.train + loaded.eval
    for part in parts:
        findings.need_rows(part)
    train, held_out = divide(loaded)
    for finding in [*(line for part in parts for line in findings.losses(part)), *findings.overlap(train, held_out)]:
        console.notice(finding)
    data = RunData(
        objective=loaded.objective,
        train=chained(train)
        if loaded.config.streaming
        else blended(train, [part.source for part in loaded.train], loaded.config.shuffle_seed),
        summary=summarize(train),
        fingerprint=_fingerprint(train, held_out, loaded.config),
        columns_fingerprint=hashlib.sha256(
            " ".join(part.store.facts["columns_fingerprint"] for part in parts).encode()
        ).hexdigest(),
        eval=interleaved(held_out) if held_out else None,
        named_eval=_by_name(held_out),
        stop_token_ids=tuple(sorted({token for part in loaded.train for token in part.store.facts["stops"]})),
        marker_token_ids=tuple(sorted({token for part in loaded.train for token in part.store.facts["markers"]})),
        skipped=[row for part in parts for row in part.store.skipped()],
        sample_prompts=_sample_prompts((held_out or train)[0]),
        has_images=any(part.store.column("images").any() for part in parts) or (None if settings.streaming else False),
        template_date=loaded.template_date,
    )
    return _streamed(data, loaded) if loaded.config.streaming else data


def _streamed(first: RunData, loaded: Loaded) -> RunData:
    """`first` holds the first chunk of each source. A later example may be as long as any can."""
    longest, summary = loaded.config.max_length, first.summary
    largest = max(summary.largest, longest * (1 + any(part.kind == "preference pairs" for part in loaded.train)))
    summary = replace(summary, longest=longest, largest=largest)
    return replace(first, summary=summary, stream=Stream(loaded.train, loaded.config))


def uses_token_files(sources: Sequence[Source]) -> bool:
    return any(map(is_token_file, sources))


def divide(loaded: Loaded) -> tuple[list[Selection], list[Selection]]:
    """Each source's training examples, and each one's examples for evaluation."""
    config = loaded.config
    shares = held_out_shares([len(select(part, config)[0]) for part in loaded.train], config.eval_fraction)
    halves = [select(part, config, share) for part, share in zip(loaded.train, shares, strict=True)]
    held_out = [held for _, held in halves if len(held)] + [select(part, config)[0] for part in loaded.eval]
    return [train for train, _ in halves], held_out


def _prepare_apart(settings: Settings, tokenizer: Any, vocab_size: int | None) -> RunData:
    """One of `data` and `eval_data` is Megatron files, and the other is not."""
    train = prepare(replace(settings, eval_data=()), tokenizer, vocab_size)
    if train.eval is not None:
        raise InputError("eval_data and the second share of split both give validation data. Leave one out.")
    alone = replace(settings, data=settings.eval_data, eval_data=(), split=(), objective=train.objective)
    held_out = prepare(replace(alone, deduplicate=False), tokenizer, vocab_size)
    fingerprint = hashlib.sha256(f"{train.fingerprint} {held_out.fingerprint}".encode()).hexdigest()
    return replace(train, eval=held_out.train, fingerprint=fingerprint, skipped=train.skipped + held_out.skipped)


def _by_name(held_out: list[Selection]) -> dict[str, Examples]:
    names = dict.fromkeys(each.part.source.name or "" for each in held_out)
    parts = {name: [each for each in held_out if (each.part.source.name or "") == name] for name in names}
    return (
        {name: found for name, each in parts.items() if (found := interleaved(each)) is not None} if any(names) else {}
    )


def _fingerprint(train: list[Selection], held_out: list[Selection], config: DataConfig) -> str:
    digest = hashlib.sha256(str(len(train)).encode())
    for selection in train + held_out:
        windows = (config.max_length, config.document_attention) if selection.part.kind == "text" else None
        digest.update(repr((selection.part.store.facts["fingerprint"], selection.part.source.weight, windows)).encode())
        digest.update((selection.part.source.name or "").encode())
        digest.update(selection.indices.astype("<i8").tobytes())
    return digest.hexdigest()


def _sample_prompts(selection: Selection) -> list[list[int]]:
    """A few examples, each up to its first answer. Where all is trained, their first tokens."""
    prompts = []
    for index in range(min(len(selection), 10 * _SAMPLE_PROMPTS)):
        path = selection[index].paths[0]
        end = int(path.trained.argmax())
        prompt = ids_of(path.cut(end if end > 1 else min(_TEXT_PROMPT_TOKENS, len(path) // 2)))
        if prompt and prompt not in prompts:
            prompts.append(prompt)
    return prompts[:_SAMPLE_PROMPTS]
