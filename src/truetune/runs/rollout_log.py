"""rollouts.jsonl: a line for each completion that a run has sampled. Nothing here imports torch."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from truetune import files
from truetune.notices import notice
from truetune.runs.folder import ROLLOUTS

_MEGABYTE = 1_000_000


class RolloutLog:
    """The log in a run's folder, which is kept to a size."""

    def __init__(self, folder: str | Path) -> None:
        self.path = Path(folder) / ROLLOUTS

    def append(self, lines: Sequence[dict[str, Any]], megabytes: float) -> None:
        """Add one step's lines. Past `megabytes`, the oldest steps go, down to half of that."""
        with self.path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
        size = self.path.stat().st_size
        if size <= megabytes * _MEGABYTE:
            return
        starts: dict[int, int] = {}  # where each step's first line is
        for start, _, line in self._lines():
            starts.setdefault(line["step"], start)
        fitting = (start for start in starts.values() if size - start <= megabytes * _MEGABYTE / 2)
        with files.staged(self.path) as partial, self.path.open("rb") as old, partial.open("wb") as new:
            old.seek(min(fitting, default=max(starts.values())))
            shutil.copyfileobj(old, new)
        text = f"{ROLLOUTS} is kept to {megabytes:g} MB, so its oldest steps are gone."
        notice("rollouts_log_cut", text, remedy="To keep more, raise `rollouts_log_mb`.")

    def rewind(self, step: int) -> None:
        """Forget what was sampled after `step`, since those steps are about to run again."""
        kept = max((end for _, end, line in self._lines() if line["step"] <= step), default=0)
        with self.path.open("ab") as file:
            file.truncate(kept)

    def flush(self) -> None:
        if self.path.exists():
            files.flush_to_disk(self.path)

    def recent(self, most_bytes: int = 4 * _MEGABYTE) -> list[dict[str, Any]]:
        """Return the lines that lie within `most_bytes` of the end."""
        size = self.path.stat().st_size if self.path.exists() else 0
        return [line for _, _, line in self._lines(max(size - most_bytes, 0))]

    def latest(self, most_bytes: int = 4 * _MEGABYTE) -> list[dict[str, Any]]:
        """Return the last step's lines, as far as they lie within `most_bytes` of the end."""
        lines = self.recent(most_bytes)
        return [line for line in lines if line["step"] == lines[-1]["step"]]

    def _lines(self, start: int = 0) -> Iterator[tuple[int, int, dict[str, Any]]]:
        """Yield each whole line, with where it starts and ends. A kill can tear the last."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(start)
            for text in file:
                with suppress(ValueError):
                    line = json.loads(text)
                    if isinstance(line, dict) and "step" in line and text.endswith(b"\n"):
                        yield start, start + len(text), line
                start += len(text)


def best_and_worst(lines: Sequence[dict[str, Any]], count: int = 3) -> dict[str, list[dict[str, Any]]]:
    """Return the lines with the highest and the lowest rewards, and some whose agent failed, by title."""
    ranked = sorted((line for line in lines if line.get("reward") is not None), key=lambda line: -line["reward"])
    best = ranked[: min(count, (len(ranked) + 1) // 2)]
    failed = [line for line in lines if line.get("failure")]
    return {"Best": best, "Worst": ranked[len(best) :][::-1][:count], "Failed": failed[:count]}


def trajectory(line: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Return each call of an agent's rollout: a title, the part of its prompt that is new, and what the model wrote."""
    calls = []
    for number, call in enumerate(line.get("calls", ()), 1):
        title = f"call {number}"
        if call["shared"]:
            title += f", after {call['shared']:,} earlier tokens"
        calls.append((title, call["prompt"], call["completion"]))
    return calls
