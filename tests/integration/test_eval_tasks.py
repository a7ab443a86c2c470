"""`eval_tasks`, against the harness's own `hf` model."""

import json
import random

import pytest
import yaml
from transformers import GenerationConfig

import truetune
from tests.helpers.notices import said_notices
from tests.helpers.tiny import WORDS, save_model, sentence, sft_rows, write_jsonl
from truetune.errors import InputError

QUICK = {"device": "cpu", "fast_paths": False}
MEAN = {"aggregation": "mean", "higher_is_better": True}
CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "Q: {{question}}\nA:",
    "doc_to_choice": "choices",
    "doc_to_target": "right",
    "metric_list": [{"metric": "acc"} | MEAN, {"metric": "acc_norm"} | MEAN],
}
ANSWER = {
    "output_type": "generate_until",
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_target": "answer",
    "generation_kwargs": {"until": ["e"], "max_gen_toks": 12, "do_sample": False},
    "metric_list": [{"metric": "exact_match"} | MEAN],
}


def write_task(folder, name, rows, **fields):
    files = {"data_files": {"test": write_jsonl(folder / f"{name}.jsonl", rows)}, "cache_dir": str(folder / "cache")}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"} | fields
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return str(folder / f"{name}.yaml")


def by_the_harness(model, tasks):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    arguments = {"pretrained": str(model), "dtype": "float32"}
    manager = TaskManager(include_defaults=False)
    return simple_evaluate("hf", arguments, tasks, device="cpu", task_manager=manager, bootstrap_iters=0)


def figures(results):
    return {
        f"eval_tasks/{task}/{key.removesuffix(',none')}": value
        for task, values in results["results"].items()
        for key, value in values.items()
        if key.endswith(",none") and "stderr" not in key
    }


@pytest.fixture(scope="module")
def choice_task(tmp_path_factory):
    rng = random.Random(0)
    rows = [
        {"question": sentence(rng, 30), "choices": [sentence(rng, 3) for _ in range(4)], "right": at % 4}
        for at in range(24)
    ]
    return write_task(tmp_path_factory.mktemp("choice"), "pick", rows, **CHOICE, num_fewshot=2, fewshot_split="test")


def test_each_kind_of_task_scores_as_the_hf_model_does(choice_task, tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=64, initializer_range=0.5)  # so that some are cut
    GenerationConfig(eos_token_id=2, repetition_penalty=1.3).save_pretrained(model)
    rng = random.Random(1)
    rows = [{"question": sentence(rng, 90), "answer": rng.choice(WORDS)} for _ in range(6)]
    written = by_the_harness(model, [write_task(tmp_path, "first", rows, **ANSWER)])["samples"]["first"]
    for row, record in zip(rows[1:], written[1:], strict=True):
        row["answer"] = record["filtered_resps"][0]
    last_word = {"output_type": "loglikelihood", "doc_to_text": "question", "doc_to_target": "answer"}
    whole_text = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"}
    tasks = [
        choice_task,
        write_task(tmp_path, "write", rows, **ANSWER),
        write_task(tmp_path, "word", [row | {"answer": " red"} for row in rows], **last_word),
        write_task(tmp_path, "text", rows, **whole_text),
    ]
    theirs = figures(by_the_harness(model, tasks))
    state = random.getstate()
    with said_notices() as said:
        ours = truetune.evaluate(model=model, eval_tasks=tasks, **QUICK)
    assert ours == pytest.approx({"step": 0} | theirs, rel=1e-4)
    assert ours["eval_tasks/write/exact_match"] == pytest.approx(5 / 6)
    assert any("lose their start" in line for line in said)
    assert random.getstate() == state


def test_a_run_is_scored_before_and_after_with_no_held_out_rows(choice_task, tiny_llama, tmp_path):
    settings = {"model": tiny_llama, "data": sft_rows(16), "epochs": 3, "lr": 0.02, **QUICK}
    result = truetune.train(**settings, eval_tasks=choice_task, output_dir=tmp_path / "run")
    before = figures(by_the_harness(tiny_llama, [choice_task]))
    after = figures(by_the_harness(result.output_dir, [choice_task]))
    assert before != after
    assert [line for line in result.metrics if "loss" not in line] == [{"step": 0} | before, {"step": 3} | after]
    assert result.eval == {"step": 3} | after

    compared = json.loads((result.output_dir / "verdict.json").read_text())["metrics"]["tasks/pick/acc"]
    assert (compared["baseline"], compared["candidate"]) == pytest.approx(
        (before["eval_tasks/pick/acc"], after["eval_tasks/pick/acc"])
    )
    assert compared["rows"] == 24 and len(compared["interval"]) == 2
    assert result.loss == truetune.train(**settings, output_dir=tmp_path / "plain").loss

    with said_notices() as said:
        assert "eval_tasks/pick/acc" not in truetune.evaluate(result.output_dir)
    assert any("not run unasked" in line for line in said)


@pytest.mark.parametrize("metric", [None, "tasks/pick/acc"])
def test_a_sweep_scores_its_trials_on_them(choice_task, tiny_llama, tmp_path, metric):
    settings = {"model": tiny_llama, "data": sft_rows(8), "eval_fraction": 2, "max_steps": 2, **QUICK}
    over = {"learning_rate": [1e-3, 1e-2]}
    result = truetune.sweep(
        over=over, trials=1, metric=metric, eval_tasks=choice_task, output_dir=tmp_path / "sweep", **settings
    )
    assert result.metric == f"eval_{metric or 'loss'}"
    lines = map(json.loads, (result.best / "metrics.jsonl").read_text().splitlines())
    assert result.value == [line[result.metric] for line in lines if result.metric in line][-1]


def test_a_wrong_task_is_refused_before_training(tiny_llama, tmp_path):
    settings = {"model": tiny_llama, "data": sft_rows(2), "output_dir": tmp_path / "run", **QUICK}
    with pytest.raises(InputError, match=r"absent\.yaml cannot be loaded"):
        truetune.train(**settings, eval_tasks="absent.yaml")
    unsafe = write_task(tmp_path, "code", [{"question": "a", "answer": "b"}], **ANSWER, unsafe_code=True)
    with pytest.raises(InputError, match="runs the code that the model writes"):
        truetune.plan(**settings, eval_tasks=unsafe)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


@pytest.mark.on_request
def test_two_workers_give_the_same_scores(choice_task, tiny_llama):
    settings = {"model": tiny_llama, "eval_tasks": choice_task, **QUICK}
    assert truetune.evaluate(**settings, nproc=2) == truetune.evaluate(**settings)


@pytest.mark.on_request
def test_a_group_is_scored_as_one(tiny_llama, tmp_path):
    rng = random.Random(0)
    rows = [{"question": sentence(rng, 9), "choices": rng.sample(WORDS, 2), "right": 0} for _ in range(20)]
    parts = [write_task(tmp_path, "one", rows[:8], **CHOICE), write_task(tmp_path, "two", rows[8:], **CHOICE)]
    group = {"group": "both", "task": ["one", "two"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "both.yaml").write_text(yaml.safe_dump(group))
    apart = truetune.evaluate(model=tiny_llama, eval_tasks=parts, **QUICK)
    mean = (8 * apart["eval_tasks/one/acc"] + 12 * apart["eval_tasks/two/acc"]) / 20
    together = truetune.evaluate(model=tiny_llama, eval_tasks=str(tmp_path / "both.yaml"), **QUICK)
    assert together == pytest.approx({"step": 0, "eval_tasks/both/acc": mean})
