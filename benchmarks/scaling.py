"""How truetune's time and peak memory grow with an example's length: LoRA steps of one example each.

Memory grows linearly where the last column stays level. Activation checkpointing is held off, since fitting it to
each length would hide the growth; `--set gradient_checkpointing=true` holds it on.
"""

import sys
import tempfile
from itertools import islice
from pathlib import Path

from benchmarks import contenders, options, records, report
from benchmarks.measure import CommandFailed
from benchmarks.workloads import CHAT_MODEL, LORA_SFT, Row, token_windows, write_rows

HEADER = ("tokens an example", "step s", "tokens/s", "peak GB", "GB for each further 1,024 tokens")
SETTINGS = LORA_SFT | {
    "objective": "pretrain",
    "batch_size": 1,
    "document_attention": False,
    "gradient_checkpointing": False,
}


def run(length: int, steps: int, data: Path, extra: Row) -> Row:
    settings = SETTINGS | {"max_length": length} | extra
    rows = list(islice(token_windows(data, CHAT_MODEL, length), steps))
    with tempfile.TemporaryDirectory() as scratch:
        measured = contenders.run_truetune(settings | {"data": str(write_rows(rows, Path(scratch)))}, Path(scratch))
    seen = [step["tokens"] for step in measured["steps"]]
    if seen != [length] * steps:
        raise CommandFailed(f"expected {steps} steps of {length} tokens, and got steps of {seen}")
    return {"length": length, "settings": settings} | measured


def table(runs: list[Row]) -> str:
    """A step's time is the last step's, as the first also builds kernels."""
    rows = []
    for shorter, current in zip([None, *runs], runs, strict=False):
        length = current["length"]
        peak = current["peak_bytes"]
        seconds = current["steps"][-1]["seconds"]
        growth = (
            report.gigabytes(1024 * (peak - shorter["peak_bytes"]) // (length - shorter["length"])) if shorter else ""
        )
        rows.append([f"{length:,}", f"{seconds:.1f}", f"{length / seconds:.0f}", report.gigabytes(peak), growth])
    warnings = [line for run in runs for line in report.disturbance(f"the run of {run['length']} tokens", run)]
    return "\n\n".join([report.markdown(HEADER, rows), *warnings])


def main(arguments: list[str] | None = None) -> int:
    parser = options.new_parser(__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096, 8192], help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=2, help="steps at each length (default: %(default)s)")
    flags = parser.parse_args(arguments)
    if flags.steps < 1 or min(flags.lengths) < 2:
        parser.error("--steps must be at least 1, and each length at least 2")
    contenders.download(CHAT_MODEL)
    runs = []
    status = 0
    for length in sorted(set(flags.lengths)):
        print(f"{length} tokens", file=sys.stderr)
        try:
            measured = run(length, flags.steps, flags.data, dict(flags.set))
        except (CommandFailed, OSError) as error:
            print(f"{length} tokens failed: {error}", file=sys.stderr)
            status = 1
            break
        runs.append(records.append(records.FOLDER / "scaling.jsonl", measured))
    print(table(runs))
    return status


if __name__ == "__main__":
    sys.exit(main())
