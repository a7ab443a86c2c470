"""Megatron pairs as a run's data: finding, splitting and blending them. Nothing is copied or cached."""

import glob
import hashlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from truetune.config import Settings, Source
from truetune.console import notice
from truetune.core.tree import Examples, TokenPath
from truetune.data.blend import blended, chained, interleaved
from truetune.data.config import DataConfig
from truetune.data.pretraining.megatron import MAGIC, OLD_MAGIC, Pair, open_pair
from truetune.data.pretraining.windows import Documents, Windows
from truetune.data.run_data import DataSummary, RunData
from truetune.errors import InputError

CHECKED_TOKENS = 1 << 26  # read before training, over all pairs: a fraction of a second
_ENDS_LOOKED_AT = 16
_SUFFIXES = (".bin", ".idx")
_SPLITS = ("train", "validation", "test")
_ROW_SETTINGS = (
    *("columns", "chat_template", "train_on", "too_long", "bad_rows", "dataset_config", "dataset_split"),
    *("max_samples", "streaming", "min_length", "deduplicate", "system_prompt", "drop_system_message"),
)


@dataclass(frozen=True)
class _Corpus:
    """One source: a pair, or the pairs in a folder or glob."""

    source: Source
    pairs: list[Pair]
    splits: list[list[Windows]]  # train, validation and test; in each, the windows of every pair

    def examples(self, split: int) -> Examples:
        return chained(self.splits[split])


def is_token_file(source: Source | str) -> bool:
    """Whether this names Megatron data: a prefix, either file of a pair, or a folder or glob of pairs."""
    return bool(_prefixes(source if isinstance(source, str) else source.path))


def prepare_token_files(settings: Settings, tokenizer: Any, vocab_size: int | None = None) -> RunData:
    _check_settings(settings)
    config = DataConfig.of(settings)
    corpora = _open(settings.data, _shares(settings), config, tokenizer, vocab_size)
    held_out = _open(settings.eval_data, (1, 0, 0), config, tokenizer, vocab_size)
    train = blended([corpus.examples(0) for corpus in corpora], settings.data, config.shuffle_seed)
    validation = [w for c in held_out for w in c.splits[0]] or [w for c in corpora for w in c.splits[1]]
    described = [(c.source.weight, [pair.digest for pair in c.pairs]) for c in corpora + held_out]
    identity = (described, len(corpora), _shares(settings), config.max_length, config.document_attention)
    return RunData(
        objective="pretrain",
        train=train,
        summary=_summary(corpora, len(train)),
        fingerprint=hashlib.sha256(repr(identity).encode()).hexdigest(),
        eval=interleaved(validation),
        test=interleaved([windows for corpus in corpora for windows in corpus.splits[2]]),
    )


def token_file_rows(
    settings: Settings, tokenizer: Any, vocab_size: int | None = None
) -> Iterator[tuple[str, str | None, list[TokenPath]]]:
    """Each document of `data`, in order: where it is, why it is not trained on (or None), and its pieces."""
    for corpus in _open(settings.data, _shares(settings), DataConfig.of(settings), tokenizer, vocab_size):
        for splits in zip(*corpus.splits, strict=True):
            for name, windows in zip(_SPLITS, splits, strict=True):
                for number in windows.documents.numbers:
                    pieces = windows.pieces(number) if name == "train" else []
                    reason = f"held out for {name}" if name != "train" else None if pieces else "empty"
                    yield windows.documents.origin(number), reason, pieces


def _prefixes(path: str) -> list[str]:
    if not path:
        return []
    path = str(Path(path).expanduser())
    if path.endswith(_SUFFIXES) and Path(path).is_file():
        return [path[:-4]]
    if Path(path).is_file():
        return []
    if any(Path(path + suffix).is_file() for suffix in _SUFFIXES):
        return [path]
    pattern = str(Path(glob.escape(path)) / "*") if Path(path).is_dir() else path
    found = {*glob.glob(pattern, recursive=True), *glob.glob(f"{pattern}.idx", recursive=True)}  # noqa: PTH207
    if not any(name.endswith(".idx") and _is_index(name) for name in found):
        return []
    return sorted({name[:-4] for name in found if name.endswith(_SUFFIXES)})


def _is_index(name: str) -> bool:
    try:
        with Path(name).open("rb") as file:
            return file.read(len(MAGIC)).startswith((MAGIC, OLD_MAGIC))
    except OSError:
        return False


