"""A run's data as prompts, for the objectives and evaluations that sample their own answers."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

from truetune import console
from truetune.config import Settings, Source
from truetune.core.tree import Examples, Tree
from truetune.data.blend import blended, interleaved
from truetune.data.config import DataConfig
from truetune.data.findings import dropped_line
from truetune.data.findings import rows as counted
from truetune.data.images.prompt_ids import image_digests, path_of, spans_of
from truetune.data.prompts import PromptReader, PromptRow
from truetune.data.rendering.template import Tools
from truetune.data.run_data import DataSummary, RunData
from truetune.data.schemas.prompt_shapes import is_blank
from truetune.data.schemas.rows import BadRow, Chat, Dropped, without_advice
from truetune.data.selection import held_out_mask, held_out_shares
from truetune.data.tokenized_sources import template_date
from truetune.errors import InputError

_SAMPLE_PROMPTS = 3
_REPEATED = "with the same prompt and columns as an earlier row: leave deduplicate out"


@dataclass(frozen=True, eq=False)
class PromptTree(Tree):
    """One path, with nothing to train yet."""

    row: PromptRow = field(kw_only=True)
    set_name: str = ""  # where its source has one


@dataclass(frozen=True)
class PromptList:
    prompts: Sequence[PromptTree]

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, index: int) -> PromptTree:
        return self.prompts[index]

    def origin(self, index: int) -> str:
        return self.prompts[index].row.origin


@dataclass(frozen=True)
class PromptSummary(DataSummary):
    """`tokens`, `longest` and `largest` are bounds: every completion is taken to reach its limit."""

    generations: int = 1
    completion_length: int = 0

    def lines(self) -> list[tuple[str, str]]:
        sampled = f"{self.generations} a prompt, of up to {self.completion_length:,} tokens"
        prompts = f"{self.tokens - self.trained_tokens:,} in {self.examples:,} prompts, "
        prompts += f"longest {self.longest - self.completion_length:,}"
        return [*super().lines()[:2], ("tokens", prompts), ("completions", sampled)]


class PromptSets:
    """Reads sources as prompts, and remembers what became of each row. `tools` gives those that a chat shows."""

    def __init__(
        self, settings: Settings, tokenizer: Any, vocabulary: int, tools: Callable[[PromptRow], Tools] | None = None
    ) -> None:
        self._settings, self._config, self._tokenizer, self._tools = settings, DataConfig.of(settings), tokenizer, tools
        self._date = template_date(settings)
        self.reader = PromptReader(replace(settings, template_date=self._date), tokenizer, vocabulary)
        self.rows: list[tuple[PromptRow, PromptTree | None]] = []  # None: it is dropped
        self.reasons: dict[int, str] = {}  # why, by its place in `rows`
        self.training_rows = 0  # the first so many of those
        self.held_out: set[PromptTree] = set()  # by eval_fraction
        self.findings: list[str] = []
        # Neither depends on the tools, so that a checkpoint opens without their code.
        self._digest, self._used = hashlib.sha256(), set[int]()

    def read(
        self, sources: Sequence[Source], evaluation: bool = False, deduplicate: bool = False
    ) -> list[list[PromptTree]]:
        parts, before, seen = [], 0, set[str]()
        for source in sources:
            rows = self.reader.read([source], evaluation)
            self._digest.update(repr((source.weight, evaluation, len(rows))).encode())
            for row in rows:  # a reward can read any column
                self._digest.update(
                    json.dumps([row.number, row.ids, row.columns, *image_digests(row.ids)], default=str).encode()
                )
                self._used.update(() if evaluation else row.ids)
            rows = [self._shown(row, before) for row in rows]
            first, before = len(self.rows), rows[-1].number
            for row in rows:
                if (tree := self._tree(row, source.name or "")) is None:
                    self.reasons[len(self.rows)] = f"whose prompt fills max_length {self._config.max_length}: raise it"
                elif deduplicate and _is_repeat(row, seen):
                    tree, self.reasons[len(self.rows)] = None, _REPEATED
                self.rows.append((row, tree))
            parts.append([tree for _, tree in self.rows[first:] if tree is not None])
            if not parts[-1] and _REPEATED not in map(self.reasons.get, range(first, len(self.rows))):
                raise InputError(f"No prompt of {source.path} is left. {' '.join(self.losses())}")
        return parts

    def losses(self) -> list[str]:
        firsts = {reason: self.rows[at][0].origin for at, reason in reversed(self.reasons.items())}
        return [dropped_line(reason, count, firsts[reason]) for reason, count in Counter(self.reasons.values()).items()]

    def as_run_data(self, objective: str, generations: int, completion_length: int) -> RunData:
        settings, config, train, held_out = self._settings, self._config, [], []
        if config.min_length:
            console.notice("min_length is ignored: the rows are prompts, whose answers are yet to be sampled.")
        read = self.read(settings.data, deduplicate=config.deduplicate)
        dropped = Counter(map(without_advice, self.reasons.values()))
        shares = held_out_shares([len(part) for part in read], config.eval_fraction)
        for source, part, share in zip(settings.data, read, shares, strict=True):
            held = held_out_mask(len(part), share, config.seed, source.path)
            train.append(list(compress(part, ~held)))
            held_out.append(list(compress(part, held)))
        self.held_out, rows = {tree for part in held_out for tree in part}, list(self.rows)
        self.training_rows = len(rows)
        held_out += self.read(settings.eval_data, evaluation=True)
        prompts, evaluated = ([tree for part in parts for tree in part] for parts in (train, held_out))
        self.findings = [*self.losses(), *_overlap(prompts, evaluated)]
        for finding in self.findings:
            console.notice(finding)
        if skipped := rows[-1][0].number - len(rows):  # the reader has given the notice, with the first one's cause
            self.findings.append(f"Skipped {counted(skipped)} with no usable prompt.")
        sampled, longest = len(prompts) * generations * completion_length, max(tree.size for tree in prompts)
        count, kept = rows[-1][0].number, len(prompts) + len(self.held_out)
        dropped["with no usable prompt"] = skipped
        summary = PromptSummary(
            shape=f"prompts ({', '.join(prompts[0].row.columns):.200})",
            rows=count,
            kept=kept,
            examples=len(prompts),
            tokens=sum(tree.size for tree in prompts) + sampled,
            trained_tokens=sampled,
            longest=longest + completion_length,
            largest=longest + completion_length,
            dropped={reason: number for reason, number in dropped.items() if number},
            held_out=len(self.held_out),
            images=sum(len(tree.images) for tree in prompts),
            generations=generations,
            completion_length=completion_length,
        )
        stops = self.reader.stop_token_ids
        return RunData(
            objective=objective,
            train=blended([PromptList(part) for part in train], settings.data, config.shuffle_seed),
            summary=summary,
            fingerprint=self.fingerprint,
            eval=interleaved([PromptList(part) for part in held_out]),
            stop_token_ids=tuple(stops),
            marker_token_ids=tuple(sorted({*stops} | self._used & self._tokenizer.added_tokens_decoder.keys())),
            sample_prompts=[tree.row.ids for tree in (evaluated or prompts)[:_SAMPLE_PROMPTS]],
            has_images=any(spans_of(row.ids) for row, _ in self.rows),
            template_date=self._date if "strftime_now" in str(self._tokenizer.chat_template) else None,
        )

    @property
    def fingerprint(self) -> str:
        return self._digest.hexdigest()

    def _shown(self, row: PromptRow, before: int) -> PromptRow:
        row = replace(row, number=before + row.number)
        if not (tools := self._tools(row) if self._tools else None) or not isinstance(row.question, Chat):
            return row
        question = replace(row.question, tools=tools)
        try:
            return replace(row, question=question, ids=self.reader.encode(question))
        except (BadRow, Dropped) as fault:
            raise InputError(f"{row.origin}, with the tools: {fault}.") from None

    def _tree(self, row: PromptRow, set_name: str) -> PromptTree | None:
        size, limit = len(row.ids), self._config.max_length
        if size >= limit and self._config.too_long == "error":
            raise InputError(f"{row.origin}: its prompt has {size:,} tokens, and max_length is {limit:,}.")
        return PromptTree((path_of(row.ids, [False] * size),), row=row, set_name=set_name) if size < limit else None


def prompts_of(examples: Examples, indices: Sequence[int]) -> Iterator[PromptTree]:
    for index in indices:
        tree = examples[index]
        assert isinstance(tree, PromptTree)
        yield tree


def _is_repeat(row: PromptRow, seen: set[str]) -> bool:
    """One prompt with two answers to match is two tasks, so the other columns count too."""
    content = json.dumps([row.ids, row.columns, *image_digests(row.ids)], default=str)
    found = (digest := hashlib.sha256(content.encode()).hexdigest()) in seen
    seen.add(digest)
    return found


def _overlap(train: list[PromptTree], held_out: list[PromptTree]) -> list[str]:
    seen = {tree.paths[0].keys.tobytes() for tree in train if not is_blank(tree.row.question)}
    both = [tree.row.origin for tree in held_out if tree.paths[0].keys.tobytes() in seen]
    said = f"Overlap: the training data has the prompt of {len(both):,} of {len(held_out):,} evaluation rows."
    return [f"{said} The first is {origin}." for origin in both[:1]]
