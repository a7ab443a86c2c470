"""truetune beside Unsloth, TRL, TRL with Liger and a plain loop, on one GPU: `python -m benchmarks.gpu 8b-qlora 32k`.

It stops when its minutes are up, and the same command goes on from there. Each trial is a process of its own. A peer
starts with the whole step as one micro-batch, which is halved for as long as that is faster, or fails.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.gpu_trainers import Result, Trial
from benchmarks.gpu_workloads import WORKLOADS, write_rows

_PEERS = ("unsloth", "liger", "trl", "plain")
_SMALLEST_SHARE = 8  # a peer's micro-batch is at least this part of the step
_COLUMNS = (
    "workload",
    "trainer",
    "micro-batch",
    "seconds a step",
    "our speed",
    "peak GiB",
    "seconds to the first step",
    "tokens a second",
    "GPU busy",
    "kernels",
    "plan / reserved",
    "first loss",
)


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Record:
    """One trial's outcome. `result` is None if it failed."""

    workload: str
    trainer: str
    micro_batch: int
    result: Result | None


class Records:
    """The trials that have run on this card, in a file with a line for each."""

    def __init__(self, file: Path, card: str) -> None:
        self._file = file
        self._card = card
        self._records: list[Record] = []
        for line in file.read_text().splitlines() if file.exists() else []:
            stored = json.loads(line)
            if stored.pop("card") == card:
                result = stored.pop("result")
                self._records.append(Record(**stored, result=result and Result(**result)))

    def add(self, record: Record) -> None:
        self._records.append(record)
        with self._file.open("a") as lines:
            lines.write(json.dumps({"card": self._card, **asdict(record)}) + "\n")

    def of(self, workload: str, trainer: str) -> list[Record]:
        return [record for record in self._records if (record.workload, record.trainer) == (workload, trainer)]

    def fastest(self, workload: str, trainer: str) -> Record | None:
        finished = [record for record in self.of(workload, trainer) if record.result]
        return min(finished, key=lambda record: record.result.seconds, default=None)

    def next_micro_batch(self, workload: str, trainer: str) -> int | None:
        """What to try next, or None if the search is over. truetune chooses its own, which is written as 0."""
        tried = self.of(workload, trainer)
        if trainer == "truetune":
            return None if tried else 0
        batch_size = WORKLOADS[workload].batch_size
        if not tried:
            return batch_size
        if self.fastest(workload, trainer) not in (None, tried[-1]):
            return None
        half = tried[-1].micro_batch // 2
        return half if half >= max(batch_size // _SMALLEST_SHARE, 1) else None


class Workers:
    """Runs trials. Each trainer has a process that does its imports while the trial before it runs."""

    def __init__(self, pythons: dict[str, str], deadline: float) -> None:
        self._pythons = pythons
        self._deadline = deadline
        self._waiting: dict[str, tuple[subprocess.Popen[str], Path]] = {}

    def prepare(self, trainer: str) -> None:
        command = [self._pythons.get(trainer, sys.executable), "-m", "benchmarks.gpu_trainers", trainer]
        environment = os.environ | {"UNSLOTH_DISABLE_STATISTICS": "1"}
        with tempfile.NamedTemporaryFile("w", delete=False) as log:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, text=True
            )
        self._waiting[trainer] = (process, Path(log.name))

    def run(self, trainer: str, trial: Trial, log: Path) -> Result | None:
        process, output = self._waiting.pop(trainer)
        self.prepare(trainer)
        try:
            process.communicate(json.dumps(asdict(trial)) + "\n", timeout=max(self._deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            raise OutOfTime from None
        finally:
            process.kill()
            shutil.move(output, log)
        if process.returncode:
            print(f"{log.stem} failed: see {log}", file=sys.stderr)
            return None
        return Result(**json.loads(Path(trial.folder, "result.json").read_text()))

    def close(self) -> None:
        for process, output in self._waiting.values():
            process.kill()
            process.wait()
            output.unlink()


def run_trials(options: argparse.Namespace, records: Records, workers: Workers, scratch: Path) -> None:
    model = scratch / "model"
    rows = scratch / "rows.jsonl"
    written = None  # one model at a time is on the disk

    def run(name: str, trainer: str, micro_batch: int) -> Result | None:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            trial = Trial(name, micro_batch, str(model), str(rows), folder)
            return workers.run(trainer, trial, options.results / f"{name}-{trainer}-{micro_batch}.log")

    for name in options.workloads:
        workload = WORKLOADS[name]
        write_rows(workload, options.data, rows)
        for trainer in trainers_of(name, options):
            while (micro_batch := records.next_micro_batch(name, trainer)) is not None:
                if written != workload.model:
                    shutil.rmtree(model, ignore_errors=True)
                    if run(name, "model", 0) is None:
                        raise SystemExit(f"The model for {name} could not be written.")
                    written = workload.model
                records.add(Record(name, trainer, micro_batch, run(name, trainer, micro_batch)))


def trainers_of(workload: str, options: argparse.Namespace) -> list[str]:
    return ["truetune", *(peer for peer in WORKLOADS[workload].peers if peer in options.peers)]


def table_row(records: Records, workload: str, trainer: str) -> list[str]:
    record = records.fastest(workload, trainer)
    if record is None or record.result is None:
        outcome = "failed" if records.of(workload, trainer) else "not run yet"
        return [workload, trainer, "", outcome, *[""] * (len(_COLUMNS) - 4)]
    result = record.result
    ours = records.fastest(workload, "truetune")
    speed = None
    if ours and ours.result and trainer != "truetune":
        speed = result.seconds / ours.result.seconds
    figures = [
        (record.micro_batch, "d"),
        (result.seconds, ".3f"),
        (speed, ".2f"),
        (result.peak_bytes / 2**30, ".1f"),
        (result.first_step, ".0f"),
        (result.tokens and result.tokens / result.seconds, ",.0f"),
        (result.busy, ".0%"),
        (result.kernels, ","),
        (result.planned, ".2f"),
        (result.first_loss, ".4f"),
    ]
    return [workload, trainer, *(format(value, style) if value else "" for value, style in figures)]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=["trl", "plain"])
    parser.add_argument("--unsloth-python", default=sys.executable, help="of the environment that has Unsloth")
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--results", type=Path, default=Path("benchmarks/results/gpu"), help="for records and logs")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the public data files")
    options = parser.parse_args()
    for name in options.workloads:
        if name not in WORKLOADS:
            parser.error(f"there is no workload {name}")
    options.workloads = options.workloads or [name for name in WORKLOADS if name != "tiny"]
    return options


def main() -> int:
    options = parse_options()
    workers = Workers({"unsloth": options.unsloth_python}, time.monotonic() + 60 * options.minutes)
    try:
        for trainer in {"model"}.union(*(trainers_of(name, options) for name in options.workloads)):
            workers.prepare(trainer)
        import torch

        if not torch.cuda.is_available() and options.workloads != ["tiny"]:
            raise SystemExit("This needs an NVIDIA GPU.")
        card = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
        options.results.mkdir(parents=True, exist_ok=True)
        records = Records(options.results / "trials.jsonl", card)
        with tempfile.TemporaryDirectory() as scratch:
            run_trials(options, records, workers, Path(scratch))
    except OutOfTime:
        print("The time is up. The same command goes on from here.", file=sys.stderr)
    finally:
        workers.close()

    print(f"{card}, torch {torch.__version__}\n\n| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|")
    failed = False
    for name in options.workloads:
        for trainer in trainers_of(name, options):
            print(f"| {' | '.join(table_row(records, name, trainer))} |")
        failed |= any(record.result is None for record in records.of(name, "truetune"))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
