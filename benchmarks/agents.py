"""Training an agent: its tree beside a plain loop over its calls, and `max_staleness` beside waiting.

python -m benchmarks.agents tree --model HuggingFaceTB/SmolLM2-135M-Instruct
python -m benchmarks.agents overlap --model Qwen/Qwen3-0.6B --set lora_r=16 vllm_server_base_url=http://127.0.0.1:8000

`tree` runs an agent of ten turns. It times the second step's training, optimizer included, and then the forward and
backward passes of transformers over the same calls, one by one, with logits for the completions alone. Both train all
weights in fp32. A CPU's times are CPU seconds.

`overlap` runs an agent of three turns, whose tool takes a log-normal time. It is rewarded for the share of letters in
its answers. Each seed runs with `max_staleness` 0 and `--max_staleness`, and the times are on the wall clock.
Its result is then sampled on held-out rows, since the rewards of a run's steps are those of older weights.
Overlap learns "as well" if the 95% interval of its held-out reward less waiting's, paired by seed, lies above minus a
tenth of what waiting gained. `--jobs` runs seeds side by side, for a tiny model whose runs mostly sleep.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from scipy import stats
from transformers import AutoModelForCausalLM

import truetune
from benchmarks.options import add_assignments
from truetune.endpoint import Endpoint

Json = dict[str, Any]
_WORDS = "red green blue cat dog bird runs sleeps sings the a over under river hill stone".split()


def converse(row: Json, base_url: str, turns: int, words: int, median: float, sigma: float) -> float:
    """The agent. Its tool's result and delay follow from the conversation so far."""
    endpoint = Endpoint(base_url, "base_url")
    messages = [{"role": "user", "content": row["prompt"]}]
    written = ""
    for turn in range(turns):
        chance = random.Random(json.dumps([row, turn, written]))
        if turn:
            time.sleep(median * chance.lognormvariate(0, sigma))
            messages.append({"role": "user", "content": " ".join(chance.choices(_WORDS, k=words))})
        answer = endpoint.post("chat/completions", {"messages": messages})["choices"][0]["message"]["content"]
        messages.append({"role": "assistant", "content": answer})
        written += answer
    return sum(letter.isascii() and letter.isalpha() for letter in written) / max(len(written), 1)


def _rows(start: int, stop: int) -> list[Json]:
    return [{"prompt": f"Say something about the number {number}."} for number in range(start, stop)]


def _train(options: argparse.Namespace, folder: str, **settings: Any) -> tuple[list[Json], list[Json]]:
    """Return the lines of a run's steps, and of its rollouts."""
    common = {"model": options.model, "data": _rows(0, 1000), "output_dir": folder, "save_steps": 0}
    truetune.train(**common | settings | dict(options.set))
    metrics, rollouts = (
        [json.loads(line) for line in (Path(folder) / name).read_text().splitlines()]
        for name in ("metrics.jsonl", "rollouts.jsonl")
    )
    return [line for line in metrics if "loss" in line], rollouts


def _clock() -> float:
    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def measure_tree(options: argparse.Namespace) -> Json:
    """Return the seconds and the tokens of one step's training, as trees and as a plain loop."""
    seconds = []
    train_step = truetune.Trainer.train_step

    def timed(*arguments: Any) -> Any:
        began = _clock()
        metrics = train_step(*arguments)
        seconds.append(_clock() - began)
        return metrics

    agent = partial(converse, turns=10, words=options.words, median=0, sigma=0)
    settings = {"batch_size": 1, "num_generations": 2, "max_steps": 2, "precision": "fp32", "optim": "sgd"}
    settings["max_completion_length"] = options.max_completion_length
    with mock.patch.object(truetune.Trainer, "train_step", timed), tempfile.TemporaryDirectory() as folder:
        steps, rollouts = _train(options, folder, agent=agent, **settings)
    calls = [(line["advantage"], call) for line in rollouts if line["step"] == 2 for call in line["calls"]]

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, device_map=device)

    def backward(advantage: float, call: Json) -> None:
        ids = torch.tensor([call["prompt_ids"] + call["completion_ids"]], device=device)
        count = len(call["completion_ids"])
        logits = model(ids[:, :-1], logits_to_keep=count, use_cache=False).logits[0]
        (advantage * torch.nn.functional.cross_entropy(logits, ids[0, -count:], reduction="sum")).backward()

    backward(*calls[0])  # a warm-up
    began = _clock()
    for advantage, call in calls:
        backward(advantage, call)
    plain_seconds = _clock() - began
    return {
        "tree": {"seconds": seconds[-1], "tokens": steps[-1]["tokens"]},
        "plain loop": {
            "seconds": plain_seconds,
            "tokens": sum(len(call["prompt_ids"]) + len(call["completion_ids"]) for _, call in calls),
        },
    }


