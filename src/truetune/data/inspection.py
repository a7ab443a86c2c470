"""What a run would be trained on, for people and for programs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from truetune.core.tree import Examples, TokenPath
from truetune.data import findings
from truetune.data.blend import Chain
from truetune.data.cache.token_store import KEPT, MALFORMED
from truetune.data.images.placing import described, with_captions
from truetune.data.labels import all_labels, label_findings
from truetune.data.preparation import divide, prepare, uses_token_files
from truetune.data.pretraining.token_files import token_file_rows
from truetune.data.prompt_sets import PromptSets
from truetune.data.row_encoder import RowEncoder
from truetune.data.run_data import RunData
from truetune.data.schemas.rows import Reason
from truetune.data.selection import Selection, summarize
from truetune.data.summary import DataSummary
from truetune.data.tokenized_sources import load
from truetune.data.windows import Windows
from truetune.notices import Notice

HELD_OUT = "held out for evaluation"
Span = tuple[str, bool]  # text, and whether it is trained
RowPaths = tuple[str | None, list[TokenPath]]  # why the row is not trained on, and its paths

_BINS = 10
_SAMPLED_WINDOWS = 256
_CONTEXT_TOKENS = 8  # before a span: some decoders drop a space that a text begins with, and a character can be split


@dataclass(frozen=True)
class Inspection:
    """What `truetune.inspect` returns.

    Attributes:
        objective: The one that was given, or that the rows call for.
        summary: Counts of rows and tokens.
        histogram: For each range of lengths: the shortest, the longest, and how many examples are in it.
        train: The training examples, as trees.
        notices: What `problems` words.
        fault: Why training would refuse this data, or None.

    Examples:
        >>> found = truetune.inspect(model="Qwen/Qwen3-0.6B", data="train.jsonl")
        >>> print(found.summary.trained_tokens, found.problems())
    """

    objective: str
    summary: DataSummary
    histogram: list[tuple[int, int, int]]
    train: Examples = field(repr=False)
    tokenizer: PreTrainedTokenizerBase = field(repr=False)
    _rows: Callable[[], Iterator[RowPaths]] = field(repr=False)
    notices: list[Notice] = field(default_factory=list, repr=False)
    fault: str | None = None

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield a record for each input row, in order: its `row`, why it is `dropped`, and its `sequences`."""
        for row, (dropped, paths) in enumerate(self._rows(), 1):
            yield {"row": row, "dropped": dropped, "sequences": [_sequence(path) for path in paths]}

    def examples(self, count: int) -> list[tuple[str, list[list[Span]]]]:
        """Return the first `count` examples: where each is from, and each of its sequences as spans of text."""
        return [
            (self.train.origin(index), [self.spans(path) for path in self.train[index].paths])
            for index in range(min(count, len(self.train)))
        ]

    def problems(self) -> list[str]:
        """Return what was dropped or cut, duplicates, and overlap with the evaluation data, as sentences."""
        return [str(notice) for notice in self.notices]

    def spans(self, path: TokenPath) -> list[Span]:
        """Return one sequence of an example as pieces of text, each with whether it is trained."""
        path = with_captions(path, self.tokenizer)
        spans = []
        for start, end in pairwise([0, *(np.flatnonzero(np.diff(path.trained)) + 1), len(path)]):
            first = max(start - _CONTEXT_TOKENS, 0)
            before = self._decode(path.tokens[first:start]).rstrip("\ufffd")
            text = self._decode(path.tokens[first:end])
            if end < len(path):  # the rest of a split character is in the next span
                text = text.rstrip("\ufffd")
            spans.append((text[len(before) :], bool(path.trained[start])))
        return spans

    def _decode(self, tokens: NDArray[np.int64]) -> str:
        return str(self.tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False))


