"""Load the harness's tasks before any weights, run them, and keep each document's scores."""

import io
import math
import numbers
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from truetune.config import RunConfig, combinations
from truetune.config.defaults import DEFAULT_BATCH_SIZE
from truetune.config.paths import is_task_file
from truetune.config.rules import Fact
from truetune.errors import InputError, TruetuneError, first_line, is_out_of_memory, lost_gpu, require
from truetune.evaluation.scores import Evaluation, RowScores, lower_is_better
from truetune.notices import notice

if TYPE_CHECKING:
    from lm_eval.api.model import LM

Results = Mapping[str, Any]  # what the harness's `evaluate` returns
_PYTHON_SEED = 0  # these three are the defaults of `lm_eval --seed`
_NUMPY_SEED = 1234
_FEW_SHOT_SEED = 1234
_NO_FILTER = "none"
_GROUP = re.compile(r"""^group *: *["']?([^\s"']+)""", re.MULTILINE)


class Benchmarks:
    """The tasks of `eval_tasks`, with their data loaded."""

    def __init__(self, config: RunConfig) -> None:
        require("lm_eval", "benchmarks", "eval_tasks")
        names = config.evaluation.eval_tasks
        self._random = _RandomStates()
        batches = config.evaluation.eval_max_batches
        self._limit = batches * (config.training.batch_size or DEFAULT_BATCH_SIZE) if batches else None
        with self._random.in_use(keep=True), _as_input_error("cannot be loaded", names):
            self._loaded = _load(names)
        for name, task in self._loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise _refusal(name, "runs the code that the model writes, which a training run must not")
            if getattr(task, "MULTIMODAL", False):
                raise _refusal(name, "has images or sound")
            cannot_sample = combinations.why_not(Fact.SAMPLING, config)
            if cannot_sample and task.get_config("output_type") == "generate_until":
                raise InputError.from_notice(cannot_sample, f"eval_tasks: {name} has the model write answers. ")

    def evaluate(self, model: "LM") -> Evaluation:
        """Score the model as it is now, on the same prompts each time. Every rank makes the call."""
        from lm_eval.evaluator import evaluate

        tasks = self._loaded["tasks"]
        for task in tasks.values():
            if task.get_config("num_fewshot") is None:
                task.set_config(key="num_fewshot", value=0)
            task.set_fewshot_seed(_FEW_SHOT_SEED)
        with self._random.in_use(), _as_input_error("failed", list(tasks)), redirect_stderr(io.StringIO()):
            results = evaluate(lm=model, task_dict=self._loaded, limit=self._limit, bootstrap_iters=0)
        if any(counts["effective"] < counts["original"] for counts in results["n-samples"].values()):
            text = f"Each of eval_tasks is scored on its first {self._limit:,} documents, by eval_max_batches."
            notice("tasks_limited", text, settings=["eval_max_batches"])
        return _as_evaluation(results)


def _load(names: Sequence[str]) -> Any:
    """To list the harness's own tasks takes seconds, so that is done only where one may be named."""
    from lm_eval.tasks import TaskManager

    files = [name for name in names if is_task_file(name)]
    found = {file: _GROUP.search(Path(file).read_text(encoding="utf-8")) for file in files}
    groups = {file: group[1] for file, group in found.items() if group}  # the harness finds one only by its name
    needs_list = bool(groups) or len(files) < len(names)
    manager = TaskManager(include_path=[Path(file).parent for file in groups], include_defaults=needs_list)
    for name in names:
        if not is_task_file(name) and name not in manager.all_tasks:
            raise _refusal(name, "is no YAML file, and no task that `lm_eval ls tasks` lists")
    return manager.load([groups.get(name, name) for name in names])


def _refusal(name: str, problem: str) -> InputError:
    return InputError(f"eval_tasks: {name:.200} {problem}.", settings=["eval_tasks"])


@contextmanager
def _as_input_error(problem: str, names: Sequence[str]) -> Iterator[None]:
    """A task's data, templates and own code can raise anything."""
    try:
        yield
    except Exception as error:
        if isinstance(error, TruetuneError) or is_out_of_memory(error) or lost_gpu(error):
            raise
        raise _refusal(", ".join(names), f"{problem}: {type(error).__name__}: {first_line(error)}") from error


class _RandomStates:
    """Tasks shuffle with the global generators. They get states of their own, so that the run's stay as they were."""

    def __init__(self) -> None:
        self._python = random.Random(_PYTHON_SEED).getstate()
        self._numpy = np.random.RandomState(_NUMPY_SEED).get_state()

    @contextmanager
    def in_use(self, keep: bool = False) -> Iterator[None]:
        """Put them in place within the block. With `keep`, later blocks go on from where this one ends."""
        python_before = random.getstate()
        numpy_before = np.random.get_state()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        try:
            yield
            if keep:
                self._python = random.getstate()
                self._numpy = np.random.get_state()
        finally:
            random.setstate(python_before)
            np.random.set_state(numpy_before)


def _as_evaluation(results: Results) -> Evaluation:
    """Keep the scores of what was asked for: a group's own where it has any, and otherwise its tasks'."""
    evaluation = Evaluation()
    scored = {name: _scores(values) for name, values in results["results"].items()}
    covered = {member for name in scored if scored[name] for member in _members(results, name)}
    for name in [name for name in scored if name not in covered]:
        documents = _documents(results, name)
        for (metric, filter_name), value in scored[name].items():
            if filter_name == _NO_FILTER:
                steps = ["tasks", name, metric]
            else:
                steps = ["tasks", name, filter_name, metric]
            full_name = "/".join(steps)
            evaluation.metrics[f"eval_{full_name}"] = value
            direction = results["higher_is_better"].get(name, {}).get(metric)
            if direction is None or direction != lower_is_better(metric):
                _add_rows(evaluation, documents[filter_name], metric, full_name)
    return evaluation


def _scores(values: Mapping[str, object]) -> dict[tuple[str, str], float]:
    """Return a task's figures by metric and filter."""
    scores = {}
    for key, value in values.items():
        metric, comma, filter_name = key.partition(",")
        if comma and isinstance(value, numbers.Real) and not metric.endswith("_stderr"):
            scores[metric, filter_name] = float(value)
    return scores


def _members(results: Results, group: str) -> list[str]:
    """Return the groups and the tasks within a group, at any depth."""
    children = results["group_subtasks"].get(group, [])
    return [*children, *(member for child in children for member in _members(results, child))]


def _documents(results: Results, name: str) -> dict[str, dict[str, Results]]:
    """Return the records of a task's or a group's documents, by filter and then by where each is from."""
    documents: dict[str, dict[str, Results]] = defaultdict(dict)
    for task in [name, *_members(results, name)]:
        for record in results["samples"].get(task, []):
            documents[record["filter"]][f"{task} document {record['doc_id']}"] = record
    return documents


def _add_rows(evaluation: Evaluation, documents: Mapping[str, Results], metric: str, full_name: str) -> None:
    """Only a figure that is the mean of its documents' scores has a paired interval. A perplexity or a BLEU is not."""
    values = {origin: record[metric] for origin, record in documents.items() if metric in record}
    if not values or not all(isinstance(value, numbers.Real | np.bool_) for value in values.values()):
        return
    if not math.isclose(fmean(values.values()), evaluation.metrics[f"eval_{full_name}"], abs_tol=1e-9):
        return
    for origin, value in values.items():
        row = evaluation.benchmark_rows.setdefault(origin, RowScores(documents[origin]["doc_hash"][:16]))
        row.add({full_name: float(value)})
