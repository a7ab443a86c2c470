"""What preparing the data gives a run."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from truetune.core.prompting import PromptTokens
from truetune.core.tree import Examples
from truetune.data.cache.token_store import SkippedRow
from truetune.data.stamps import FileStamps
from truetune.data.stream import Stream
from truetune.data.summary import DataSummary

SAMPLE_PROMPTS = 3


def the_shared(texts: Iterable[str]) -> str | None:
    """Return the text that all of these are, or None if they differ or there are none."""
    different = set(texts)
    if len(different) == 1:
        return different.pop()
    return None


@dataclass(frozen=True)
class RunData:
    """A run's examples, with the objective that they settled."""

    objective: str
    train: Examples
    summary: DataSummary
    fingerprint: str  # changes with the examples, and not with where their files lie
    columns_fingerprint: str = ""  # of the per-token columns, which only a custom loss reads
    eval: Examples | None = None
    stream: Stream | None = None  # if the data is streamed; `train` and `summary` are then of its first rows
    test: Examples | None = None
    named_eval: dict[str, Examples] = field(default_factory=dict)  # the parts of `eval`, if any has a name; "" has none
    stop_token_ids: tuple[int, ...] = ()  # the trained tokens that end a turn
    marker_token_ids: tuple[int, ...] = ()  # the special and added tokens that the examples use
    shared_system_text: str | None = None  # the system message of every training chat; empty if none has one
    labels: tuple[str, ...] = ()  # all that a row can get, where the objective has labels
    skipped: list[SkippedRow] = field(default_factory=list)  # the malformed rows
    sample_prompts: list[PromptTokens] = field(default_factory=list)  # a few prompts, ready for the sampler
    has_images: bool | None = False  # in training or evaluation; None where the rows are not known yet
    stamps: FileStamps = field(default_factory=FileStamps)  # of files that `fingerprint` has only samples of
    template_date: str | None = None  # the day that the chat template printed, if it prints one; kept in `run.yaml`