def inspect_data(encoder: RowEncoder) -> Inspection:
    """Inspect rows that have answers, text, or Megatron files."""
    if uses_token_files(encoder.config.data):
        return _inspect_token_files(encoder)
    if uses_token_files(encoder.config.eval_data):
        prepare(encoder)  # for its checks
        encoder = encoder.with_config(eval_data=())
    loaded = load(encoder)
    train, held_out = divide(loaded, encoder.config)
    parts = loaded.train + loaded.eval
    losses = [loss for part in parts for loss in findings.losses(part).values()]
    all_labels(train + held_out)  # refuses too many
    empty = [part.name for part in parts if part.has_no_rows]
    return Inspection(
        objective=loaded.objective,
        summary=summarize(train),
        histogram=_histogram(np.concatenate([selection.column("longest") for selection in train])),
        train=Chain(train),
        tokenizer=encoder.tokenizer,
        _rows=lambda: (row for selection in train for row in _rows(selection)),
        notices=losses
        + findings.duplicates(train)
        + findings.overlap(train, held_out)
        + label_findings(train, held_out),
        fault=f"No row of {empty[0]} is left to train on." if empty else None,
    )


def inspect_prompts(data: RunData, sets: PromptSets) -> Inspection:
    """Inspect prompts. Nothing is marked as trained, since that is yet to be sampled."""

    def rows() -> Iterator[RowPaths]:
        places = {row.number: at for at, (row, _) in enumerate(sets.rows[: sets.training_rows])}
        for number in range(1, data.summary.rows + 1):
            if number not in places:
                yield MALFORMED.text, []
                continue
            _, tree = sets.rows[places[number]]
            if tree is None:
                yield sets.reasons[places[number]].text, []
            elif tree in sets.held_out:
                yield HELD_OUT, []
            else:
                yield None, list(tree.paths)

    histogram = _histogram(np.array([data.train[index].size for index in range(len(data.train))]))
    return Inspection(data.objective, data.summary, histogram, data.train, sets.encoder.tokenizer, rows, sets.findings)


def _inspect_token_files(encoder: RowEncoder) -> Inspection:
    data = prepare(encoder)
    count = len(data.train)
    sample = range(0, count, math.ceil(count / _SAMPLED_WINDOWS))
    sampled = _histogram(np.array([data.train[index].size for index in sample]))
    histogram = [(low, high, round(found * count / len(sample))) for low, high, found in sampled]

    def rows() -> Iterator[RowPaths]:
        return ((dropped, paths) for _, dropped, paths in token_file_rows(encoder))

    return Inspection(data.objective, data.summary, histogram, data.train, encoder.tokenizer, rows)


def _sequence(path: TokenPath) -> dict[str, Any]:
    sequence = {"input_ids": path.tokens.tolist(), "trained": path.trained.astype(int).tolist()}
    if path.images:
        sequence["images"] = [described(span) for span in path.images]
    return sequence


def _rows(selection: Selection) -> Iterator[RowPaths]:
    store = selection.part.store
    examples = selection.examples
    trained = np.zeros(len(examples), dtype=bool)
    trained[selection.indices] = True
    causes = (row["cause"] for row in store.skipped())
    kept = 0
    for reason in store.reasons():
        if reason != KEPT:
            yield f"{reason.text}: {next(causes)}" if reason == MALFORMED else _with_remedy(reason), []
            continue
        if isinstance(examples, Windows):
            first = examples.documents.start(kept) // examples.max_length
            paths = [piece for window, piece in enumerate(examples.pieces(kept), first) if trained[window]]
        else:
            paths = list(store[kept].paths) if trained[kept] else []
        kept += 1
        yield None if paths else HELD_OUT, paths


def _with_remedy(reason: Reason) -> str:
    if reason.remedy:
        return str(Notice("rows_dropped", f"{reason.text}:", remedy=reason.remedy))
    return reason.text


def _histogram(lengths: NDArray[np.int64]) -> list[tuple[int, int, int]]:
    if not len(lengths):
        return []
    low = int(lengths.min())
    high = int(lengths.max())
    width = math.ceil((high - low + 1) / _BINS)
    counts = np.bincount((lengths - low) // width).tolist()
    return [(low + at * width, min(low + (at + 1) * width - 1, high), count) for at, count in enumerate(counts)]
