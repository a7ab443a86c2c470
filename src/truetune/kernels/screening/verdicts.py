"""What screening finds of each fast path, as a table and as a file in the cache."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from truetune import files

FORMAT_VERSION = 1
# "untried" leaves the path to the start-up check. The last three turn it off.
Result = Literal["kept", "untried", "slower", "wrong", "crashed"]
_HEADINGS = ("path", "result", "log-prob error", "gradient error", "ms a pass", "MiB", "")


@dataclass(frozen=True)
class Verdict:
    """One path's result. Each pair is what was measured without the path, and then with it."""

    path: str
    result: Result
    reason: str = ""
    value_error: float | None = None  # mean, of a log-prob
    gradient_error: float | None = None  # relative, of the worst kind of weight
    seconds: Sequence[float] | None = None
    peak_bytes: Sequence[int] | None = None
    may_not_recur: bool = False  # it may be the moment's doing, such as another program's use of memory

    @property
    def is_rejected(self) -> bool:
        return self.result not in ("kept", "untried")


class Screening(NamedTuple):
    """The verdicts on one model's fast paths."""

    title: str  # the model, the precision, the size of a pass and the card
    verdicts: list[Verdict]


def table(verdicts: Sequence[Verdict]) -> str:
    """Lay out the verdicts in indented columns. A column with no values is left out."""
    rows = [_HEADINGS, *map(_cells, verdicts)]
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join(f"  {'  '.join(row)}".rstrip() for row in zip(*padded, strict=True))


def _cells(verdict: Verdict) -> tuple[str, ...]:
    return (
        verdict.path,
        verdict.result,
        "" if verdict.value_error is None else f"{verdict.value_error:.1e}",
        "" if verdict.gradient_error is None else f"{verdict.gradient_error:.1e}",
        " -> ".join(f"{seconds * 1000:.2f}" for seconds in verdict.seconds or ()),
        " -> ".join(f"{size >> 20:,}" for size in verdict.peak_bytes or ()),
        verdict.reason,
    )


def record_file(key: str) -> Path:
    """Return the file in the cache that holds the screening with this key."""
    return files.cache_dir() / "checks" / f"screening-{key}.json"


def read_record(file: Path) -> Screening | None:
    """Return None where there is no record, or a damaged one."""
    try:
        stored = json.loads(file.read_bytes())
        if stored["format_version"] != FORMAT_VERSION:
            return None
        return Screening(stored["title"], [Verdict(**values) for values in stored["verdicts"]])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_record(file: Path, screening: Screening) -> None:
    """Keep a screening for later runs."""
    verdicts = [asdict(verdict) for verdict in screening.verdicts]
    stored = {"format_version": FORMAT_VERSION, "title": screening.title, "verdicts": verdicts}
    with suppress(OSError):  # a cache that cannot be written only costs time
        files.write_text(file, json.dumps(stored))


def latest_records(count: int) -> list[Screening]:
    """Return the screenings of this cache's last runs, the newest first."""
    pattern = record_file("*")
    found = sorted(pattern.parent.glob(pattern.name), key=lambda file: file.stat().st_mtime, reverse=True)
    return [record for record in map(read_record, found[:count]) if record is not None]