def _check_settings(settings: Settings) -> None:
    if settings.objective not in (None, "pretrain"):
        raise InputError(f"Megatron files hold plain text, so objective {settings.objective} cannot train on them.")
    if other := [source for source in settings.data + settings.eval_data if not is_token_file(source)]:
        raise InputError(
            f"{other[0].path or 'Data in memory'} is not a Megatron pair, so it cannot be blended with one. "
            "Check the path, or make a pair of it with truetune tokenize."
        )
    if settings.eval_data and _shares(settings)[1]:
        raise InputError("eval_data and the second share of split both give validation data. Leave one out.")
    for name in settings.changed(*_ROW_SETTINGS):
        notice(f"{name} is ignored: Megatron files hold tokens, not rows.")


def _shares(settings: Settings) -> tuple[float, ...]:
    if settings.eval_fraction > 1:
        raise InputError("Megatron files are divided by shares. Give an eval_fraction below 1, or split.")
    if not settings.split:
        return 1 - settings.eval_fraction, settings.eval_fraction, 0
    if len(settings.split) > 3 or not settings.split[0]:
        raise InputError("split takes the train, validation and test shares, the first above 0, as in 969,30,1.")
    return (*settings.split, 0, 0)[:3]


def _open(
    sources: Sequence[Source], shares: Sequence[float], config: DataConfig, tokenizer: Any, vocab_size: int | None
) -> list[_Corpus]:
    prefixes = [_prefixes(source.path) for source in sources]
    pair_count = sum(map(len, prefixes))
    budget = CHECKED_TOKENS // max(1, pair_count)
    _allow_open_files(2 * pair_count)
    corpora = []
    for source, names in zip(sources, prefixes, strict=True):
        pairs = [open_pair(name, max(vocab_size or 0, len(tokenizer)), budget) for name in names]
        _describe(source.path, pairs, tokenizer)
        parts = zip(*(_split(pair.documents, shares) for pair in pairs), strict=True)
        length, separate = config.max_length, config.document_attention
        corpus = _Corpus(source, pairs, [[Windows(part, length, separate) for part in split] for split in parts])
        for at, (name, share) in enumerate(zip(_SPLITS, shares, strict=True)):
            if share and not any(windows.token_count > 1 for windows in corpus.splits[at]):
                count = sum(len(pair.documents.numbers) for pair in pairs)
                raise InputError(
                    f"{source.path}: the {name} share of its {count:,} documents is empty. Data is split between "
                    "documents: raise that share, or set it to 0 and use eval_data."
                )
        corpora.append(corpus)
    return corpora


def _allow_open_files(count: int) -> None:
    """Each map holds a file open, and a corpus can have more shards than the usual soft limit of 1,024 allows."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 4 * count:
        wanted = soft + 2 * count
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))


def _split(documents: Documents, shares: Sequence[float]) -> list[Documents]:
    """Runs of whole documents, in the file's order, as Megatron splits."""
    bounds = [0, *(round(len(documents.numbers) * upto / sum(shares)) for upto in accumulate(shares))]
    return [documents.part(first, stop) for first, stop in pairwise(bounds)]


def _describe(path: str, pairs: list[Pair], tokenizer: Any) -> None:
    checked, total = sum(pair.checked_tokens for pair in pairs), sum(len(pair.documents.tokens) for pair in pairs)
    if checked < total:
        notice(
            f"{path}: {checked:,} of {total:,} tokens were checked against the vocabulary, to start quickly. "
            "The rest are checked as they are read, before the model sees them."
        )
    documents = pairs[0].documents
    ends = {documents.start(number + 1) for number in documents.numbers[:_ENDS_LOOKED_AT]}
    last = Counter(int(documents.tokens[end - 1]) for end in ends if end)
    if last and tokenizer.eos_token_id not in last:
        notice(
            f"{path}: its documents do not end with the tokenizer's end token (id {tokenizer.eos_token_id}; the "
            f"commonest last id is {last.most_common(1)[0][0]}). It was made with another tokenizer, or without "
            "--append-eod, in which case the model does not learn to stop."
        )


def _summary(corpora: list[_Corpus], examples: int) -> DataSummary:
    train = [windows for corpus in corpora for windows in corpus.splits[0]]
    documents = sum(len(pair.documents.numbers) for corpus in corpora for pair in corpus.pairs)
    longest = max(windows.longest for windows in train)
    return DataSummary(
        shape="Megatron tokens",
        rows=documents,
        kept=documents,
        examples=examples,
        tokens=sum(windows.token_count for windows in train),
        trained_tokens=sum(windows.target_count for windows in train),
        longest=longest,
        largest=longest,
        held_out=sum(len(corpus.examples(split)) for corpus in corpora for split in (1, 2)),
    )
