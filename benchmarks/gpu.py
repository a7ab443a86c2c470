"""truetune beside Unsloth, TRL, TRL with Liger and a plain loop, on one GPU: `python -m benchmarks.gpu 8b-qlora 32k`.

With no workload named, it runs the GPU tests and then them all. Each run is a process of its own, with cold compile
caches. A peer is tried at three micro-batch sizes, and its fastest is shown. One that is not installed is left out.
"""

import argparse
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.gpu_workloads import WORKLOADS, Workload, write_model, write_rows
from benchmarks.measure import CommandFailed, measure

PEAK_BF16_TFLOPS = {"H100 PCIe": 756, "H100": 989, "H200": 989, "A100": 312}  # dense, from NVIDIA's data sheets
_PACKAGES = {"unsloth": "unsloth", "trl": "trl", "liger": "liger_kernel", "plain": "torch"}
_WARM_UP = 4
_HEADER = ("workload", "trainer", "micro-batch", "seconds a step", "our speed", "peak GiB", "seconds to the first step")
_HEADER += ("share of peak", "GPU busy", "plan / reserved", "first loss")


def run(workload: str, trainer: str, micro_batch: int, model: Path, rows: Path) -> dict[str, Any] | None:
    with tempfile.TemporaryDirectory() as scratch:
        caches = {name: f"{scratch}/{name}" for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        arguments = [workload, trainer, str(micro_batch), model, rows, scratch]
        try:
            measure([sys.executable, "-m", "benchmarks.gpu_trainers", *arguments], env=caches)
        except CommandFailed as failure:
            print(f"{workload}, {trainer}, micro-batch {micro_batch}: {str(failure)[-400:]}", file=sys.stderr)
            return None
        found = json.loads(Path(scratch, "result.json").read_text())
    last_pass = found["ends"][-WORKLOADS[workload].steps :]
    timed = last_pass[:-1] if len(last_pass) > _WARM_UP + 2 else last_pass  # our last step is profiled
    ends = timed[min(_WARM_UP, len(timed) - 2) - 1 :]
    seconds = (ends[-1] - ends[0]) / (len(ends) - 1) + found.get("reference_seconds", 0)
    return found | {"seconds": seconds, "micro_batch": micro_batch or ""}


def compare(name: str, model: Path, rows: Path, peers: list[str], peak_tflops: float | None) -> list[list[Any]]:
    workload = WORKLOADS[name]
    results = {"truetune": run(name, "truetune", 0, model, rows)}
    for peer in (peer for peer in workload.peers if peer in peers and importlib.util.find_spec(_PACKAGES[peer])):
        sizes = sorted({max(workload.batch_size // parts, 1) for parts in (1, 2, 4)}, reverse=True)
        tries = filter(None, (run(name, peer, size, model, rows) for size in sizes))
        results[peer] = min(tries, key=lambda result: result["seconds"], default=None)
    return [
        [name, trainer, *_cells(workload, result, results["truetune"], peak_tflops)]
        for trainer, result in results.items()
    ]


def _cells(workload: Workload, result: Any, ours: Any, peak_tflops: float | None) -> list[Any]:
    """The busy share is the kernels' time in the last step, over that step's time at the others' seconds a token."""
    if result is None:
        return ["", "failed", *[""] * (len(_HEADER) - 4)]
    operations = ours and ours["operations"]
    dense = operations and peak_tflops and "a3b" not in workload.model
    return [
        result["micro_batch"],
        f"{result['seconds']:.3f}",
        f"{result['seconds'] / ours['seconds']:.2f}" if ours and result is not ours else "",
        f"{result['peak_bytes'] / 2**30:.1f}",
        f"{result['ends'][0]:.0f}",
        f"{operations / result['seconds'] / 1e12 / peak_tflops:.0%}" if dense else "",
        f"{result['busy']:.0%}" if result.get("busy") else "",
        f"{result['planned']:.2f}" if result.get("planned") else "",
        f"{result['first_loss']:.4f}",
    ]


def main() -> int:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=_PACKAGES, default=list(_PACKAGES))
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the public data files")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)}")
    if not torch.cuda.is_available() and options.workloads != ["tiny"]:
        parser.error("this needs an NVIDIA GPU")
    status = 0 if options.workloads else subprocess.call([sys.executable, "-m", "pytest", "-q", "-m", "cuda"])
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    peak = next((peak for name, peak in PEAK_BF16_TFLOPS.items() if name in card), None)
    print(f"{card}, torch {torch.__version__}\n\n| {' | '.join(_HEADER)} |\n{'|---' * len(_HEADER)}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        model, rows, written = Path(scratch, "model"), Path(scratch, "rows.jsonl"), None
        for name in sorted(
            options.workloads or WORKLOADS.keys() - {"tiny"}, key=lambda name: (WORKLOADS[name].model, name)
        ):
            if WORKLOADS[name].model != written:
                shutil.rmtree(model, ignore_errors=True)
                write_model(written := WORKLOADS[name].model, model)
            write_rows(WORKLOADS[name], options.data, rows)
            for cells in compare(name, model, rows, options.peers, peak):
                print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
