"""A run's data as prompts, for the objectives and evaluations that sample their own answers."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

from truetune.config import Source
from truetune.core.tree import Examples, Tree
from truetune.data.blend import blended, interleaved
from truetune.data.findings import dropped_notice, nothing_left, overlap_notice
from truetune.data.prompt_rows import read_prompts
from truetune.data.prompts import PromptRow
from truetune.data.rendering.template import Tools
from truetune.data.row_encoder import RowEncoder
from truetune.data.run_data import SAMPLE_PROMPTS, RunData, the_shared
from truetune.data.schemas.messages import system_text
from truetune.data.schemas.prompt_shapes import is_blank
from truetune.data.schemas.rows import Chat, Reason, RowError
from truetune.data.selection import held_out_mask, held_out_shares
from truetune.data.sources.opening import row_error
from truetune.data.summary import PromptSummary
from truetune.data.wording import count_rows
from truetune.errors import InputError
from truetune.notices import Notice, notice, send

_REPEATED = Reason("with the same prompt and columns as an earlier row", "leave `deduplicate` out")
_UNUSABLE = "with no usable prompt"


@dataclass(frozen=True, eq=False)
class PromptTree(Tree):
    """One path, with nothing to train yet."""

    row: PromptRow = field(kw_only=True)
    set_name: str = ""  # where its source has one


@dataclass(frozen=True)
class PromptList:
    """Prompts as `Examples`."""

    prompts: Sequence[PromptTree]

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, index: int) -> PromptTree:
        return self.prompts[index]

    def origin(self, index: int) -> str:
        return self.prompts[index].row.origin


class PromptSets:
    """Reads sources as prompts, and remembers what became of each row. `tools` gives those that a chat shows."""

    def __init__(self, encoder: RowEncoder, tools: Callable[[PromptRow], Tools] | None = None) -> None:
        self.encoder = encoder
        self.rows: list[tuple[PromptRow, PromptTree | None]] = []  # None: it is dropped
        self.reasons: dict[int, Reason] = {}  # why, by its place in `rows`
        self.training_rows = 0  # the first so many of those
        self.held_out: set[PromptTree] = set()  # by eval_fraction
        self.findings: list[Notice] = []
        self._config = encoder.config
        self._tools = tools
        # Neither depends on the tools, so that a checkpoint opens without their code.
        self._digest = hashlib.sha256()
        self._used_ids: set[int] = set()

    @property
    def fingerprint(self) -> str:
        return self._digest.hexdigest()

    def read(
        self, sources: Sequence[Source], evaluation: bool = False, deduplicate: bool = False
    ) -> list[list[PromptTree]]:
        """Return the prompts of each source. Rows are numbered through all of them."""
        parts = []
        rows_before = 0
        seen: set[str] | None = set() if deduplicate else None
        for source in sources:
            rows = read_prompts(self.encoder, [source], evaluation)
            self._record(rows, source, evaluation)
            rows = [self._with_tools(replace(row, number=rows_before + row.number)) for row in rows]
            rows_before = rows[-1].number
            parts.append(self._keep(rows, source, seen))
        return parts

    def losses(self) -> list[Notice]:
        firsts = {reason: self.rows[at][0].origin for at, reason in reversed(self.reasons.items())}
        counts = Counter(self.reasons.values())
        return [dropped_notice(reason, count, firsts[reason]) for reason, count in counts.items()]

    def as_run_data(self, objective: str, generations: int, completion_length: int) -> RunData:
        """Read `data` and `eval_data`, for a run that samples `generations` completions of each prompt."""
        config = self._config
        if config.min_length:
            text = "min_length is ignored: the rows are prompts, whose answers are yet to be sampled."
            notice("setting_ignored", text, settings=["min_length"])
        train, held_out = self._divide(self.read(config.data, deduplicate=config.deduplicate))
        self.held_out = {tree for part in held_out for tree in part}
        self.training_rows = len(self.rows)
        prompts = [tree for part in train for tree in part]
        summary = self._summary(prompts, generations, completion_length)
        held_out += self.read(config.eval_data, evaluation=True)
        evaluated = [tree for part in held_out for tree in part]
        self.findings = self.losses() + _overlap(prompts, evaluated)
        for finding in self.findings:
            send(finding)
        if _UNUSABLE in summary.dropped:  # the encoder has given the notice, with the first one's cause
            text = f"Skipped {count_rows(summary.dropped[_UNUSABLE])} {_UNUSABLE}."
            self.findings.append(Notice("rows_skipped", text, ("bad_rows",)))
        stops = self.encoder.template_stop_token_ids
        used_markers = self._used_ids & self.encoder.tokenizer.added_tokens_decoder.keys()
        chats = [tree.row.question for tree in prompts if isinstance(tree.row.question, Chat)]
        return RunData(
            objective=objective,
            train=blended([PromptList(part) for part in train], config.data, config.shuffle_seed),
            summary=summary,
            fingerprint=self.fingerprint,
            eval=interleaved([PromptList(part) for part in held_out]),
            stop_token_ids=tuple(stops),
            marker_token_ids=tuple(sorted(used_markers.union(stops))),
            shared_system_text=the_shared(map(system_text, chats)),
            sample_prompts=[tree.row.tokens for tree in (evaluated or prompts)[:SAMPLE_PROMPTS]],
            has_images=any(row.images for row, _ in self.rows),
            template_date=self.encoder.printed_date,
        )

    def _record(self, rows: list[PromptRow], source: Source, evaluation: bool) -> None:
        self._digest.update(repr((source.weight, evaluation, len(rows))).encode())
        for row in rows:  # a reward can read any column
            content = [row.number, row.ids, row.columns, *row.tokens.image_digests]
            self._digest.update(json.dumps(content, default=str).encode())
            if not evaluation:
                self._used_ids.update(row.ids)

    def _with_tools(self, row: PromptRow) -> PromptRow:
        tools = self._tools(row) if self._tools else None
        if not tools or not isinstance(row.question, Chat):
            return row
        question = replace(row.question, tools=tools)
        try:
            return row.asking(question, self.encoder.prompt(question))
        except RowError as error:
            raise row_error(f"{row.origin}, with the tools", error) from None

    def _keep(self, rows: list[PromptRow], source: Source, seen: set[str] | None) -> list[PromptTree]:
        """Return the trees of those rows that are not dropped."""
        kept = []
        has_repeats = False
        for row in rows:
            reason = self._why_dropped(row, seen)
            if reason:
                has_repeats |= reason == _REPEATED
                self.reasons[len(self.rows)] = reason
                self.rows.append((row, None))
            else:
                kept.append(PromptTree((row.tokens.path(),), row=row, set_name=source.name or ""))
                self.rows.append((row, kept[-1]))
        if not kept and not has_repeats:
            raise nothing_left(f"No prompt of {source.path} is left.", self.losses())
        return kept

    def _why_dropped(self, row: PromptRow, seen: set[str] | None) -> Reason | None:
        limit = self._config.max_length
        if len(row.ids) >= limit:
            if self._config.too_long == "error":
                text = f"{row.origin}: its prompt has {len(row.ids):,} tokens, and max_length is {limit:,}."
                raise InputError(text, settings=["max_length", "too_long"])
            return Reason(f"whose prompt fills max_length {limit}", "raise `max_length`")
        if seen is None:
            return None
        # One prompt with two answers to match is two tasks, so the other columns count too.
        content = json.dumps([row.ids, row.columns, *row.tokens.image_digests], default=str)
        digest = hashlib.sha256(content.encode()).hexdigest()
        if digest in seen:
            return _REPEATED
        seen.add(digest)
        return None

    def _divide(self, parts: list[list[PromptTree]]) -> tuple[list[list[PromptTree]], list[list[PromptTree]]]:
        """Return each source's prompts to train on, and those that `eval_fraction` holds out."""
        config = self._config
        train = []
        held_out = []
        shares = held_out_shares([len(part) for part in parts], config.eval_fraction)
        for source, part, share in zip(config.data, parts, shares, strict=True):
            held = held_out_mask(len(part), share, config.seed, source.path)
            train.append(list(compress(part, ~held)))
            held_out.append(list(compress(part, held)))
        return train, held_out

    def _summary(self, prompts: list[PromptTree], generations: int, completion_length: int) -> PromptSummary:
        """Count the rows that have been read so far, which are those of `data`."""
        count = self.rows[-1][0].number
        dropped = Counter(reason.text for reason in self.reasons.values())
        if count > len(self.rows):
            dropped[_UNUSABLE] = count - len(self.rows)
        sampled = len(prompts) * generations * completion_length
        longest = max(tree.size for tree in prompts) + completion_length
        return PromptSummary(
            shape=f"prompts ({', '.join(prompts[0].row.columns):.200})",
            rows=count,
            kept=len(prompts) + len(self.held_out),
            examples=len(prompts),
            tokens=sum(tree.size for tree in prompts) + sampled,
            trained_tokens=sampled,
            longest=longest,
            largest=longest,
            dropped=dict(dropped),
            held_out=len(self.held_out),
            images=sum(len(tree.images) for tree in prompts),
            generations=generations,
            completion_length=completion_length,
        )


def prompts_of(examples: Examples, indices: Sequence[int]) -> Iterator[PromptTree]:
    """Yield the examples at these indices, which must be prompts."""
    for index in indices:
        tree = examples[index]
        assert isinstance(tree, PromptTree)
        yield tree


def _overlap(train: list[PromptTree], held_out: list[PromptTree]) -> list[Notice]:
    seen = {tree.paths[0].keys.tobytes() for tree in train if not is_blank(tree.row.question)}
    both = [tree.row.origin for tree in held_out if tree.paths[0].keys.tobytes() in seen]
    if not both:
        return []
    return [overlap_notice("the prompt of", len(both), len(held_out), both[0])]
