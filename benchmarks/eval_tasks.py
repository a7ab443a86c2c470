"""`eval_tasks` beside lm-evaluation-harness's `hf` model, on two local tasks made from GSM8K.

python -m benchmarks.eval_tasks --data gsm8k_test.jsonl

In `choice`, five worked examples and a question are followed by four last steps, of which one is the question's own.
In `written`, the model writes its answer. Times are of the evaluation alone, with the model and the data loaded.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import yaml
from lm_eval import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import truetune
from truetune.evaluation.benchmarks.tasks import Benchmarks
from truetune.training.run import run_benchmarks

Scores = dict[str, float]
_MEAN = {"aggregation": "mean", "higher_is_better": True}
_QUESTION = "Question: {{question}}\nAnswer:"
_TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"} | _MEAN, {"metric": "acc_norm"} | _MEAN],
    },
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["Question:", "\n\n"], "do_sample": False, "max_gen_toks": 96},
        "metric_list": [
            {"metric": "exact_match", "regexes_to_ignore": [",", r"(?s).*#### "]} | _MEAN,
            {"metric": "chrf", "aggregation": "chrf", "higher_is_better": True},  # it moves with any character
        ],
    },
}


def write_task(name: str, options: argparse.Namespace, folder: Path) -> str:
    """Write a task and its rows, and return its file."""
    rows = [json.loads(line) for line in Path(options.data).read_text(encoding="utf-8").splitlines()]
    last_steps = [row["answer"].splitlines()[-2] for row in rows]
    rng = random.Random(0)
    for row, own in zip(rows, last_steps, strict=True):
        row["right"] = rng.randrange(4)
        row["choices"] = rng.sample(last_steps, 4)
        row["choices"][row["right"]] = own
    files = {}
    for split, part in {"test": rows[: options.rows], "train": rows[-100:]}.items():
        files[split] = str(folder / f"{split}.jsonl")
        Path(files[split]).write_text("".join(json.dumps(row) + "\n" for row in part), encoding="utf-8")
    task = _TASKS[name] | {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder)},
        "test_split": "test",
        "fewshot_split": "train",
        "num_fewshot": options.shots,
        "doc_to_text": _QUESTION,
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return str(folder / f"{name}.yaml")


def ours(file: str, options: argparse.Namespace) -> Callable[[], Scores]:
    trainer = truetune.Trainer(model=options.model, eval_tasks=file, device=options.device, epochs=0, precision="fp32")
    benchmarks = Benchmarks(trainer.config)

    def run() -> Scores:
        return {name.rpartition("/")[2]: value for name, value in run_benchmarks(benchmarks, trainer).metrics.items()}

    return run


def theirs(file: str, options: argparse.Namespace, batch_size: int) -> Callable[[], Scores]:
    model = HFLM(options.model, device=options.device, dtype="float32", batch_size=batch_size)
    loaded = TaskManager(include_defaults=False).load([file])
    (task,) = loaded["tasks"].values()
    task.set_fewshot_seed(1234)

    def run() -> Scores:
        (values,) = evaluate(lm=model, task_dict=loaded, bootstrap_iters=0)["results"].values()
        return {key.partition(",")[0]: value for key, value in values.items() if "," in key and "stderr" not in key}

    return run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="GSM8K's test set, as JSONL")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tasks", nargs="+", default=list(_TASKS), choices=list(_TASKS))
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--shots", type=int, default=5)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 8], help="the harness's; its best counts")
    options = parser.parse_args()
    contenders = {"truetune": ours}
    contenders |= {f"hf, batch {size}": partial(theirs, batch_size=size) for size in options.batch_sizes}
    agree = True
    for name in options.tasks:
        found = []
        with tempfile.TemporaryDirectory() as folder:
            file = write_task(name, options, Path(folder))
            for title, prepare in contenders.items():
                run = prepare(file, options)
                wall_start = time.perf_counter()
                cpu_start = time.process_time()
                found.append(run())
                seconds = f"{time.perf_counter() - wall_start:.1f} s, {time.process_time() - cpu_start:.1f} CPU s"
                print(f"{name}, {title}: {seconds}, {found[-1]}", flush=True)
                del run
        agree = agree and all(scores == found[0] for scores in found)
    print("The scores are equal." if agree else "The scores differ.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
