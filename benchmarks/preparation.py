"""Time the preparation of chat rows beside TRL's, and show how time and memory grow with the rows.

    python -m benchmarks.preparation

Each result comes from a new process with empty caches. The time runs from the JSONL file to examples that are ready
to train on, and leaves out imports and the loading of the tokenizer.
"""

import argparse
import json
import os
import random
import string
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks.measure import measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = 2048
NEW_WORDS = 0.08
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
# Only `assistant_only_loss` finds the answers, as truetune does. Without it TRL has less to do.
TRL_SETTINGS = {
    "TRL, defaults": {},
    "TRL, all cores": {"dataset_num_proc": CORES},
    "TRL, all cores, answers only": {"dataset_num_proc": CORES, "assistant_only_loss": True},
}


def vary(text: str, rng: random.Random) -> str:
    words = text.split(" ")
    for at in rng.sample(range(len(words)), max(round(len(words) * NEW_WORDS), 1)):
        words[at] += "".join(rng.choices(string.ascii_lowercase, k=3))
    return " ".join(words)


def write_chats(data: Path, target: Path, count: int) -> None:
    """Chats of one to three exchanges. Some words get random endings, so that caches miss as on new text."""
    pool = [(row["instruction"], row["output"]) for row in json.loads((data / "alpaca_en_demo.json").read_bytes())]
    sums = map(json.loads, (data / "gsm8k_train.jsonl").read_bytes().splitlines())
    pool += [(row["question"], row["answer"]) for row in sums]
    rng = random.Random(0)
    with target.open("w") as file:
        for _ in range(count):
            messages = [
                {"role": role, "content": vary(text, rng)}
                for exchange in rng.sample(pool, rng.choice((1, 1, 2, 3)))
                for role, text in zip(("user", "assistant"), exchange, strict=True)
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def truetune_preparation(tokenizer: Any, path: str) -> Callable[[], int]:
    from truetune.config import RunConfig, Source
    from truetune.core.prompting import Prompting
    from truetune.data.preparation import prepare
    from truetune.data.row_encoder import RowEncoder

    return lambda: len(
        prepare(RowEncoder.of(RunConfig.of(data=(Source(path),), max_length=MAX_LENGTH), Prompting(tokenizer))).train
    )


def trl_preparation(tokenizer: Any, path: str, settings: dict[str, Any], scratch: Path) -> Callable[[], int]:
    from datasets import Dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), **sizes)
    )  # the trainer needs one, and never runs it
    config = SFTConfig(str(scratch), max_length=MAX_LENGTH, use_cpu=True, bf16=False, report_to=[], **settings)

    def run() -> int:
        rows = Dataset.from_json(path, cache_dir=str(scratch))
        return len(SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train_dataset)

    return run


def watch_memory(peak: list[int]) -> None:
    """The memory of this process and its workers together, with shared pages counted once."""
    while True:
        try:
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            usage = [process.memory_full_info() for process in family]
            peak[0] = max(peak[0], sum(getattr(each, "pss", each.uss) for each in usage))
        except psutil.Error:
            pass  # a worker has just ended
        time.sleep(2)


def work(contender: str, path: str, scratch: Path) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    if contender == "truetune":
        run = truetune_preparation(tokenizer, path)
    else:
        run = trl_preparation(tokenizer, path, TRL_SETTINGS[contender], scratch)
    peak = [0]
    started = time.perf_counter()
    before = os.times()
    threading.Thread(target=watch_memory, args=(peak,), daemon=True).start()
    rows = run()
    seconds = time.perf_counter() - started
    cpu = sum(os.times()[:4]) - sum(before[:4])
    (scratch / "result.json").write_text(json.dumps({"rows": rows, "seconds": seconds, "cpu": cpu, "all": peak[0]}))


def trial(contender: str, path: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "benchmarks.preparation", "--work", contender, path, scratch]
        cost = measure(command, env={"TRUETUNE_CACHE": scratch, "HF_UPDATE_DOWNLOAD_COUNTS": "0"})
        found = json.loads(Path(scratch, "result.json").read_text()) | {"largest": cost.peak_bytes}
    cells = f"{found['seconds']:.1f} | {found['cpu']:.1f} | {found['largest'] / 1e6:,.0f} | {found['all'] / 1e6:,.0f}"
    print(f"| {contender} | {found['rows']:,} | {cells} |", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="folder of the public data files")
    parser.add_argument("--rows", type=int, default=30_000, help="rows for the comparison")
    parser.add_argument("--large", type=int, default=300_000, help="rows for truetune's second run; 0 for none")
    parser.add_argument("--peers", nargs="*", choices=TRL_SETTINGS, default=list(TRL_SETTINGS))
    parser.add_argument("--work", nargs=3, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.work:
        contender, data, scratch = flags.work
        work(contender, data, Path(scratch))
        return
    print("| | rows | seconds | CPU seconds | largest process, MB | all processes, MB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "chats.jsonl")
        write_chats(flags.data, path, flags.rows)
        ours = trial("truetune", path)
        lines = [
            f"{trial(peer, path)['seconds'] / ours['seconds']:.2f} times as fast as {peer}" for peer in flags.peers
        ]
        if flags.large:
            write_chats(flags.data, path, flags.large)
            large = trial("truetune", path)
            more = max(large[key] - ours[key] for key in ("largest", "all")) / 1e6
            growth = f"{large['seconds'] / ours['seconds']:.1f} times the time, and {more:,.0f} MB more"
            lines.append(f"{flags.large / flags.rows:g} times the rows take {growth}")
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
