"""Each rank's peak memory in each layout, for a full fine-tune on the CPU. The losses show that it is the same run.

python -m benchmarks.layouts
python -m benchmarks.layouts --ranks 4 --only FSDP2 pipeline
"""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.measure import measure
from benchmarks.options import new_parser
from truetune.distributed.launch.cluster import LOOPBACK, Place
from truetune.distributed.launch.launcher import open_store
from truetune.distributed.launch.workers import Attempt, worker_environment
from truetune.runs.folder import RunFolder

SETTINGS = {
    "model": "openai-community/gpt2",
    "device": "cpu",
    "precision": "fp32",
    "max_steps": 2,
    "batch_size": 2,
    "max_length": 64,
    "gradient_checkpointing": False,
    "sample_max_new_tokens": 1,
}


def layouts(ranks: int) -> dict[str, tuple[int, dict[str, Any]]]:
    return {
        "one process": (1, {}),
        "FSDP2": (ranks, {"fsdp": True}),
        "tensor parallel": (ranks, {"tensor_parallel_size": ranks}),
        "pipeline": (ranks, {"pipeline_parallel_size": ranks}),
    }


def peaks(ranks: int, settings: dict[str, Any]) -> list[int]:
    """Each rank is started and measured by itself, from its imports to the saved result."""
    flags = [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in settings.items()]
    command = [sys.executable, "-m", "truetune", "train", *flags]
    _store, port = open_store()
    shared = {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    places = [Place(rank, ranks, rank, port=port, local_size=ranks) for rank in range(ranks)]
    environments = [shared | worker_environment(place, Attempt("layouts", 1)) for place in places]
    with ThreadPoolExecutor(ranks) as pool:
        started = [pool.submit(measure, command, env=environment) for environment in environments]
        return [future.result().peak_bytes for future in started]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="processes in each layout (default: %(default)s)")
    parser.add_argument("--only", nargs="+", choices=layouts(2), help="measure these layouts alone")
    options = parser.parse_args()
    common = SETTINGS | {"data": str(options.data / "alpaca_en_demo.json")} | dict(options.set)
    print("| layout | peak GiB of each rank | last loss | last gradient norm |\n|---|---|---|---|")
    for name, (ranks, layout) in layouts(options.ranks).items():
        if options.only and name not in options.only:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            folder = RunFolder(Path(scratch, "run"))
            sizes = peaks(ranks, common | layout | {"output_dir": str(folder.path)})
            last = [line for line in folder.metrics() if "loss" in line][-1]
        memory = ", ".join(f"{size / 2**30:.2f}" for size in sizes)
        print(f"| {name} | {memory} | {last['loss']:.5f} | {last['grad_norm']:.4f} |", flush=True)


if __name__ == "__main__":
    main()
