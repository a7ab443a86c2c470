"""Run one contender, or the scorer, in a process of its own."""

import json
import sys
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from benchmarks.measure import measure
from benchmarks.workloads import Row

# Models are downloaded beforehand, so that the network is in nobody's time. Both sides are held to the CPU.
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
_MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer*.json",
    "vocab.json",
    "merges.txt",
]


def download(model: str) -> None:
    snapshot_download(model, allow_patterns=_MODEL_FILES)


def _write(path: Path, content: Row) -> Path:
    path.write_text(json.dumps(content), encoding="utf-8")
    return path


def _machine_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def _train(arguments: list[str | Path], folder: Path, env: dict[str, str], python: str | Path = sys.executable) -> Row:
    before = _machine_cpu_seconds()
    cost = measure([python, "-m", *arguments], log=folder / "train.log", env=_ENVIRONMENT | env)
    others = max(0.0, _machine_cpu_seconds() - before - cost.cpu_seconds)
    lines = map(json.loads, (folder / "result" / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    steps = [line for line in lines if "loss" in line]
    seconds = sum(step["seconds"] for step in steps)
    state = folder / "result" / "state.json"
    if state.exists():  # TRL's steps include the reference pass
        seconds += json.loads(state.read_text(encoding="utf-8"))["reference_seconds"]
    return vars(cost) | {"training_seconds": seconds, "others_cpu_seconds": others, "steps": steps}


def run_truetune(settings: Row, folder: Path, cache: Path | None = None) -> Row:
    """Train through the command line, into `folder/result`. Returns the cost and each step's metrics.

    `cache` takes the place of the user's cache folder.
    """
    import yaml

    run = folder / "run.yaml"
    run.write_text(yaml.safe_dump(settings | {"device": "cpu", "output_dir": str(folder / "result")}), encoding="utf-8")
    return _train(["truetune", "train", run], folder, {"TRUETUNE_CACHE": str(cache)} if cache else {})


def run_peer(settings: Row, tuning: Row, folder: Path) -> Row:
    """The same as `run_truetune`, with the peer."""
    job = {"settings": settings | {"output_dir": str(folder / "result")}, "tuning": tuning}
    return _train(["benchmarks.peers", _write(folder / "job.json", job)], folder, {})


def run_unsloth(settings: Row, tuning: Row, folder: Path, python: Path) -> Row:
    """The same with Unsloth's CPU back end, under the interpreter of its own environment. Its statistics are off."""
    job = {"settings": settings | {"output_dir": str(folder / "result")}, "tuning": tuning}
    env = {
        "UNSLOTH_FORCE_CPU": "1",
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "UNSLOTH_COMPILE_LOCATION": str(python.parents[1] / "unsloth_compiled_cache"),  # kept, so later runs are warm
    }
    return _train(["benchmarks.unsloth_peer", _write(folder / "job.json", job)], folder, env, python)


def run_scorer(settings: Row, result: Path | None, rows: list[Row], folder: Path) -> Row:
    """Score `result` on `rows`; without one, the model that training starts from."""
    job = _write(folder / "scoring.json", {"settings": settings, "result": result and str(result), "rows": rows})
    measure([sys.executable, "-m", "benchmarks.score", job], log=folder / "score.log", env=_ENVIRONMENT)
    return json.loads((folder / "score.json").read_text(encoding="utf-8"))
