"""Time truetune beside TRL, Unsloth, or transformers.Trainer for pre-training, and print a Markdown table.

Each contender runs alone in a process of its own, on the same rows in the same order, with the same hyperparameters.
One scorer then scores each result on held-out rows, outside the timed process. Keep the machine otherwise idle.
One difference remains: on prompt and answer rows, TRL also trains the line break after the end of the turn.

    python -m benchmarks.compare
    python -m benchmarks.compare --workloads sft-64 dpo-16 short-dpo --contenders default best truetune
    python -m benchmarks.compare --workloads chats --reuse --no-score --set micro_batch_tokens=2048
    python -m benchmarks.compare --workloads sft-96 --contenders unsloth cold truetune --unsloth ENV/bin/python
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import arithmetic, contenders, options, records, report
from benchmarks.measure import CommandFailed
from benchmarks.workloads import UNSLOTH_BEST, WITHOUT_BF16, WORKLOADS, Row, write_rows

CONTENDERS = ("default", "best", "unsloth", "cold", "truetune")
OURS = ("cold", "truetune")
FULL_TABLE = ("sft-128", "dpo-32", "short-dpo-128", "chats", "full-sft", "qlora", "gpt2")


@dataclass(frozen=True)
class Trial:
    """One contender on one workload. `tuning` is what it has beside the settings that all contenders share."""

    workload: str
    contender: str
    settings: Row
    tuning: Row
    train: list[Row]
    held_out: list[Row]

    @property
    def identity(self) -> Row:
        named = {name: getattr(self, name) for name in ("workload", "contender", "settings", "tuning")}
        return named | {"fingerprint": records.fingerprint(vars(self))}


def _utilisation(settings: Row, steps: list[Row]) -> Row:
    tokens, trained = (sum(step[name] for step in steps) for name in ("tokens", "trained_tokens"))
    flops = arithmetic.useful_flops(arithmetic.count_weights(settings), tokens, trained)
    return {"useful_flops": flops, "matrix_product_rate": arithmetic.matrix_product_rate()}


def run(trial: Trial, folder: Path, flags: argparse.Namespace) -> Row:
    if trial.contender == "untrained":
        return {"score": contenders.run_scorer(trial.settings, None, trial.held_out, folder)}
    settings = trial.settings | {"data": str(write_rows(trial.train, folder))}
    if trial.contender in OURS:
        cache = flags.caches / trial.workload if "cold" in flags.contenders else None
        measured = contenders.run_truetune(settings | trial.tuning, folder, cache)
        measured |= _utilisation(trial.settings, measured["steps"])
    elif trial.contender == "unsloth":
        measured = contenders.run_unsloth(settings, trial.tuning, folder, flags.unsloth)
    else:
        measured = contenders.run_peer(settings, trial.tuning, folder)
    due = len(trial.train) // settings["batch_size"]
    if len(measured["steps"]) != due:
        raise CommandFailed(f"it took {len(measured['steps'])} steps where the workload has {due}")
    if not flags.no_score:
        measured["score"] = contenders.run_scorer(trial.settings, folder / "result", trial.held_out, folder)
    return measured


def stored(trial: Trial, flags: argparse.Namespace) -> Row | None:
    """An earlier record that can stand in for this trial. truetune always runs; an untrained score never changes."""
    if trial.contender == "untrained":
        return records.latest(flags.log, trial.identity["fingerprint"])
    if trial.contender in OURS or not flags.reuse:
        return None
    record = records.latest(flags.log, trial.identity["fingerprint"])
    return record | {"reused": True} if record and ("score" in record or flags.no_score) else None


def run_or_reuse(trial: Trial, flags: argparse.Namespace) -> Row:
    record = stored(trial, flags)
    if record is not None:
        return record
    print(f"{trial.workload}: {trial.contender}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        try:
            return records.append(flags.log, trial.identity | run(trial, Path(folder), flags))
        except CommandFailed as error:
            print(f"{trial.workload}: {trial.contender} failed: {error}", file=sys.stderr)
            return trial.identity | {"error": str(error)}


def trials(name: str, flags: argparse.Namespace) -> list[Trial]:
    workload = WORKLOADS[name]
    best = workload.peer_best | ({} if arithmetic.cpu_has_bf16() else WITHOUT_BF16) | dict(flags.peer)
    unsloth = UNSLOTH_BEST | ({} if arithmetic.cpu_has_bf16() else WITHOUT_BF16) | dict(flags.peer)
    tunings = {"default": {}, "best": best, "unsloth": unsloth, "cold": dict(flags.set), "truetune": dict(flags.set)}
    chosen = {contender: tunings[contender] for contender in CONTENDERS if contender in flags.contenders}
    if not (flags.no_score or workload.settings.get("from_scratch")):
        chosen = {"untrained": {}} | chosen
    rows = workload.split(flags.data)
    return [Trial(name, contender, workload.settings, tuning, *rows) for contender, tuning in chosen.items()]


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = options.new_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=FULL_TABLE, help="default: %(default)s")
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        default=("best", "truetune"),
        help="TRL at its defaults; TRL at its best; Unsloth; truetune with an empty cache; "
        "truetune, which then has the cache that `cold` left (default: best truetune)",
    )
    parser.add_argument("--unsloth", type=Path, metavar="PYTHON", help="the interpreter of an environment with Unsloth")
    parser.add_argument("--reuse", action="store_true", help="take the peer's results from the log where it has them")
    parser.add_argument("--no-score", action="store_true", help="skip the held-out scoring")
    parser.add_argument(
        "--log", type=Path, default=records.FOLDER / "compare.jsonl", help="where measurements are kept"
    )
    options.add_assignments(parser, "--peer", "change the peer's best settings, such as attn_implementation=sdpa")
    flags = parser.parse_args(arguments)
    if "unsloth" in flags.contenders and flags.unsloth is None:
        parser.error("the contender unsloth needs --unsloth")
    return flags


def main(arguments: list[str] | None = None) -> int:
    flags = parse(arguments)
    try:
        planned = {name: trials(name, flags) for name in flags.workloads}
        for model in {WORKLOADS[name].settings["model"] for name in planned}:
            contenders.download(model)
    except (OSError, ValueError) as error:
        print(f"cannot prepare the workloads: {error}", file=sys.stderr)
        return 2
    table = {}
    with tempfile.TemporaryDirectory() as caches:
        flags.caches = Path(caches)
        for name in planned:
            table[WORKLOADS[name].description] = {
                trial.contender: run_or_reuse(trial, flags) for trial in planned[name]
            }
    print(report.comparison(table))
    return int(any("error" in record for row in table.values() for record in row.values()))


if __name__ == "__main__":
    sys.exit(main())
