"""Says which worker is behind when none has moved for minutes, and later ends the wait.

A heartbeat cannot tell, since it has its own thread.
"""

import json
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from truetune import console
from truetune.compat import collectives_started, frame_of
from truetune.errors import RunError
from truetune.notices import notice

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store

STALLED = "workers_stalled"
_STALLED_BEATS = 240
_BEATS_BETWEEN_LOOKS = 30
_BYTES_OF_PROGRESS = 1 << 18  # in one beat
_RANKS_NAMED = 4


class Position(NamedTuple):
    counts: dict[str, int]  # of the collectives that a worker has started, by their group
    place: str  # in the code
    is_still: bool  # whether it has been in that place for as long as a stall takes


class StallReporter:
    """Follows the thread that makes it. Another thread calls `beat`."""

    def __init__(self, store: "Store", rank: int, size: int, seconds_stalled: float) -> None:
        """`seconds_stalled` is how long a stall may last."""
        self.groups: dict[str, ProcessGroup] = {}  # by a name that all their members give them
        self.barriers = 0  # those that go through the store
        self._store = store
        self._rank = rank
        self._size = size
        self._seconds_stalled = seconds_stalled
        self._bytes_moved = 0
        self._thread = threading.get_ident()
        self._last = Position({}, "", False)
        self._beats_in_place = 0
        self._progress = 0
        self._beats_without_progress = 0

    def follow(self, name: str, group: "ProcessGroup | None") -> None:
        """Count a group's collectives, which all its members start alike. They all give it the same name."""
        if group is not None:
            self.groups = self.groups | {name: group}  # a new dict, since another thread reads it

    def beat(self, seconds: float) -> RunError | None:
        """Publish this worker's position. `seconds` is a beat's length.

        The first worker also reports a stall, and returns its error once it has lasted too long.
        """
        last_beat = max(round(self._seconds_stalled / seconds), 2)
        report_beat = min(_STALLED_BEATS, last_beat // 2)
        counts = {"barriers": self.barriers}
        for name, group in self.groups.items():
            with suppress(RuntimeError):  # a backend that does not count
                counts[name] = collectives_started(group)
        place = self._place()
        self._beats_in_place = self._beats_in_place + 1 if place == self._last.place else 0
        progress = int(self._store.add("progress", int(self._has_moved_data() or counts != self._last.counts)))
        self._last = Position(counts, place, self._beats_in_place >= report_beat // 2)
        self._store.set(f"positions/{self._rank}", json.dumps(self._last))

        if progress == self._progress:
            self._beats_without_progress += 1
        else:
            self._beats_without_progress = 0
        self._progress = progress
        beats = self._beats_without_progress
        is_over = beats >= last_beat and (beats - last_beat) % _BEATS_BETWEEN_LOOKS == 0
        if self._rank > 0 or not (is_over or beats == report_beat):
            return None
        finding = self._finding()
        if finding is None:
            return None
        text = f"No worker has made progress for {console.duration(beats * seconds)}. {finding}"
        remedy = "If that is only slow work, raise `ddp_timeout`."
        if is_over:
            return RunError(f"{text} The same command resumes.", remedy=remedy, code=STALLED)
        notice(STALLED, f"{text} The workers give up at {console.duration(self._seconds_stalled)}.", remedy=remedy)
        return None

    def _has_moved_data(self) -> bool:
        """A worker that downloads, loads or saves is at work, though it shows no bar. Only Linux counts all of it."""
        if not psutil.LINUX:
            return False
        with suppress(psutil.Error, AttributeError, OSError):  # a kernel that keeps no such counts
            counters = psutil.Process().io_counters()
            moved = counters.read_bytes + counters.read_chars + counters.write_chars
            before = self._bytes_moved
            self._bytes_moved = moved
            return moved - before >= _BYTES_OF_PROGRESS
        return False

    def _place(self) -> str:
        frame = frame_of(self._thread)
        if frame is None:
            return "an unknown place"
        calls = traceback.StackSummary.extract(traceback.walk_stack(frame), limit=3, lookup_lines=False)
        return " < ".join(f"{call.name} ({Path(call.filename).name}:{call.lineno})" for call in calls)

    def _finding(self) -> str | None:
        keys = [f"positions/{rank}" for rank in range(self._size)]
        if not self._store.check(keys):
            return None
        return describe_stall([Position(*json.loads(text)) for text in self._store.multi_get(keys)])


def describe_stall(positions: Sequence[Position]) -> str | None:
    """Name the workers that the others wait for. Returns None if none is behind and some are still computing."""
    furthest: dict[str, int] = {}
    for position in positions:
        for group, count in position.counts.items():
            furthest[group] = max(count, furthest.get(group, 0))
    behind = [
        f"Worker {rank} is behind, in {position.place}."
        for rank, position in enumerate(positions)
        if any(count < furthest[group] for group, count in position.counts.items())
    ]
    if len(behind) > _RANKS_NAMED:
        return f"{' '.join(behind[:_RANKS_NAMED])} So are {len(behind) - _RANKS_NAMED} more."
    if behind:
        return " ".join(behind)
    if not all(position.is_still for position in positions):
        return None
    return (
        f"All have started the same collectives, and worker 0 is in {positions[0].place}. "
        "If that is a wait, suspect a GPU or the network: NCCL_DEBUG=INFO says more."
    )
