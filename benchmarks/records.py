"""The log of every measurement taken, one JSON object a line."""

import hashlib
import json
import os
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from benchmarks.workloads import Row

FORMAT_VERSION = 1
FOLDER = Path(__file__).parent / "results"
_LIBRARIES = ("torch", "transformers", "peft", "trl")


def environment() -> Row:
    machine = {"machine": platform.machine(), "cores": os.cpu_count(), "threads": os.environ.get("OMP_NUM_THREADS")}
    return machine | {name: version(name) for name in _LIBRARIES}


def fingerprint(*inputs: object) -> str:
    """Equal only for the same inputs, libraries and core count, so a stale measurement is never reused."""
    return hashlib.sha256(json.dumps([environment(), *inputs], sort_keys=True).encode()).hexdigest()[:16]


def append(log: Path, fields: Row) -> Row:
    stamp = datetime.now(UTC).isoformat(timespec="seconds")
    record = {"version": FORMAT_VERSION, "time": stamp, "environment": environment()} | fields
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")
    return record


def latest(log: Path, key: str) -> Row | None:
    """The newest record with this fingerprint."""
    records = [json.loads(line) for line in log.read_text(encoding="utf-8").splitlines()] if log.exists() else []
    if any(record["version"] > FORMAT_VERSION for record in records):
        raise ValueError(f"{log} was written by a newer version of these benchmarks: update, or move it away")
    return next((record for record in reversed(records) if record.get("fingerprint") == key), None)
