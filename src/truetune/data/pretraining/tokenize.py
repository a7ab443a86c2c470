"""Text to a Megatron pair, with the tokens that training on the text itself would give."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.config import Settings, Source
from truetune.console import notice
from truetune.data.cache.token_store import KEPT, Block
from truetune.data.cache.tokenizing import TokenizeTask, build_blocks
from truetune.data.config import DataConfig
from truetune.data.pretraining.megatron import file_names, open_pair, write_pair
from truetune.data.pretraining.token_files import is_token_file
from truetune.data.rendering.chat_templates import need_eos
from truetune.data.rendering.renderer import Options, Renderer
from truetune.data.repeats import REPEATED
from truetune.data.schemas.ledger import Ledger
from truetune.data.schemas.rows import kind_of, without_advice
from truetune.data.sources.opening import Opened, open_source
from truetune.data.tokenizers.encoder import Encoder
from truetune.errors import InputError, RunError

_TRAINING_ONLY = ("eval_data", "eval_fraction", "split", "max_length", "too_long", "chat_template", "train_on")


@dataclass(frozen=True)
class TokenizeResult:
    prefix: str
    documents: int
    tokens: int
    dropped: dict[str, int]  # rows, by reason

    def lines(self) -> list[tuple[str, str]]:
        return [
            ("files", " and ".join(map(str, file_names(self.prefix)))),
            ("documents", f"{self.documents:,}, {sum(self.dropped.values()):,} dropped"),
            ("tokens", f"{self.tokens:,}"),
        ]


@dataclass
class _Dropped:
    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, str] = field(default_factory=dict)

    def add(self, job: TokenizeTask, block: Block) -> None:
        causes = {(file, line): f": {cause}" for file, line, cause in block.skipped}
        for (file, line, *_), reason in zip(block.rows, block.reasons, strict=True):
            if reason != KEPT:
                self.counts[reason] += 1
                self.firsts.setdefault(reason, job.files[file].place(line) + causes.get((file, line), ""))


def tokenize(settings: Settings, tokenizer: Any) -> TokenizeResult:
    """Each row is a document that ends with the end token. Rows stream through, so any amount of text fits."""
    settings.need("data", "output_prefix")
    prefix = _prefix(str(settings.output_prefix))
    for name in settings.changed(*_TRAINING_ONLY):
        notice(f"{name} is ignored: a pair holds whole documents, and is cut and split when it is trained on.")
    need_eos(tokenizer)
    sources, dropped = [_open(source, settings) for source in settings.data], _Dropped()
    vocab_size = max(tokenizer.get_vocab().values()) + 1
    documents = _documents(sources, settings, tokenizer, vocab_size, dropped)
    try:
        exists = any(file.exists() for file in file_names(prefix))
        counts = _compare(prefix, documents) if exists else write_pair(prefix, documents, vocab_size)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"Cannot write at output_prefix {prefix}: {error.strerror}.") from None
    except OSError as error:
        raise RunError(f"Could not write {prefix}.bin, and nothing was kept: {error.strerror}.") from None
    return TokenizeResult(prefix, *counts, dict(dropped.counts))


def _prefix(given: str) -> str:
    if given.endswith(("/", "\\")) or Path(given).name in ("", ".."):
        raise InputError(
            f"output_prefix {given} is a folder. Add the start of the files' names: {Path(given, 'corpus')}."
        )
    path = Path(given).expanduser()
    return str(path.with_suffix("") if path.suffix in (".bin", ".idx") else path)


def _open(source: Source, settings: Settings) -> Opened:
    if is_token_file(source):
        raise InputError(f"{source.path} is a Megatron pair already. Train on it with truetune train --data.")
    if source.weight is not None:
        raise InputError("A pair holds no weights. Tokenize each source apart, and weight the pairs in training.")
    opened = open_source(source, DataConfig.of(settings, objective="pretrain"))
    if kind_of(opened.first) != "text":
        raise InputError(
            f"{source.path} holds {kind_of(opened.first)}, and a Megatron pair holds plain text. "
            "Train on it directly, or name a text column with --columns text=NAME."
        )
    return opened


def _documents(
    sources: list[Opened], settings: Settings, tokenizer: Any, vocab_size: int, dropped: _Dropped
) -> Iterator[NDArray[Any]]:
    options = Options(max_length=0, too_long="truncate", train_on="all", chosen_only=False, vocabulary=vocab_size)
    renderer = Renderer(Encoder(tokenizer), None, replace(options, min_length=settings.min_length or 0))
    seen, kept = set[int](), 0
    for opened in sources:
        job = TokenizeTask(opened.files, opened.finder, "text", renderer, settings.bad_rows == "skip")
        ledger = Ledger()
        for block in build_blocks(job, Path(opened.source.path).name):
            paths = _first_seen(block, seen) if settings.deduplicate else block.paths
            dropped.add(job, block)
            ledger.update(block.ledger)
            kept += len(paths)
            tokens = np.frombuffer(block.tokens, block.dtype)
            yield from (tokens[start : start + length] for start, length, *_ in paths)
        for remark in ledger.lines(opened.source.path, job.place):
            notice(remark)
    for reason, count in dropped.counts.items():
        notice(f"Rows dropped: {count:,} {without_advice(reason)}. The first is {dropped.firsts[reason]}.")
    if not kept:
        raise InputError(f"No row of {sources[0].source.path} has any text to keep, so nothing was written.")


def _first_seen(block: Block, seen: set[int]) -> list[tuple[int, ...]]:
    """The documents that no earlier row had. The others' rows are marked as dropped."""
    paths, kept = [], [at for at, reason in enumerate(block.reasons) if reason == KEPT]
    for at, path, digest in zip(kept, block.paths, block.column("digest")[kept].tolist(), strict=True):
        if digest in seen:
            block.reasons[at] = REPEATED
        else:
            seen.add(digest)
            paths.append(path)
    return paths


def _compare(prefix: str, documents: Iterator[NDArray[Any]]) -> tuple[int, int]:
    """A run may be reading the pair that is there. The same command again is fine, but nothing replaces it."""
    refusal = InputError(
        f"{prefix}.bin or .idx exists and holds other data. Delete them, or choose another --output_prefix."
    )
    try:
        stored = open_pair(prefix, None, budget=0).documents
    except InputError:
        raise refusal from None
    for n, tokens in zip_longest(stored.numbers, documents):
        if n is None or tokens is None or not np.array_equal(stored.read(stored.start(n), stored.start(n + 1)), tokens):
            raise refusal
    notice(f"{prefix}.bin holds these very tokens already, so it was left as it is.")
    return len(stored.numbers), len(stored.tokens)
