"""What preparing the data gives a run."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from truetune.config.groups.objective import ObjectiveName
from truetune.core.tree import Examples

if TYPE_CHECKING:
    from truetune.data.stream import Stream


@dataclass(frozen=True)
class DataSummary:
    """Counts over the training data."""

    shape: str
    rows: int  # input rows, or documents
    kept: int
    examples: int  # rows, or windows of text
    tokens: int
    trained_tokens: int
    longest: int  # the longest path
    largest: int  # the largest tree, which one forward pass must hold
    truncated: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # by reason
    typed_special: int = 0  # rows in which a message spells out a special token
    held_out: int = 0  # examples that `eval_fraction` took; their tokens are not counted here
    streamed: bool = False  # the counts are of a stream's first rows
    images: int = 0

    def lines(self) -> list[tuple[str, str]]:
        dropped = "; ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())
        rows = f"{self.kept:,} kept of {self.rows:,}, {sum(self.dropped.values()):,} dropped"
        rows += f" ({dropped})" if dropped else ""
        rows += f", {self.truncated:,} truncated" if self.truncated else ""
        rows += f"; {self.held_out:,} examples held out for evaluation" if self.held_out else ""
        tokens = f"{self.tokens:,} in {self.examples:,} examples, {self.trained_tokens:,} trained"
        lines = [("shape", self.shape), ("rows", rows), ("tokens", f"{tokens}, longest {self.longest:,}")]
        lines += [("images", f"{self.images:,}")] if self.images else []
        if self.streamed:
            lines[2] = ("tokens", tokens)
            lines.insert(1, ("stream", "these counts are of its first rows; the rest is read as the run goes"))
        if count := self.typed_special:
            lines.append(
                ("special tokens", f"typed inside a message in {count:,} row{'s' * (count > 1)}, and kept as text")
            )
        return lines


@dataclass(frozen=True)
class RunData:
    objective: ObjectiveName
    train: Examples
    summary: DataSummary
    fingerprint: str  # changes with the examples, and not with where their files lie
    columns_fingerprint: str = ""  # of the per-token columns, which only a custom loss reads
    eval: Examples | None = None
    stream: "Stream | None" = None  # if the data is streamed; `train` and `summary` are then of its first rows
    test: Examples | None = None
    named_eval: dict[str, Examples] = field(default_factory=dict)  # the parts of `eval`, if any has a name; "" has none
    stop_token_ids: tuple[int, ...] = ()  # the trained tokens that end a turn
    marker_token_ids: tuple[int, ...] = ()  # the special and added tokens that the examples use
    skipped: list[dict[str, Any]] = field(default_factory=list)  # malformed rows: file, line, cause
    sample_prompts: list[list[int]] = field(default_factory=list)  # a few prompts, ready for `generate`
    has_images: bool | None = False  # in training or evaluation; None where the rows are not known yet
    template_date: str | None = None  # the day that the chat template printed, if it prints one; kept in `run.yaml`
