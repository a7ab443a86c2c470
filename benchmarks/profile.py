"""Where a training step's time goes on the CPU: `python -m benchmarks.profile sft-64 --steps 2 precision=fp32`."""

import argparse
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml

import truetune
from benchmarks.workloads import WORKLOADS, write_rows
from truetune.console import table
from truetune.distributed.engines.engine import Engine
from truetune.kernels.cpu import native

_NARROW = 128  # a product with a side shorter than this belongs to an adapter or a bias
_VOCABULARY = 16_000  # and one with a side longer than this belongs to the head
_PARTS = {
    "attention": "attention",
    "pick": "head: softmax",
    "norm": "norms",
    "activate": "activations",
    "rotate": "rotary embeddings",
    "drop": "dropout",
    "dequantize": "4-bit weights",
}


class Profile:
    """Seconds by part, and the operations of the products, inside the engine's calls."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.seconds: Counter[str] = Counter()
        self.operations: Counter[str] = Counter()
        self.open: list[str] = []

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        self.open.append(part)
        start = self.clock()
        yield
        elapsed = self.clock() - start
        self.seconds[self.open.pop()] += elapsed
        if self.open:
            self.seconds[self.open[-1]] -= elapsed

    def kernels(self, run: Callable[..., None]) -> Callable[..., None]:
        def timed(name: str, arguments: Any, converted: Any) -> None:
            if not self.open:  # the start-up check
                return run(name, arguments, converted)
            part = self._product(*arguments[:2]) if name == "product" else _PARTS.get(name.split("_")[0], name)
            with self.timing(part):
                return run(name, arguments, converted)

        return timed

    def _product(self, out: Any, operands: Any) -> str:
        depths = [left.shape[1] for left in operands[::2]]
        sides = [*out.shape, depths[0]]
        kind = "head" if max(sides) > _VOCABULARY else "adapters and biases" if min(sides) < _NARROW else "layers"
        self.operations[f"{kind}: products"] += 2 * out.numel() * sum(depths)
        return f"{kind}: products"

    def rows(self) -> list[tuple[str, str]]:
        total = self.seconds.total()

        def describe(seconds: float, operations: int) -> str:
            rate = f"  {operations / seconds / 1e9:4.0f} GFLOP/s" if operations else ""
            return f"{seconds:6.2f} s  {seconds / total:5.1%}{rate}"

        parts = [(part, describe(seconds, self.operations[part])) for part, seconds in self.seconds.most_common()]
        return [*parts, ("all", describe(total, self.operations.total()))]


@contextmanager
def profiled(clock: Callable[[], float]) -> Iterator[Profile]:
    profile = Profile(clock)
    rest = "the rest: torch's own kernels, Python"
    methods = {"accumulate": rest, "score": rest, "gradient_norm": "optimizer", "update": "optimizer"}
    with ExitStack() as stack:
        stack.enter_context(patch.object(native, "run", profile.kernels(native.run)))
        for method, part in methods.items():
            stack.enter_context(patch.object(Engine, method, profile.timing(part)(getattr(Engine, method))))
        yield profile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("settings", nargs="*", help="key=value, over the workload's own")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the folder of data files")
    parser.add_argument("--cpu-time", action="store_true", help="count processor time: steadier on a busy machine")
    options = parser.parse_intermixed_args()
    workload = WORKLOADS[options.workload]
    overrides = {key: yaml.safe_load(value) for key, value in (text.split("=", 1) for text in options.settings)}
    clock = time.process_time if options.cpu_time else time.perf_counter

    with tempfile.TemporaryDirectory() as folder, profiled(clock) as profile:
        data = write_rows(workload.split(options.data)[0], Path(folder))
        run = {"data": str(data), "output_dir": f"{folder}/run", "max_steps": options.steps, "device": "cpu"}
        settings = {key: value for key, value in workload.settings.items() if key != "num_train_epochs"}
        start = clock()
        truetune.train(**settings | run | overrides)
        outside = clock() - start - profile.seconds.total()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    more = [("outside the steps", f"{outside:6.2f} s"), ("peak memory", f"{peak / 1e9:6.2f} GB")]
    print(f"{workload.description}, {options.steps} steps\n{table(profile.rows() + more)}")


if __name__ == "__main__":
    main()
