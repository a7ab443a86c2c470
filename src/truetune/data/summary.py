"""Counts over a run's training data."""

from dataclasses import dataclass, field

from truetune.data.wording import count_rows, listed


@dataclass(frozen=True)
class DataSummary:
    """How much data a run has, and how much of it is trained."""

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
    labels: dict[str, int] = field(default_factory=dict)  # each one's examples, the commonest first

    def lines(self) -> list[tuple[str, str]]:
        """Return the summary as the rows of a table."""
        lines = [("shape", self.shape)]
        tokens = f"{self.tokens:,} in {self.examples:,} examples, {self.trained_tokens:,} trained"
        if self.streamed:
            lines.append(("stream", "these counts are of its first rows; the rest is read as the run goes"))
        else:
            tokens += f", longest {self.longest:,}"
        lines += [("rows", self._rows()), ("tokens", tokens)]
        if self.labels:
            counts = [f"{' '.join(label.split()):.40} ({count:,})" for label, count in self.labels.items()]
            lines.append(("labels", listed(counts)))
        if self.images:
            lines.append(("images", f"{self.images:,}"))
        if self.typed_special:
            typed = f"typed inside a message in {count_rows(self.typed_special)}, and kept as text"
            lines.append(("special tokens", typed))
        return lines

    def _rows(self) -> str:
        text = f"{self.kept:,} kept of {self.rows:,}, {sum(self.dropped.values()):,} dropped"
        if self.dropped:
            reasons = "; ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())
            text += f" ({reasons})"
        if self.truncated:
            text += f", {self.truncated:,} truncated"
        if self.held_out:
            text += f"; {self.held_out:,} examples held out for evaluation"
        return text


@dataclass(frozen=True)
class PromptSummary(DataSummary):
    """`tokens`, `longest` and `largest` are bounds: every completion is taken to reach its limit."""

    generations: int = 1
    completion_length: int = 0

    def lines(self) -> list[tuple[str, str]]:
        tokens = self.tokens - self.trained_tokens
        longest = self.longest - self.completion_length
        return [
            ("shape", self.shape),
            ("rows", self._rows()),
            ("tokens", f"{tokens:,} in {self.examples:,} prompts, longest {longest:,}"),
            ("completions", f"{self.generations} a prompt, of up to {self.completion_length:,} tokens"),
        ]
