"""Megatron pairs as a run's data: finding, splitting and blending them. Nothing is copied or cached."""

import glob
import hashlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from truetune.config import Source
from truetune.core.tree import Examples, TokenPath
from truetune.data.blend import blended, chained, interleaved
from truetune.data.config import DataConfig
from truetune.data.pretraining.megatron import MAGIC, OLD_MAGIC, Pair, file_names, open_pair
from truetune.data.row_encoder import RowEncoder
from truetune.data.run_data import RunData
from truetune.data.stamps import FileStamps, StampedFile
from truetune.data.summary import DataSummary
from truetune.data.windows import Documents, Windows
from truetune.errors import InputError
from truetune.notices import notice
from truetune.objectives import objective_class, objectives_for

CHECKED_TOKENS = 1 << 26  # read before training, over all pairs: a fraction of a second
TWO_VALIDATION_SETS = "eval_data and the second share of split both give validation data. Leave one out."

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
    prefixes: list[str]
    pairs: list[Pair]
    splits: list[list[Windows]]  # train, validation and test; in each, the windows of every pair

    def examples(self, split: int) -> Examples:
        return chained(self.splits[split])


def is_token_file(source: Source | str) -> bool:
    """Return whether this names Megatron data: a prefix, either file of a pair, or a folder or glob of pairs."""
    return bool(_prefixes(source if isinstance(source, str) else source.path))


def prepare_token_files(encoder: RowEncoder) -> RunData:
    """Make the examples of a run whose `data`, and `eval_data` if it has any, are Megatron pairs."""
    config = encoder.config
    _check_settings(config)
    shares = _shares(config)
    corpora = _open(config.data, shares, encoder)
    held_out = _open(config.eval_data, (1, 0, 0), encoder)
    train = blended([corpus.examples(0) for corpus in corpora], config.data, config.shuffle_seed)
    validation = _windows(held_out, 0) or _windows(corpora, 1)
    described = [(corpus.source.weight, [pair.digest for pair in corpus.pairs]) for corpus in corpora + held_out]
    identity = (described, len(corpora), shares, config.max_length, config.document_attention)
    files = [file for corpus in corpora + held_out for prefix in corpus.prefixes for file in file_names(prefix)]
    return RunData(
        objective=objectives_for("text")[0],
        train=train,
        summary=_summary(corpora, len(train)),
        fingerprint=hashlib.sha256(repr(identity).encode()).hexdigest(),
        eval=interleaved(validation),
        test=interleaved(_windows(corpora, 2)),
        stamps=FileStamps([StampedFile(str(file), file) for file in files]),
    )


def token_file_rows(encoder: RowEncoder) -> Iterator[tuple[str, str | None, list[TokenPath]]]:
    """Yield each document of `data`, in order: where it is, why it is not trained on (or None), and its pieces."""
    for corpus in _open(encoder.config.data, _shares(encoder.config), encoder):
        for splits in zip(*corpus.splits, strict=True):
            for name, windows in zip(_SPLITS, splits, strict=True):
                for number in windows.documents.numbers:
                    origin = windows.documents.origin(number)
                    if name != "train":
                        yield origin, f"held out for {name}", []
                        continue
                    pieces = windows.pieces(number)
                    yield origin, None if pieces else "empty", pieces


def _windows(corpora: list[_Corpus], split: int) -> list[Windows]:
    return [windows for corpus in corpora for windows in corpus.splits[split]]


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
    if Path(path).is_dir():
        pattern = str(Path(glob.escape(path)) / "*")
    else:
        pattern = path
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


def _check_settings(config: DataConfig) -> None:
    if config.objective and not objective_class(config.objective).continues_text:
        text = f"Megatron files hold plain text, so objective {config.objective} cannot train on them."
        raise InputError(text, settings=["objective"])
    for source in config.data + config.eval_data:
        if not is_token_file(source):
            raise InputError(
                f"{source.path or 'Data in memory'} is not a Megatron pair, so it cannot be blended with one. "
                "Check the path, or make a pair of it with truetune tokenize.",
                settings=["data"],
            )
    if config.eval_data and _shares(config)[1]:
        raise InputError(TWO_VALIDATION_SETS, settings=["eval_data", "split"])
    for name in config.changed(*_ROW_SETTINGS):
        notice("setting_ignored", f"{name} is ignored: Megatron files hold tokens, not rows.", settings=[name])


def _shares(config: DataConfig) -> tuple[float, ...]:
    """Return the train, validation and test shares."""
    if config.eval_fraction > 1:
        raise InputError("Megatron files are divided by shares.", remedy="Give an `eval_fraction` below 1, or `split`.")
    if not config.split:
        return 1 - config.eval_fraction, config.eval_fraction, 0
    if len(config.split) > 3 or not config.split[0]:
        text = "split takes the train, validation and test shares, the first above 0, as in 969,30,1."
        raise InputError(text, settings=["split"])
    return (*config.split, 0, 0)[:3]


def _open(sources: Sequence[Source], shares: Sequence[float], encoder: RowEncoder) -> list[_Corpus]:
    config = encoder.config
    prefixes = [_prefixes(source.path) for source in sources]
    pair_count = sum(map(len, prefixes))
    budget = CHECKED_TOKENS // max(1, pair_count)
    _allow_open_files(2 * pair_count)
    corpora = []
    for source, names in zip(sources, prefixes, strict=True):
        pairs = [open_pair(name, encoder.vocabulary, budget) for name in names]
        _describe(source.path, pairs, encoder.tokenizer)
        parts = zip(*(_split(pair.documents, shares) for pair in pairs), strict=True)
        splits = [[Windows(part, config.max_length, config.document_attention) for part in split] for split in parts]
        corpus = _Corpus(source, names, pairs, splits)
        _check_shares_are_filled(corpus, shares)
        corpora.append(corpus)
    return corpora


def _check_shares_are_filled(corpus: _Corpus, shares: Sequence[float]) -> None:
    for name, share, split in zip(_SPLITS, shares, corpus.splits, strict=True):
        if share and not any(windows.token_count > 1 for windows in split):
            count = sum(len(pair.documents.numbers) for pair in corpus.pairs)
            raise InputError(
                f"{corpus.source.path}: the {name} share of its {count:,} documents is empty. Data is split between "
                "documents.",
                remedy="Raise that share of `split`, or set it to 0 and use `eval_data`.",
            )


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


def _describe(path: str, pairs: list[Pair], tokenizer: PreTrainedTokenizerBase) -> None:
    checked = sum(pair.checked_tokens for pair in pairs)
    total = sum(len(pair.documents.tokens) for pair in pairs)
    if checked < total:
        notice(
            "tokens_sampled",
            f"{path}: {checked:,} of {total:,} tokens were checked against the vocabulary, to start quickly. "
            "The rest are checked as they are read, before the model sees them.",
        )
    documents = pairs[0].documents
    ends = {documents.start(number + 1) for number in documents.numbers[:_ENDS_LOOKED_AT]}
    last = Counter(int(documents.tokens[end - 1]) for end in ends if end)
    if last and tokenizer.eos_token_id not in last:
        notice(
            "no_end_token",
            f"{path}: its documents do not end with the tokenizer's end token (id {tokenizer.eos_token_id}; the "
            f"commonest last id is {last.most_common(1)[0][0]}). It was made with another tokenizer, or without "
            "--append-eod, in which case the model does not learn to stop.",
        )


def _summary(corpora: list[_Corpus], examples: int) -> DataSummary:
    train = _windows(corpora, 0)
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