def _agent(median: float, sigma: float) -> partial[float]:
    return partial(converse, turns=3, words=4, median=median, sigma=sigma)


def _held_out_reward(options: argparse.Namespace, model: str) -> float:
    sampling = {"temperature": 1, "num_generations": 4, "max_completion_length": options.max_completion_length}
    return truetune.evaluate(model=model, agent=_agent(0, 0), data=_rows(1000, 1032), **sampling)["eval_reward"]


def _measure_seed(options: argparse.Namespace, seed: int) -> list[Json]:
    """Return the figures of a run that waits, and of one that does not."""
    settings = {"batch_size": 2, "max_steps": options.max_steps, "max_completion_length": options.max_completion_length}
    settings |= {"agent": _agent(options.median, options.sigma), "seed": seed}
    figures = []
    for staleness in (0, options.max_staleness):
        with tempfile.TemporaryDirectory() as folder:
            steps, _ = _train(options, folder, max_staleness=staleness, **settings)
            times = ("seconds", "sampler_idle_seconds", "trainer_idle_seconds")
            sums = {name: sum(line[name] for line in steps) for name in times}
            figures.append(sums | {"held-out reward": _held_out_reward(options, folder)})
    return figures


def measure_overlap(options: argparse.Namespace) -> Json:
    """Return each run's seconds, idle seconds and held-out reward, and print whether overlap learns as well."""
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        pairs = list(pool.map(partial(_measure_seed, options), range(options.seeds)))
    start = _held_out_reward(options, options.model)
    waiting, overlapping = ([run["held-out reward"] for run in runs] for runs in zip(*pairs, strict=True))
    low, high = stats.ttest_rel(overlapping, waiting).confidence_interval()
    margin = (statistics.fmean(waiting) - start) / 10
    print(f"From {start:.3f} to {statistics.fmean(waiting):.3f} waiting, and to {statistics.fmean(overlapping):.3f}.")
    print(f"The difference is {low:+.3f} to {high:+.3f}. As well, within {margin:.3f}: {low > -margin}.")
    results = {}
    for seed, pair in enumerate(pairs):
        for staleness, figures in zip((0, options.max_staleness), pair, strict=True):
            results[f"max_staleness {staleness}, seed {seed}"] = figures
    return results


def main(arguments: list[str] | None = None) -> Json:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["tree", "overlap"])
    parser.add_argument("--model", required=True)
    sizes = {"max_completion_length": 16, "words": 16, "max_steps": 48, "max_staleness": 3, "seeds": 5, "jobs": 1}
    for name, default in (sizes | {"median": 0.2, "sigma": 1.2}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    add_assignments(parser, "--set", "settings of the run, such as lora_r or learning_rate")
    options = parser.parse_args(arguments)
    results = measure_tree(options) if options.what == "tree" else measure_overlap(options)
    columns = list(next(iter(results.values())))
    print(f"| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, row in results.items():
        print(f"| {name} | {' | '.join(f'{row[column]:,.4g}' for column in columns)} |")
    return results


if __name__ == "__main__":
    main()
