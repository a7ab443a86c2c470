"""Text to a Megatron pair, with the tokens that training on the text itself would give."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.config import Source
from truetune.data.cache.token_store import KEPT, Block, PathRecord
from truetune.data.cache.tokenizing import TokenizeTask, build_blocks
from truetune.data.pretraining.megatron import file_names, open_pair, write_pair
from truetune.data.pretraining.token_files import is_token_file
from truetune.data.rendering.chat_templates import need_eos
from truetune.data.repeats import REPEATED
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.remarks import RemarkCounts
from truetune.data.schemas.rows import kind_of
from truetune.data.sources.opening import Opened
from truetune.errors import InputError, RunError
from truetune.notices import notice, send
from truetune.objectives import objectives_for

_TRAINING_ONLY = ("eval_data", "eval_fraction", "split", "max_length", "too_long", "chat_template", "train_on")


@dataclass(frozen=True)
class TokenizeResult:
    """What `truetune.tokenize` returns.

    Attributes:
        prefix: The pair's path without .bin and .idx, which `data` takes.
        documents: How many the pair holds.
        tokens: How many those have, with their end tokens.
        dropped: The rows that were left out, by reason.
    """

    prefix: str
    documents: int
    tokens: int
    dropped: dict[str, int]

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

    def add(self, task: TokenizeTask, block: Block) -> None:
        causes = {(file, line): f": {cause}" for file, line, cause in block.skipped}
        for row, reason in zip(block.rows, block.reasons, strict=True):
            if reason != KEPT:
                self.counts[reason.text] += 1
                first = task.place(row.file, row.line) + causes.get((row.file, row.line), "")
                self.firsts.setdefault(reason.text, first)


def tokenize(encoder: RowEncoder) -> TokenizeResult:
    """Write each row as a document that ends with the end token. Rows stream through, so any amount of text fits."""
    prefix = _prefix(str(encoder.config.output_prefix))
    for name in encoder.config.changed(*_TRAINING_ONLY):
        text = f"{name} is ignored: a pair holds whole documents, and is cut and split when it is trained on."
        notice("setting_ignored", text, settings=[name])
    need_eos(encoder.tokenizer)
    encoder = encoder.with_config(objective=objectives_for("text")[0], chat_template=None)
    sources = [_open(source, encoder) for source in encoder.config.data]
    vocab_size = max(encoder.tokenizer.get_vocab().values()) + 1
    dropped = _Dropped()
    documents = _documents(sources, encoder, vocab_size, dropped)
    try:
        if any(file.exists() for file in file_names(prefix)):
            counts = _compare(prefix, documents)
        else:
            counts = write_pair(prefix, documents, vocab_size)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        text = f"Cannot write at output_prefix {prefix}: {error.strerror}."
        raise InputError(text, settings=["output_prefix"]) from None
    except OSError as error:
        raise RunError(f"Could not write {prefix}.bin, and nothing was kept: {error.strerror}.") from None
    return TokenizeResult(prefix, *counts, dict(dropped.counts))


def _prefix(given: str) -> str:
    if given.endswith(("/", "\\")) or Path(given).name in ("", ".."):
        raise InputError(
            f"output_prefix {given} is a folder. Add the start of the files' names: {Path(given, 'corpus')}.",
            settings=["output_prefix"],
        )
    path = Path(given).expanduser()
    return str(path.with_suffix("") if path.suffix in (".bin", ".idx") else path)


def _open(source: Source, encoder: RowEncoder) -> Opened:
    if is_token_file(source):
        raise InputError(f"{source.path} is a Megatron pair already. Train on it with truetune train.")
    if source.weight is not None:
        raise InputError("A pair holds no weights. Tokenize each source apart, and weight the pairs in training.")
    opened = encoder.open(source)
    if kind_of(opened.first) != "text":
        raise InputError(
            f"{source.path} holds {kind_of(opened.first)}, and a Megatron pair holds plain text.",
            remedy="Train on it directly, or name a text column with `columns=text=NAME`.",
        )
    return opened


def _documents(
    sources: list[Opened], encoder: RowEncoder, vocab_size: int, dropped: _Dropped
) -> Iterator[NDArray[Any]]:
    options = replace(encoder.options(encoder.config.objective), max_length=0, vocabulary=vocab_size)
    seen: set[int] = set()
    kept = 0
    for opened in sources:
        task = TokenizeTask(encoder, opened.files, opened.finder, "text", options)
        remarks = RemarkCounts()
        for block in build_blocks(task, Path(opened.source.path).name):
            if encoder.config.deduplicate:
                paths = _first_seen(block, seen)
            else:
                paths = block.paths
            dropped.add(task, block)
            remarks.update(block.remarks)
            kept += len(paths)
            tokens = np.frombuffer(block.tokens, block.dtype)
            yield from (tokens[path.start : path.start + path.length] for path in paths)
        for remark in remarks.notices(opened.source.path, task.place).values():
            send(remark)
    for reason, count in dropped.counts.items():
        notice("rows_dropped", f"Rows dropped: {count:,} {reason}. The first is {dropped.firsts[reason]}.")
    if not kept:
        raise InputError(f"No row of {sources[0].source.path} has any text to keep, so nothing was written.")


def _first_seen(block: Block, seen: set[int]) -> list[PathRecord]:
    """Return the documents that no earlier row had. The others' rows are marked as dropped."""
    paths = []
    for at, row in enumerate(block.rows):
        if block.reasons[at] != KEPT:
            continue
        if row.digest in seen:
            block.reasons[at] = REPEATED
        else:
            seen.add(row.digest)
            paths.append(block.paths[row.first_path])
    return paths


def _compare(prefix: str, documents: Iterator[NDArray[Any]]) -> tuple[int, int]:
    """A run may be reading the pair that is there. The same command again is fine, but nothing replaces it."""
    refusal = InputError(
        f"{prefix}.bin or .idx exists and holds other data.", remedy="Delete them, or choose another `output_prefix`."
    )
    try:
        stored = open_pair(prefix, None, budget=0).documents
    except InputError:
        raise refusal from None
    for number, tokens in zip_longest(stored.numbers, documents):
        if number is None or tokens is None:
            raise refusal
        if not np.array_equal(stored.read(stored.start(number), stored.start(number + 1)), tokens):
            raise refusal
    notice("already_tokenized", f"{prefix}.bin holds these very tokens already, so it was left as it is.")
    return len(stored.numbers), len(stored.tokens)
