"""Says which worker is behind when none has moved for minutes. A heartbeat cannot, since it has its own thread."""

import json
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from truetune import console
from truetune.compat import collectives_started, frame_of
from truetune.notices import notice

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store

_STALLED_BEATS = 240
_RANKS_NAMED = 4


class Position(NamedTuple):
    counts: dict[str, int]  # of the collectives that a worker has started, by their group
    place: str  # in the code
    is_still: bool  # whether it has been in that place for as long as a stall takes


class StallReporter:
    """Follows the thread that makes it. Another thread calls `beat`."""

    def __init__(self, store: "Store", rank: int, size: int) -> None:
        self.groups: dict[str, ProcessGroup] = {}  # by a name that all their members give them
        self.barriers = 0  # those that go through the store
        self._store = store
        self._rank = rank
        self._size = size
        self._thread = threading.get_ident()
        self._last = Position({}, "", False)
        self._beats_in_place = 0
        self._progress = 0
        self._beats_without_progress = 0

    def follow(self, name: str, group: "ProcessGroup | None") -> None:
        """Count a group's collectives, which all its members start alike. They all give it the same name."""
        if group is not None:
            self.groups = self.groups | {name: group}  # a new dict, since another thread reads it

    def beat(self, seconds: float) -> None:
        """Publish this worker's position. The first worker also reports a stall. `seconds` is a beat's length."""
        counts = {"barriers": self.barriers}
        for name, group in self.groups.items():
            with suppress(RuntimeError):  # a backend that does not count
                counts[name] = collectives_started(group)
        place = self._place()
        self._beats_in_place = self._beats_in_place + 1 if place == self._last.place else 0
        progress = int(self._store.add("progress", int(counts != self._last.counts)))
        self._last = Position(counts, place, self._beats_in_place >= _STALLED_BEATS // 2)
        self._store.set(f"positions/{self._rank}", json.dumps(self._last))

        self._beats_without_progress = self._beats_without_progress + 1 if progress == self._progress else 0
        self._progress = progress
        if self._rank == 0 and self._beats_without_progress == _STALLED_BEATS:
            self._report(_STALLED_BEATS * seconds)

    def _place(self) -> str:
        frame = frame_of(self._thread)
        if frame is None:
            return "an unknown place"
        calls = traceback.StackSummary.extract(traceback.walk_stack(frame), limit=3, lookup_lines=False)
        return " < ".join(f"{call.name} ({Path(call.filename).name}:{call.lineno})" for call in calls)

    def _report(self, seconds: float) -> None:
        keys = [f"positions/{rank}" for rank in range(self._size)]
        if not self._store.check(keys):
            return
        finding = describe_stall([Position(*json.loads(self._store.get(key))) for key in keys])
        if finding is not None:
            notice(
                "workers_stalled",
                f"No worker has made progress for {console.duration(seconds)}. {finding}",
                remedy="The run goes on waiting. If you end it, the same command resumes.",
            )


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
