"""A rank's memory on one long sequence, by `context_parallel_size`, on CPU processes.

python -m benchmarks.context_parallel
python -m benchmarks.context_parallel --tokens 16384 --sizes 1 2 4 8
"""

import argparse
import resource
import sys
import tempfile

import psutil

import truetune
from truetune.config import RunConfig
from truetune.distributed.launch.launcher import launch

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 8}


def one_step(config: RunConfig, tokens: int) -> tuple[float, float, float]:
    """Return the most MiB that any rank grows by, from loading to the end of a step, and the loss and gradient norm."""
    make_trainer = truetune.Trainer  # the libraries that this imports are not counted
    before = psutil.Process().memory_info().rss
    trainer = make_trainer(config)
    row = [3 + at * 7 % 300 for at in range(tokens)]
    trainer.forward_backward([{"input_ids": row}])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    line = trainer.optim_step(0.0)
    return max(trainer.world.gather(peak - before)) / 2**20, line["loss"], line["grad_norm"]


def main() -> None:
    from tests.helpers.tiny import save_model

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4096, help="the sequence's length (default: %(default)s)")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4], help="ranks (default: %(default)s)")
    options = parser.parse_args()
    print("| ranks | growth of a rank, MiB | loss | gradient norm |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, **SIZES, num_key_value_heads=8, max_position_embeddings=options.tokens)
        common = {"device": "cpu", "precision": "fp32", "max_length": options.tokens, "gradient_checkpointing": False}
        for size in options.sizes:
            config = RunConfig.of(model=folder, context_parallel_size=size, **common)
            memory, loss, norm = launch("benchmarks.context_parallel:one_step", config, size, options.tokens)
            print(f"| {size} | {memory:.0f} | {loss:.5f} | {norm:.4f} |", flush=True)


if __name__ == "__main__":
    main()
