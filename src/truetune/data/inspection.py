"""What a run would be trained on, for people and for programs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.config import Settings
from truetune.config.groups.objective import ObjectiveName
from truetune.core.tree import Examples, TokenPath
from truetune.data import findings
from truetune.data.blend import Chain
from truetune.data.cache.token_store import MALFORMED
from truetune.data.images.placing import described, with_captions
from truetune.data.preparation import divide, prepare, uses_token_files
from truetune.data.pretraining.token_files import token_file_rows
from truetune.data.pretraining.windows import Windows
from truetune.data.prompt_sets import PromptSets
from truetune.data.run_data import DataSummary, RunData
from truetune.data.schemas.rows import without_advice
from truetune.data.selection import Selection, summarize
from truetune.data.tokenized_sources import load

HELD_OUT = "held out for evaluation"
_BINS = 10
_SAMPLED_WINDOWS = 256
Span = tuple[str, bool]  # text, and whether it is trained
RowPaths = tuple[str | None, list[TokenPath]]  # why the row is not trained on, and its paths


@dataclass(frozen=True)
class Inspection:
    objective: ObjectiveName
    summary: DataSummary
    histogram: list[tuple[int, int, int]]  # shortest length, longest length, and how many examples have one between
    train: Examples = field(repr=False)
    tokenizer: Any = field(repr=False)
    _rows: Callable[[], Iterator[RowPaths]] = field(repr=False)
    _problems: list[str] = field(default_factory=list, repr=False)
    fault: str | None = None  # why training would refuse this data

    def records(self) -> Iterator[dict[str, Any]]:
        """One record for each input row, in order."""
        for row, (dropped, paths) in enumerate(self._rows(), 1):
            sequences = [{"input_ids": p.tokens.tolist(), "trained": p.trained.astype(int).tolist()} for p in paths]
            for sequence, path in zip(sequences, paths, strict=True):
                sequence |= {"images": list(map(described, path.images))} if path.images else {}
            yield {"row": row, "dropped": dropped, "sequences": sequences}

    def examples(self, count: int) -> list[tuple[str, list[list[Span]]]]:
        """The first examples: where each is from, and each of its sequences as spans of text."""
        return [
            (self.train.origin(index), [self._spans(path) for path in self.train[index].paths])
            for index in range(min(count, len(self.train)))
        ]

    def problems(self) -> list[str]:
        """What was dropped or cut, duplicates, and overlap with the evaluation data."""
        return list(self._problems)

    def _spans(self, path: TokenPath) -> list[Span]:
        spans, shown, path = [], "", with_captions(path, self.tokenizer)
        for start, end in pairwise([0, *(np.flatnonzero(np.diff(path.trained)) + 1), len(path)]):
            # From the start each time, since some decoders drop a space that a span begins with.
            text = self.tokenizer.decode(path.tokens[:end].tolist(), clean_up_tokenization_spaces=False)
            text = text if end == len(path) else text.rstrip("\ufffd")
            spans.append((text[len(shown) :], bool(path.trained[start])))
            shown = text
        return spans


def inspect_data(settings: Settings, tokenizer: Any, vocab_size: int | None = None) -> Inspection:
    if uses_token_files(settings.data):
        return _inspect_token_files(settings, tokenizer, vocab_size)
    if uses_token_files(settings.eval_data):
        prepare(settings, tokenizer, vocab_size)  # for its checks
        settings = replace(settings, eval_data=())
    loaded = load(settings, tokenizer, vocab_size)
    train, held_out = divide(loaded)
    parts = loaded.train + loaded.eval
    losses = [line for part in parts for line in findings.losses(part)]
    return Inspection(
        objective=loaded.objective,
        summary=summarize(train),
        histogram=_histogram(np.concatenate([selection.column("longest") for selection in train])),
        train=Chain(train),
        tokenizer=tokenizer,
        _rows=lambda: (row for selection in train for row in _rows(selection)),
        _problems=[*losses, *findings.duplicates(train), *findings.overlap(train, held_out)],
        fault=next((f"No row of {part.name} is left to train on." for part in parts if part.has_no_rows), None),
    )


def inspect_prompts(data: RunData, sets: PromptSets, tokenizer: Any) -> Inspection:
    """Nothing is marked as trained, since that is yet to be sampled."""

    def rows() -> Iterator[RowPaths]:
        places = {row.number: at for at, (row, _) in enumerate(sets.rows[: sets.training_rows])}
        for number in range(1, data.summary.rows + 1):
            if (at := places.get(number)) is None:
                yield MALFORMED, []
            elif (tree := sets.rows[at][1]) is None:
                yield without_advice(sets.reasons[at]), []
            else:
                yield (HELD_OUT, []) if tree in sets.held_out else (None, list(tree.paths))

    lengths = np.array([data.train[index].size for index in range(len(data.train))])
    return Inspection(data.objective, data.summary, _histogram(lengths), data.train, tokenizer, rows, sets.findings)


def _inspect_token_files(settings: Settings, tokenizer: Any, vocab_size: int | None) -> Inspection:
    prepared = prepare(settings, tokenizer, vocab_size)
    sample = range(0, len(prepared.train), -(-len(prepared.train) // _SAMPLED_WINDOWS))
    lengths = np.array([prepared.train[index].size for index in sample])
    scaled = [(low, high, round(count * len(prepared.train) / len(sample))) for low, high, count in _histogram(lengths)]

    def rows() -> Iterator[RowPaths]:
        return ((dropped, paths) for _, dropped, paths in token_file_rows(settings, tokenizer, vocab_size))

    return Inspection(prepared.objective, prepared.summary, scaled, prepared.train, tokenizer, rows)


def _rows(selection: Selection) -> Iterator[RowPaths]:
    store, examples = selection.part.store, selection.examples
    trained = np.zeros(len(examples), dtype=bool)
    trained[selection.indices] = True
    causes, kept = (row["cause"] for row in store.skipped()), 0
    for code in store.reasons:
        if reason := store.facts["reasons"][code]:
            yield f"{reason}: {next(causes)}" if reason == MALFORMED else reason, []
            continue
        if isinstance(examples, Windows):
            first = examples.documents.start(kept) // examples.max_length
            paths = [piece for window, piece in enumerate(examples.pieces(kept), first) if trained[window]]
        else:
            paths = list(store[kept].paths) if trained[kept] else []
        kept += 1
        yield None if paths else HELD_OUT, paths


def _histogram(lengths: NDArray[Any]) -> list[tuple[int, int, int]]:
    if not len(lengths):
        return []
    low, high = int(lengths.min()), int(lengths.max())
    width = -(-(high - low + 1) // _BINS)
    counts = np.bincount((lengths - low) // width).tolist()
    return [(low + at * width, min(low + (at + 1) * width - 1, high), count) for at, count in enumerate(counts)]
