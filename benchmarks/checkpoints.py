"""How long a step waits for a checkpoint, beside the time of its write: `python -m benchmarks.checkpoints`."""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from truetune import urls
from truetune.distributed.engines.blocks import Blocks, flat_blocks
from truetune.distributed.world import World
from truetune.runs import checkpoints, remote
from truetune.runs.checkpoint_writer import CheckpointWriter
from truetune.runs.folder import RunFolder

SHAPE = (1024, 2048)


def random_state(size: float, device: torch.device) -> Blocks:
    """Return fp32 weights with AdamW's two moments, of about `size` bytes in all."""
    state: Blocks = {}
    count = SHAPE[0] * SHAPE[1]
    for number in range(round(size / (3 * 4 * count))):
        for key in ("weight", "exp_avg", "exp_avg_sq"):
            state |= flat_blocks(f"matrix.{number}/{key}", SHAPE, 0, torch.rand(count, device=device))
    return state


def seconds_of(call: Callable[[], object], clock: Callable[[], float]) -> float:
    began = clock()
    call()
    return clock() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output_dir", help="a new folder or URL; by default, a temporary folder")
    parser.add_argument("--cpu_seconds", action="store_true", help="on a busy machine: leave out the disk's time")
    parser.add_argument("--unprepared", action="store_true", help="make the buffers within the first save")
    options = parser.parse_args()
    world = World(torch.device(options.device))
    state = random_state(options.gigabytes * 1e9, world.device)
    clock = time.process_time if options.cpu_seconds else time.perf_counter
    with ExitStack() as stack:
        folder = RunFolder(options.output_dir or stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(folder.claimed(remote.leased(folder) if urls.is_copy(folder.path) else None))
        (folder.path / "metrics.jsonl").touch()
        writer = CheckpointWriter(folder, world)
        stack.enter_context(writer)
        if not options.unprepared:  # as a run does, during the step before its first checkpoint
            writer.prepare(lambda: state)
            writer.finish()
        print("| save | the step waits, s | the write, s | share |\n|---|---|---|---|")
        for step in range(1, options.saves + 1):
            rotate = partial(checkpoints.rotate, folder, 1, None)
            waited = seconds_of(partial(writer.save, state, checkpoints.Progress(step), rotate), clock)
            written = seconds_of(writer.finish, clock)
            print(f"| {step} | {waited:.3f} | {written:.3f} | {waited / written:.1%} |", flush=True)


if __name__ == "__main__":
    main()
